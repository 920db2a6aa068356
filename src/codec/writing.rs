//! Writes a value into a payload.

use ringleader_shm::frame::{BodyWriter, Payload, SmallBody};
use rkyv::rancor::{BoxedError, Strategy};
use rkyv::ser::{Positional, WriterExt};
use rkyv::{Archive, Place};

use super::attachments::{self, Attachments};
use super::contexts::{Serializer, Sink};
use super::lazy::Lazy;
use super::parameters::{self, Parameter};
use super::refusal::{check_alignment, explain};
use super::scratch::Scratch;
use crate::base::{Error, Result, heap};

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
pub fn encode<P: Parameter>(source: P::Source<'_>, payload: &mut Payload) -> Result<Attachments> {
    let mut serializer =
        rkyv::ser::Serializer::new(Sink(BodyWriter::new(payload)), Scratch, Lazy::new());
    let collector = attachments::Collector::new();
    write_root::<P>(source, Strategy::wrap(&mut serializer)).map_err(explain)?;
    let attachments = collector.finish();
    match serializer.writer.0.counted() {
        None => Ok(attachments),
        Some(len) => encode_in_block::<P>(source, len, payload),
    }
}

#[inline(never)]
fn encode_in_block<P: Parameter>(
    source: P::Source<'_>,
    mut len: usize,
    payload: &mut Payload,
) -> Result<Attachments> {
    // A second try is for a value that grew, through a lock or an atomic, after it was measured.
    for _ in 0..2 {
        let mut block = heap::get()?.allocate(len)?;
        let sink = Sink(BodyWriter::in_block(payload, &mut block));
        let mut serializer = rkyv::ser::Serializer::new(sink, Scratch, Lazy::new());
        let collector = attachments::Collector::new();
        write_root::<P>(source, Strategy::wrap(&mut serializer)).map_err(explain)?;
        len = serializer.writer.0.position();
        drop(serializer);
        if len <= block.len() {
            payload.set_block(block.freeze().slice(0..len));
            return Ok(collector.finish());
        }
    }
    Err(Error::invalid("it kept growing while it was being written"))
}

/// Writes a small value whose archive is all root into zeroes, and returns its length. For any other
/// value it returns `None`, which the compiler can usually tell.
#[inline(always)]
pub(crate) fn encode_flat<T: parameters::Travels>(
    value: &T,
    body: &mut SmallBody,
) -> Option<usize> {
    let fits = size_of::<T::Wire>() <= size_of::<SmallBody>()
        && align_of::<T::Wire>() <= align_of::<SmallBody>();
    // One with buffers or other parts must remember where those are.
    if !fits || size_of::<T::Pending>() > 0 || std::mem::needs_drop::<T>() {
        return None;
    }
    let mut parts = Payload::default();
    let mut serializer =
        rkyv::ser::Serializer::new(Sink(BodyWriter::new(&mut parts)), Scratch, Lazy::new());
    let resolver = value.write_parts(Strategy::wrap(&mut serializer)).ok()?;
    (serializer.writer.0.position() == 0).then(|| {
        // SAFETY: the room is initialized, and is large enough and aligned for the archive.
        value.write_root(resolver, unsafe { Place::new_unchecked(0, body.as_mut_ptr().cast()) });
        size_of::<T::Wire>()
    })
}

/// Writes a value and gives it up.
#[inline(always)]
pub(crate) fn encode_owned<T: parameters::Travels<W>, W: 'static>(
    value: T,
    payload: &mut Payload,
) -> Result<()> {
    let attachments = encode::<parameters::Owned<T, W>>(&value, payload)?;
    drop(value);
    attachments.commit(payload)
}

/// Like [`encode_owned`], away from the dispatch path.
pub(crate) fn to_payload<T: parameters::Travels>(value: T) -> Result<Payload> {
    let mut payload = Payload::default();
    encode_owned(value, &mut payload).map(|()| payload)
}
