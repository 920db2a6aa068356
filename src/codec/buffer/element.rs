//! What a buffer can hold.

/// The same as [`bytemuck::Pod`]. It has a name of its own so that the compiler's error can say what to do.
#[diagnostic::on_unimplemented(
    message = "a buffer cannot hold `{Self}`",
    label = "the elements of a buffer must be `bytemuck::Pod`",
    note = "for a struct of numbers, write `#[repr(C)]` and `#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]`; that needs bytemuck's feature `derive`",
    note = "any other data can be sent in a `Vec`, or shared in a `ringleader::Shared`"
)]
pub trait Element: bytemuck::Pod {}

#[diagnostic::do_not_recommend]
impl<T: bytemuck::Pod> Element for T {}
