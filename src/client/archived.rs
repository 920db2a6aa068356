//! In a body, a handle is a few numbers from which another process can make its own.

use std::fmt;
use std::marker::PhantomData;

use ringleader_shm::frame::Attachment;
use ringleader_shm::heap::Token;
use rkyv::bytecheck::CheckBytes;
use rkyv::munge::munge;
use rkyv::rancor::{Fallible, Source};
use rkyv::rend::u64_le;
use rkyv::ser::{Allocator, Writer};
use rkyv::vec::{ArchivedVec, VecResolver};
use rkyv::{Place, Portable};

use crate::base::{Error, Result};
use crate::codec::attachments::{Outgoing, attach};
use crate::codec::{lookup, refuse};

/// What can be made again in another process of its cluster.
pub trait Handle: Sized {
    #[doc(hidden)]
    fn to_words(&self) -> Result<Vec<u64>>;
    #[doc(hidden)]
    fn from_words(words: Words) -> Result<Self>;
}

/// The numbers of an archived handle, and where they lay.
pub struct Words {
    pub(crate) numbers: Vec<u64>,
    address: usize,
}

pub(crate) fn malformed() -> Error {
    Error::invalid("a handle is malformed, or is read outside a task or a view")
}

impl Words {
    /// Attaches a token to the frame that this thread is writing.
    pub(crate) fn for_token(token: &Token) -> Result<Vec<u64>> {
        let outside = || Error::invalid("a handle can be serialized only into a job or a result");
        attach(|| Outgoing::Token(token.clone()))
            .map(|index| vec![index.into()])
            .ok_or_else(outside)
    }

    pub(crate) fn token(&self) -> Result<Token> {
        match self.attachment(0)? {
            Attachment::Token(token) => Ok(token),
            _ => Err(malformed()),
        }
    }

    /// The attachment whose index is the number at `place`.
    pub(crate) fn attachment(&self, place: usize) -> Result<Attachment> {
        let index = self.numbers.get(place).and_then(|&it| u32::try_from(it).ok());
        index.and_then(|index| lookup::find(self.address, index)).ok_or_else(malformed)
    }

    /// Those of a handle that is inside this one, after so many numbers.
    pub(crate) fn after(&self, count: usize) -> Self {
        Self { numbers: self.numbers.iter().skip(count).copied().collect(), address: self.address }
    }
}

/// A [`Worker`](crate::Worker), a [`Pool`](crate::Pool), a [`Remote`](crate::Remote), a
/// [`Topic`](crate::Topic), an actor or an end of a channel, inside an archive.
#[derive(Portable, CheckBytes)]
#[bytecheck(crate = rkyv::bytecheck)]
#[repr(C)]
pub struct ArchivedHandle<H> {
    words: ArchivedVec<u64_le>,
    handle: PhantomData<fn() -> H>,
}

impl<H: Handle> ArchivedHandle<H> {
    /// The handle itself, which may outlive the archive. It fails in a process that is not in the
    /// handle's cluster.
    pub fn to_handle(&self) -> Result<H> {
        let numbers = self.words.iter().map(|word| word.to_native()).collect();
        H::from_words(Words { numbers, address: std::ptr::from_ref(self).addr() })
    }

    pub(crate) fn write<S>(handle: &H, to: &mut S) -> Result<(usize, VecResolver), S::Error>
    where
        S: Fallible<Error: Source> + Allocator + Writer + ?Sized,
    {
        let words = handle.to_words().map_err(|error| refuse::<S::Error>(error.to_string()))?;
        Ok((
            words.len(),
            ArchivedVec::serialize_from_slice(
                &words.into_iter().map(u64_le::from_native).collect::<Vec<_>>(),
                to,
            )?,
        ))
    }

    pub(crate) fn resolve((len, resolver): (usize, VecResolver), out: Place<Self>) {
        munge!(let ArchivedHandle { words, .. } = out);
        ArchivedVec::resolve_from_len(len, resolver, words);
    }
}

impl<H> fmt::Debug for ArchivedHandle<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArchivedHandle<{}>", std::any::type_name::<H>())
    }
}

impl<H: Handle, D: Fallible<Error: Source> + ?Sized> rkyv::Deserialize<H, D> for ArchivedHandle<H> {
    fn deserialize(&self, _: &mut D) -> Result<H, D::Error> {
        self.to_handle().map_err(|error| refuse(error.to_string()))
    }
}

/// Makes a [`Handle`] an rkyv type.
macro_rules! archive_handle {
    ($name:ident $(<$item:ident>)?) => {
        impl $(<$item>)? rkyv::Archive for $name $(<$item>)? {
            type Archived = $crate::ArchivedHandle<Self>;
            type Resolver = (usize, rkyv::vec::VecResolver);

            fn resolve(&self, resolver: Self::Resolver, out: rkyv::Place<Self::Archived>) {
                $crate::ArchivedHandle::resolve(resolver, out);
            }
        }

        impl<S, $($item)?> rkyv::Serialize<S> for $name $(<$item>)?
        where
            S: rkyv::rancor::Fallible<Error: rkyv::rancor::Source> + rkyv::ser::Allocator + rkyv::ser::Writer + ?Sized,
        {
            fn serialize(&self, to: &mut S) -> Result<Self::Resolver, S::Error> {
                $crate::ArchivedHandle::write(self, to)
            }
        }
    };
}
pub(crate) use archive_handle;
