//! Collects the buffers and handles inside a value that is being written, as its frame's attachments.
//!
//! The link goes through the thread and not through rkyv's context, so that a buffer can be a field
//! of any rkyv type, whatever bounds that type puts on its serializer.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::{Bytes, BytesMut, Token};
use ringleader_shm::lock;

use crate::base::{Error, Result};

/// Where a `BufferMut` that has been written into a body leaves its bytes when it is dropped.
/// Rkyv writes through `&self`, so only the drop proves that nobody else has the buffer.
pub(crate) type MoveSlot = Arc<Mutex<Option<BytesMut>>>;

pub(crate) enum Outgoing {
    Shared(Bytes),
    Token(Token),
    Moved(MoveSlot),
}

/// A list with room for more is not kept for the next frame.
const MOST_SPARE: usize = 64;

#[allow(clippy::box_collection, reason = "one word is returned in a register")]
type List = Box<Vec<Outgoing>>;

/// The buffers of a value that has been written. Its `BufferMut`s have not moved yet.
#[must_use]
pub struct Attachments(Option<List>);

impl Attachments {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the value must be dropped before they can be attached.
    #[inline]
    pub(crate) fn has_moves(&self) -> bool {
        self.0.as_ref().is_some_and(|list| list.iter().any(|it| matches!(it, Outgoing::Moved(_))))
    }

    /// Attaches them. Call it after dropping the value that was encoded.
    #[inline(always)]
    pub(crate) fn commit(self, payload: &mut Payload) -> Result<()> {
        self.0.map_or(Ok(()), |list| commit(list, payload))
    }
}

/// Moves the `BufferMut`s, which must have been dropped by now, into the payload.
fn commit(mut list: List, payload: &mut Payload) -> Result<()> {
    for item in list.drain(..) {
        let shared =
            || Error::invalid("a `BufferMut` cannot travel while something else shares it");
        payload.push(match item {
            Outgoing::Shared(bytes) => bytes.check().map(|()| Attachment::Shared(bytes))?,
            Outgoing::Token(token) => token.check().map(|()| Attachment::Token(token))?,
            Outgoing::Moved(move_slot) => {
                let bytes = lock(&move_slot).take().ok_or_else(shared)?;
                bytes.deny_writes();
                bytes.check().map(|()| Attachment::Exclusive(bytes))?
            }
        });
    }
    if list.capacity() <= MOST_SPARE {
        let _ = SPARE_LIST.try_with(|spare| spare.set(Some(list)));
    }
    Ok(())
}

thread_local! {
    /// How many buffers the frame that this thread is writing has; the most if it is writing none.
    static ATTACHED: Cell<u32> = const { Cell::new(u32::MAX) };
    /// They are at the end; a frame that is written meanwhile puts its own after them.
    static OUTGOING: RefCell<Vec<Outgoing>> = const { RefCell::new(Vec::new()) };
    static SPARE_LIST: Cell<Option<List>> = const { Cell::new(None) };
}

/// Gathers what this thread [attaches](attach) while it exists.
pub(super) struct Collector {
    outer: u32,
}

impl Collector {
    #[inline(always)]
    pub fn new() -> Self {
        Self { outer: ATTACHED.replace(0) }
    }

    #[inline(always)]
    pub fn finish(self) -> Attachments {
        let count = ATTACHED.replace(ManuallyDrop::new(self).outer);
        Attachments((count > 0).then(|| take_last(count)))
    }
}

#[inline(never)]
fn take_last(count: u32) -> List {
    let mut last = SPARE_LIST.try_with(Cell::take).ok().flatten().unwrap_or_default();
    let _ = OUTGOING.try_with(|list| {
        let mut list = list.borrow_mut();
        let first = list.len() - count as usize;
        last.extend(list.drain(first..));
    });
    last
}

impl Drop for Collector {
    fn drop(&mut self) {
        take_last(ATTACHED.replace(self.outer));
    }
}

/// Adds to the frame that this thread is writing, and returns the index. `None` if there is none.
pub(crate) fn attach(item: Outgoing) -> Option<u32> {
    let index = ATTACHED.get();
    let count = index.checked_add(1)?;
    OUTGOING.try_with(|list| list.borrow_mut().push(item)).ok()?;
    ATTACHED.set(count);
    Some(index)
}
