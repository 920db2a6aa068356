//! The items that have gone in, and their results until the user takes them.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::stage::{Content, Envelope, Few, Position, Reorder};
use crate::base::Error;
use crate::base::latency::Timings;
use crate::protocol::completions::Outcome;
use crate::protocol::failure;

enum Output {
    Result(u64, Outcome),
    /// All results of one item are before this.
    End,
}

pub(super) struct Sink {
    order: Reorder<Envelope>,
    /// When each item whose results are not all here was sent.
    open: BTreeMap<u64, Instant>,
    /// How many parts of something have come, while some are missing.
    parts_in: BTreeMap<Position, u64>,
    outputs: VecDeque<Output>,
    /// The items that are open, or whose results have not all been taken.
    in_flight: usize,
    next_item: u64,
    pub timings: Timings,
}

impl Sink {
    pub fn new(is_ordered: bool) -> Self {
        Self {
            order: Reorder::new(is_ordered.then(Position::default)),
            open: BTreeMap::new(),
            parts_in: BTreeMap::new(),
            outputs: VecDeque::new(),
            in_flight: 0,
            next_item: 0,
            timings: Timings::default(),
        }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub fn expects_more(&self) -> bool {
        !self.open.is_empty()
    }

    /// Gives a new item its position.
    pub fn expect(&mut self, sent: Instant) -> Position {
        let item = self.next_item;
        self.open.insert(item, sent);
        (self.next_item, self.in_flight) = (item + 1, self.in_flight + 1);
        Position { item, parts: Vec::new() }
    }

    pub fn push(&mut self, envelope: Envelope) {
        let mut due = Few::new();
        self.order.push(envelope.position.clone(), envelope, |envelope| due.push(envelope));
        due.into_iter().for_each(|envelope| self.release(envelope));
    }

    fn release(&mut self, Envelope { mut position, content, mut payload, .. }: Envelope) {
        match content {
            Content::Nothing => {}
            Content::Value => self.outputs.push_back(Output::Result(position.item, Ok(payload))),
            Content::Error => self
                .outputs
                .push_back(Output::Result(position.item, Err(failure::decode(&mut payload)))),
        }
        while let Some(part) = position.parts.pop() {
            let count = self.parts_in.remove(&position).unwrap_or(0) + 1;
            if count < part.count {
                self.parts_in.insert(position, count);
                return;
            }
        }
        if let Some(sent) = self.open.remove(&position.item) {
            self.timings.record(sent.elapsed());
            self.outputs.push_back(Output::End);
            self.skip_ends();
        }
    }

    fn skip_ends(&mut self) {
        while let Some(Output::End) = self.outputs.front() {
            self.outputs.pop_front();
            self.in_flight -= 1;
        }
    }

    /// The next result, with the number of its item.
    pub fn pop(&mut self) -> Option<(u64, Outcome)> {
        let Output::Result(item, outcome) = self.outputs.pop_front()? else { return None };
        self.skip_ends();
        Some((item, outcome))
    }

    /// Gives each open item the results that it has, and `error` for those that it lacks.
    pub fn abort(&mut self, error: &Error) {
        let mut early = self.order.drain().peekable();
        while let Some((&item, _)) = self.open.first_key_value() {
            while let Some(envelope) = early.next_if(|envelope| envelope.position.item <= item) {
                self.release(envelope);
            }
            if self.open.remove(&item).is_some() {
                self.outputs.extend([Output::Result(item, Err(error.clone())), Output::End]);
            }
        }
    }
}
