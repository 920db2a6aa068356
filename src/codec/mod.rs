//! Turns values into payloads and back, with rkyv.

pub(crate) mod attachments;
mod lazy;
pub(crate) mod lookup;
mod refusal;

mod scratch;

mod contexts;

pub mod adapters;
pub mod buffer;
pub mod foreign;
pub mod parameters;
pub mod path;
pub mod time;

mod reading;
mod writing;

pub mod shared;

pub use attachments::Attachments;
pub use contexts::{Checked, Deserializer, Serializer};
pub use reading::decode_owned;
pub(crate) use reading::{Opened, decode, decode_plain};
pub(crate) use refusal::refuse;
pub use writing::encode;
pub(crate) use writing::{encode_flat, encode_owned, to_payload};
