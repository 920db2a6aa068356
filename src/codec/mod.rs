//! Turns values into payloads and back, with rkyv.

pub mod adapters;
pub(crate) mod attachments;
pub mod foreign;
mod lazy;
pub(crate) mod lookup;
pub mod parameters;
pub mod path;
mod scratch;

use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::panic::AssertUnwindSafe;

use ringleader_shm::frame::{BodyWriter, Payload};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{BoxedError, Source, Strategy};
use rkyv::ser::sharing::Share;
use rkyv::ser::{Positional, Writer, WriterExt};
use rkyv::validation::archive::ArchiveValidator;
use rkyv::validation::shared::SharedValidator;
use rkyv::{Archive, Place, Portable};

use self::attachments::Outgoing;
use self::lazy::Lazy;
use self::parameters::Parameter;
use self::scratch::Scratch;
use crate::{Error, ErrorKind, Result};

/// How many pointers deep a value may be nested. Checking and decoding recurse once for each.
pub(crate) const MAX_DEPTH: usize = 512;
/// A body is aligned to this. A type that needs more could be read only at a lucky address.
const MAX_ALIGN: usize = 16;

pub type Serializer<'a> =
    Strategy<rkyv::ser::Serializer<Sink<'a>, Scratch, Lazy<Share>>, BoxedError>;
pub type Deserializer = Strategy<Lazy<rkyv::de::Pool>, BoxedError>;
pub type Validator<'a> =
    Strategy<rkyv::validation::Validator<ArchiveValidator<'a>, Lazy<SharedValidator>>, BoxedError>;

/// An archived type that can be validated.
pub trait Checked: Portable + for<'a> CheckBytes<Validator<'a>> + 'static {}
impl<A: Portable + for<'a> CheckBytes<Validator<'a>> + 'static> Checked for A {}

/// Lets rkyv write a body.
pub struct Sink<'a>(BodyWriter<'a>);

impl Positional for Sink<'_> {
    #[inline(always)]
    fn pos(&self) -> usize {
        self.0.position()
    }
}

impl Writer<BoxedError> for Sink<'_> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) -> Result<(), BoxedError> {
        self.0.write(bytes);
        // Rkyv would panic on an offset that its pointers cannot hold.
        if self.0.position() > rkyv::primitive::FixedIsize::MAX as usize {
            return Err(refuse_size("it passes 2 GiB, which needs the `pointer_width_64` feature"));
        }
        Ok(())
    }
}

/// The cause of an encoding error that is reported as [`ErrorKind::TooLarge`].
#[derive(Debug)]
struct OverLimit(String);

impl std::fmt::Display for OverLimit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for OverLimit {}

#[cold]
fn refuse_size<E: Source>(why: impl Into<String>) -> E {
    E::new(OverLimit(why.into()))
}

fn too_deep() -> String {
    format!("it is nested more than {MAX_DEPTH} deep")
}

/// An error that rkyv can carry.
#[cold]
pub(crate) fn refuse<E: Source>(why: impl Into<String>) -> E {
    E::new(std::io::Error::other(why.into()))
}

/// It costs nothing, because `align` is a constant.
#[inline(always)]
fn check_alignment(align: usize) -> Result<(), BoxedError> {
    if align > MAX_ALIGN {
        return Err(refuse(format!(
            "a type is aligned to {align}, and only the elements of a buffer can pass {MAX_ALIGN}"
        )));
    }
    Ok(())
}

#[cold]
fn explain(error: BoxedError) -> Error {
    // Rkyv names this cause only in the innermost of the notes that it wraps an error in.
    let chain = std::iter::successors(Some(BoxedError::inner(&error)), |it| it.source());
    let innermost_note = chain.filter(|it| it.source().is_some()).last();
    if innermost_note.is_some_and(|note| format!("{note:#}").contains("maximum subtree depth")) {
        return Error::new(ErrorKind::TooLarge, too_deep());
    }
    let is_over_limit = BoxedError::inner(&error).is::<OverLimit>();
    let kind = if is_over_limit { ErrorKind::TooLarge } else { ErrorKind::Invalid };
    Error::new(kind, error.to_string())
}

