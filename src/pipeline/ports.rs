//! The vertices that live in the leader: inputs, outputs, and the queues of edges that drop.

use std::collections::VecDeque;

use ringleader_shm::frame::{Frame, Payload};
use smallvec::SmallVec;

use super::stage::assignment::{Incoming, Outgoing};
use super::stage::envelope::{Content, Envelope, Notes};
use super::stage::frames::EnvelopeId;
use super::stage::intake::Intake;
use super::stage::router::Router;
use super::window::{Stamp, Window};
use crate::base::slot_queue::{Reusable, SlotQueue};
use crate::base::{Error, Result};
use crate::protocol::failure;

/// The hashes of an item's keys, for the edges that route by one.
pub(super) type Keys = SmallVec<[u64; 2]>;

/// An item that has yet to go into the lanes.
pub(super) struct Waiting {
    pub payload: Payload,
    pub content: Content,
    pub keys: Keys,
    pub stamp: Stamp,
}

/// A result that the user has yet to receive.
#[derive(Default)]
pub(super) struct Arrival {
    pub payload: Payload,
    pub item: u64,
    pub epoch: u32,
    /// The pipeline that it was taken from had room for an item then.
    pub leaves_room: bool,
    is_error: bool,
    /// The lane that gets a credit when it is received.
    lane: Option<u16>,
    /// How many items then leave a pipeline's window.
    ended_items: u32,
}

impl Arrival {
    pub fn of_error(item: u64, epoch: u32, error: &Error) -> Self {
        Self {
            payload: failure::encode_short(error),
            item,
            epoch,
            is_error: true,
            ..Self::default()
        }
    }

    #[inline]
    pub fn value(&mut self) -> Result<&mut Payload> {
        if self.is_error { Err(failure::decode(&mut self.payload)) } else { Ok(&mut self.payload) }
    }
}

impl Reusable for Arrival {
    /// The rest is set whenever one is added.
    #[inline(always)]
    fn clear(&mut self) {
        self.payload.clear();
    }
}

pub(super) struct Port {
    pub intake: Intake,
    pub router: Router,
    pub waiting: VecDeque<Waiting>,
    arrivals: SlotQueue<Arrival>,
    /// How many items or results wait, if the oldest are dropped.
    keep: Option<usize>,
    pub dropped: u64,
    /// The items that have been sent to an input, or have come to an output.
    pub count: u64,
    /// An input takes no more.
    pub is_closed: bool,
    /// An output holds nobody back.
    is_unbounded: bool,
    /// Nobody can receive from an output.
    is_abandoned: bool,
    /// It holds back too many envelopes for an earlier one.
    pub is_congested: bool,
    /// It is among those that have something to do.
    pub is_listed: bool,
}

impl Port {
    pub fn new(incoming: Incoming, outgoing: Outgoing, keep: Option<usize>) -> Self {
        Self {
            intake: Intake::new(incoming),
            router: Router::new(outgoing),
            waiting: VecDeque::new(),
            arrivals: SlotQueue::default(),
            keep,
            dropped: 0,
            count: 0,
            is_closed: false,
            is_unbounded: keep.is_some(),
            is_abandoned: false,
            is_congested: false,
            is_listed: false,
        }
    }

    pub fn depth(&self) -> usize {
        self.waiting.len() + self.arrivals.len()
    }

    /// Drops the oldest of the items that wait, if they are too many.
    #[inline]
    pub fn trim(&mut self) {
        while self.keep.is_some_and(|keep| self.waiting.len() > keep) {
            self.waiting.pop_front();
            self.dropped += 1;
        }
    }

    /// For a queue: has the envelopes that have come wait for their next lanes.
    pub fn queue_envelopes(&mut self) {
        while let Some(envelope) = self.intake.ready.take_first() {
            let (Notes { epoch, key, .. }, Envelope { payload, content, .. }) =
                (envelope.notes(), envelope);
            self.router.epoch = self.router.epoch.max(epoch);
            if matches!(content, Content::Value | Content::Error) {
                self.waiting.push_back(Waiting {
                    payload,
                    content,
                    keys: [key][..].into(),
                    stamp: Stamp::default(),
                });
            }
        }
    }

    /// For an output: has them wait for the user.
    #[inline]
    pub fn collect_results(&mut self, mut window: Option<&mut Window>) {
        while !self.intake.ready.is_empty() {
            self.collect_first(window.as_deref_mut());
        }
    }

