//! Connects the buffers and handles inside a value with the attachments of its frame.
//!
//! The link goes through the thread and not through rkyv's context, so that a buffer can be a field
//! of any rkyv type, whatever bounds that type puts on its serializer.

use std::cell::{Cell, RefCell};
use std::collections::btree_map::{BTreeMap, Entry};
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::{Bytes, BytesMut, Token};
use ringleader_shm::lock;

use crate::{Error, Result};

/// Where a `BufferMut` that has been written into a body leaves its bytes when it is dropped.
/// Rkyv writes through `&self`, so only the drop proves that nobody else has the buffer.
pub(crate) type DropBox = Arc<Mutex<Option<BytesMut>>>;

pub(crate) enum Outgoing {
    Shared(Bytes),
    Token(Token),
    Moved(DropBox),
}

/// Moves the `BufferMut`s, which must have been dropped by now, into the payload.
pub(super) fn commit(list: Vec<Outgoing>, payload: &mut Payload) -> Result<()> {
    // With room for a tag or a token.
    let mut attachments = Vec::with_capacity(list.len() + 1);
    for item in list {
        let shared =
            || Error::invalid("a `BufferMut` cannot travel while something else shares it");
        attachments.push(match item {
            Outgoing::Shared(bytes) => Attachment::Shared(bytes),
            Outgoing::Token(token) => Attachment::Token(token),
            Outgoing::Moved(drop_box) => {
                Attachment::Exclusive(lock(&drop_box).take().ok_or_else(shared)?)
            }
        });
    }
    payload.attach(attachments);
    Ok(())
}

thread_local! {
    /// How many buffers the frame that this thread is writing has; the most if it is writing none.
    static ATTACHED: Cell<u32> = const { Cell::new(u32::MAX) };
    /// They are at the end; a frame that is written meanwhile puts its own after them.
    static OUTGOING: RefCell<Vec<Outgoing>> = const { RefCell::new(Vec::new()) };
    static INCOMING: RefCell<Vec<Attachment>> = const { RefCell::new(Vec::new()) };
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
    #[allow(clippy::box_collection, reason = "one word is returned in a register")]
    pub fn finish(self) -> Option<Box<Vec<Outgoing>>> {
        let count = ATTACHED.replace(ManuallyDrop::new(self).outer);
        (count > 0).then(|| Box::new(take_last(count)))
    }
}

#[inline(never)]
fn take_last(count: u32) -> Vec<Outgoing> {
    OUTGOING
        .try_with(|list| {
            let mut list = list.borrow_mut();
            let first = list.len() - count as usize;
            list.split_off(first)
        })
        .unwrap_or_default()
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

/// Makes `attachments` available through [`with_incoming`], until the result is dropped.
pub(super) fn lend(attachments: &mut Vec<Attachment>) -> impl Drop {
    struct Loan<'a>(&'a mut Vec<Attachment>);
    impl Loan<'_> {
        fn swap(&mut self) {
            let _ = INCOMING.try_with(|list| std::mem::swap(self.0, &mut list.borrow_mut()));
        }
    }
    impl Drop for Loan<'_> {
        fn drop(&mut self) {
            self.swap();
        }
    }
    let mut loan = Loan(attachments);
    loan.swap();
    loan
}

/// Uses an attachment of the frame that this thread is reading.
pub(crate) fn with_incoming<R>(
    index: u32,
    access: impl FnOnce(&mut Attachment) -> Option<R>,
) -> Option<R> {
    INCOMING.try_with(|list| list.borrow_mut().get_mut(index as usize).and_then(access)).ok()?
}

/// The shared attachments of a body that is being read in place.
///
/// Several payloads can have the same body, each with its own copies of the attachments. An archived
/// buffer cannot tell which it is borrowed from, so all use those of the first, until the last ends.
struct Exposed {
    exposures: usize,
    shared: Vec<Option<Attachment>>,
}

/// Where a body starts and ends.
type Addresses = (usize, usize);

static EXPOSED: RwLock<BTreeMap<Addresses, Exposed>> = RwLock::new(BTreeMap::new());

/// Lets the archived buffers in a body find their bytes. Drop it before the body moves.
pub(crate) struct Exposure(Option<Addresses>);

#[inline]
pub(crate) fn expose(payload: &Payload) -> Exposure {
    if payload.attachments().is_empty() {
        return Exposure(None);
    }
    let body = payload.body().as_ptr_range();
    let key = (body.start.addr(), body.end.addr());
    let mut exposed = EXPOSED.write().unwrap_or_else(PoisonError::into_inner);
    let shared = || payload.attachments().iter().map(Attachment::try_clone).collect();
    exposed.entry(key).or_insert_with(|| Exposed { exposures: 0, shared: shared() }).exposures += 1;
    Exposure(Some(key))
}

impl Drop for Exposure {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(key) = self.0 {
            withdraw(key);
        }
    }
}

#[inline(never)]
fn withdraw(key: Addresses) {
    let mut exposed = EXPOSED.write().unwrap_or_else(PoisonError::into_inner);
    let Entry::Occupied(mut entry) = exposed.entry(key) else { return };
    entry.get_mut().exposures -= 1;
    // The attachments are dropped outside the lock.
    let _last = (entry.get().exposures == 0).then(|| entry.remove());
    drop(exposed);
}

/// Attachment `index` of the exposed body that contains `address`.
pub(crate) fn find_exposed(address: usize, index: u32) -> Option<Attachment> {
    let exposed = EXPOSED.read().unwrap_or_else(PoisonError::into_inner);
    let ((_, end), Exposed { shared, .. }) = exposed.range(..=(address, usize::MAX)).next_back()?;
    shared.get(index as usize).filter(|_| address < *end)?.as_ref()?.try_clone()
}
