//! Counts, in shared memory, who holds each block of a segment.
//!
//! A block has a *card* of one cache line: a version, its place, its issue and five *cells*. A cell
//! counts the holds of one holder on one card. A block with more holders uses cells in a spill area.
//!
//! Only a process that holds a block can give a hold on it. It raises the receiver's count, then
//! the version, and may then release its own hold. A scan could read the receiver's cell before
//! the raise and the sender's after the release; it then sees the version change, and calls the
//! block held. Cells of dead holders count for nothing, and can be taken over, unless they are
//! *traced*: those stay until someone has asked who died.

use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use crate::ring::LINE;
use crate::roster::{Key, Roster};
use crate::sync::{AtomicU64, Atomics, fence};

/// The most cards that a ledger can have.
pub(crate) const MAX_CARDS: usize = 1 << 20;
/// Spill cells for each card of the ledger.
const SPILL_PER_CARD: usize = 8;

/// In the ledger's first line: one more than the highest card ever issued.
const CARDS_ISSUED: usize = 0;
/// In a card: the version in the high half, and how many spill cells to scan in the low half.
const VERSION: usize = 0;
/// In a card: the block's start and length, in granules.
const PLACE: usize = 1;
/// In a card: twice the number of blocks that it has stood for, plus one while the maker holds it.
const ISSUE: usize = 2;
const FIRST_CELL: usize = 3;

/// A cell is a holder (32 bits), a card (20), this flag and a count (11).
const TRACED: u64 = 1 << 11;
/// A full count takes a second cell.
const COUNT: u64 = TRACED - 1;

/// The number of a block within its segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Card(pub u32);

/// One count in one cell.
#[derive(Debug, Clone, Copy)]
pub struct Hold {
    /// Whose it is.
    pub holder: Key,
    /// What it holds.
    pub card: Card,
    /// The index of the cell's word in the ledger.
    pub cell: u32,
}

#[inline]
fn tag(holder: Key, card: Card) -> u64 {
    holder.word() << 32 | u64::from(card.0) << 12
}

/// The ledger of one segment.
pub struct Ledger {
    words: Atomics<AtomicU64>,
    cards: usize,
    roster: Roster,
}

impl Ledger {
    /// The words that a ledger of `cards` takes.
    pub fn words_for(cards: usize) -> usize {
        LINE + cards * (LINE + SPILL_PER_CARD)
    }

    /// Lays a ledger over `words`.
    pub fn new(words: Atomics<AtomicU64>, cards: usize, roster: Roster) -> Self {
        assert!(cards <= MAX_CARDS && words.len() >= Self::words_for(cards));
        Self { words, cards, roster }
    }

    #[inline]
    fn start_of(card: Card) -> usize {
        LINE + card.0 as usize * LINE
    }

