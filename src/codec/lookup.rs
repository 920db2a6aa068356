//! Finds the attachment that an archived buffer or handle stands for, by the archive's address.
//!
//! An archive holds only an index, and knows nothing of its payload. So a payload is registered by the
//! addresses of its body: as a *loan* while it is decoded, and as a *view* while it is read in place.
//! A loan is cheap, because each thread has its own list. Other threads search that list last.
//!
//! A body in the shared heap can belong to several payloads at once, each with its own copies of the
//! attachments. An archive cannot tell which it is borrowed from. So such a body is always registered
//! as a view too, and borrows come from the first payload's attachments until the last view ends.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::sys::PerProcess;
use ringleader_shm::{Lock, lock};

fn addresses_of(body: &[u8]) -> Range<usize> {
    body.as_ptr().addr()..body.as_ptr().addr() + body.len()
}

/// One thread's loans, innermost last: a `Deserialize` can decode another frame.
type Loans = Lock<Vec<(Range<usize>, Vec<Attachment>)>>;

static ALL_LOANS: PerProcess<Mutex<Vec<Weak<Loans>>>> = PerProcess::new();

thread_local! {
    static LOANS: Arc<Loans> = {
        let (loans, mut all) = (Arc::new(Lock::new(Vec::new())), lock(ALL_LOANS.get()));
        all.retain(|it| it.strong_count() > 0);
        all.push(Arc::downgrade(&loans));
        loans
    };
}

/// Registers the `attachments` of `body` until the result is dropped.
#[inline(always)]
pub(super) fn lend<'a>(body: &[u8], attachments: &'a mut Vec<Attachment>) -> impl Drop + use<'a> {
    struct Loan<'a>(&'a mut Vec<Attachment>);
    impl Drop for Loan<'_> {
        fn drop(&mut self) {
            if let Ok(Some((_, attachments))) = LOANS.try_with(|loans| loans.lock().pop()) {
                *self.0 = attachments;
            }
        }
    }
    let loan = std::iter::once_with(|| (addresses_of(body), std::mem::take(attachments)));
    let _ = LOANS.try_with(|loans| loans.lock().extend(loan));
    Loan(attachments)
}

/// Uses an attachment of the body around `address`, if this thread is decoding it.
#[inline]
pub(crate) fn with_lent<R>(
    address: usize,
    index: u32,
    access: impl FnOnce(&mut Attachment) -> Option<R>,
) -> Option<R> {
    LOANS.try_with(|loans| in_loans(loans, address, index, access)).ok()?
}

#[inline]
fn in_loans<R>(
    loans: &Loans,
    address: usize,
    index: u32,
    access: impl FnOnce(&mut Attachment) -> Option<R>,
) -> Option<R> {
    let mut loans = loans.lock();
    access(loans.iter_mut().rfind(|loan| loan.0.contains(&address))?.1.get_mut(index as usize)?)
}

/// A copy of an attachment whose memory lasts for as long as the archive at `address` is borrowed.
pub(crate) fn find_for_borrow(address: usize, index: u32) -> Option<Attachment> {
    let copy = |attachment: &mut Attachment| attachment.try_clone();
    find_in_views(address, index).or_else(|| with_lent(address, index, copy)).or_else(|| {
        let all = lock(ALL_LOANS.get());
        all.iter().find_map(|loans| in_loans(&*loans.upgrade()?, address, index, copy))
    })
}

/// A copy of an attachment, to keep.
pub(crate) fn find(address: usize, index: u32) -> Option<Attachment> {
    // An archive in no body is one that a `Codec` has copied out of the frame being decoded.
    let of_innermost = |loans: &Arc<Loans>| loans.lock().last()?.1.get(index as usize)?.try_clone();
    with_lent(address, index, |attachment| attachment.try_clone())
        .or_else(|| find_for_borrow(address, index))
        .or_else(|| LOANS.try_with(of_innermost).ok()?)
}

struct Viewed {
    end: usize,
    views: usize,
    attachments: Vec<Option<Attachment>>,
}

/// By the start of the body.
static VIEWS: PerProcess<RwLock<BTreeMap<usize, Viewed>>> = PerProcess::new();

/// Registers a body as a view. Drop it before the body moves.
pub(crate) struct Registration(Option<usize>);

#[inline]
pub(crate) fn register_view(payload: &Payload) -> Registration {
    if payload.attachments().is_empty() {
        return Registration(None);
    }
    let Range { start, end } = addresses_of(payload.body());
    let copies = || payload.attachments().iter().map(Attachment::try_clone).collect();
    let mut views = VIEWS.get().write().unwrap_or_else(PoisonError::into_inner);
    views.entry(start).or_insert_with(|| Viewed { end, views: 0, attachments: copies() }).views +=
        1;
    Registration(Some(start))
}

impl Drop for Registration {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(start) = self.0 {
            end_view(start);
        }
    }
}

#[inline(never)]
fn end_view(start: usize) {
    let mut views = VIEWS.get().write().unwrap_or_else(PoisonError::into_inner);
    let Entry::Occupied(mut entry) = views.entry(start) else { return };
    entry.get_mut().views -= 1;
    // The attachments are dropped outside the lock.
    let _last = (entry.get().views == 0).then(|| entry.remove());
    drop(views);
}

fn find_in_views(address: usize, index: u32) -> Option<Attachment> {
    let views = VIEWS.get().read().unwrap_or_else(PoisonError::into_inner);
    let (_, body) = views.range(..=address).next_back().filter(|it| address < it.1.end)?;
    body.attachments.get(index as usize)?.as_ref()?.try_clone()
}
