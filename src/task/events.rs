//! Carries what running jobs report to whoever watches them.

use std::collections::VecDeque;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;

use super::current::{CurrentJob, check_cancellation};
use crate::base::{Error, Result, WorkerId, hash};
use crate::codec;
use crate::codec::parameters::Travels;

/// How many unread events a channel keeps by default.
const CAPACITY: usize = 1 << 16;
/// How often a task that waits for an event looks whether it has been cancelled.
const CANCELLATION_CHECK: Duration = Duration::from_millis(10);

/// Something that a watched job did.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event<E> {
    /// An attempt at a job began.
    #[non_exhaustive]
    Started {
        /// The number given to [`Job::report_to`](crate::Job::report_to).
        job: u64,
        /// Where it runs.
        worker: WorkerId,
    },
    /// The task called [`Context::emit`](crate::Context::emit).
    #[non_exhaustive]
    Emitted {
        /// The number given to [`Job::report_to`](crate::Job::report_to).
        job: u64,
        /// Where it runs.
        worker: WorkerId,
        /// What it emitted.
        value: E,
    },
    /// This many events were dropped here, because too many were unread.
    Missed(u64),
}

/// An event's type, by name, and its encoded value.
pub(crate) type Emission = (u64, Payload);

pub(crate) fn type_tag<E>() -> u64 {
    hash::of(std::any::type_name::<E>().as_bytes())
}

struct Channel {
    queue: Mutex<Queue>,
    changed: Condvar,
}

struct Queue {
    events: VecDeque<Event<Emission>>,
    /// Zero once the receiver is gone.
    capacity: usize,
    missed: u64,
    is_finished: bool,
    waker: Option<Waker>,
}

impl Queue {
    fn is_ready(&self) -> bool {
        self.is_finished || !self.events.is_empty()
    }

    fn pop(&mut self) -> Option<Event<Emission>> {
        match std::mem::take(&mut self.missed) {
            0 => self.events.pop_front(),
            missed => Some(Event::Missed(missed)),
        }
    }
}

/// Ends the channel when the last sender and the last job let go of it.
struct Senders(Arc<Channel>);

impl Drop for Senders {
    fn drop(&mut self) {
        let mut queue = lock(&self.0.queue);
        queue.is_finished = true;
        let waker = queue.waker.take();
        drop(queue);
        self.0.changed.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }
}

/// One job's way into a channel.
#[derive(Clone)]
pub(crate) struct Reporter {
    senders: Arc<Senders>,
    job: u64,
}

impl Reporter {
    /// Queues a start, or an emission. It never blocks; the caller wakes what it returns.
    pub(crate) fn report(&self, worker: WorkerId, emission: Option<Emission>) -> Option<Waker> {
        let job = self.job;
        let mut queue = lock(&self.senders.0.queue);
        queue.events.push_back(match emission {
            None => Event::Started { job, worker },
            Some(value) => Event::Emitted { job, worker, value },
        });
        if queue.events.len() > queue.capacity {
            queue.events.pop_front();
            queue.missed += 1;
        }
        self.senders.0.changed.notify_one();
        queue.waker.take()
    }
}

/// What jobs report to, through [`Job::report_to`](crate::Job::report_to).
pub struct EventSender<E> {
    senders: Arc<Senders>,
    event: PhantomData<fn(E)>,
}

impl<E> EventSender<E> {
    pub(crate) fn reporter(&self, job: u64) -> Reporter {
        Reporter { senders: self.senders.clone(), job }
    }
}

impl<E> Clone for EventSender<E> {
    fn clone(&self) -> Self {
        Self { senders: self.senders.clone(), event: PhantomData }
    }
}

/// The events of some jobs, as an iterator that ends when the jobs have ended and no
/// [`EventSender`] is left.
///
/// A job's events arrive in order, and all are here before its result is ready. No job waits for
/// the reader: past the capacity, the oldest events give way to [`Event::Missed`].
/// An event that is not an `E` is an error in its place.
pub struct Events<E> {
    channel: Arc<Channel>,
    event: PhantomData<fn() -> E>,
}

impl<E: Travels> Events<E> {
    /// A channel for any number of jobs, which keeps 65,536 unread events.
    pub fn channel() -> (EventSender<E>, Self) {
        Self::with_capacity(CAPACITY)
    }

    /// A channel that keeps `capacity` unread events, and at least one.
    pub fn with_capacity(capacity: usize) -> (EventSender<E>, Self) {
        let (events, capacity) = (VecDeque::new(), capacity.max(1));
        let queue = Queue { events, capacity, missed: 0, is_finished: false, waker: None };
        let channel = Arc::new(Channel { queue: Mutex::new(queue), changed: Condvar::new() });
        let sender =
            EventSender { senders: Arc::new(Senders(channel.clone())), event: PhantomData };
        (sender, Self { channel, event: PhantomData })
    }

    /// The next event, if one comes within `timeout`. A zero timeout only looks.
    ///
    /// In a job that is cancelled, a wait ends with `Cancelled`, and so do the events.
    pub fn next_timeout(&mut self, timeout: Duration) -> Option<Result<Event<E>>> {
        let (began, is_in_job) = (Instant::now(), CurrentJob::get().is_some());
        let mut queue = lock(&self.channel.queue);
        while let Some(left) = timeout.checked_sub(began.elapsed()).filter(|_| !queue.is_ready()) {
            if let Err(error) = check_cancellation() {
                queue.is_finished = true;
                return Some(Err(error));
            }
            let pause = if is_in_job { left.min(CANCELLATION_CHECK) } else { left };
            let waited = self.channel.changed.wait_timeout(queue, pause);
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        let event = queue.pop();
        drop(queue);
        event.map(decode)
    }

    /// The same events, for async code.
    pub fn into_stream(self) -> impl futures_core::Stream<Item = Result<Event<E>>> + Send + Unpin {
        EventStream(self)
    }
}

fn decode<E: Travels>(event: Event<Emission>) -> Result<Event<E>> {
    Ok(match event {
        Event::Missed(count) => Event::Missed(count),
        Event::Started { job, worker } => Event::Started { job, worker },
        Event::Emitted { job, worker, value: (tag, mut payload) } => {
            let name = std::any::type_name::<E>();
            let value = match tag == type_tag::<E>() {
                true => codec::decode_owned(&mut payload),
                false => Err(Error::invalid("the task emitted another type")),
            };
            let explain = |error: Error| error.during(&format!("cannot read an event as `{name}`"));
            Event::Emitted {
                job,
                worker,
                value: value.map_err(|it| explain(it).on_worker(worker))?,
            }
        }
    })
}

impl<E: Travels> Iterator for Events<E> {
    type Item = Result<Event<E>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_timeout(Duration::MAX)
    }
}

impl<E> Drop for Events<E> {
    fn drop(&mut self) {
        let mut queue = lock(&self.channel.queue);
        queue.capacity = 0;
        queue.events = VecDeque::new();
    }
}

struct EventStream<E>(Events<E>);

impl<E: Travels> futures_core::Stream for EventStream<E> {
    type Item = Result<Event<E>>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut queue = lock(&self.0.channel.queue);
        if !queue.is_ready() {
            queue.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        let event = queue.pop();
        drop(queue);
        Poll::Ready(event.map(decode))
    }
}

impl<E> fmt::Debug for Events<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").finish_non_exhaustive()
    }
}

impl<E> fmt::Debug for EventSender<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventSender").finish_non_exhaustive()
    }
}
