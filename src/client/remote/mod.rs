//! Values that stay with one process, and handles on them that can go anywhere.

mod state;

mod handle;

mod making;

pub use handle::Remote;
