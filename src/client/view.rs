//! A result that is read where it lies.

use std::fmt;
use std::ops::Deref;

use ringleader_shm::frame::Payload;
use rkyv::{Archive, Archived};

use crate::base::Result;
use crate::codec::parameters::Travels;
use crate::codec::{self, Checked, Opened};

/// A validated result in its archived form, which it dereferences to.
///
/// A large one lies in the worker's shared memory and was never copied. It may be kept for any
/// time: it blocks no ring, and it outlives the worker and the cluster.
pub struct View<T: Archive>(Opened<Archived<T>>);

impl<T: Archive<Archived: Checked>> View<T> {
    pub(crate) fn new(payload: Payload) -> Result<Self> {
        Opened::new(payload).map(Self)
    }
}

impl<T: Archive + Travels> View<T> {
    /// Makes an ordinary value of it. This is the only way to a `BufferMut` inside.
    pub fn into_owned(self) -> Result<T> {
        codec::decode_owned(&mut self.0.into_payload())
    }
}

impl<T: Archive> Deref for View<T> {
    type Target = Archived<T>;

    #[inline]
    fn deref(&self) -> &Archived<T> {
        self.0.get()
    }
}

impl<T: Archive<Archived: fmt::Debug>> fmt::Debug for View<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
