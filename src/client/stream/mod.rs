//! Jobs whose task yields items, and their readers.

pub mod outlet;
mod reader;

pub use reader::{Streamed, stream_method};
