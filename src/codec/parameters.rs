//! The ways in which a task can take a parameter, as types that `#[task]` names.
//!
//! A list of parameters is nested pairs: `(A, (B, ()))`.

use std::ffi::OsStr;
use std::marker::PhantomData;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytemuck::Pod;
use rkyv::munge::munge;
use rkyv::rancor::{BoxedError, Source};
use rkyv::rend::u64_le;
use rkyv::ser::{Positional, Writer};
use rkyv::tuple::ArchivedTuple2;
use rkyv::with::{ArchiveWith, DeserializeWith, Identity, SerializeWith};
use rkyv::{Archive, Place, Serialize};

use super::{Checked, Deserializer, Serializer, refuse};

/// How one parameter, or a list of them, is written by the caller and read by the task.
pub trait Parameter {
    /// Whether the task reads an archive in place.
    const IN_PLACE: bool = false;
    type Source<'a>: Copy;
    type Resolver;
    type Archived: Checked;
    type Value<'a>;

    fn serialize(source: Self::Source<'_>, to: &mut Serializer<'_>) -> Written<Self>;
    fn resolve(source: Self::Source<'_>, resolver: Self::Resolver, out: Place<Self::Archived>);
    fn read<'a>(
        archived: &'a Self::Archived,
        body: &'a [u8],
        with: &mut Deserializer,
    ) -> Read<'a, Self>;
}

type Written<P> = Result<<P as Parameter>::Resolver, BoxedError>;
type Read<'a, P> = Result<<P as Parameter>::Value<'a>, BoxedError>;

/// A type that can be copied to another process: a number, a string, a collection or tuple of such
/// types, a buffer, a [`data`](macro@crate::data) type, or any other type that rkyv can archive
/// and validate.
///
/// It is implemented for all of them. `W` is the rkyv wrapper that the value is written with.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot travel to or from a task",
    label = "not an rkyv type",
    note = "put `#[ringleader::data]` on your own type",
    note = "wrap one that has serde's traits in `ringleader::Serde` (feature `serde`), and any other in `ringleader::Coded`"
)]
pub trait Travels<W = Identity>: Sized + 'static {
    #[doc(hidden)]
    type Pending;
    #[doc(hidden)]
    type Wire: Checked;
    #[doc(hidden)]
    fn write_parts(&self, to: &mut Serializer<'_>) -> Result<Self::Pending, BoxedError>;
    #[doc(hidden)]
    fn write_root(&self, resolver: Self::Pending, out: Place<Self::Wire>);
    #[doc(hidden)]
    fn read_copy(archived: &Self::Wire, with: &mut Deserializer) -> Result<Self, BoxedError>;
}

#[diagnostic::do_not_recommend]
impl<T: 'static, W> Travels<W> for T
where
    W: ArchiveWith<T, Archived: Checked>
        + for<'a> SerializeWith<T, Serializer<'a>>
        + DeserializeWith<<W as ArchiveWith<T>>::Archived, T, Deserializer>,
{
    type Pending = <W as ArchiveWith<T>>::Resolver;
    type Wire = <W as ArchiveWith<T>>::Archived;

    #[inline]
    fn write_parts(&self, to: &mut Serializer<'_>) -> Result<Self::Pending, BoxedError> {
        W::serialize_with(self, to)
    }

    #[inline]
    fn write_root(&self, resolver: Self::Pending, out: Place<Self::Wire>) {
        W::resolve_with(self, resolver, out);
    }

    #[inline]
    fn read_copy(archived: &Self::Wire, with: &mut Deserializer) -> Result<Self, BoxedError> {
        W::deserialize_with(archived, with)
    }
}

/// The task gets its own copy.
pub struct Owned<T, W>(PhantomData<(T, W)>);

impl<T: Travels<W>, W: 'static> Parameter for Owned<T, W> {
    type Source<'a> = &'a T;
    type Resolver = T::Pending;
    type Archived = T::Wire;
    type Value<'a> = T;

    #[inline]
    fn serialize(source: &T, to: &mut Serializer<'_>) -> Written<Self> {
        source.write_parts(to)
    }

    #[inline]
    fn resolve(source: &T, resolver: T::Pending, out: Place<T::Wire>) {
        source.write_root(resolver, out);
    }

    #[inline]
    fn read<'a>(archived: &'a T::Wire, _: &'a [u8], with: &mut Deserializer) -> Read<'a, Self> {
        T::read_copy(archived, with)
    }
}

/// A type that can be read in place: a task can take it as `&Archived<Self>`, and a
/// [`Shared`](crate::Shared) can hold it. That is every rkyv type that holds no `BufferMut`.
// An archived `BufferMut` is not `Sync`, which keeps it out at any depth.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be read in place, as `&Archived<_>` or in a `Shared`",
    label = "not an rkyv type, or it holds a `BufferMut`",
    note = "a `BufferMut` moves, so take its holder by value; other types need `#[ringleader::data]`"
)]
pub trait Borrowable:
    Archive<Archived: Checked> + for<'a> Serialize<Serializer<'a>> + 'static
{
}

#[diagnostic::do_not_recommend]
impl<T> Borrowable for T where
    T: Archive<Archived: Checked + Sync> + for<'a> Serialize<Serializer<'a>> + 'static
{
}

/// The task reads the archive where it lies.
pub struct InPlace<T>(PhantomData<T>);

impl<T: Borrowable> Parameter for InPlace<T> {
    const IN_PLACE: bool = true;
    type Source<'a> = &'a T;
    type Resolver = T::Resolver;
    type Archived = T::Archived;
    type Value<'a> = &'a T::Archived;

