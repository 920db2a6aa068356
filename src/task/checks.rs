//! Has the compiler say once, at the right place, that a type cannot travel.
//!
//! A macro writes a constant for each type, which calls one of these functions, and then names the
//! type through [`After`]. If the constant does not compile, that name is an error which has been
//! reported already, and nothing that uses it is reported again.

use rkyv::with::ArchiveWith;

use crate::codec::buffer::{Buffer, BufferMut, Element};
use crate::codec::parameters::Parameter;

/// `T`, once `CHECK` has compiled.
pub type After<T, const CHECK: bool> = <T as Same<CHECK>>::Type;

/// See [`After`].
pub trait Same<const CHECK: bool> {
    /// `Self`.
    type Type: ?Sized;
}

impl<T: ?Sized, const CHECK: bool> Same<CHECK> for T {
    type Type = T;
}

/// Compiles only for a fit parameter or result.
pub const fn is_parameter<P: Parameter>() -> bool {
    true
}

/// Names the element of a buffer. For any other type it names one that is fit.
pub trait Holds<const IS_BUFFER: bool> {
    /// The element.
    type Type;
}

impl<T> Holds<true> for Buffer<T> {
    type Type = T;
}

impl<T> Holds<true> for BufferMut<T> {
    type Type = T;
}

impl<T: ?Sized> Holds<false> for T {
    type Type = u8;
}

/// Compiles only for what a buffer can hold.
pub const fn is_element<T: Element>() -> bool {
    true
}

/// Less than [`Travels`](crate::Travels), which cannot be known of a field that leads back to its type.
#[diagnostic::on_unimplemented(
    message = "a field of the type `{Self}` cannot travel to or from a task",
    label = "not an rkyv type",
    note = "put `#[ringleader::data]` on your own type",
    note = "wrap one that has serde's traits in `ringleader::Serde` (feature `serde`), and any other in `ringleader::Coded`"
)]
pub trait Field<W> {}

#[diagnostic::do_not_recommend]
impl<T, W: ArchiveWith<T>> Field<W> for T {}

/// Compiles only for a fit field, which is written with the rkyv wrapper `W`.
pub const fn is_field<T: Field<W>, W>() -> bool {
    true
}
