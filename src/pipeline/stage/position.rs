//! Where an item belongs in its stream, and how a stream is put back in order.

use std::collections::{BTreeMap, VecDeque};

use rkyv::{Archive, Deserialize, Serialize};

/// One of the `count` things that something has fanned out into. A count of zero stands for a
/// single one, of something that had no value.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize,
)]
pub(crate) struct Part {
    pub index: u64,
    pub count: u64,
}

/// Positions sort in the order of their stream, and have no gaps.
#[derive(
    Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize,
)]
pub(crate) struct Position {
    pub item: u64,
    /// One for each fan-out that has not been joined yet.
    pub parts: Vec<Part>,
}

impl Position {
    #[inline]
    pub fn of(item: u64) -> Self {
        Self { item, parts: Vec::new() }
    }

    /// Like `clone_from`, and quick where there are no parts.
    #[inline(always)]
    pub fn set(&mut self, other: &Self) {
        self.item = other.item;
        if !(self.parts.is_empty() && other.parts.is_empty()) {
            self.parts.clone_from(&other.parts);
        }
    }

    /// What it is a part of.
    pub fn parent(&self) -> Self {
        Self { item: self.item, parts: self.parts.split_last().map_or(&[][..], |it| it.1).to_vec() }
    }

    /// How many envelopes its parent has become.
    pub fn siblings(&self) -> u64 {
        self.parts.last().map_or(1, |part| part.count.max(1))
    }

    /// The next position, less the first parts of fan-outs whose counts are not known yet.
    pub fn successor(mut self) -> Self {
        while let Some(Part { index, count }) = self.parts.pop() {
            if index.saturating_add(1) < count {
                self.parts.push(Part { index: index + 1, count });
                return self;
            }
        }
        Self::of(self.item.wrapping_add(1))
    }

    /// Whether it is the very first position within `other`.
    pub fn begins(&self, other: &Self) -> bool {
        let rest = self.parts.strip_prefix(&other.parts[..]);
        self.item == other.item && rest.is_some_and(|it| it.iter().all(|part| part.index == 0))
    }
}

/// Puts what arrives in any order into the order of positions.
pub(crate) struct Reorder<T> {
    next: Position,
    early: BTreeMap<Position, T>,
}

impl<T> Reorder<T> {
    pub fn new(next: Position) -> Self {
        Self { next, early: BTreeMap::new() }
    }

    /// Whether it is the turn of `position`. If so, that turn is over.
    pub fn take_turn(&mut self, position: &Position) -> bool {
        let is_due = position.begins(&self.next);
        if is_due {
            self.next = position.clone().successor();
        }
        is_due
    }

    pub fn hold(&mut self, position: Position, value: T) {
        self.early.insert(position, value);
    }

    /// A value that was held, and whose turn has come.
    pub fn pop(&mut self) -> Option<T> {
        let first = self.early.first_entry().filter(|first| first.key().begins(&self.next))?;
        let (position, value) = first.remove_entry();
        self.next = position.successor();
        Some(value)
    }

    /// What is still held, in order.
    pub fn drain(&mut self) -> VecDeque<T> {
        std::mem::take(&mut self.early).into_values().collect()
    }
}
