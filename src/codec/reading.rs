//! Validates a payload, and reads its value as a copy or in place.

use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::panic::AssertUnwindSafe;

use ringleader_shm::frame::Payload;
use rkyv::Portable;
use rkyv::rancor::{BoxedError, Strategy};
use rkyv::validation::archive::ArchiveValidator;

use super::contexts::Checked;
use super::lazy::Lazy;
use super::lookup;
use super::parameters::{self, Parameter};
use super::refusal::{MAX_DEPTH, explain, refuse};
use crate::base::{Error, Result};

/// Validates a body. Its attachments must be [lent](lookup::lend).
#[inline(always)]
fn access<A: Checked>(body: &[u8]) -> Result<&A, BoxedError> {
    // As rkyv's `access` does, but a root with no pointers in it then needs no validator at all.
    let at = body.len().checked_sub(size_of::<A>());
    let parts =
        at.map(|at| body.split_at(at)).filter(|(_, root)| root.as_ptr().cast::<A>().is_aligned());
    let Some((rest, root)) = parts else { return Err(refuse("its length does not fit its type")) };
    let bounds = ArchiveValidator::with_max_depth(rest, NonZeroUsize::new(MAX_DEPTH + 1));
    let mut validator = rkyv::validation::Validator::new(bounds, Lazy::new());
    // From the whole body, because the root's pointers lead into the rest.
    let root = body.as_ptr().with_addr(root.as_ptr().addr()).cast::<A>();
    let mut check = || {
        // SAFETY: `root` is aligned and has the bytes of an `A`, which are valid once they are checked.
        // Nobody writes to a body that has been sent, so they stay valid.
        unsafe { A::check_bytes(root, Strategy::wrap(&mut validator)).map(|()| &*root) }
    };
    if !cfg!(debug_assertions) {
        return check();
    }
    // With overflow checks, rkyv 0.8.18 panics over a hash table whose capacity is near 2⁶⁴.
    std::panic::catch_unwind(AssertUnwindSafe(check))
        .unwrap_or_else(|_| Err(refuse("checking it panicked")))
}

/// Validates a body that has no attachments.
pub(super) fn validate<A: Checked>(body: &[u8]) -> Result<()> {
    access::<A>(body).map(drop).map_err(explain)
}

/// Validates a payload and reads its value, which may borrow from it.
#[inline(always)]
pub(crate) fn decode<P: Parameter>(payload: &mut Payload) -> Result<P::Value<'_>> {
    payload.check()?;
    let _view = payload.block().map(|_| lookup::register_view(payload));
    let (body, attachments) = payload.parts();
    let _loan = attachments.map(|attachments| lookup::lend(body, attachments));
    let mut pool = Lazy::new();
    access(body).and_then(|it| P::read(it, body, Strategy::wrap(&mut pool))).map_err(explain)
}

/// Reads a value that owns all its parts.
#[inline(always)]
pub fn decode_owned<T: parameters::Travels<W>, W: 'static>(payload: &mut Payload) -> Result<T> {
    decode::<parameters::Owned<T, W>>(payload)
}

/// Like [`decode_owned`], for a body that has no attachments. It must be aligned to 16. `describe` adds to an
/// error.
#[inline(always)]
pub(crate) fn decode_plain<T: parameters::Travels>(
    body: &[u8],
    describe: impl FnOnce(Error) -> Error,
) -> Result<T> {
    /// To read or write an error in line would have the value copied in odd pieces, which stalls the CPU.
    #[cold]
    #[inline(never)]
    fn fail<T>(failed: Result<T, BoxedError>, describe: impl FnOnce(Error) -> Error) -> Result<T> {
        failed.map_err(|error| describe(explain(error)))
    }
    #[cold]
    #[inline(never)]
    fn refused<T>(error: BoxedError, describe: impl FnOnce(Error) -> Error) -> Result<T> {
        fail(Err(error), describe)
    }
    let (mut pool, archived) = match access(body) {
        Ok(archived) => (Lazy::new(), archived),
        Err(error) => return refused(error, describe),
    };
    match T::read_copy(archived, Strategy::wrap(&mut pool)) {
        Ok(value) => Ok(value),
        failed => fail(failed, describe),
    }
}

/// A payload that has been validated as an `A`, to be read in place.
pub(crate) struct Opened<A> {
    // Declared first, so that it is withdrawn before the body's address can be reused.
    _registration: lookup::Registration,
    /// Boxed, because buffers in the archive are found by their address.
    payload: Box<Payload>,
    archived: PhantomData<fn() -> A>,
}

impl<A: Checked> Opened<A> {
    pub(crate) fn new(payload: Payload) -> Result<Self> {
        payload.check()?;
        let payload = Box::new(payload);
        let registration = lookup::register_view(&payload);
        access::<A>(payload.body()).map_err(explain)?;
        Ok(Self { _registration: registration, payload, archived: PhantomData })
    }
}

impl<A: Portable> Opened<A> {
    #[inline]
    pub(crate) fn get(&self) -> &A {
        // SAFETY: `new` validated these bytes as an `A`, and nothing changes them.
        unsafe { rkyv::access_unchecked(self.payload.body()) }
    }

    pub(crate) fn into_payload(self) -> Payload {
        drop(self._registration);
        *self.payload
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::base::ErrorKind;
    use crate::codec::to_payload;

    #[test]
    fn a_table_with_an_absurd_capacity_is_invalid() {
        let mut payload = to_payload(HashMap::from([(1_u8, 2_u8)])).unwrap();
        let mut body = payload.body().to_vec();
        *body.last_chunk_mut().unwrap() = (u64::MAX - 1).to_le_bytes();
        payload.set_body(&body);
        let error =
            decode_owned::<HashMap<u8, u8>, rkyv::with::Identity>(&mut payload).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
    }
}
