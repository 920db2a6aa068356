//! The worker's side of starting: it answers the greeting, serves, and exits.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ringleader_shm::crash::Point;
use ringleader_shm::heap::Heap;
use ringleader_shm::link::Introduction;
use ringleader_shm::roster::Key;
use ringleader_shm::sys::{Message, Socket, limit_data_size, survive_termination_signals};
use tracing::level_filters::LevelFilter;

use super::WorkerSettings;
use crate::artifact::Artifacts;
use crate::executor::{Executor, ExitTimer, Retirement};
use crate::node::{Identity, Node, Overseer, cannot};
use crate::protocol::greeting::Greeting;
use crate::protocol::identity::{self, Agreement};
use crate::protocol::{Card, ClusterId};
use crate::wiring::HOOKS;
use crate::{Error, ErrorKind, Result, forwarding, heap, log};

/// The leader reports the end of stderr as the cause.
pub(crate) fn give_up(error: &Error) -> ! {
    log::write_all(rustix::stdio::stderr(), format!("ringleader: {error}\n").as_bytes());
    std::process::exit(1)
}

/// A worker cannot kill its leader, so it calls this to leave.
pub(crate) struct Leader<F>(pub F);

impl<F: Fn(&Error) + Send + Sync> Overseer for Leader<F> {
    fn can_kill(&self) -> bool {
        false
    }

    fn kill(&self, why: &Error) {
        self.0(why);
    }
}

/// Serves the leader that has sent `greeting`.
pub(crate) fn serve(socket: Socket, greeting: Message) -> Result<()> {
    if greeting.bytes.is_empty() {
        // The leader is gone.
        return Ok(());
    }
    let invitation = Invitation::read(socket, greeting)?;
    Point::GreetingRead.pass();
    let settings = invitation.settings.clone();
    if settings.leaves_signals {
        survive_termination_signals().map_err(|cause| cannot("handle signals", cause))?;
    }
    heap::install(invitation.heap.clone())?;
    let node = invitation.make_node()?;
    let retirement = Retirement::new(settings.recycle_after, settings.recycle_above)?;
    confine(&settings)?;
    if settings.log_level != LevelFilter::OFF {
        forwarding::install(&node, settings.log_level);
    }
    invitation.accept(&node, Leader(|why: &Error| give_up(why)))?;
    let grace = settings.shutdown_grace;
    let outcome = Executor::new(node.clone(), retirement, Some(grace)).serve(settings.init_jobs);
    // Exit handlers and thread-local destructors are still to run.
    std::mem::forget(ExitTimer::start(&node, grace, "exited"));
    outcome
}

/// A leader's greeting, and what has come with it.
pub(crate) struct Invitation {
    pub settings: WorkerSettings,
    pub cluster: ClusterId,
    socket: Socket,
    greeting: Greeting,
    heap: Arc<Heap>,
    link: [OwnedFd; 2],
}

impl Invitation {
    pub fn read(socket: Socket, Message { bytes, descriptors }: Message) -> Result<Self> {
        let greeting = Greeting::parse(&bytes).inspect_err(|_| {
            // Its first line tells the leader which version we speak.
            let _ = socket.send(&Greeting::default().to_bytes(), &[]);
        })?;
        let settings = WorkerSettings::read(&greeting)?;
        let Ok([rings, bells, roster]) = <[_; 3]>::try_from(descriptors) else {
            return Err(Error::new(ErrorKind::Refused, "the greeting lacks its descriptors"));
        };
        let heap = Heap::join(roster, Key(greeting.require("your_key")?))?;
        settings.heap_limit.into_iter().for_each(|limit| heap.set_limit(limit));
        let cluster = [greeting.require("cluster_high")?, greeting.require("cluster_low")?];
        Ok(Self { settings, cluster, socket, greeting, heap, link: [rings, bells] })
    }

    /// Its jobs are the caller's to run.
    pub fn make_node(&self) -> Result<Arc<Node>> {
        let Self { settings, greeting, heap, .. } = self;
        let identity = Identity {
            cluster: self.cluster,
            card: Card {
                id: settings.id,
                post: settings.post,
                serial: 0,
                host: greeting.require("host")?,
                pid: std::process::id(),
                key: heap.key(),
            },
            topology: settings.topology.clone(),
            artifacts: Artifacts::parse(&greeting.require::<String>("artifacts")?),
        };
        let node = Node::new(heap.clone(), identity, settings.rules, HOOKS)?;
        settings.watch(&node);
        node.claim_executor();
        node.start_service().map(|()| node)
    }

    /// Answers the greeting, and links `node` to the leader.
    pub fn accept(self, node: &Arc<Node>, leader: impl Overseer + 'static) -> Result<()> {
        let Self { socket, greeting, heap, link: [rings, bells], .. } = self;
        let half = node.endpoint.accept(rings)?;
        let agreement = Agreement::of(&greeting);
        let table = (agreement == Agreement::Tasks).then(identity::task_table).transpose();
        let table = table.map_err(|cause| cannot("list its tasks", cause))?;
        let mut descriptors = vec![node.endpoint.bell_file()];
        descriptors.extend(table.as_ref().map(AsFd::as_fd));
        let answer = (agreement.greeting().with("inbox", half.inbox().0))
            .with("key", heap.key().0)
            .with("pid", std::process::id());
        Point::GreetingPrepared.pass();
        socket.send(&answer.to_bytes(), &descriptors).map_err(|cause| cannot("greet", cause))?;
        Point::GreetingAnswered.pass();
        drop(table);
        let (process, inbox) = (Key(greeting.require("key")?), Key(greeting.require("inbox")?));
        let link = half.join(socket, Introduction { process, inbox, bells })?;
        node.add_linked(Card::of_leader(greeting.require("pid")?, process), link, Box::new(leader));
        // The leader may have rung before there was a link to read.
        node.soon(|| {});
        Ok(())
    }
}

/// It names the main thread, which is what `ps` shows; under a test harness that is not this one.
pub(crate) fn set_name(name: &str) {
    let _ = std::fs::write("/proc/self/comm", name);
}

/// The service thread is running already, and stays unpinned: control must not wait behind a task.
fn confine(settings: &WorkerSettings) -> Result<()> {
    set_name(&settings.name);
    ringleader_shm::sys::flush_c_output_by_line();
    if let Some(cpu) = settings.cpu {
        crate::pin_current_thread(cpu)?;
        let _ = ringleader_shm::sys::pin_main_thread_alike();
    }
    if let Some(cap) = settings.memory_limit {
        limit_data_size(cap).map_err(|cause| cannot("cap its memory", cause))?;
    }
    Ok(())
}
