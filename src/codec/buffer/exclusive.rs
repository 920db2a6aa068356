//! The mutable buffer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use bytemuck::Pod;
use ringleader_shm::heap::BytesMut;
use ringleader_shm::lock;

use super::element::Element;
use crate::base::{Error, ErrorKind, Result, heap};
use crate::codec::attachments::MoveSlot;

/// A mutable array in shared memory, with one owner among all processes.
///
/// Passing it to a task moves it, so the task can change it in place and return it. A job that
/// fails loses it. `T` is a number, or any other [`bytemuck::Pod`] type.
///
/// ```
/// let mut samples = ringleader::BufferMut::<f32>::zeroed(1024)?;
/// samples[0] = 1.0;
/// let halves = samples.into_chunks(512);
/// assert_eq!(ringleader::BufferMut::join(halves)?.len(), 1024);
/// # Ok::<(), ringleader::Error>(())
/// ```
pub struct BufferMut<T> {
    /// `None` only while it is being consumed.
    bytes: Option<BytesMut>,
    pub(super) move_slot: OnceLock<MoveSlot>,
    element: PhantomData<T>,
}

impl<T: Element> BufferMut<T> {
    /// `bytes` must be aligned for `T`, and a whole number of them.
    pub(crate) fn new(bytes: BytesMut) -> Self {
        bytes.guard();
        // C code may write through a pointer that was taken for reading.
        let _ = bytes.allow_writes();
        Self { bytes: Some(bytes), move_slot: OnceLock::new(), element: PhantomData }
    }

    fn size_of(len: usize) -> Result<usize> {
        const {
            assert!(size_of::<T>() > 0, "the elements of a buffer cannot be zero-sized");
            assert!(align_of::<T>() <= 256, "the elements of a buffer align to at most 256");
        }
        len.checked_mul(size_of::<T>()).ok_or_else(|| {
            Error::new(ErrorKind::TooLarge, format!("{len} elements overflow the address space"))
        })
    }

    /// A buffer of `len` zeros.
    pub fn zeroed(len: usize) -> Result<Self> {
        Ok(Self::new(heap::get()?.allocate_zeroed(Self::size_of(len)?)?))
    }

    /// A buffer of `len` elements that are zero or left over from earlier data of this process.
    pub fn for_overwrite(len: usize) -> Result<Self> {
        Ok(Self::new(heap::get()?.allocate(Self::size_of(len)?)?))
    }

    /// Copies `items` into shared memory.
    pub fn from_slice(items: &[T]) -> Result<Self> {
        let mut buffer = Self::for_overwrite(items.len())?;
        buffer.copy_from_slice(items);
        Ok(buffer)
    }

    pub(crate) fn into_bytes(mut self) -> BytesMut {
        self.bytes.take().expect("a buffer is consumed once")
    }

    /// Splits it into parts of `len` elements, of which the last may be shorter. An empty buffer
    /// is one empty part. Nothing is copied.
    ///
    /// # Panics
    ///
    /// If `len` is zero.
    #[track_caller]
    pub fn into_chunks(self, len: usize) -> Vec<Self> {
        assert!(len > 0, "a chunk must have at least one element");
        self.into_parts(|_| len)
    }

    /// The same, with the length of each part from the number of elements that are left.
    pub(crate) fn into_parts(self, part_len: impl Fn(usize) -> usize) -> Vec<Self> {
        let (mut rest, mut parts) = (self.into_bytes(), Vec::new());
        while let size = part_len(rest.len() / size_of::<T>()).saturating_mul(size_of::<T>())
            && size < rest.len()
        {
            parts.push(Self::new(rest.split_to(size)));
        }
        parts.push(Self::new(rest));
        parts
    }

    /// Puts parts together, in order. Nothing is copied if each directly follows the one before it
    /// in one buffer. Parts that have been to another host do not, and are copied into a new one.
    ///
    /// It fails with [`ErrorKind::Invalid`] if there are none.
    pub fn join(parts: impl IntoIterator<Item = Self>) -> Result<Self> {
        let mut runs: Vec<BytesMut> = Vec::new();
        for part in parts.into_iter().map(Self::into_bytes) {
            match runs.last_mut() {
                Some(run) => run.unsplit(part).unwrap_or_else(|apart| runs.push(apart)),
                None => runs.push(part),
            }
        }
        if runs.len() < 2 {
            return runs
                .pop()
                .map(Self::new)
                .ok_or_else(|| Error::invalid("there are no parts to join"));
        }
        let mut whole = heap::get()?.allocate(runs.iter().map(|run| run.len()).sum())?;
        runs.into_iter().fold(0, |at, run| {
            whole[at..at + run.len()].copy_from_slice(&run);
            at + run.len()
        });
        Ok(Self::new(whole))
    }
}

impl<T> Drop for BufferMut<T> {
    fn drop(&mut self) {
        if let Some(move_slot) = self.move_slot.get() {
            *lock(move_slot) = self.bytes.take();
        }
    }
}

impl<T: Pod> Deref for BufferMut<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.bytes.as_deref().map_or(&[], bytemuck::cast_slice)
    }
}

impl<T: Pod> DerefMut for BufferMut<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        self.bytes.as_deref_mut().map_or(&mut [], bytemuck::cast_slice_mut)
    }
}

impl<T: Pod> AsRef<[T]> for BufferMut<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for BufferMut<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod> fmt::Debug for BufferMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferMut<{}>(len {})", std::any::type_name::<T>(), self.len())
    }
}
