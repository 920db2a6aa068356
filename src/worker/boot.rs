//! The worker's side of starting: it answers the handshake, serves, and exits.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use ringleader_shm::crash::Point;
use ringleader_shm::heap::Heap;
use ringleader_shm::link::Introduction;
use ringleader_shm::liveness::Key;
use ringleader_shm::sys::{
    Message, Sentinel, Socket, StartingSentinel, guard_memory, limit_data_size,
    survive_termination_signals,
};
use tracing::level_filters::LevelFilter;

use super::settings::WorkerSettings;
use super::threads::Executor;
use super::{exit_timer, forwarding};
use crate::base::artifact::Artifacts;
use crate::base::{Error, ErrorKind, Result, cannot, heap};
use crate::executor::Retirement;
use crate::protocol::compatibility::{self, Compatibility};
use crate::protocol::handshake::Handshake;
use crate::protocol::{ClusterId, MemberInfo};
use crate::runtime::{Identity, Node, Role};

/// Serves the leader that has sent `handshake`.
pub(crate) fn serve(socket: Socket, handshake: Message) -> Result<()> {
    if handshake.bytes.is_empty() {
        // The leader is gone.
        return Ok(());
    }
    let bootstrap = Bootstrap::read(socket, handshake)?;
    Point::HandshakeRead.pass();
    let settings = bootstrap.settings.clone();
    if settings.leaves_signals {
        survive_termination_signals().map_err(|cause| cannot("handle signals", cause))?;
    }
    heap::install(bootstrap.heap.clone())?;
    let node = bootstrap.make_node(Role::Worker)?;
    let sentinel = StartingSentinel::start();
    let retirement = Retirement::new(settings.recycle_after, settings.recycle_above)?;
    confine(&settings)?;
    if settings.log_level != LevelFilter::OFF {
        forwarding::install(&node, settings.log_level);
    }
    bootstrap.accept(&node, sentinel.and_then(StartingSentinel::finish))?;
    let grace = settings.shutdown_grace;
    let outcome = Executor::new(node.clone(), retirement, Some(grace)).serve(settings.init_jobs);
    // Exit handlers and thread-local destructors are still to run.
    std::mem::forget(exit_timer::start(&node, grace, "exited"));
    outcome
}

/// A leader's handshake, and what has come with it.
pub(crate) struct Bootstrap {
    pub settings: WorkerSettings,
    pub cluster: ClusterId,
    socket: Socket,
    handshake: Handshake,
    heap: Arc<Heap>,
    link: [OwnedFd; 2],
}

impl Bootstrap {
    pub fn read(socket: Socket, Message { bytes, descriptors }: Message) -> Result<Self> {
        let handshake = Handshake::parse(&bytes).inspect_err(|_| {
            // Its first line tells the leader which version we speak.
            let _ = socket.send(&Handshake::default().to_bytes(), &[]);
        })?;
        let settings = WorkerSettings::read(&handshake)?;
        let Ok([rings, bells, liveness]) = <[_; 3]>::try_from(descriptors) else {
            return Err(Error::new(ErrorKind::Refused, "the greeting lacks its descriptors"));
        };
        if settings.config.guards_memory {
            guard_memory();
        }
        let heap = Heap::join(liveness, Key(handshake.require("your_key")?))?;
        settings.heap_limit.into_iter().for_each(|limit| heap.set_limit(limit));
        let cluster = [handshake.require("cluster_high")?, handshake.require("cluster_low")?];
        Ok(Self { settings, cluster, socket, handshake, heap, link: [rings, bells] })
    }

    /// Its jobs are the caller's to run.
    pub fn make_node(&self, role: Role) -> Result<Arc<Node>> {
        let Self { settings, handshake, heap, .. } = self;
        let identity = Identity {
            cluster: self.cluster,
            info: MemberInfo {
                id: settings.id,
                slot: settings.slot,
                serial: 0,
                host: handshake.require("host")?,
                pid: std::process::id(),
                key: heap.key(),
            },
            topology: settings.topology.clone(),
            artifacts: Artifacts::parse(&handshake.require::<String>("artifacts")?),
        };
        let node = Node::new(heap.clone(), identity, settings.config, role)?;
        settings.watch(&node);
        node.start_service().map(|()| node)
    }

    /// Answers the handshake, and links `node` to the leader.
    pub fn accept(self, node: &Arc<Node>, sentinel: Option<Sentinel>) -> Result<()> {
        let Self { socket, handshake, heap, link: [rings, bells], .. } = self;
        let half = node.endpoint.accept(rings)?;
        let compatibility = Compatibility::of(&handshake);
        let table =
            (compatibility == Compatibility::Tasks).then(compatibility::task_table).transpose();
        let table = table.map_err(|cause| cannot("list its tasks", cause))?;
        let mut descriptors = vec![node.endpoint.bell_file()];
        descriptors.extend(table.as_ref().map(AsFd::as_fd));
        descriptors.extend(sentinel.as_ref().map(AsFd::as_fd));
        let answer = (compatibility.handshake().with("inbox", half.inbox().0))
            .with("key", heap.key().0)
            .with("pid", std::process::id());
        Point::HandshakePrepared.pass();
        socket.send(&answer.to_bytes(), &descriptors).map_err(|cause| cannot("greet", cause))?;
        Point::HandshakeAnswered.pass();
        drop((table, sentinel));
        let (process, inbox) = (Key(handshake.require("key")?), Key(handshake.require("inbox")?));
        let link = half.join(socket, Introduction { process, inbox, bells })?;
        node.add_linked(MemberInfo::of_leader(handshake.require("pid")?, process), link);
        // The leader may have rung before there was a link to read.
        node.local.wake_service_thread();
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
        crate::base::cpu::pin_current_thread(cpu)?;
        let _ = ringleader_shm::sys::pin_main_thread_alike();
    }
    if let Some(cap) = settings.memory_limit {
        limit_data_size(cap).map_err(|cause| cannot("cap its memory", cause))?;
    }
    Ok(())
}
