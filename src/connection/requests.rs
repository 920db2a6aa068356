//! This process's requests to the peer's objects, from their sending until their responses are taken.

use std::task::Waker;

use ringleader_shm::frame::{Header, Payload};

use super::state::{Event, Locked, RequestState};
use crate::base::{Error, ErrorKind, Result};
use crate::protocol::call::CallEvent;
use crate::protocol::message::Response;
use crate::protocol::{ObjectId, code, failure};

/// What was kept by a process is lost with it, however it ended.
pub(super) fn lost_with(owner: Error) -> Error {
    match owner.kind() {
        ErrorKind::Closed if owner.ended_worker() => owner.with_kind(ErrorKind::WorkerDied),
        _ => owner,
    }
}

impl Locked<'_> {
    /// Readies for the response to a request that is about to be sent.
    pub fn expect_response(&mut self, number: u64) -> Result<()> {
        self.end().map_or(Ok(()), |error| Err(lost_with(error)))?;
        self.requests.insert(number, RequestState::Waiting(None));
        Ok(())
    }

    pub fn on_response(&mut self, header: &Header, payload: &mut Payload) {
        let response = match header.flags {
            code::FAILED => Err(failure::decode(payload)),
            code => Ok(Response { code, value: header.task, payload: std::mem::take(payload) }),
        };
        self.fill(header.call, response);
    }

    fn fill(&mut self, number: u64, response: Result<Response>) {
        self.count_change();
        let Some(state) = self.requests.get_mut(&number) else { return };
        match state {
            RequestState::Waiting(waker) => {
                let waker = waker.take();
                *state = RequestState::Answered(response);
                self.calls.events.extend(waker.map(CallEvent::Wake));
            }
            &mut RequestState::Retracted(channel) => {
                self.requests.remove(&number);
                self.retracted_requests -= 1;
                self.events.push(Event::PutBack(channel, response));
            }
            RequestState::Answered(_) => {}
        }
    }

    pub(super) fn fail_requests(&mut self, error: &Error) {
        for number in self.requests.keys().copied().collect::<Vec<_>>() {
            self.fill(number, Err(lost_with(error.clone())));
        }
    }

    /// The response, if it has come. Otherwise `waker` replaces the one that its coming will wake.
    pub fn take_response(
        &mut self,
        number: u64,
        waker: &mut Option<Waker>,
    ) -> Option<Result<Response>> {
        if let RequestState::Waiting(registered) = self.requests.get_mut(&number)? {
            if waker.is_some() {
                std::mem::swap(registered, waker);
            }
            return None;
        }
        match self.requests.remove(&number)? {
            RequestState::Answered(response) => Some(response),
            _ => None,
        }
    }

    /// Nobody waits for the response any more. With a `channel`, it becomes an [`Event::PutBack`].
    /// The result must be dropped once the lock is released.
    pub fn forget_request(&mut self, number: u64, channel: Option<ObjectId>) -> impl Sized + use<> {
        match (self.requests.remove(&number), channel) {
            (Some(RequestState::Answered(response)), Some(channel)) => {
                self.events.push(Event::PutBack(channel, response));
                None
            }
            (waiting @ Some(_), Some(channel)) => {
                self.requests.insert(number, RequestState::Retracted(channel));
                self.retracted_requests += 1;
                waiting
            }
            (state, _) => state,
        }
    }
}
