//! Carries the items of streaming jobs, and what their readers have read.

use std::task::Waker;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::link::Lane;

use super::state::Locked;
use crate::base::Result;
use crate::protocol::call::CallEvent;
use crate::protocol::completions::CallId;
use crate::protocol::{failure, flag, kind};
use crate::task::items::{WINDOW, weight_of};

impl Locked<'_> {
    /// Sends an item of the peer's job, or the error in its place. Returns whether another may follow.
    pub fn yield_item(&mut self, call: u64, item: Result<&Payload>) -> bool {
        let mut send = |flags, payload: &Payload| {
            let weight = weight_of(payload);
            let header = Header { kind: kind::YIELDED, flags, depth: 0, call, task: weight };
            self.send(&header, payload, Urgency::Prompt).map(|()| weight)
        };
        let sent = item.and_then(|it| send(0, it).map_err(|it| it.during("cannot send an item")));
        let sent = sent.or_else(|error| failure::send(&error, |why| send(flag::FAILED, &why)));
        let (unread, _) = self.jobs.streams.entry(call).or_default();
        *unread += sent.unwrap_or(0);
        *unread < WINDOW
    }

    /// Whether the job may yield another. If not, `waker` is woken when the peer has read some.
    pub fn may_yield(&mut self, call: u64, waker: &Waker) -> bool {
        let full = self.jobs.streams.get_mut(&call).filter(|it| it.0 >= WINDOW);
        full.map(|it| it.1 = Some(waker.clone())).is_none()
    }

    pub fn end_stream(&mut self, call: u64) {
        self.jobs.streams.remove(&call);
    }

    pub(super) fn on_read(&mut self, header: &Header) {
        let waker = self.jobs.streams.get_mut(&header.call).and_then(|(unread, waker)| {
            *unread = unread.saturating_sub(header.task);
            waker.take()
        });
        self.calls.events.extend(waker.map(CallEvent::Wake));
    }

    pub(super) fn on_yielded(&mut self, header: &Header, payload: &mut Payload) {
        let (worker, Some(call)) = (self.connection.id, self.calls.get(CallId(header.call))) else {
            return payload.clear();
        };
        let item = match header.flags & flag::FAILED {
            0 => Ok(std::mem::take(payload)),
            _ => Err(failure::decode(payload).in_task(call.job.task.name()).on_worker(worker)),
        };
        let queue = call.job.options.rare.as_ref().and_then(|it| it.items.as_ref());
        let waker = queue.and_then(|queue| queue.push((item, header.task)));
        self.calls.events.extend(waker.map(CallEvent::Wake));
    }

    /// Tells the peer that items of this weight have been read.
    pub fn report_read(&mut self, call: CallId, weight: u64) {
        let header = Header { kind: kind::READ, call: call.0, task: weight, ..Header::default() };
        self.signal(Lane::Control, header, Urgency::Urgent);
    }
}
