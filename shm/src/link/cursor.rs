//! A count of the items that a receiver has taken from copies that were sent to it in advance.
//!
//! The owner of a channel keeps every item until the count has passed it. Both sides change the
//! count's word only by compare-and-swap, so the owner can close it at any time, and then knows
//! exactly which items are gone, even if the receiver is stopped or dead. The word publishes no
//! other memory, so all orderings are relaxed.

use std::sync::atomic::Ordering::Relaxed;

use crate::ring::LINE;
use crate::sync::{AtomicU64, Atomics};

/// How many cursors each side of a link can have open.
pub(super) const CURSORS: usize = LINE;

/// The low half of the word is the count, which wraps.
const COUNT: u64 = u32::MAX as u64;
const IS_OPEN: u64 = 1 << 32;
/// The owner waits for room, and wants to be told of the next item that is taken.
const WANTS_NOTICE: u64 = 1 << 33;
/// The bits from here up count how often the word has been opened.
const GENERATION: u64 = 1 << 34;

/// The owner's side. It must be [closed](Self::close).
pub struct Cursor {
    words: Atomics<AtomicU64>,
    start: CursorPosition,
    /// The count when the owner last looked.
    seen: u32,
}

/// The receiver's side: which word it is, and what that holds while the cursor is open.
#[derive(Debug, Clone, Copy)]
pub struct CursorPosition(pub [u64; 2]);

impl Cursor {
    /// Opens a free one of `words`, if there is one.
    pub fn open(words: &Atomics<AtomicU64>) -> Option<Self> {
        let _window = words.write_window();
        let open = |word: u64| (word & IS_OPEN == 0).then_some(word | IS_OPEN);
        let start = words.iter().enumerate().find_map(|(index, word)| {
            let before = word.fetch_update(Relaxed, Relaxed, open).ok()?;
            Some(CursorPosition([index as u64, before | IS_OPEN]))
        })?;
        Some(Self { words: words.clone(), start, seen: 0 })
    }

    /// What the receiver must be sent before the first item.
    pub fn start(&self) -> CursorPosition {
        self.start
    }

    fn word(&self) -> &AtomicU64 {
        &self.words[self.start.0[0] as usize]
    }

    fn advance_to(&mut self, word: u64) -> usize {
        (word as u32).wrapping_sub(std::mem::replace(&mut self.seen, word as u32)) as usize
    }

    /// How many items have been taken since the owner last looked.
    pub fn newly_taken(&mut self) -> usize {
        self.advance_to(self.word().load(Relaxed))
    }

    /// What [`Self::newly_taken`] would say, without counting as a look.
    pub fn unseen(&self) -> usize {
        (self.word().load(Relaxed) as u32).wrapping_sub(self.seen) as usize
    }

    /// Like [`Self::newly_taken`]. If none has, the receiver will send a notice with the next.
    pub fn newly_taken_or_ask_for_notice(&mut self) -> usize {
        let _window = self.words.write_window();
        let ask = |word: u64| (word as u32 == self.seen).then_some(word | WANTS_NOTICE);
        let (Ok(word) | Err(word)) = self.word().fetch_update(Relaxed, Relaxed, ask);
        self.advance_to(word)
    }

    /// Like [`Self::newly_taken`], after which the receiver can take no more.
    pub fn close(mut self) -> usize {
        let _window = self.words.write_window();
        let next = (self.start.0[1] & !(GENERATION - 1)).wrapping_add(GENERATION);
        let (Ok(word) | Err(word)) = self.word().fetch_update(Relaxed, Relaxed, |_| Some(next));
        self.advance_to(word)
    }
}

impl CursorPosition {
    /// Takes the next item. `None` if the cursor is closed, and otherwise whether the owner wants a
    /// notice.
    #[inline]
    pub fn advance(&mut self, words: &[AtomicU64]) -> Option<bool> {
        let [index, expected] = self.0;
        let next = expected & !COUNT | expected.wrapping_add(1) & COUNT;
        let advance = |word: u64| (word & !WANTS_NOTICE == expected).then_some(next);
        let before = words.get(index as usize)?.fetch_update(Relaxed, Relaxed, advance).ok()?;
        self.0[1] = next;
        Some(before & WANTS_NOTICE != 0)
    }
}
