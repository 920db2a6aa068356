//! The immutable buffer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Deref, RangeBounds};

use bytemuck::Pod;
use ringleader_shm::heap::Bytes;

use super::BufferMut;
use super::element::Element;
use crate::base::Result;

/// An immutable array in shared memory. Cloning it, slicing it and sending it copy nothing.
///
/// Its memory stays valid for as long as any process holds a part of it, even if the process that
/// made it has died. `T` is a number, or any other [`bytemuck::Pod`] type.
///
/// ```
/// let numbers = ringleader::Buffer::from_slice(&[1_u32, 2, 3, 4])?;
/// assert_eq!(*numbers.slice(1..3), [2, 3]);
/// # Ok::<(), ringleader::Error>(())
/// ```
pub struct Buffer<T> {
    pub(in crate::codec) bytes: Bytes,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    /// `bytes` must be aligned for `T`, and a whole number of them.
    pub(in crate::codec) fn new(bytes: Bytes) -> Self {
        Self { bytes, element: PhantomData }
    }

    /// Copies `items` into shared memory.
    pub fn from_slice(items: &[T]) -> Result<Self> {
        BufferMut::from_slice(items).map(BufferMut::freeze)
    }

    /// A part of this buffer, in constant time. It keeps the whole allocation alive.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds, as indexing does.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let bounds = (range.start_bound().cloned(), range.end_bound().cloned());
        let len = size_of_val(&self[bounds]);
        let first = match bounds.0 {
            Bound::Included(first) => first,
            Bound::Excluded(before) => before + 1,
            Bound::Unbounded => 0,
        };
        let start = first * size_of::<T>();
        Self::new(self.bytes.slice(start..start + len))
    }
}

/// For the Python package, which reaches the bytes only through pointers. See
/// [`Bytes::address_for_writing`].
pub fn address_for_writing(buffer: &Buffer<u8>) -> Result<*mut u8> {
    Ok(buffer.bytes.address_for_writing()?)
}

impl<T> Clone for Buffer<T> {
    fn clone(&self) -> Self {
        Self { bytes: self.bytes.clone(), element: PhantomData }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.bytes)
    }
}

impl<T: Pod> AsRef<[T]> for Buffer<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<'a, T: Pod> IntoIterator for &'a Buffer<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T: Pod> BufferMut<T> {
    /// Makes it immutable, and so shareable. Nothing is copied.
    pub fn freeze(self) -> Buffer<T> {
        Buffer::new(self.into_bytes().freeze())
    }
}

impl<T: Pod> From<BufferMut<T>> for Buffer<T> {
    fn from(buffer: BufferMut<T>) -> Self {
        buffer.freeze()
    }
}

impl<T: Pod + PartialEq> PartialEq for Buffer<T> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<T: Pod + Eq> Eq for Buffer<T> {}

impl<T: Pod> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer<{}>(len {})", std::any::type_name::<T>(), self.len())
    }
}
