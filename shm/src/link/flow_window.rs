//! What a link to or from a bridge counts, so that flow control runs from end to end.
//!
//! A bridge takes frames out of its rings at once, but frees their lines only when the process on
//! the other host has read them. The sender also limits the bytes of the blocks in those frames,
//! which must be copied. So a frame that has to wait does so in its sender, where it can be revoked.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::lane::SendOptions;
use super::{Lane, wire};
use crate::doorbell::Urgency;
use crate::ring::Producer;

/// A frame with this many bytes in blocks has a weight, and its reading is reported at once.
pub const HEAVY: usize = 4 << 10;
/// No heavy frame enters a lane while the unread ones weigh this much.
const WINDOW: usize = 96 << 20;

pub struct FlowWindow {
    /// The position after each unread record that has a weight, and that weight.
    unread: VecDeque<(u64, usize)>,
    total: usize,
    /// Toward a bridge: this lane, and the one that had the latest record.
    turns: Option<(Lane, Arc<AtomicU8>)>,
}

impl FlowWindow {
    /// For the two lanes of a process. Weights are bytes.
    pub fn toward_bridge() -> [Self; 2] {
        let latest = Arc::new(AtomicU8::new(Lane::Jobs as u8));
        Lane::BOTH.map(|lane| Self { turns: Some((lane, latest.clone())), ..Self::of_bridge() })
    }

    /// A relayed frame weighs one.
    pub fn of_bridge() -> Self {
        Self { unread: VecDeque::new(), total: 0, turns: None }
    }

    pub fn is_of_bridge(&self) -> bool {
        self.turns.is_none()
    }

    /// Forgets the records before `freed`, and returns their weight.
    pub fn settle(&mut self, freed: u64) -> usize {
        let read = self.unread.partition_point(|record| record.0 <= freed);
        let weight = self.unread.drain(..read).map(|record| record.1).sum();
        self.total -= weight;
        weight
    }

    /// If the record is published, returns the urgency with which the peer is to be woken.
    pub fn try_push(
        &mut self,
        producer: &mut Producer,
        [first, second, third]: [&[u64]; 3],
        SendOptions { mut urgency, weight }: SendOptions,
    ) -> Option<Urgency> {
        if weight > 0 && !self.is_of_bridge() {
            self.settle(producer.freed());
            if self.total >= WINDOW {
                return None;
            }
        }
        let (&(mut head), rest) = first.split_first_chunk()?;
        if let Some((lane, latest)) = &self.turns {
            wire::mark_for_bridge(&mut head, urgency, latest.load(Relaxed) != *lane as u8);
            // A bridge passes everything on at once, and asks to be woken whenever it sleeps.
            urgency = Urgency::Prompt;
        }
        if !producer.try_push([&head, rest, second, third]) {
            return None;
        }
        self.turns.iter().for_each(|(lane, latest)| latest.store(*lane as u8, Relaxed));
        if weight > 0 {
            self.unread.push_back((producer.tail(), weight));
            self.total += weight;
        }
        Some(urgency)
    }
}
