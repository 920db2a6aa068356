//! Arrays in shared memory, of which only a handle travels.

mod archived;
mod element;
mod exclusive;
mod shared;

pub use archived::{ArchivedBuffer, ArchivedBufferMut};
pub use element::Element;
pub use exclusive::BufferMut;
pub use shared::{Buffer, address_for_writing};
