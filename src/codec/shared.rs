//! A value of any type in shared memory.

use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;

use ringleader_shm::frame::Payload;
use rkyv::bytecheck::CheckBytes;
use rkyv::munge::munge;
use rkyv::rancor::{Fallible, Source};
use rkyv::{Archive, Archived, Deserialize, Place, Portable, Serialize};

use super::buffer::{ArchivedBuffer, Buffer};
use super::contexts::Checked;
use super::parameters::{Borrowable, InPlace};
use super::{reading, refuse, writing};
use crate::base::{Error, Result};

/// An immutable value in shared memory, which dereferences to its archived form.
///
/// It is written once, and validated once in each process that gets it. Cloning it and sending it
/// copy nothing, so a job with a large table costs what one with a [`Buffer`] does. A host beyond a
/// bridge is sent one copy.
///
/// ```
/// use std::collections::HashMap;
/// use ringleader::{Shared, task};
///
/// #[task]
/// fn price(prices: Shared<HashMap<String, u32>>, name: &str) -> Option<u32> {
///     prices.get(name).map(|price| price.to_native())
/// }
/// # fn main() -> ringleader::Result<()> {
/// # ringleader::init();
/// # let cluster = ringleader::Cluster::builder().workers(1).start()?;
///
/// let prices = Shared::new(&HashMap::from([("tea".to_owned(), 3)]))?;
/// assert_eq!(cluster.pool().call(price::job(prices.clone(), "tea"))?, Some(3));
/// # Ok(()) }
/// ```
pub struct Shared<T> {
    /// They are a valid archive of a `T`.
    bytes: Buffer<u8>,
    value: PhantomData<fn() -> T>,
}

impl<T: Borrowable> Shared<T> {
    /// Writes `value` into shared memory. It cannot hold buffers, handles or other shared values.
    pub fn new(value: &T) -> Result<Self> {
        let cannot = |error: Error| error.during("cannot share the value");
        let mut payload = Payload::default();
        let attachments = writing::encode::<InPlace<T>>(value, &mut payload).map_err(cannot)?;
        if !attachments.is_empty() {
            let why = "it holds a buffer, a handle or a `Shared`: pass those beside it";
            return Err(cannot(Error::invalid(why)));
        }
        let bytes = match payload.block() {
            Some(block) => Buffer::new(block.clone()),
            None => Buffer::from_slice(payload.body()).map_err(cannot)?,
        };
        Self::validated(bytes).map_err(cannot)
    }
}

impl<T: Archive<Archived: Checked>> Shared<T> {
    #[inline]
    fn validated(bytes: Buffer<u8>) -> Result<Self> {
        let archived = TypeId::of::<Archived<T>>();
        bytes.bytes.check()?;
        bytes.bytes.validate_once(archived, reading::validate::<Archived<T>>)?;
        Ok(Self { bytes, value: PhantomData })
    }
}

impl<T: Archive> Deref for Shared<T> {
    type Target = Archived<T>;

    #[inline]
    fn deref(&self) -> &Archived<T> {
        // SAFETY: this process has validated these bytes as that type, and nothing changes them.
        unsafe { rkyv::access_unchecked(&self.bytes) }
    }
}

impl<T> Clone for Shared<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self { bytes: self.bytes.clone(), value: PhantomData }
    }
}

impl<T> fmt::Debug for Shared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Shared<{}>({} bytes)", std::any::type_name::<T>(), self.bytes.len())
    }
}

/// A [`Shared`] inside an archive.
#[derive(Portable, CheckBytes)]
#[bytecheck(crate = rkyv::bytecheck)]
#[repr(C)]
pub struct ArchivedShared<T> {
    bytes: ArchivedBuffer<u8>,
    value: PhantomData<fn() -> T>,
}

impl<T: Archive<Archived: Checked>> ArchivedShared<T> {
    /// A handle on the value, which may outlive the archive.
    pub fn to_shared(&self) -> Result<Shared<T>> {
        Shared::validated(self.bytes.to_buffer())
    }
}

impl<T> fmt::Debug for ArchivedShared<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArchivedShared<{}>", std::any::type_name::<T>())
    }
}

impl<T> Archive for Shared<T> {
    type Archived = ArchivedShared<T>;
    type Resolver = u32;

    #[inline]
    fn resolve(&self, attached: u32, out: Place<ArchivedShared<T>>) {
        munge!(let ArchivedShared { bytes, .. } = out);
        self.bytes.resolve(attached, bytes);
    }
}

impl<T, S: Fallible<Error: Source> + ?Sized> Serialize<S> for Shared<T> {
    #[inline]
    fn serialize(&self, serializer: &mut S) -> Result<u32, S::Error> {
        self.bytes.serialize(serializer)
    }
}

impl<T: Archive<Archived: Checked>, D: Fallible<Error: Source> + ?Sized> Deserialize<Shared<T>, D>
    for ArchivedShared<T>
{
    #[inline]
    fn deserialize(&self, deserializer: &mut D) -> Result<Shared<T>, D::Error> {
        Shared::validated(self.bytes.deserialize(deserializer)?)
            .map_err(|error| refuse(error.to_string()))
    }
}
