//! What every form of `map` shares: how far to read ahead, and in which order to yield.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use ringleader_shm::frame::{Attachment, Payload};
use slab::Slab;

use crate::handle::Finished;
use crate::node::AsyncWait;
use crate::scheduler::{
    Address, Appetite, Delivery, Dispatcher, JobKey, MAX_WINDOW, Mail, MailboxId,
};
use crate::task::{Decode, Task};
use crate::{Error, Job, Result};

/// Past this many bytes of results that wait to be yielded, only enough jobs are read to keep each
/// worker busy.
const HELD_BYTES: usize = 64 << 20;

/// What [`Pool::map`](crate::Pool::map) takes: a [`Job`], or a `Result` of one.
pub trait IntoJob<'a>: sealed::Sealed {
    /// The job's result.
    type Output;

    #[doc(hidden)]
    fn into_job(self) -> Result<Job<'a, Self::Output>>;
}

mod sealed {
    pub trait Sealed {}
    impl<T> Sealed for crate::Job<'_, T> {}
    impl<T> Sealed for crate::Result<crate::Job<'_, T>> {}
}

impl<'a, T> IntoJob<'a> for Job<'a, T> {
    type Output = T;

    #[inline]
    fn into_job(self) -> Result<Self> {
        Ok(self)
    }
}

impl<'a, T> IntoJob<'a> for Result<Job<'a, T>> {
    type Output = T;

    #[inline]
    fn into_job(self) -> Self {
        self
    }
}

enum Stage<T> {
    Running(JobKey, &'static Task, Decode<T>),
    Done(Finished, Decode<T>),
    Refused(Error),
}

pub(super) struct Feed<T> {
    pool: Arc<Dispatcher>,
    mailbox: MailboxId,
    is_ordered: bool,
    pub limit: Option<usize>,
    /// The jobs that have been read and not yielded, each with its place in the source.
    slots: Slab<(usize, Stage<T>)>,
    /// Slots in the order of yielding. An unordered feed adds them as they finish.
    order: VecDeque<usize>,
    read: usize,
    running: usize,
    held_bytes: usize,
    appetite: Appetite,
    /// How many more results may be yielded before the workers are looked at.
    yields_until_look: usize,
    arrivals: Vec<Delivery>,
    polling: AsyncWait,
}

impl<T> Feed<T> {
    pub fn new(pool: &Arc<Dispatcher>, is_ordered: bool) -> Self {
        Self {
            pool: pool.clone(),
            mailbox: pool.open_mailbox(),
            is_ordered,
            limit: None,
            slots: Slab::new(),
            order: VecDeque::new(),
            read: 0,
            running: 0,
            held_bytes: 0,
            appetite: Appetite { room: 0, workers: 0 },
            yields_until_look: 0,
            arrivals: Vec::new(),
            polling: AsyncWait::default(),
        }
    }

    /// How many jobs have been read and not yielded.
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    /// Whether another job should be read from the source.
    #[inline]
    pub fn is_hungry(&self) -> bool {
        let workers = self.appetite.workers.max(1);
        let ahead = self.slots.len();
        ahead < self.limit.unwrap_or(4 * MAX_WINDOW * workers)
            && (self.held_bytes < HELD_BYTES || ahead < 2 * workers)
            // Other callers may keep the pool full for ever.
            && (self.appetite.room > 0 || self.running < workers)
    }

    #[inline]
    pub fn push(&mut self, mut job: Result<Job<'_, T>>) {
        let slot = self.slots.vacant_key();
        let stage = job.as_mut().map_err(|error| error.clone()).and_then(|job| {
            let (task, decode) = (job.task(), job.decoder());
            self.pool.node.check_open().map_err(|error| error.in_task(task.name()))?;
            let address = Address::Mailbox(self.mailbox, slot);
            let mut request = job.blank_request();
            job.write(&mut request)?;
            let (key, room) = self.pool.accept(request, address);
            self.appetite.room = room;
            self.running += 1;
            Ok(Stage::Running(key, task, decode))
        });
        if self.is_ordered || stage.is_err() {
            self.order.push_back(slot);
        }
        self.slots.insert((self.read, stage.unwrap_or_else(Stage::Refused)));
        self.read += 1;
    }

