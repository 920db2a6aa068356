//! Rkyv's scratch memory. Its own arena would have to be fetched for every value, and most small
//! values need none.

use std::alloc::{Layout, alloc, dealloc};
use std::ptr::NonNull;

use rkyv::rancor::BoxedError;
use rkyv::ser::Allocator;

/// Takes each piece from the global allocator.
pub struct Scratch;

// SAFETY: each piece is a fresh allocation with the layout that was asked for.
unsafe impl Allocator<BoxedError> for Scratch {
    unsafe fn push_alloc(&mut self, layout: Layout) -> Result<NonNull<[u8]>, BoxedError> {
        // SAFETY: the trait requires the size to be above zero.
        let start = NonNull::new(unsafe { alloc(layout) });
        let start = start.ok_or_else(|| {
            super::refusal::refuse_size::<BoxedError>("there is no memory to encode it")
        })?;
        Ok(NonNull::slice_from_raw_parts(start, layout.size()))
    }

    unsafe fn pop_alloc(&mut self, start: NonNull<u8>, layout: Layout) -> Result<(), BoxedError> {
        // SAFETY: the trait requires that `push_alloc` returned it for this layout.
        unsafe { dealloc(start.as_ptr(), layout) };
        Ok(())
    }
}
