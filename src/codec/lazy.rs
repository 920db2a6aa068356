//! Rkyv's tables of shared pointers. Few values have any, and even an empty table takes as long to
//! make and drop as a small value takes to read.

use std::any::TypeId;

use ringleader_shm::OptionalBox;
use rkyv::de::{ErasedPtr, Metadata, Pool, Pooling, PoolingState};
use rkyv::rancor::BoxedError;
use rkyv::ser::Sharing;
use rkyv::ser::sharing::{Share, SharingState};
use rkyv::validation::SharedContext;
use rkyv::validation::shared::{SharedValidator, ValidationState};

/// A `T` that is made on first use.
pub struct Lazy<T>(OptionalBox<T>);

impl<T: Default> Lazy<T> {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self(OptionalBox::default())
    }

    fn get(&mut self) -> &mut T {
        self.0.get_or_insert_default()
    }
}

impl Sharing<BoxedError> for Lazy<Share> {
    fn start_sharing(&mut self, address: usize) -> SharingState {
        Sharing::<BoxedError>::start_sharing(self.get(), address)
    }

    fn finish_sharing(&mut self, address: usize, position: usize) -> Result<(), BoxedError> {
        self.get().finish_sharing(address, position)
    }
}

impl SharedContext<BoxedError> for Lazy<SharedValidator> {
    fn start_shared(
        &mut self,
        id: TypeId,
        pointer: ErasedPtr,
        is_equal: unsafe fn(Metadata, Metadata) -> bool,
    ) -> Result<ValidationState, BoxedError> {
        self.get().start_shared(id, pointer, is_equal)
    }

    fn finish_shared(&mut self, id: TypeId, pointer: ErasedPtr) -> Result<(), BoxedError> {
        self.get().finish_shared(id, pointer)
    }
}

impl Pooling<BoxedError> for Lazy<Pool> {
    fn start_pooling(&mut self, address: usize) -> PoolingState {
        Pooling::<BoxedError>::start_pooling(self.get(), address)
    }

    unsafe fn finish_pooling(
        &mut self,
        address: usize,
        pointer: ErasedPtr,
        drop: unsafe fn(ErasedPtr),
    ) -> Result<(), BoxedError> {
        // SAFETY: the caller's promises are the same.
        unsafe { self.get().finish_pooling(address, pointer, drop) }
    }
}
