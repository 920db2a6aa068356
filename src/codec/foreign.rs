//! Lets values travel that rkyv does not know.

use std::error::Error as StdError;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use rkyv::rancor::{Fallible, Source};
use rkyv::ser::{Allocator, Writer};
use rkyv::vec::{ArchivedVec, VecResolver};
use rkyv::{Archive, Deserialize, Place, Serialize};

use super::refuse;

/// A way of your own to turn a `T` into bytes and back, for [`Coded`].
///
/// ```
/// use ringleader::{Codec, Coded, task};
/// use std::net::SocketAddr;
///
/// struct AsText;
///
/// impl Codec<SocketAddr> for AsText {
///     type Error = Box<dyn std::error::Error + Send + Sync>;
///
///     fn encode(address: &SocketAddr) -> Result<Vec<u8>, Self::Error> {
///         Ok(address.to_string().into_bytes())
///     }
///
///     fn decode(bytes: &[u8]) -> Result<SocketAddr, Self::Error> {
///         Ok(std::str::from_utf8(bytes)?.parse()?)
///     }
/// }
///
/// #[task]
/// fn port(address: Coded<SocketAddr, AsText>) -> u16 {
///     address.port()
/// }
///
/// let job = port::job(Coded::new("127.0.0.1:80".parse().unwrap()));
/// ```
pub trait Codec<T> {
    /// Its text becomes that of an `Invalid` error, for the one job.
    type Error: Into<Box<dyn StdError + Send + Sync>>;

    /// Writes a value. In a payload of more than 2 KiB it is called twice.
    fn encode(value: &T) -> Result<Vec<u8>, Self::Error>;

    /// Reads what [`encode`](Self::encode) wrote.
    fn decode(bytes: &[u8]) -> Result<T, Self::Error>;
}

/// A `T` that travels as the bytes which the [`Codec`] `C` makes of it. It dereferences to the `T`.
pub struct Coded<T, C>(T, PhantomData<fn() -> C>);

impl<T, C> Coded<T, C> {
    /// Wraps a value.
    pub fn new(value: T) -> Self {
        Self(value, PhantomData)
    }

    /// Unwraps it.
    pub fn into_inner(self) -> T {
        self.0
    }
}

impl<T, C> From<T> for Coded<T, C> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

impl<T, C> Deref for Coded<T, C> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T, C> DerefMut for Coded<T, C> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: Clone, C> Clone for Coded<T, C> {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl<T: PartialEq, C> PartialEq for Coded<T, C> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T: Eq, C> Eq for Coded<T, C> {}

impl<T: fmt::Debug, C> fmt::Debug for Coded<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<T, C> Archive for Coded<T, C> {
    type Archived = ArchivedVec<u8>;
    type Resolver = (usize, VecResolver);

    fn resolve(&self, (len, resolver): Self::Resolver, out: Place<ArchivedVec<u8>>) {
        ArchivedVec::resolve_from_len(len, resolver, out);
    }
}

impl<T, C: Codec<T>, S: Fallible<Error: Source> + Allocator + Writer + ?Sized> Serialize<S>
    for Coded<T, C>
{
    fn serialize(&self, serializer: &mut S) -> Result<Self::Resolver, S::Error> {
        let bytes = C::encode(&self.0).map_err(|why| refuse::<S::Error>(why.into().to_string()))?;
        Ok((bytes.len(), ArchivedVec::serialize_from_slice(&bytes, serializer)?))
    }
}

impl<T, C: Codec<T>, D: Fallible<Error: Source> + ?Sized> Deserialize<Coded<T, C>, D>
    for ArchivedVec<u8>
{
    fn deserialize(&self, _: &mut D) -> Result<Coded<T, C>, D::Error> {
        C::decode(self).map(Coded::new).map_err(|why| refuse(why.into().to_string()))
    }
}

/// A `T` that travels through serde. Make one with `Serde::new(value)`.
#[cfg(feature = "serde")]
pub type Serde<T> = Coded<T, MessagePack>;

/// The codec of [`Serde`]. Its format describes itself, so that untagged enums, flattened and
/// skipped fields, and values such as `serde_json::Value` all work.
#[cfg(feature = "serde")]
#[derive(Debug)]
#[non_exhaustive]
pub struct MessagePack;

#[cfg(feature = "serde")]
impl<T: serde::Serialize + serde::de::DeserializeOwned> Codec<T> for MessagePack {
    type Error = Box<dyn StdError + Send + Sync>;

    fn encode(value: &T) -> Result<Vec<u8>, Self::Error> {
        Ok(rmp_serde::to_vec_named(value)?)
    }

    fn decode(bytes: &[u8]) -> Result<T, Self::Error> {
        // Serde's frames are larger than rkyv's.
        const MAX_DEPTH: usize = super::refusal::MAX_DEPTH / 4;
        let mut deserializer = rmp_serde::Deserializer::from_read_ref(bytes);
        // It refuses the depth that it is given.
        deserializer.set_max_depth(MAX_DEPTH + 1);
        T::deserialize(&mut deserializer).map_err(|error| match error {
            rmp_serde::decode::Error::DepthLimitExceeded => {
                format!("it is nested more than {MAX_DEPTH} deep").into()
            }
            other => other.into(),
        })
    }
}
