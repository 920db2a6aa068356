//! The worker's side of starting: it answers the greeting, serves, and exits.

use std::os::fd::AsFd;

use ringleader_shm::heap::Heap;
use ringleader_shm::link::Introduction;
use ringleader_shm::roster::Key;
use ringleader_shm::sys::{Message, Socket};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit, getpid, getrlimit, setrlimit};
use rustix::thread::{sched_getaffinity, sched_setaffinity};

use super::WorkerSettings;
use crate::executor::{Executor, Retirement};
use crate::node::{Identity, Node, Overseer, cannot};
use crate::protocol::Card;
use crate::protocol::greeting::Greeting;
use crate::protocol::identity::{self, Agreement};
use crate::wiring::HOOKS;
use crate::{Error, ErrorKind, Result, heap, log};

pub(super) fn serve(socket: Socket) -> ! {
    match run(socket) {
        Ok(()) => std::process::exit(0),
        Err(error) => give_up(&error),
    }
}

/// The leader reports the end of stderr as the cause.
fn give_up(error: &Error) -> ! {
    log::write_all(rustix::stdio::stderr(), format!("ringleader: {error}\n").as_bytes());
    std::process::exit(1)
}

/// A worker cannot kill its leader, so it leaves.
struct Leader;

impl Overseer for Leader {
    fn can_kill(&self) -> bool {
        false
    }

    fn kill(&self, why: &Error) {
        give_up(why);
    }
}

fn run(socket: Socket) -> Result<()> {
    let Message { bytes, descriptors } = receive(&socket)?;
    if bytes.is_empty() {
        // The leader is gone.
        return Ok(());
    }
    let greeting = Greeting::parse(&bytes).inspect_err(|_| {
        // Its first line tells the leader which version we speak.
        let _ = socket.send(&Greeting::default().to_bytes(), &[]);
    })?;
    let settings = WorkerSettings::read(&greeting)?;
    let Ok([rings, bells, roster]) = <[_; 3]>::try_from(descriptors) else {
        return Err(Error::new(ErrorKind::Refused, "the greeting lacks its descriptors"));
    };
    let key = Key(greeting.require("your_key")?);
    let heap = Heap::join(roster, key)?;
    settings.heap_limit.into_iter().for_each(|limit| heap.set_limit(limit));
    heap::install(heap)?;

    let identity = Identity {
        cluster: [greeting.require("cluster_high")?, greeting.require("cluster_low")?],
        card: Card {
            id: settings.id,
            post: settings.post,
            serial: 0,
            host: 0,
            pid: std::process::id(),
            key,
        },
        topology: settings.topology.clone(),
    };
    let node = Node::new(identity, settings.rules, HOOKS)?;
    node.claim_executor();
    node.start_service()?;
    let retirement = Retirement::new(settings.recycle_after, settings.recycle_above)?;
    confine(&settings)?;

    let half = node.endpoint.accept(rings)?;
    let agreement = Agreement::of(&greeting);
    let table = (agreement == Agreement::Tasks).then(identity::task_table).transpose();
    let table = table.map_err(|cause| cannot("list its tasks", cause))?;
    let mut descriptors = vec![node.endpoint.bell_file()];
    descriptors.extend(table.as_ref().map(AsFd::as_fd));
    let answer = agreement.greeting().with("inbox", half.inbox().0);
    socket.send(&answer.to_bytes(), &descriptors).map_err(|cause| cannot("greet", cause))?;
    drop(table);

    let (process, inbox) = (Key(greeting.require("key")?), Key(greeting.require("inbox")?));
    let link = half.join(socket, Introduction { process, inbox, bells })?;
    node.add_linked(Card::of_leader(greeting.require("pid")?, process), link, Box::new(Leader));
    // The leader may have rung before there was a link to read.
    node.soon(|| {});
    Executor::new(node, retirement).serve(settings.init_jobs);
    Ok(())
}

fn receive(socket: &Socket) -> Result<Message> {
    loop {
        match socket.receive().map_err(|cause| cannot("read the greeting", cause))? {
            Some(message) => return Ok(message),
            None => drop(poll(&mut [PollFd::new(socket, PollFlags::IN)], None)),
        }
    }
}

/// The service thread is running already, and stays unpinned: control must not wait behind a task.
fn confine(settings: &WorkerSettings) -> Result<()> {
    // These name the main thread, which is what `ps` shows; under a test harness it is not this one.
    let _ = std::fs::write("/proc/self/comm", &settings.name);
    if let Some(cpu) = settings.cpu {
        crate::pin_current_thread(cpu)?;
        let _ = sched_getaffinity(None).and_then(|set| sched_setaffinity(Some(getpid()), &set));
    }
    if let Some(cap) = settings.memory_cap {
        let cap = Some(cap.min(getrlimit(Resource::Data).maximum.unwrap_or(u64::MAX)));
        setrlimit(Resource::Data, Rlimit { current: cap, maximum: cap })
            .map_err(|cause| cannot("cap its memory", cause))?;
    }
    Ok(())
}
