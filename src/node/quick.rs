//! Short cuts for calls whose job and result are one cache line each. Any of them may decline, and
//! the general way in `outbound` is then taken.

use std::sync::atomic::Ordering::Relaxed;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::link::{Lane, Link};
use ringleader_shm::wait::{Vigil, note_waking_peer};

use super::Peer;
use super::calls::{CallId, Receiver};
use super::peer::State;
use crate::protocol::{flag, kind};
use crate::task::Request;

/// How far [`Peer::call_alone`] got.
pub(crate) enum Headway {
    NotSent,
    Sent(CallId),
    /// The result is in the request's payload.
    Answered,
}

impl Peer {
    /// Sends a small job with no options, if no other call is open. It keeps the lock for the
    /// microsecond or two in which a quick reply comes, and such a call is never written down.
    #[inline(always)]
    pub fn call_alone(&self, Request { task, payload, .. }: &mut Request) -> Headway {
        let (depth, task_id) = (self.node.depth(), task.id());
        let mut session = self.lock();
        let State { link: Some(link), refusal: None, is_first_call: false, calls, .. } =
            &mut *session.state
        else {
            return Headway::NotSent;
        };
        let call = calls.next_id();
        let header = Header { kind: kind::JOB, flags: 0, depth, call: call.0, task: task_id };
        let is_plain =
            calls.open_count() == 0 && (depth == 0 || self.node.check_depth(depth).is_ok());
        if !(is_plain && link.try_send_line(Lane::Jobs, &header, payload, Urgency::Prompt)) {
            return Headway::NotSent;
        }
        if link.has_due() {
            note_waking_peer();
        } else if self.watch_for_reply(link, call, payload) {
            calls.skip_id();
            session.state.has_answered = true;
            return Headway::Answered;
        }
        calls.insert(task, depth, Receiver::Caller(None), None);
        self.load.store(1, Relaxed);
        Headway::Sent(call)
    }

    /// Takes the result of the only open call, if it comes within a microsecond or two.
    #[inline(always)]
    fn watch_for_reply(&self, link: &mut Link, call: CallId, into: &mut Payload) -> bool {
        let mut vigil = Vigil::new(self.node.rules.wait_policy);
        let has_come = link.watch_for_answer(Lane::Express, &vigil, self.shares_cpu(), || false)
            && receive_reply(link, call, into);
        has_come.then(|| vigil.finish()).is_some()
    }

    /// Takes the result of a plain call, if that is small and is the next frame. With `may_watch`,
    /// the only open call's result is given a moment to come.
    pub fn take_next_reply(&self, call: CallId, may_watch: bool, into: &mut Payload) -> bool {
        let mut session = self.lock();
        let State { link: Some(link), calls, .. } = &mut *session.state else { return false };
        if calls.is_streaming() {
            link.read_ahead(Lane::Express);
        }
        let has_come = calls.taker(call).is_some()
            && match may_watch && calls.open_count() == 1 {
                true => self.watch_for_reply(link, call, into),
                false => receive_reply(link, call, into),
            };
        has_come.then(|| session.end_plain(call)).is_some()
    }

    /// Sends a small job with no options from outside a task, if the ring has room for it.
    pub fn try_submit(&self, Request { task, payload, options }: &Request) -> Option<CallId> {
        if options.is_some() || self.node.depth() > 0 {
            return None;
        }
        let task_id = task.id();
        let mut session = self.lock();
        let State { link: Some(link), refusal: None, is_first_call: false, calls, .. } =
            &mut *session.state
        else {
            return None;
        };
        let (call, flags) =
            (calls.next_id(), if calls.is_streaming() { flag::STREAMED } else { 0 });
        let header = Header { kind: kind::JOB, flags, depth: 0, call: call.0, task: task_id };
        if !link.try_send_line(Lane::Jobs, &header, payload, Urgency::Prompt) {
            return None;
        }
        calls.insert(task, 0, Receiver::Caller(None), None);
        self.load.store(calls.open_count(), Relaxed);
        Some(call)
    }
}

#[inline(always)]
fn receive_reply(link: &mut Link, call: CallId, into: &mut Payload) -> bool {
    let is_reply = |reply: &Header| reply.call == call.0 && reply.kind == kind::VALUE;
    link.receive_line(Lane::Express, is_reply, into).is_some()
}
