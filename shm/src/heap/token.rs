//! A count, across processes, of who has a handle on something.
//!
//! A token is a small block, so it is counted in a refcount table: it can be forwarded by anyone,
//! is safe in flight, and is given up by a death. Whoever owns the thing keeps one reference, and
//! knows that all handles are gone when that is the only one. A process that leaves a single
//! reference behind says so through [`Heap::on_last_handle`]; after a death the owner must look for
//! itself.

use std::fmt;
use std::sync::Arc;

use super::refcounts::{BlockEntry, GROUP};
use super::{Bytes, Heap, Segment, Span};
use crate::crash::Point;
use crate::liveness::Key;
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

/// One reference of this process. Its clones share that reference.
#[derive(Clone)]
pub struct Token(Arc<TokenState>);

struct TokenState {
    span: Span,
    // Declared after the span, so that it is dropped after the reference is released.
    guard: ReleaseGuard,
    /// In the token that was minted: the block as it was allocated. Without this the block would count
    /// as lent, and be checked again and again.
    _allocation: Option<Bytes>,
}

struct ReleaseGuard {
    heap: Arc<Heap>,
    segment: Arc<Segment>,
    entry: BlockEntry,
    label: Box<[u8]>,
}

impl Drop for ReleaseGuard {
    fn drop(&mut self) {
        Point::TokenReleased.pass();
        if !self.segment.generation().is_inherited()
            && self.segment.refcounts.leaves_one_reference(self.entry)
        {
            self.heap.last_handle_hook.get().into_iter().for_each(|hook| hook(&self.label));
        }
    }
}

impl Heap {
    /// A new token, whose `label` every holder can read.
    pub fn mint(self: &Arc<Self>, label: &[u8]) -> Result<Token> {
        let bytes = self.copy(label)?.freeze();
        Token::with_allocation(self, &bytes.0, Some(bytes.clone()))
    }

    /// Sets what is called with the label of a token that may now be held by its owner alone.
    /// It can be called under any lock, and needlessly.
    pub fn on_last_handle(&self, hook: fn(&[u8])) {
        self.last_handle_hook.get_or_init(|| hook);
    }
}

impl Token {
    /// Takes a new reference to the block of `label`.
    pub(crate) fn new(heap: &Arc<Heap>, label: &Span) -> Result<Self> {
        Self::with_allocation(heap, label, None)
    }

    fn with_allocation(heap: &Arc<Heap>, label: &Span, allocation: Option<Bytes>) -> Result<Self> {
        if label.len > MAX_LABEL {
            return Err(Error::malformed(format!("a token has a label of {} bytes", label.len)));
        }
        let block = &label.block;
        let span = Span::new(block.trace(heap)?, label.offset, label.len, false)?;
        let (heap, segment) = (heap.clone(), block.segment.clone());
        let guard =
            ReleaseGuard { heap, segment, entry: block.entry(), label: label.as_slice().into() };
        Ok(Self(Arc::new(TokenState { span, guard, _allocation: allocation })))
    }

    pub(crate) fn span(&self) -> &Span {
        &self.0.span
    }

    /// See [`Bytes::check`](super::Bytes::check).
    pub fn check(&self) -> Result<()> {
        self.0.span.generation.check()
    }

    /// False if `process` has never held a block of the segment that this one is in.
    pub fn segment_may_be_held_by(&self, process: Key) -> bool {
        self.0.guard.segment.refcounts.may_have_holder(process)
    }

    /// What its creator wrote on it.
    pub fn label(&self) -> &[u8] {
        &self.0.guard.label
    }

    /// A second reference of this process, which is counted by itself.
    pub fn duplicate(&self) -> Result<Self> {
        Self::new(&self.0.guard.heap, self.span())
    }

    /// Whether no other reference is left, here, elsewhere or in flight.
    pub fn is_alone(&self) -> bool {
        self.0.guard.segment.refcounts.has_one_reference(self.0.guard.entry)
    }

    /// How many references there are on this host. `None` if that is just changing.
    pub fn count_references(&self) -> Option<u64> {
        self.0.guard.segment.refcounts.count_references(self.0.guard.entry)
    }

    /// Tokens with the same number give the same answers to [`Self::may_be_held_by`].
    pub fn group(&self) -> (u64, u32) {
        (self.0.guard.segment.id.word(), self.0.guard.entry.0 / GROUP as u32)
    }

    /// False if `process` has never held it, and was never sent it.
    pub fn may_be_held_by(&self, process: Key) -> bool {
        self.0.guard.segment.refcounts.may_be_held_by(self.0.guard.entry, process)
    }

    /// Makes it look as if `holder`, a [remote](Key::remote) key, had died holding it here.
    pub fn add_dead_holder(&self, holder: Key) {
        self.0.guard.segment.refcounts.grant_traced(self.0.guard.entry, holder);
    }

    /// The processes that have died holding it since anyone last asked.
    pub fn take_dead_holders(&self) -> Vec<Key> {
        let mut dead = Vec::new();
        self.0.guard.segment.refcounts.take_traces(self.0.guard.entry, |key| dead.push(key));
        dead
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}