    /// For an output: has plain values wait for the user at once, from `first` on in one lane. False if
    /// they must take the longer way, through the intake.
    #[inline(always)]
    pub fn collect_plain(
        &mut self,
        first: EnvelopeId,
        frames: &mut [Frame],
        window: Option<&mut Window>,
    ) -> bool {
        let (epoch, ended_items) = (self.router.epoch, window.is_some().into());
        let is_next = self.intake.ready.is_empty() && self.intake.is_in_turn(first);
        let items = frames.iter().map(|it| it.header.call);
        if !is_next || self.is_unbounded || window.is_some_and(|it| !it.arrive_in_order(items)) {
            return false;
        }
        self.arrivals.extend_from(frames, |arrival, Frame { header, payload }| {
            arrival.payload.take_from(payload);
            (arrival.item, arrival.epoch, arrival.is_error) = (header.call, epoch, false);
            (arrival.lane, arrival.ended_items) = (Some(first.lane), ended_items);
        });
        self.intake.count_received(first.lane, frames.len());
        self.count += frames.len() as u64;
        true
    }

    #[inline(always)]
    fn collect_first(&mut self, mut window: Option<&mut Window>) {
        let envelope = &mut self.intake.ready[0];
        let is_result = matches!(envelope.content, Content::Value | Content::Error);
        let ends_item = window.as_mut().is_some_and(|it| it.arrive(&mut envelope.position));
        self.router.epoch = self.router.epoch.max(envelope.notes().epoch);
        self.count += u64::from(is_result);
        if is_result && !self.is_abandoned {
            let arrival = self.arrivals.push();
            arrival.payload.take_from(&mut envelope.payload);
            (arrival.item, arrival.epoch, arrival.ended_items) =
                (envelope.position.item, self.router.epoch, 0);
            arrival.is_error = envelope.content == Content::Error;
            let is_owed = !self.is_unbounded && !std::mem::replace(&mut envelope.is_credited, true);
            arrival.lane = is_owed.then_some(envelope.id.lane);
        }
        self.intake.finish(1);
        match (self.arrivals.get_mut(self.arrivals.len().wrapping_sub(1)), window) {
            (Some(latest), _) => latest.ended_items += u32::from(ends_item),
            (None, Some(window)) => window.in_flight -= usize::from(ends_item),
            (None, None) => {}
        }
        if self.keep.is_some_and(|keep| self.arrivals.len() > keep) {
            self.arrivals.drop_first();
            self.dropped += 1;
        }
    }

    /// Moves the next result to `into`, if there is one.
    #[inline(always)]
    pub fn pop(&mut self, window: Option<&mut Window>, into: &mut Arrival) -> bool {
        let Some(first) = self.arrivals.get_mut(0) else { return false };
        into.payload.take_from(&mut first.payload);
        (into.item, into.epoch, into.is_error) = (first.item, first.epoch, first.is_error);
        first.lane.inspect(|&lane| self.intake.credit(lane.into()));
        window.into_iter().for_each(|it| it.in_flight -= first.ended_items as usize);
        self.arrivals.drop_first();
        true
    }

    /// From now on an output takes all that comes. If it is `abandoned`, it keeps none of that.
    pub fn lift_bound(&mut self, is_abandoned: bool) {
        let lanes = self.arrivals.iter_mut().filter_map(|it| it.lane.take());
        lanes.for_each(|lane| self.intake.credit(lane.into()));
        self.is_unbounded = true;
        self.is_abandoned |= is_abandoned;
        if is_abandoned {
            self.arrivals = SlotQueue::default();
        }
    }

    /// Ends an output with `error`. In a pipeline, each open item gets the results that it has, and
    /// for those that it lacks the error that `own_error` knows, or else this one.
    pub fn abort(
        &mut self,
        error: &Error,
        window: Option<&mut Window>,
        own_error: impl Fn(u64) -> Option<Error>,
    ) {
        let mut held = self.intake.take_held();
        let Some(window) = window else {
            held.into_iter().for_each(|envelope| *self.intake.ready.push() = envelope);
            self.collect_results(None);
            return self.add_error(0, error);
        };
        while let Some(item) = window.first_open() {
            while let Some(envelope) = held
                .front()
                .is_some_and(|it| it.position.item <= item)
                .then(|| held.pop_front())
                .flatten()
            {
                *self.intake.ready.push() = envelope;
                self.collect_first(Some(window));
            }
            if window.close(item).is_some() {
                self.add_error(item, own_error(item).as_ref().unwrap_or(error));
            }
        }
    }

    fn add_error(&mut self, item: u64, error: &Error) {
        *self.arrivals.push() = Arrival::of_error(item, self.router.epoch, error);
    }
}
