//! Runs a task's future to its end on the thread's stack, where a job cannot give that up: as a stage,
//! as a source, and to prepare a worker.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use ringleader_shm::lock;

use super::node::{Node, calling_peer};
use super::wait::Condition;
use crate::base::{Error, Result};
use crate::connection::Connection;
use crate::protocol::admission::Awaited;
use crate::task::current::check_cancellation;
use crate::task::glue::exit_if_forked;

#[derive(Default)]
struct Woken {
    /// It changes under the lock.
    is_set: AtomicBool,
    waiter: Mutex<Option<Waker>>,
}

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        let mut waiter = lock(&self.waiter);
        self.is_set.store(true, Relaxed);
        let waker = waiter.take();
        drop(waiter);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Condition for &Woken {
    type Output = ();

    fn connections(&self) -> &[Arc<Connection>] {
        &[]
    }

    fn poll(&mut self, _: &Node, waker: Option<&Waker>) -> Option<()> {
        let mut waiter = lock(&self.waiter);
        *waiter = waker.cloned();
        self.is_set.swap(false, Relaxed).then_some(())
    }

    fn has_changed(&self, _: &Node) -> bool {
        self.is_set.load(Relaxed)
    }

    /// Nobody can tell what a future waits for.
    fn awaited(&self) -> Awaited {
        Awaited::References { results: <_>::default(), is_open: true }
    }
}

/// The future is dropped if the job is told to stop.
pub fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let (mut future, woken) = (std::pin::pin!(future), Arc::<Woken>::default());
    let waker = Waker::from(woken.clone());
    loop {
        let poll = || future.as_mut().poll(&mut Context::from_waker(&waker));
        if let Poll::Ready(output) = exit_if_forked(poll, |it| matches!(it, Poll::Ready(Err(_)))) {
            return output;
        }
        check_cancellation()?;
        let caller = calling_peer().ok_or_else(|| Error::invalid("it runs only in a job"))?;
        caller.node.wait_for(&*woken)?;
    }
}