    /// Takes in what has finished, now and then, so that workers are fed while results are yielded.
    #[inline]
    pub fn look_if_due(&mut self) {
        if let Err(error) = self.pool.node.check_process() {
            self.fail_running(&error);
        } else if self.yields_until_look == 0 {
            let appetite = Mail::new(&self.pool, self.mailbox, &mut self.arrivals).collect();
            self.sort_arrivals(appetite);
        }
    }

    #[cold]
    fn fail_running(&mut self, error: &Error) {
        for (slot, (_, stage)) in &mut self.slots {
            if let Stage::Running(..) = stage {
                *stage = Stage::Refused(error.clone());
                self.order.extend((!self.is_ordered).then_some(slot));
            }
        }
        self.running = 0;
    }

    /// The next result, if it is here.
    #[inline]
    pub fn pop(&mut self) -> Option<(usize, Result<T>)> {
        let is_done = |&slot: &usize| !matches!(self.slots[slot].1, Stage::Running(..));
        self.order.front().filter(|slot| is_done(slot))?;
        let (index, stage) = self.slots.remove(self.order.pop_front()?);
        self.yields_until_look = self.yields_until_look.saturating_sub(1);
        match stage {
            Stage::Done(finished, decode) => {
                self.held_bytes -= finished.outcome.as_ref().map_or(0, size_of_payload);
                Some((index, finished.decode(decode)))
            }
            Stage::Refused(error) => Some((index, Err(error))),
            Stage::Running(..) => None,
        }
    }

    /// Blocks until some job has finished. One must be running.
    pub fn wait(&mut self) {
        let appetite =
            self.pool.node.wait_for(Mail::new(&self.pool, self.mailbox, &mut self.arrivals));
        self.sort_arrivals(appetite);
    }

    pub fn poll_wait(&mut self, context: &Context<'_>) -> Poll<()> {
        let mail = &mut Mail::new(&self.pool, self.mailbox, &mut self.arrivals);
        self.polling.poll(&self.pool.node, mail, context).map(|it| self.sort_arrivals(it))
    }

    fn sort_arrivals(&mut self, appetite: Appetite) {
        self.appetite = appetite;
        self.yields_until_look = 1 + self.running / 4;
        self.running -= self.arrivals.len();
        for Delivery { number: slot, worker, outcome } in self.arrivals.drain(..) {
            let stage = &mut self.slots[slot].1;
            let Stage::Running(_, task, decode) = *stage else { continue };
            self.held_bytes += outcome.as_ref().map_or(0, size_of_payload);
            *stage = Stage::Done(Finished { task, worker, outcome }, decode);
            if !self.is_ordered {
                self.order.push_back(slot);
            }
        }
    }
}

#[inline]
fn size_of_payload(payload: &Payload) -> usize {
    let attached = payload.attachments().iter().map(|attachment| match attachment {
        Attachment::Shared(bytes) => bytes.len(),
        Attachment::Exclusive(bytes) => bytes.len(),
        _ => 0,
    });
    payload.body().len() + attached.sum::<usize>()
}

impl<T> Drop for Feed<T> {
    fn drop(&mut self) {
        if self.pool.node.is_inherited() {
            return;
        }
        let mut unwanted: Vec<_> = (self.slots.iter())
            .filter_map(|(_, (_, stage))| match stage {
                Stage::Running(key, ..) => Some(*key),
                _ => None,
            })
            .collect();
        // Newest first, which is where a worker looks for them.
        unwanted.sort_unstable_by(|a, b| b.cmp(a));
        self.pool.close_mailbox(self.mailbox, unwanted.into_iter());
    }
}