    #[inline]
    fn serialize(source: &T, to: &mut Serializer<'_>) -> Written<Self> {
        source.serialize(to)
    }

    #[inline]
    fn resolve(source: &T, resolver: T::Resolver, out: Place<T::Archived>) {
        source.resolve(resolver, out);
    }

    #[inline]
    fn read<'a>(archived: &'a T::Archived, _: &'a [u8], _: &mut Deserializer) -> Read<'a, Self> {
        Ok(archived)
    }
}

/// A type that is nothing but its bytes, so that a task can borrow it from the body.
#[diagnostic::on_unimplemented(
    message = "a task cannot borrow `{Self}`",
    label = "only slices of plain numbers can be borrowed",
    note = "take a `Vec<T>`, or `&Archived<Vec<T>>` to read it in place"
)]
pub trait Flat: 'static {
    /// What its bytes must be aligned to.
    const ALIGN: usize;
    /// Its bytes.
    fn to_bytes(&self) -> &[u8];
    /// The other way round.
    fn from_bytes(bytes: &[u8]) -> Result<&Self, BoxedError>;
}

#[diagnostic::do_not_recommend]
impl<T: Pod> Flat for [T] {
    const ALIGN: usize = align_of::<T>();

    #[inline]
    fn to_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }

    #[inline]
    fn from_bytes(bytes: &[u8]) -> Result<&Self, BoxedError> {
        bytemuck::try_cast_slice(bytes).map_err(|why| refuse(format!("a slice is unfit: {why}")))
    }
}

impl Flat for str {
    const ALIGN: usize = 1;

    #[inline]
    fn to_bytes(&self) -> &[u8] {
        self.as_bytes()
    }

    #[inline]
    fn from_bytes(bytes: &[u8]) -> Result<&Self, BoxedError> {
        std::str::from_utf8(bytes).map_err(BoxedError::new)
    }
}

impl Flat for Path {
    const ALIGN: usize = 1;

    #[inline]
    fn to_bytes(&self) -> &[u8] {
        self.as_os_str().as_bytes()
    }

    #[inline]
    fn from_bytes(bytes: &[u8]) -> Result<&Self, BoxedError> {
        Ok(Path::new(OsStr::from_bytes(bytes)))
    }
}

/// The task borrows the bytes. Their archive is an offset into the body and a length, which is
/// checked in constant time in any build.
pub struct Borrowed<T: ?Sized>(PhantomData<T>);

impl<T: Flat + ?Sized> Parameter for Borrowed<T> {
    type Source<'a> = &'a T;
    type Resolver = usize;
    type Archived = [u64_le; 2];
    type Value<'a> = &'a T;

    #[inline]
    fn serialize(source: &T, to: &mut Serializer<'_>) -> Written<Self> {
        super::refusal::check_alignment(T::ALIGN)?;
        let start = to.pos().next_multiple_of(T::ALIGN);
        while to.pos() < start {
            to.write(&[0])?;
        }
        to.write(source.to_bytes())?;
        Ok(start)
    }

    #[inline]
    fn resolve(source: &T, start: usize, out: Place<[u64_le; 2]>) {
        out.write([start, source.to_bytes().len()].map(|number| (number as u64).into()));
    }

    #[inline]
    fn read<'a>(archived: &'a [u64_le; 2], body: &'a [u8], _: &mut Deserializer) -> Read<'a, Self> {
        let [start, len] = archived.map(|number| number.to_native() as usize);
        let bytes = body.get(start..).and_then(|rest| rest.get(..len));
        T::from_bytes(bytes.ok_or_else(|| refuse::<BoxedError>("a slice lies outside the body"))?)
    }
}

impl Parameter for () {
    type Source<'a> = ();
    type Resolver = ();
    type Archived = ();
    type Value<'a> = ();

    #[inline]
    fn serialize((): (), _: &mut Serializer<'_>) -> Written<Self> {
        Ok(())
    }

    #[inline]
    fn resolve((): (), (): (), _: Place<()>) {}

    #[inline]
    fn read<'a>((): &'a (), _: &'a [u8], _: &mut Deserializer) -> Read<'a, Self> {
        Ok(())
    }
}

impl<A: Parameter, B: Parameter> Parameter for (A, B) {
    const IN_PLACE: bool = A::IN_PLACE || B::IN_PLACE;
    type Source<'a> = (A::Source<'a>, B::Source<'a>);
    type Resolver = (A::Resolver, B::Resolver);
    type Archived = ArchivedTuple2<A::Archived, B::Archived>;
    type Value<'a> = (A::Value<'a>, B::Value<'a>);

    #[inline]
    fn serialize((a, b): Self::Source<'_>, to: &mut Serializer<'_>) -> Written<Self> {
        Ok((A::serialize(a, to)?, B::serialize(b, to)?))
    }

    #[inline]
    fn resolve((a, b): Self::Source<'_>, resolver: Self::Resolver, out: Place<Self::Archived>) {
        munge!(let ArchivedTuple2(a_out, b_out) = out);
        A::resolve(a, resolver.0, a_out);
        B::resolve(b, resolver.1, b_out);
    }

    #[inline]
    fn read<'a>(
        both: &'a Self::Archived,
        body: &'a [u8],
        with: &mut Deserializer,
    ) -> Read<'a, Self> {
        Ok((A::read(&both.0, body, with)?, B::read(&both.1, body, with)?))
    }
}