    /// The word index of a card's `nth` cell: its own first, then a run of the spill area.
    #[inline]
    fn cell_of(&self, card: Card, nth: usize) -> usize {
        let Some(spilled) = nth.checked_sub(LINE - FIRST_CELL) else {
            return Self::start_of(card) + FIRST_CELL + nth;
        };
        let scattered = (u64::from(card.0).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize;
        LINE + self.cards * LINE + (scattered + spilled) % self.spill_cells()
    }

    #[inline]
    fn spill_cells(&self) -> usize {
        self.cards * SPILL_PER_CARD
    }

    /// The maker notes a new block on a card that nobody holds.
    pub(crate) fn issue(&self, card: Card, start: u32, len: u32) {
        let at = Self::start_of(card);
        self.take_traces(card, drop);
        self.words[at + VERSION].store(0, Relaxed);
        self.words[at + ISSUE].store((self.issue_of(card).0 + 1) << 1 | 1, Relaxed);
        self.words[at + PLACE].store(u64::from(start) << 32 | u64::from(len), Relaxed);
        if self.words[CARDS_ISSUED].load(Relaxed) <= card.0.into() {
            self.words[CARDS_ISSUED].store(u64::from(card.0) + 1, Relaxed);
        }
    }

    /// The maker notes that it has let go of the block.
    pub(crate) fn disown(&self, card: Card) {
        self.words[Self::start_of(card) + ISSUE].store(self.issue_of(card).0 << 1, Relaxed);
    }

    /// Which of the blocks on `card` the present one is, and whether its maker still holds it.
    pub(crate) fn issue_of(&self, card: Card) -> (u64, bool) {
        let word = self.words[Self::start_of(card) + ISSUE].load(Relaxed);
        (word >> 1, word & 1 != 0)
    }

    /// The table whose keys name its holders.
    #[inline]
    pub(crate) fn roster(&self) -> &Roster {
        &self.roster
    }

    /// The start and length that were issued on `card`.
    pub fn place(&self, card: Card) -> (u32, u32) {
        let place = self.words[Self::start_of(card) + PLACE].load(Relaxed);
        ((place >> 32) as u32, place as u32)
    }

    /// The cards that have living holders.
    pub(crate) fn held_cards(&self) -> impl Iterator<Item = Card> {
        let issued = self.words[CARDS_ISSUED].load(Relaxed).min(self.cards as u64);
        (0..issued as u32).map(Card).filter(|&card| self.is_held(card))
    }

    /// Gives `holder` a hold on a block that the caller holds. `None` if no cell is free.
    #[inline]
    pub fn grant(&self, card: Card, holder: Key) -> Option<Hold> {
        self.count(card, holder, 0)
    }

    /// Like [`Self::grant`], for a hold that leaves a [trace](Self::take_traces) if its holder dies.
    pub fn grant_traced(&self, card: Card, holder: Key) -> Option<Hold> {
        self.count(card, holder, TRACED)
    }

    #[inline]
    fn count(&self, card: Card, holder: Key, flag: u64) -> Option<Hold> {
        let tag = tag(holder, card) | flag;
        let raise = |cell: u64| match cell & COUNT {
            0 => Some(tag | 1),
            count if cell & !COUNT == tag => (count < COUNT).then_some(cell + 1),
            _ => (cell & TRACED == 0 && !self.is_alive(cell)).then_some(tag | 1),
        };
        let own_cells = LINE - FIRST_CELL;
        let nth = (0..own_cells + self.spill_cells()).find(|&nth| {
            // AcqRel: [released] passes the last holder's release on to the scan.
            self.words[self.cell_of(card, nth)].fetch_update(AcqRel, Acquire, raise).is_ok()
        })?;
        let reach = (nth + 1).saturating_sub(own_cells) as u32;
        let bump = |word: u64| {
            Some(word.wrapping_add(1 << 32) >> 32 << 32 | u64::from(reach.max(word as u32)))
        };
        // Release: [granted]
        let _ = self.words[Self::start_of(card) + VERSION].fetch_update(Release, Relaxed, bump);
        Some(Hold { holder, card, cell: self.cell_of(card, nth) as u32 })
    }

    /// Whether a hold that a peer described is really counted here.
    #[inline]
    pub fn counts(&self, hold: Hold) -> bool {
        let cell = self.words.get(hold.cell as usize).map_or(0, |cell| cell.load(Relaxed));
        (hold.card.0 as usize) < self.cards && Self::cell_counts(cell, hold)
    }

    #[inline]
    fn cell_counts(cell: u64, hold: Hold) -> bool {
        cell & !(TRACED | COUNT) == tag(hold.holder, hold.card) && cell & COUNT > 0
    }

    /// Ends a hold.
    #[inline]
    pub fn release(&self, hold: Hold) {
        // The cell of a dead holder may be someone else's by now.
        let lower = |cell| Self::cell_counts(cell, hold).then(|| cell - 1);
        // SeqCst: [released], and [reclaim] for the load that follows in `Segment::release`.
        let _ = self.words[hold.cell as usize].fetch_update(SeqCst, Relaxed, lower);
    }

    /// Whether anyone may hold the block. Once false, it stays so until the maker grants again.
    #[inline]
    pub fn is_held(&self, card: Card) -> bool {
        self.scan(card, |mut cells| cells.any(|(_, cell)| self.is_alive(cell))).unwrap_or(true)
    }

    /// Whether there is exactly one hold on the block, not counting those that wait in links which
    /// are closed.
    pub fn has_one_hold(&self, card: Card) -> bool {
        let can_be_used = |&cell: &u64| {
            self.is_alive(cell) && holder_of(cell).is_some_and(|it| !self.roster.is_closed(it))
        };
        let add_up = |cells: Cells<'_>| {
            cells.map(|(_, cell)| cell).filter(can_be_used).map(|cell| cell & COUNT).sum::<u64>()
        };
        self.scan(card, add_up) == Some(1)
    }

    /// Like [`Self::has_one_hold`], for a holder that has just released its own. Of several that
    /// leave one hold behind at the same time, at least one sees it.
    pub fn leaves_one_hold(&self, card: Card) -> bool {
        // SeqCst: [farewell] pairs with the same fence in the other holders.
        fence(SeqCst);
        self.has_one_hold(card)
    }

    /// Names the holders that died with a traced hold on the block, and forgets them.
    #[inline]
    pub fn take_traces(&self, card: Card, mut found: impl FnMut(Key)) {
        self.scan(card, |cells| {
            for (word, cell) in cells.filter(|&(_, cell)| cell & TRACED != 0) {
                // A holder that released its hold and then died has changed the cell.
                if !self.is_alive(cell) && word.compare_exchange(cell, 0, Relaxed, Relaxed).is_ok()
                {
                    holder_of(cell).into_iter().for_each(&mut found);
                }
            }
        });
    }

    /// Looks at the cells that count for `card`. `None` if a hold was granted meanwhile.
    #[inline]
    fn scan<R>(&self, card: Card, look: impl FnOnce(Cells<'_>) -> R) -> Option<R> {
        let version = &self.words[Self::start_of(card) + VERSION];
        // Acquire: [granted]
        let before = version.load(Acquire);
        let cells = LINE - FIRST_CELL + (before as u32 as usize).min(self.spill_cells());
        let seen = look(Cells { ledger: self, card, left: 0..cells });
        (version.load(Relaxed) == before).then_some(seen)
    }

    #[inline]
    fn is_alive(&self, cell: u64) -> bool {
        holder_of(cell).is_some_and(|holder| self.roster.is_alive(holder))
    }
}

#[inline]
fn holder_of(cell: u64) -> Option<Key> {
    Key::from_word(cell >> 32)
}

/// The cells that count for one card, each with what it held when it was read.
struct Cells<'a> {
    ledger: &'a Ledger,
    card: Card,
    left: Range<usize>,
}

impl<'a> Iterator for Cells<'a> {
    type Item = (&'a AtomicU64, u64);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.left.find_map(|nth| {
            let word = &self.ledger.words[self.ledger.cell_of(self.card, nth)];
            // Acquire: [released]
            let cell = word.load(Acquire);
            (cell & COUNT > 0 && cell as u32 >> 12 == self.card.0).then_some((word, cell))
        })
    }
}
