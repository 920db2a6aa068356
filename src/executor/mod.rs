//! Runs the jobs that a peer sends.

mod context;
mod panics;
mod retirement;

use std::sync::{Arc, Mutex};

pub use context::Context;
pub(crate) use retirement::Retirement;
use ringleader_shm::frame::{Frame, Header, Payload};
use ringleader_shm::lock;

use crate::node::{Peer, Work, cannot};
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
            .map(|thread| (0..init_jobs).filter_map(|_| self.take_job(thread)).collect())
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

    fn take_job(&self, thread: usize) -> Option<Frame> {
        let mut job = Frame::default();
        (self.peer.next_work(thread, &mut job) == Work::Job && self.peer.put_aside(thread))
            .then_some(job)
    }

    fn work(&self, thread: usize, first_jobs: Vec<Frame>) {
        let _station = context::enter(&self.peer, thread);
        ringleader_shm::wait::allow_moves();
        let (mut last_task, mut reply) = (None, Payload::default());
        for mut job in first_jobs {
            self.peer.note_start(thread, &job.header);
            let outcome = self.run(&mut job, &mut reply, &mut last_task);
            self.peer.answer_only(thread, &job, outcome);
        }
        let (mut job, mut next) = (Frame::default(), None);
        while next.unwrap_or_else(|| self.wait(thread, &mut job)) == Work::Job {
            let outcome = self.run(&mut job, &mut reply, &mut last_task);
            if job.header.flags & flag::SETUP == 0 && self.retirement.is_due_after_job() {
                self.peer.announce_retirement();
            }
            next = self.peer.answer(thread, &mut job, outcome);
        }
        state::clear();
    }

    #[inline]
    fn wait(&self, thread: usize, job: &mut Frame) -> Work {
        if job.header.flags & flag::STREAMED != 0 {
            // Polling right behind the caller would take each line from it while it writes there.
            ringleader_shm::wait::lag_behind();
        }
        let _turn = (self.peer.node.rules.threads > 1).then(|| lock(&self.turn));
        self.peer.next_work(thread, job)
    }

    #[inline(always)]
    fn run<'a>(
        &self,
        job: &mut Frame,
        reply: &'a mut Payload,
        last_task: &mut Option<&'static Task>,
    ) -> Result<&'a mut Payload> {
        let outcome = panics::catch(|| {
            let task = match *last_task {
                Some(task) if task.id() == job.header.task => task,
                _ => last_task.insert(find(job.header.task)?),
            };
            if job.header.flags & flag::REPORTED != 0 {
                let started =
                    Header { kind: kind::STARTED, call: job.header.call, ..Header::default() };
                self.peer.notify(&started, &Payload::default())?;
            }
            let _current = context::begin(&job.header);
            (task.run)(&mut job.payload, reply)
        });
        // Before the reply, so that the caller can reuse the arguments' memory while it is warm.
        job.payload.clear();
        if outcome.is_err() || job.header.flags & flag::UNWANTED != 0 {
            reply.clear();
        }
        outcome.map(|()| reply)
    }
}

fn find(id: u64) -> Result<&'static Task> {
    let task = registry::all().get(&id).copied();
    task.ok_or_else(|| Error::invalid("the worker's program has no such task"))
}
