//! In a body, a buffer is the index of one of the frame's attachments.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use bytemuck::Pod;
use ringleader_shm::frame::Attachment;
use ringleader_shm::heap::{Bytes, BytesMut};
use rkyv::bytecheck::{CheckBytes, Verify};
use rkyv::munge::munge;
use rkyv::rancor::{Fallible, Source};
use rkyv::rend::u32_le;
use rkyv::{Archive, Deserialize, Place, Portable, Serialize};

use super::{Buffer, BufferMut};
use crate::codec::attachments::{Outgoing, attach};
use crate::codec::{lookup, refuse};

/// A [`Buffer`] inside an archive. It dereferences to the buffer's elements.
///
/// Each dereference looks the buffer up, so in a loop take the slice first.
#[derive(Portable, CheckBytes)]
#[bytecheck(crate = rkyv::bytecheck, verify)]
#[repr(C)]
pub struct ArchivedBuffer<T> {
    index: u32_le,
    element: PhantomData<T>,
}

/// A [`BufferMut`] inside an archive. Its elements can be reached only by owning it.
#[derive(Portable, CheckBytes)]
#[bytecheck(crate = rkyv::bytecheck)]
#[repr(C)]
pub struct ArchivedBufferMut<T> {
    index: u32_le,
    /// The pointer makes it not `Sync`, by which `#[task]` finds it behind `&Archived<_>`.
    element: PhantomData<*mut T>,
}

fn holds<T: Pod>(bytes: &[u8]) -> bool {
    bytemuck::try_cast_slice::<u8, T>(bytes).is_ok()
}

#[inline]
fn shared<T: Pod>(attachment: &Attachment) -> Option<&Bytes> {
    match attachment {
        Attachment::Shared(bytes) if holds::<T>(bytes) => Some(bytes),
        _ => None,
    }
}

/// Any other attachment stays, because a slice of it may be borrowed.
fn take_exclusive<T: Pod>(attachment: &mut Attachment) -> Option<BytesMut> {
    match std::mem::replace(attachment, Attachment::Taken) {
        Attachment::Exclusive(bytes) if bytes.check().is_ok() && holds::<T>(&bytes) => Some(bytes),
        other => {
            *attachment = other;
            None
        }
    }
}

fn missing<E: Source>() -> E {
    refuse("a buffer is not among the frame's attachments, or was already taken from them")
}

#[inline(always)]
fn attach_or_refuse<E: Source>(item: impl FnOnce() -> Outgoing) -> Result<u32, E> {
    attach(item).ok_or_else(|| refuse("a buffer can be serialized only into a job or a result"))
}

// SAFETY: no invariant of the type is needed for memory safety; this only rejects bad indices.
unsafe impl<T: Pod, C: Fallible<Error: Source> + ?Sized> Verify<C> for ArchivedBuffer<T> {
    fn verify(&self, _: &mut C) -> Result<(), C::Error> {
        self.with_bytes(|_| ()).ok_or_else(missing)
    }
}

impl<T: Pod> ArchivedBuffer<T> {
    #[inline]
    fn with_bytes<R>(&self, look: impl Fn(&Bytes) -> R) -> Option<R> {
        let (address, index) = (std::ptr::from_ref(self).addr(), self.index.into());
        lookup::with_lent(address, index, |it| shared::<T>(it).map(&look))
            .or_else(|| shared::<T>(&lookup::find(address, index)?).map(look))
    }

    /// A handle on the same memory, which may outlive the archive.
    pub fn to_buffer(&self) -> Buffer<T> {
        Buffer::new(self.with_bytes(Bytes::clone).expect(OUTSIDE))
    }
}

const OUTSIDE: &str =
    "an archived buffer is readable only where its frame has it, and not in a copy or after `fork`";

impl<T: Pod> Deref for ArchivedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let found = lookup::find_for_borrow(std::ptr::from_ref(self).addr(), self.index.into());
        let bytes = found.as_ref().and_then(shared::<T>).expect(OUTSIDE);
        let elements = std::ptr::from_ref::<[T]>(bytemuck::cast_slice(bytes));
        // SAFETY: the bytes are immutable, and `find_for_borrow` promises that they outlast `self`.
        unsafe { &*elements }
    }
}

impl<T> fmt::Debug for ArchivedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArchivedBuffer(#{})", self.index)
    }
}

impl<T> fmt::Debug for ArchivedBufferMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArchivedBufferMut(#{})", self.index)
    }
}

impl<T: Pod> Archive for Buffer<T> {
    type Archived = ArchivedBuffer<T>;
    type Resolver = u32;

    fn resolve(&self, attached: u32, out: Place<ArchivedBuffer<T>>) {
        munge!(let ArchivedBuffer { index, .. } = out);
        index.write(attached.into());
    }
}

impl<T: Pod, S: Fallible<Error: Source> + ?Sized> Serialize<S> for Buffer<T> {
    fn serialize(&self, _: &mut S) -> Result<u32, S::Error> {
        self.bytes.prefetch_count();
        attach_or_refuse(|| Outgoing::Shared(self.bytes.clone()))
    }
}

impl<T: Pod, D: Fallible<Error: Source> + ?Sized> Deserialize<Buffer<T>, D> for ArchivedBuffer<T> {
    fn deserialize(&self, _: &mut D) -> Result<Buffer<T>, D::Error> {
        self.with_bytes(Bytes::clone).map(Buffer::new).ok_or_else(missing)
    }
}

impl<T: Pod> Archive for BufferMut<T> {
    type Archived = ArchivedBufferMut<T>;
    type Resolver = u32;

    fn resolve(&self, attached: u32, out: Place<ArchivedBufferMut<T>>) {
        munge!(let ArchivedBufferMut { index, .. } = out);
        index.write(attached.into());
    }
}

impl<T: Pod, S: Fallible<Error: Source> + ?Sized> Serialize<S> for BufferMut<T> {
    fn serialize(&self, _: &mut S) -> Result<u32, S::Error> {
        attach_or_refuse(|| Outgoing::Moved(self.move_slot.get_or_init(Default::default).clone()))
    }
}

impl<T: Pod, D: Fallible<Error: Source> + ?Sized> Deserialize<BufferMut<T>, D>
    for ArchivedBufferMut<T>
{
    fn deserialize(&self, _: &mut D) -> Result<BufferMut<T>, D::Error> {
        lookup::with_lent(std::ptr::from_ref(self).addr(), self.index.into(), take_exclusive::<T>)
            .map(BufferMut::new)
            .ok_or_else(missing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::{Opened, to_payload};

    /// As when a bridge has the body already, and is sent the small buffer again.
    #[test]
    fn a_slice_does_not_depend_on_another_view_of_the_same_body() {
        type Value = (Buffer<u8>, Vec<u8>);
        let value: Value = (Buffer::from_slice(b"kept").unwrap(), vec![0; 4096]);
        let payload = to_payload(value).unwrap();
        let twin = || {
            let mut twin = payload.share();
            twin.attach(vec![Attachment::Shared(Buffer::from_slice(b"kept").unwrap().bytes)]);
            Opened::<rkyv::Archived<Value>>::new(twin).unwrap()
        };
        for keeps_first in [true, false] {
            let (first, second) = (twin(), twin());
            let (kept, dropped) = if keeps_first { (first, second) } else { (second, first) };
            let slice: &[u8] = &kept.get().0;
            drop(dropped);
            assert_eq!(kept.get().0.as_ptr(), slice.as_ptr());
            assert_eq!(slice, b"kept");
        }
    }
}
