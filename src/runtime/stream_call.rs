//! One attempt at a streaming job, as its reader sees it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;

use ringleader_shm::frame::Payload;

use super::call_handle::{CallHandle, Ended, Reply};
use super::node::Node;
use super::wait::Condition;
use crate::base::Result;
use crate::connection::Connection;
use crate::task::EncodedJob;
use crate::task::items::{Item, ItemQueue, WINDOW};

/// Dropping it tells the job to stop, and kills nobody.
pub(crate) struct StreamCall {
    call: CallHandle,
    arrivals: Arrivals,
    /// The weight of the items that have been read since the worker was last told.
    read: u64,
    value: Payload,
}

struct Arrivals {
    queue: Arc<ItemQueue>,
    items: VecDeque<Item>,
    /// It comes after the items.
    end: Option<Ended>,
}

pub(crate) enum Next {
    Item(Result<Payload>),
    End(Result<()>),
}

impl StreamCall {
    pub fn start(
        job: &mut EncodedJob,
        submit: impl FnOnce(&mut EncodedJob) -> Result<CallHandle>,
    ) -> Result<Self> {
        let queue = Arc::<ItemQueue>::default();
        job.options.rare.get_or_insert_default().items = Some(queue.clone());
        let arrivals = Arrivals { queue, items: VecDeque::new(), end: None };
        Ok(Self { call: submit(job)?, arrivals, read: 0, value: Payload::default() })
    }

    /// What has come next, if anything has.
    pub fn pop(&mut self) -> Option<Next> {
        if let Err(error) = self.call.node().check_process() {
            return Some(Next::End(Err(error)));
        }
        let Some((item, weight)) = self.arrivals.items.pop_front() else {
            return self.arrivals.end.clone().map(|end| Next::End(end.map(drop)));
        };
        self.read = self.read.saturating_add(weight);
        if self.read >= WINDOW / 2 {
            self.call.report_read(std::mem::take(&mut self.read));
        }
        Some(Next::Item(item))
    }

    /// What to wait for when nothing has.
    pub fn arrival(&mut self) -> (&Node, impl Condition<Output = ()> + Send) {
        let (node, reply) = Reply::new(&mut self.call, &mut self.value);
        (node, Arrival { reply, arrivals: &mut self.arrivals })
    }

    pub fn cancel(&self) {
        if !self.call.node().is_inherited() {
            self.call.cancel();
        }
    }
}

impl Drop for StreamCall {
    fn drop(&mut self) {
        self.call.give_up(true);
    }
}

struct Arrival<'a> {
    reply: Reply<'a>,
    arrivals: &'a mut Arrivals,
}

impl Condition for Arrival<'_> {
    type Output = ();

    fn connections(&self) -> &[Arc<Connection>] {
        self.reply.connections()
    }

    fn poll(&mut self, node: &Node, waker: Option<&Waker>) -> Option<()> {
        let Arrivals { queue, items, end } = &mut *self.arrivals;
        *end = end.take().or_else(|| self.reply.poll(node, waker));
        if end.is_some() || waker.is_some() || queue.has_items() {
            queue.take(items, waker);
        }
        (end.is_some() || !items.is_empty()).then_some(())
    }

    fn has_changed(&self, node: &Node) -> bool {
        self.reply.has_changed(node) || self.arrivals.queue.has_items()
    }
}
