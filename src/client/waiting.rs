//! Lets one function serve both threads and async code.

use std::task::{Context, Poll, Waker};

use super::pending::Pending;
use super::verbs::Target;
use crate::base::Result;
use crate::runtime::{Condition, Node};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Waiting {
    /// The thread blocks, so the future is ready at its first poll. Only such a wait in a task can
    /// tell which jobs it depends on.
    Blocking,
    Async,
}

impl Waiting {
    pub async fn until<C: Condition>(self, node: &Node, condition: C) -> Result<C::Output> {
        match self {
            Self::Blocking => node.wait_for(condition),
            Self::Async => Ok(node.wait_async(condition).await),
        }
    }

    pub async fn for_room(self, target: &impl Target) -> Result<()> {
        target.node().check_open()?;
        if target.seems_to_have_room() {
            Ok(())
        } else {
            self.until(target.node(), target.room()).await
        }
    }

    pub async fn for_result<T>(self, pending: Pending<T>) -> Result<T> {
        match self {
            Self::Blocking => pending.wait(),
            Self::Async => pending.await,
        }
    }
}

/// The output of a future whose waits are all [blocking](Waiting::Blocking).
#[inline]
pub(crate) fn blocking<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("a blocking wait does not return before it is met"),
    }
}
