//! A running worker process, and the thread that notices its end.

use std::io;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;

use ringleader_shm::lock;
use ringleader_shm::roster::Seat;

use super::poller::Poller;
use crate::launch::{End, Launched, Life, Pipes, Site};
use crate::node::{Happening, LastDays, Node, Overseer, Peer};
use crate::protocol::Card;
use crate::{Error, ErrorKind};

pub(super) struct Child {
    pub peer: Arc<Peer>,
    pub pipes: Arc<Pipes>,
    /// Whether users have been told of it.
    pub has_joined: AtomicBool,
    pub site: Arc<dyn Site>,
    process: Box<dyn Life>,
    /// Whether the leader has killed it, which an unknown exit status would not show.
    was_killed: AtomicBool,
    seat: Mutex<Option<Seat>>,
}

struct ChildOverseer<F> {
    child: Weak<Child>,
    on_happening: F,
}

impl<F: Fn(Happening) + Send + Sync> Overseer for ChildOverseer<F> {
    fn can_kill(&self) -> bool {
        true
    }

    fn kill(&self, _: &Error) {
        if let Some(child) = self.child.upgrade() {
            child.was_killed.store(true, Relaxed);
            child.process.kill();
        }
    }

    fn note(&self, happening: Happening) {
        (self.on_happening)(happening);
    }
}

impl Child {
    pub fn new(
        node: &Arc<Node>,
        launched: Launched,
        (site, serial): (Arc<dyn Site>, u64),
        on_happening: impl Fn(Happening) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let Launched { card, process, pipes, seat, link } = launched;
        let card = Card { serial, ..card };
        Arc::new_cyclic(|child| {
            let overseer = Box::new(ChildOverseer { child: child.clone(), on_happening });
            Self {
                peer: node.add_linked(card, link, overseer),
                pipes: Arc::new(pipes),
                has_joined: AtomicBool::new(false),
                site,
                process,
                was_killed: AtomicBool::new(false),
                seat: Mutex::new(Some(seat)),
            }
        })
    }

    pub fn has_joined(&self) -> bool {
        self.has_joined.load(Relaxed)
    }

    /// Ends the process's group, reaps it, and fails the calls that it leaves.
    ///
    /// It also says whether the end was an orderly one, as far as is known.
    pub fn bury(&self) -> (LastDays, bool) {
        self.process.kill();
        let end = self.process.reap();
        // Only now can it no longer write to what it held.
        lock(&self.seat)
            .take()
            .filter(|_| matches!(end, End::Left))
            .into_iter()
            .for_each(Seat::hand_over);
        let is_orderly = match &end {
            End::Exited(status) => status.map_or(!self.was_killed.load(Relaxed), |it| it.success()),
            End::Left => true,
            End::Gone(_) => false,
        };
        let died =
            |how: &str| Error::new(ErrorKind::WorkerDied, format!("the worker died ({how})"));
        let (death, status) = match end {
            End::Exited(Some(status)) => (died(&status.to_string()), Some(status)),
            End::Exited(None) => (died("status unknown"), None),
            End::Gone(why) => (
                why.on_host(self.site.name())
                    .with_kind(ErrorKind::WorkerDied)
                    .with_unknown_outcome(true),
                None,
            ),
            End::Left => (
                Error::new(ErrorKind::WorkerDied, "the shared worker has left the cluster")
                    .with_unknown_outcome(true),
                None,
            ),
        };
        (self.peer.close(death.with_exit(status, self.pipes.finish())), is_orderly)
    }
}

/// Waits on the pidfds of a cluster's workers.
pub(super) struct Monitor {
    poller: Arc<Poller<Arc<Child>>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Monitor {
    pub fn new() -> io::Result<Self> {
        Ok(Self { poller: Arc::new(Poller::new()?), thread: Mutex::new(None) })
    }

    /// `on_end` is called once for each watched child, when its process has ended.
    pub fn start(&self, on_end: impl Fn(&Child) + Send + 'static) -> io::Result<()> {
        let poller = self.poller.clone();
        let run = move || loop {
            let (ended, is_stopped) = poller.wait();
            for child in ended {
                on_end(&child);
                poller.remove(child.peer.id.get(), child.process.as_fd());
            }
            if is_stopped {
                return;
            }
        };
        *lock(&self.thread) = Some(ringleader_shm::sys::spawn_thread("rl-monitor", run)?);
        Ok(())
    }

    pub fn watch(&self, child: &Arc<Child>) -> io::Result<()> {
        self.poller.add(child.peer.id.get(), child.process.as_fd(), child.clone())
    }

    pub fn stop(&self) {
        self.poller.nudge();
        let thread = lock(&self.thread).take();
        if let Some(thread) = thread.filter(|it| it.thread().id() != std::thread::current().id()) {
            let _ = thread.join();
        }
    }
}