/// The buffers of a value that has been written. Its `BufferMut`s have not moved yet.
#[must_use]
#[allow(clippy::box_collection, reason = "one word is returned in a register")]
pub struct Enclosures(Option<Box<Vec<Outgoing>>>);

impl Enclosures {
    /// Whether the value must be dropped before they can be attached.
    #[inline]
    pub(crate) fn has_moves(&self) -> bool {
        self.0.as_ref().is_some_and(|list| list.iter().any(|it| matches!(it, Outgoing::Moved(_))))
    }

    /// Attaches them. Call it after dropping the value that was encoded.
    #[inline(always)]
    pub(crate) fn commit(self, payload: &mut Payload) -> Result<()> {
        match self.0 {
            None => Ok(()),
            Some(list) => attachments::commit(*list, payload),
        }
    }
}

struct Root<'a, P: Parameter>(P::Source<'a>);

impl<P: Parameter> Archive for Root<'_, P> {
    type Archived = P::Archived;
    type Resolver = P::Resolver;

    #[inline]
    fn resolve(&self, resolver: P::Resolver, out: Place<P::Archived>) {
        P::resolve(self.0, resolver, out);
    }
}

#[inline(always)]
fn write_root<P: Parameter>(
    source: P::Source<'_>,
    to: &mut Serializer<'_>,
) -> Result<usize, BoxedError> {
    check_alignment(align_of::<P::Archived>())?;
    let resolver = P::serialize(source, to)?;
    if !to.pos().is_multiple_of(align_of::<P::Archived>()) {
        to.align_for::<P::Archived>()?;
    }
    // SAFETY: the resolver is this value's, and the position is aligned for its archive.
    unsafe { to.resolve_aligned(&Root::<P>(source), resolver) }
}

/// Writes a value into an empty payload. One that is too long for a ring is measured first, and
/// then written once, straight into the shared heap.
#[inline(always)]
pub fn encode<P: Parameter>(source: P::Source<'_>, payload: &mut Payload) -> Result<Enclosures> {
    let mut serializer =
        rkyv::ser::Serializer::new(Sink(BodyWriter::new(payload)), Scratch, Lazy::new());
    let collector = attachments::Collector::new();
    write_root::<P>(source, Strategy::wrap(&mut serializer)).map_err(explain)?;
    let enclosures = Enclosures(collector.finish());
    match serializer.writer.0.counted() {
        None => Ok(enclosures),
        Some(len) => encode_in_block::<P>(source, len, payload),
    }
}

#[inline(never)]
fn encode_in_block<P: Parameter>(
    source: P::Source<'_>,
    mut len: usize,
    payload: &mut Payload,
) -> Result<Enclosures> {
    // A second try is for a value that grew, through a lock or an atomic, after it was measured.
    for _ in 0..2 {
        let sink = Sink(BodyWriter::in_block(payload, crate::heap::get()?.allocate(len)?));
        let mut serializer = rkyv::ser::Serializer::new(sink, Scratch, Lazy::new());
        let collector = attachments::Collector::new();
        write_root::<P>(source, Strategy::wrap(&mut serializer)).map_err(explain)?;
        len = serializer.writer.0.position();
        if serializer.writer.0.finish_block() {
            return Ok(Enclosures(collector.finish()));
        }
    }
    Err(Error::invalid("it kept growing while it was being written"))
}

/// Writes a value and gives it up.
#[inline(always)]
pub(crate) fn encode_owned<T: parameters::Travels<W>, W: 'static>(
    value: T,
    payload: &mut Payload,
) -> Result<()> {
    let enclosures = encode::<parameters::Owned<T, W>>(&value, payload)?;
    drop(value);
    enclosures.commit(payload)
}

/// Like [`encode_owned`], away from the dispatch path.
pub(crate) fn to_payload<T: parameters::Travels>(value: T) -> Result<Payload> {
    let mut payload = Payload::default();
    encode_owned(value, &mut payload).map(|()| payload)
}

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

/// Like [`decode_owned`], for a body that has no attachments. It must be aligned to 16.
#[inline(always)]
pub(crate) fn decode_plain<T: parameters::Travels>(body: &[u8]) -> Result<T> {
    let mut pool = Lazy::new();
    access(body).and_then(|it| T::read_copy(it, Strategy::wrap(&mut pool))).map_err(explain)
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
