//! Collects the buffers and handles inside a value that is being written, as its frame's attachments.
//!
//! The link goes through the thread and not through rkyv's context, so that a buffer can be a field
//! of any rkyv type, whatever bounds that type puts on its serializer.

use std::cell::Cell;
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

/// What has been attached to one frame.
#[derive(Default)]
struct List {
    /// A `BufferMut` has a place here, which is filled from `moves`.
    attachments: Vec<Attachment>,
    moves: Vec<(usize, MoveSlot)>,
    /// The list of a frame that was being written when this one began.
    outer: Option<Box<List>>,
}

/// The buffers of a value that has been written. Its `BufferMut`s have not moved yet.
#[must_use]
pub struct Attachments(Option<Box<List>>);

impl Attachments {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the value must be dropped before they can be attached.
    #[inline]
    pub(crate) fn has_moves(&self) -> bool {
        self.0.as_ref().is_some_and(|list| !list.moves.is_empty())
    }

    /// Attaches them. Call it after dropping the value that was encoded.
    #[inline(always)]
    pub(crate) fn commit(self, payload: &mut Payload) -> Result<()> {
        self.0.map_or(Ok(()), |list| commit(list, payload))
    }
}

/// Moves the `BufferMut`s, which must have been dropped by now, into the payload.
fn commit(mut list: Box<List>, payload: &mut Payload) -> Result<()> {
    while let Some((at, move_slot)) = list.moves.pop() {
        let shared =
            || Error::invalid("a `BufferMut` cannot travel while something else shares it");
        let bytes = lock(&move_slot).take().ok_or_else(shared)?;
        bytes.deny_writes();
        list.attachments[at] = Attachment::Exclusive(bytes);
    }
    list.attachments.iter().try_for_each(Attachment::check)?;
    payload.append(&mut list.attachments);
    if list.attachments.capacity().max(list.moves.capacity()) <= MOST_SPARE {
        let _ = SPARE_LIST.try_with(|spare| spare.set(Some(list)));
    }
    Ok(())
}

thread_local! {
    /// How many buffers the frame that this thread is writing has; the most if it is writing none.
    static ATTACHED: Cell<u32> = const { Cell::new(u32::MAX) };
    /// The list of the innermost frame that is being written and has attachments.
    static OPEN_LIST: Cell<Option<Box<List>>> = const { Cell::new(None) };
    static SPARE_LIST: Cell<Option<Box<List>>> = const { Cell::new(None) };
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
        Attachments(ManuallyDrop::new(self).close())
    }

    #[inline(always)]
    fn close(&self) -> Option<Box<List>> {
        if ATTACHED.replace(self.outer) > 0 { take_open_list() } else { None }
    }
}

#[inline(never)]
fn take_open_list() -> Option<Box<List>> {
    let take = |open: &Cell<Option<Box<List>>>| {
        let mut list = open.take()?;
        open.set(list.outer.take());
        Some(list)
    };
    OPEN_LIST.try_with(take).ok()?
}

impl Drop for Collector {
    fn drop(&mut self) {
        self.close();
    }
}

/// Adds to the frame that this thread is writing, and returns the index. `None` if there is none.
#[inline(always)]
pub(crate) fn attach(item: impl FnOnce() -> Outgoing) -> Option<u32> {
    let index = ATTACHED.get();
    let count = index.checked_add(1)?;
    let mut list = match OPEN_LIST.try_with(Cell::take).ok()? {
        Some(list) if index > 0 => list,
        outer => new_list(outer),
    };
    // Made where it will stand: moving what has just been written stalls the CPU.
    list.attachments.extend(std::iter::once_with(|| match item() {
        Outgoing::Shared(bytes) => Attachment::Shared(bytes),
        Outgoing::Token(token) => Attachment::Token(token),
        Outgoing::Moved(move_slot) => {
            list.moves.push((index as usize, move_slot));
            Attachment::Taken
        }
    }));
    OPEN_LIST.try_with(|open| open.set(Some(list))).ok()?;
    ATTACHED.set(count);
    Some(index)
}

fn new_list(outer: Option<Box<List>>) -> Box<List> {
    let mut list = SPARE_LIST.try_with(Cell::take).ok().flatten().unwrap_or_default();
    list.outer = outer;
    list
}
