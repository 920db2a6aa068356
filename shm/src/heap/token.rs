//! A count, across processes, of who has a handle on something.
//!
//! A token is a small block, so it is counted in a ledger: it can be forwarded by anyone, is safe
//! in flight, and is given up by a death. Whoever owns the thing keeps one hold, and knows that all
//! handles are gone when that is the only one. A process that leaves a single hold behind says so
//! through [`Heap::on_last_handle`]; after a death the owner must look for itself.

use std::fmt;
use std::sync::Arc;

use super::ledger::Card;
use super::{Heap, Segment, Span};
use crate::crash::Point;
use crate::roster::Key;
use crate::{Error, Result};

/// The longest label.
const MAX_LABEL: usize = 256;

/// The member that owns what a token stands for. Every label begins with it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Home {
    /// Its host.
    pub host: u32,
    /// Its id.
    pub member: u32,
}

impl Home {
    /// The first word of a label.
    pub fn word(self) -> u64 {
        u64::from(self.host) << 32 | u64::from(self.member)
    }

    /// The other way round.
    pub fn of(label: &[u8]) -> Self {
        let word = label.first_chunk().copied().map_or(0, u64::from_le_bytes);
        Self { host: (word >> 32) as u32, member: word as u32 }
    }
}

/// One hold of this process. Its clones share that hold.
#[derive(Clone)]
pub struct Token(Arc<Holding>);

struct Holding {
    span: Span,
    // Declared after the span, so that it is dropped after the hold is released.
    farewell: Farewell,
}

struct Farewell {
    heap: Arc<Heap>,
    segment: Arc<Segment>,
    card: Card,
    label: Box<[u8]>,
}

impl Drop for Farewell {
    fn drop(&mut self) {
        Point::TokenReleased.pass();
        if !self.segment.generation().is_inherited()
            && self.segment.ledger.leaves_one_hold(self.card)
        {
            self.heap.last_handle_hook.get().into_iter().for_each(|hook| hook(&self.label));
        }
    }
}

impl Heap {
    /// A new token, whose `label` every holder can read.
    pub fn mint(self: &Arc<Self>, label: &[u8]) -> Result<Token> {
        Token::new(self, self.copy(label)?.span())
    }

    /// Sets what is called with the label of a token that may now be held by its owner alone.
    /// It can be called under any lock, and needlessly.
    pub fn on_last_handle(&self, hook: fn(&[u8])) {
        self.last_handle_hook.get_or_init(|| hook);
    }
}

impl Token {
    /// Takes a new hold on the block of `label`.
    pub(crate) fn new(heap: &Arc<Heap>, label: &Span) -> Result<Self> {
        if label.len > MAX_LABEL {
            return Err(Error::malformed(format!("a token has a label of {} bytes", label.len)));
        }
        let block = &label.block;
        let span = Span::new(block.trace(heap)?, label.offset, label.len, false)?;
        let (heap, segment) = (heap.clone(), block.segment.clone());
        let farewell =
            Farewell { heap, segment, card: block.card(), label: label.as_slice().into() };
        Ok(Self(Arc::new(Holding { span, farewell })))
    }

    pub(crate) fn span(&self) -> &Span {
        &self.0.span
    }

    /// See [`Bytes::check`](super::Bytes::check).
    pub fn check(&self) -> Result<()> {
        self.0.span.generation.check()
    }

    /// What its maker wrote on it.
    pub fn label(&self) -> &[u8] {
        &self.0.farewell.label
    }

    /// A second hold of this process, which is counted by itself.
    pub fn duplicate(&self) -> Result<Self> {
        Self::new(&self.0.farewell.heap, self.span())
    }

    /// Whether no other hold is left, here, elsewhere or in flight.
    pub fn is_alone(&self) -> bool {
        self.0.farewell.segment.ledger.has_one_hold(self.0.farewell.card)
    }

    /// Makes it look as if `holder`, a [far](Key::far) key, had died holding it here.
    pub fn add_dead_holder(&self, holder: Key) {
        self.0.farewell.segment.ledger.grant_traced(self.0.farewell.card, holder);
    }

    /// The processes that have died holding it since anyone last asked.
    pub fn take_dead_holders(&self) -> Vec<Key> {
        let mut dead = Vec::new();
        self.0.farewell.segment.ledger.take_traces(self.0.farewell.card, |key| dead.push(key));
        dead
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}
