//! Connects the buffers inside a value with the attachments of its frame.
//!
//! The link goes through the thread and not through rkyv's context, so that a buffer can be a field
//! of any rkyv type, whatever bounds that type puts on its serializer.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::{Bytes, BytesMut};
use ringleader_shm::lock;

use crate::{Error, Result};

/// Where a `BufferMut` that has been written into a body leaves its bytes when it is dropped.
/// Rkyv writes through `&self`, so only the drop proves that nobody else has the buffer.
pub(crate) type DropBox = Arc<Mutex<Option<BytesMut>>>;

pub(crate) enum Outgoing {
    Shared(Bytes),
    Moved(DropBox),
}

impl Outgoing {
    pub(super) fn commit(self) -> Result<Attachment> {
        match self {
            Self::Shared(bytes) => Ok(Attachment::Shared(bytes)),
            Self::Moved(drop_box) => {
                lock(&drop_box).take().map(Attachment::Exclusive).ok_or_else(|| {
                    Error::invalid("a `BufferMut` cannot travel while something else shares it")
                })
            }
        }
    }
}

thread_local! {
    static OUTGOING: RefCell<Option<Vec<Outgoing>>> = const { RefCell::new(None) };
    static INCOMING: RefCell<Vec<Attachment>> = const { RefCell::new(Vec::new()) };
}

/// Runs a closure when it is dropped, so also when user code panics.
struct Finally<F: FnMut()>(F);

impl<F: FnMut()> Drop for Finally<F> {
    #[inline]
    fn drop(&mut self) {
        (self.0)();
    }
}

/// Runs `write`, and returns what it [attached](attach).
#[inline]
pub(super) fn collect<R>(write: impl FnOnce() -> R) -> (R, Vec<Outgoing>) {
    let mut list = Some(Vec::new());
    let mut swap = || {
        let _ = OUTGOING.try_with(|it| std::mem::swap(&mut list, &mut it.borrow_mut()));
    };
    swap();
    let restore = Finally(swap);
    let written = write();
    drop(restore);
    (written, list.unwrap_or_default())
}

/// Adds to the frame that this thread is writing, and returns the index. `None` if there is none.
pub(crate) fn attach(item: Outgoing) -> Option<u32> {
    let push = |list: &mut Vec<Outgoing>| {
        list.push(item);
        u32::try_from(list.len() - 1).ok()
    };
    OUTGOING.try_with(|list| list.borrow_mut().as_mut().and_then(push)).ok()?
}

/// Runs `read` with `attachments` available through [`with_incoming`].
#[inline]
pub(super) fn lend<R>(attachments: &mut Vec<Attachment>, read: impl FnOnce() -> R) -> R {
    let is_needed = !attachments.is_empty();
    let mut swap = || {
        if is_needed {
            let _ = INCOMING.try_with(|it| std::mem::swap(attachments, &mut it.borrow_mut()));
        }
    };
    swap();
    let _restore = Finally(swap);
    read()
}

/// Uses an attachment of the frame that this thread is reading.
pub(crate) fn with_incoming<R>(
    index: u32,
    access: impl FnOnce(&mut Attachment) -> Option<R>,
) -> Option<R> {
    INCOMING.try_with(|list| list.borrow_mut().get_mut(index as usize).and_then(access)).ok()?
}

/// A body that is being read in place: where it ends, and its shared attachments.
type Exposed = (usize, Vec<Option<Bytes>>);

/// By the body's address, and a serial number in case it is exposed twice.
static EXPOSED: RwLock<BTreeMap<(usize, u64), Exposed>> = RwLock::new(BTreeMap::new());

/// Lets the archived buffers in a body find their bytes. Drop it before the body moves.
pub(crate) struct Exposure(Option<(usize, u64)>);

#[inline]
pub(crate) fn expose(payload: &Payload) -> Exposure {
    static SERIAL: AtomicU64 = AtomicU64::new(0);
    if payload.attachments.is_empty() {
        return Exposure(None);
    }
    let shared = payload.attachments.iter().map(|attachment| match attachment {
        Attachment::Shared(bytes) => Some(bytes.clone()),
        _ => None,
    });
    let body = payload.body.as_ptr_range();
    let key = (body.start.addr(), SERIAL.fetch_add(1, Relaxed));
    let entry = (body.end.addr(), shared.collect());
    EXPOSED.write().unwrap_or_else(PoisonError::into_inner).insert(key, entry);
    Exposure(Some(key))
}

impl Drop for Exposure {
    #[inline]
    fn drop(&mut self) {
        if let Some(key) = self.0 {
            let _entry = EXPOSED.write().unwrap_or_else(PoisonError::into_inner).remove(&key);
        }
    }
}

/// Attachment `index` of the exposed body that contains `address`.
pub(crate) fn find_exposed(address: usize, index: u32) -> Option<Bytes> {
    let exposed = EXPOSED.read().unwrap_or_else(PoisonError::into_inner);
    let (_, (end, shared)) = exposed.range(..=(address, u64::MAX)).next_back()?;
    shared.get(index as usize).filter(|_| address < *end)?.clone()
}
