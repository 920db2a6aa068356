//! Puts what arrives in any order into the order of positions.

use std::collections::BTreeMap;

use super::Position;

pub(crate) struct Reorder<T> {
    /// `None` if the order does not matter.
    next: Option<Position>,
    early: BTreeMap<Position, T>,
}

impl<T> Reorder<T> {
    pub fn new(first: Option<Position>) -> Self {
        Self { next: first, early: BTreeMap::new() }
    }

    /// Whether what is at `position` would be released at once.
    pub fn is_due(&self, position: &Position) -> bool {
        self.next.as_ref().is_none_or(|next| position.begins(next))
    }

    /// Gives `release` all that is due now.
    pub fn push(&mut self, position: Position, value: T, mut release: impl FnMut(T)) {
        let Some(next) = &mut self.next else { return release(value) };
        if !position.begins(next) {
            self.early.insert(position, value);
            return;
        }
        *next = position.successor();
        release(value);
        while let Some(first) = self.early.first_entry().filter(|first| first.key().begins(next)) {
            let (position, value) = first.remove_entry();
            *next = position.successor();
            release(value);
        }
    }

    /// What is still waiting, in order.
    pub fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::take(&mut self.early).into_values()
    }
}
