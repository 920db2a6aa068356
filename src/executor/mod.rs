//! Runs the jobs that a peer sends.

mod context;
mod panics;
mod retirement;

use std::sync::{Arc, Mutex};

pub use context::Context;
pub(crate) use retirement::Retirement;
use ringleader_shm::frame::{Frame, Header, Payload};
use ringleader_shm::lock;

use crate::node::{Outcome, Peer, Work, cannot};
use crate::protocol::{flag, kind};
use crate::task::{Task, registry, state};
use crate::{Error, Result};

/// As much as a main thread usually has.
pub(crate) const STACK_BYTES: usize = 8 << 20;

pub(crate) struct Executor {
    peer: Arc<Peer>,
    retirement: Retirement,
    /// Held by the one thread that waits on the ring.
    turn: Mutex<()>,
}

impl Executor {
    pub fn new(peer: Arc<Peer>, retirement: Retirement) -> Self {
        Self { peer, retirement, turn: Mutex::new(()) }
    }

    /// Runs jobs on this thread and as many more as the rules ask for, until the peer says stop.
    /// Each thread first gets `init_jobs` jobs of its own.
    pub fn serve(&self, init_jobs: usize) {
        panics::install_hook();
        let mut first_jobs: Vec<Vec<_>> = (0..self.peer.node.rules.threads)
            .map(|thread| (0..init_jobs).map(|_| self.peer.next_work(thread)).collect())
            .collect();
        std::thread::scope(|scope| {
            while let Some(first) = first_jobs.pop() {
                let thread = first_jobs.len();
                if thread == 0 {
                    self.work(thread, first);
                    continue;
                }
                let builder = std::thread::Builder::new().stack_size(STACK_BYTES);
                let started = builder.spawn_scoped(scope, move || self.work(thread, first));
                if let Err(cause) = started {
                    // The scope would wait for ever for the threads that did start.
                    self.peer.kill(cannot("start a thread", cause));
                }
            }
        });
        self.peer.wait_until_sent();
    }

    fn work(&self, thread: usize, first_jobs: Vec<Work>) {
        let _station = context::enter(&self.peer, thread);
        let mut last_task = None;
        for work in first_jobs {
            if let Work::Job(frame) = work {
                let header = frame.header;
                self.peer.answer_only(thread, &header, self.run(frame, &mut last_task));
            }
        }
        let mut next = None;
        while let Work::Job(frame) = next.take().unwrap_or_else(|| self.wait(thread)) {
            let header = frame.header;
            let outcome = self.run(frame, &mut last_task);
            if header.flags & flag::SETUP == 0 && self.retirement.is_due_after_job() {
                self.peer.announce_retirement();
            }
            next = self.peer.answer(thread, &header, outcome);
        }
        state::clear();
    }

    #[inline]
    fn wait(&self, thread: usize) -> Work {
        let _turn = (self.peer.node.rules.threads > 1).then(|| lock(&self.turn));
        self.peer.next_work(thread)
    }

    /// The arguments are released before this returns, so the caller can reuse them warm.
    #[inline]
    fn run(
        &self,
        Frame { header, payload }: Frame,
        last_task: &mut Option<&'static Task>,
    ) -> Outcome {
        let task = match *last_task {
            Some(task) if task.id() == header.task => task,
            _ => last_task.insert(find(header.task)?),
        };
        let mut payload =
            payload.map_err(|it| Error::from(it).during("cannot read its arguments"))?;
        if header.flags & flag::REPORTED != 0 {
            let started = Header { kind: kind::STARTED, call: header.call, ..Header::default() };
            self.peer.notify(&started, &Payload::default())?;
        }
        let _job = context::begin(&header);
        panics::catch(|| (task.run)(&mut payload))
    }
}

fn find(id: u64) -> Result<&'static Task> {
    let task = registry::all().get(&id).copied();
    task.ok_or_else(|| Error::invalid("the worker's program has no such task"))
}
