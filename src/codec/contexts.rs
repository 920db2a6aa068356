//! The serializer, the deserializer and the validator that rkyv is used with.

use ringleader_shm::frame::BodyWriter;
use rkyv::Portable;
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{BoxedError, Strategy};
use rkyv::ser::sharing::Share;
use rkyv::ser::{Positional, Writer};
use rkyv::validation::archive::ArchiveValidator;
use rkyv::validation::shared::SharedValidator;

use super::lazy::Lazy;
use super::refusal::refuse_size;
use super::scratch::Scratch;

pub type Serializer<'a> =
    Strategy<rkyv::ser::Serializer<Sink<'a>, Scratch, Lazy<Share>>, BoxedError>;
pub type Deserializer = Strategy<Lazy<rkyv::de::Pool>, BoxedError>;
pub type Validator<'a> =
    Strategy<rkyv::validation::Validator<ArchiveValidator<'a>, Lazy<SharedValidator>>, BoxedError>;

/// An archived type that can be validated.
pub trait Checked: Portable + for<'a> CheckBytes<Validator<'a>> + 'static {}
impl<A: Portable + for<'a> CheckBytes<Validator<'a>> + 'static> Checked for A {}

/// Lets rkyv write a body.
pub struct Sink<'a>(pub(super) BodyWriter<'a>);

impl Positional for Sink<'_> {
    #[inline(always)]
    fn pos(&self) -> usize {
        self.0.position()
    }
}

impl Writer<BoxedError> for Sink<'_> {
    #[inline(always)]
    fn write(&mut self, bytes: &[u8]) -> Result<(), BoxedError> {
        self.0.write(bytes);
        // Rkyv would panic on an offset that its pointers cannot hold.
        if self.0.position() > rkyv::primitive::FixedIsize::MAX as usize {
            return Err(refuse_size("it passes 2 GiB, which needs the `pointer_width_64` feature"));
        }
        Ok(())
    }
}
