//! What the targets share.

mod input;
mod seeds;

pub use input::Input;
pub use seeds::sow;
