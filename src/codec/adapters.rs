//! Rkyv wrappers that the macros use to reach inside the containers that rkyv has none for.

use std::cell::Cell;
use std::collections::{BTreeSet, HashSet, VecDeque};
use std::marker::PhantomData;

use rkyv::boxed::{ArchivedBox, BoxResolver};
use rkyv::option::ArchivedOption;
use rkyv::rancor::{Fallible, Source};
use rkyv::ser::{Allocator, Writer};
use rkyv::tuple::{self, ArchivedTuple2};
use rkyv::vec::{ArchivedVec, VecResolver};
use rkyv::with::{ArchiveWith, DeserializeWith, SerializeWith, With};
use rkyv::{Archive, Place, Serialize};

use super::refusal::{MAX_DEPTH, refuse, refuse_size};

/// A borrowed `T` that archives itself with `W`.
struct Via<'a, T, W>(&'a T, PhantomData<W>);

fn via<T, W>(value: &T) -> Via<'_, T, W> {
    Via(value, PhantomData)
}

impl<T, W: ArchiveWith<T>> Archive for Via<'_, T, W> {
    type Archived = W::Archived;
    type Resolver = W::Resolver;

    fn resolve(&self, resolver: W::Resolver, out: Place<W::Archived>) {
        W::resolve_with(self.0, resolver, out);
    }
}

impl<T, W: SerializeWith<T, S>, S: Fallible + ?Sized> Serialize<S> for Via<'_, T, W> {
    fn serialize(&self, serializer: &mut S) -> Result<W::Resolver, S::Error> {
        W::serialize_with(self.0, serializer)
    }
}

/// Applies a wrapper to each part of a tuple, a `Result`, a `Box`, a set or a queue.
pub struct Each<W>(PhantomData<W>);

macro_rules! each_field {
    ($archived:ident: $($t:ident $w:ident $n:tt),*) => {
        impl<$($t, $w: ArchiveWith<$t>),*> ArchiveWith<($($t,)*)> for Each<($($w,)*)> {
            type Archived = tuple::$archived<$($w::Archived),*>;
            type Resolver = ($($w::Resolver,)*);

            fn resolve_with(all: &($($t,)*), resolver: Self::Resolver, out: Place<Self::Archived>) {
                ($(via::<$t, $w>(&all.$n),)*).resolve(resolver, out);
            }
        }

        impl<S: Fallible + ?Sized, $($t, $w: SerializeWith<$t, S>),*> SerializeWith<($($t,)*), S>
            for Each<($($w,)*)>
        {
            fn serialize_with(all: &($($t,)*), to: &mut S) -> Result<Self::Resolver, S::Error> {
                Ok(($($w::serialize_with(&all.$n, to)?,)*))
            }
        }

        impl<D: Fallible + ?Sized, $($t, $w),*>
            DeserializeWith<tuple::$archived<$($w::Archived),*>, ($($t,)*), D> for Each<($($w,)*)>
        where
            $($w: ArchiveWith<$t> + DeserializeWith<$w::Archived, $t, D>),*
        {
            fn deserialize_with(
                all: &tuple::$archived<$($w::Archived),*>,
                with: &mut D,
            ) -> Result<($($t,)*), D::Error> {
                Ok(($($w::deserialize_with(&all.$n, with)?,)*))
            }
        }
    };
}

each_field!(ArchivedTuple1: T0 W0 0);
each_field!(ArchivedTuple2: T0 W0 0, T1 W1 1);
each_field!(ArchivedTuple3: T0 W0 0, T1 W1 1, T2 W2 2);
each_field!(ArchivedTuple4: T0 W0 0, T1 W1 1, T2 W2 2, T3 W3 3);
each_field!(ArchivedTuple5: T0 W0 0, T1 W1 1, T2 W2 2, T3 W3 3, T4 W4 4);
each_field!(ArchivedTuple6: T0 W0 0, T1 W1 1, T2 W2 2, T3 W3 3, T4 W4 4, T5 W5 5);
each_field!(ArchivedTuple7: T0 W0 0, T1 W1 1, T2 W2 2, T3 W3 3, T4 W4 4, T5 W5 5, T6 W6 6);
each_field!(ArchivedTuple8: T0 W0 0, T1 W1 1, T2 W2 2, T3 W3 3, T4 W4 4, T5 W5 5, T6 W6 6, T7 W7 7);

/// These collections are archived as vectors.
macro_rules! each_item {
    ($($collection:ident),*) => {$(
        impl<T, W: ArchiveWith<T>> ArchiveWith<$collection<T>> for Each<W> {
            type Archived = ArchivedVec<W::Archived>;
            type Resolver = VecResolver;

            fn resolve_with(all: &$collection<T>, resolver: VecResolver, out: Place<Self::Archived>) {
                ArchivedVec::resolve_from_len(all.len(), resolver, out);
            }
        }

        impl<T, W, S> SerializeWith<$collection<T>, S> for Each<W>
        where
            W: SerializeWith<T, S>,
            S: Fallible + Allocator + Writer + ?Sized,
        {
            fn serialize_with(all: &$collection<T>, to: &mut S) -> Result<VecResolver, S::Error> {
                let items = all.iter().map(With::<T, W>::cast);
                ArchivedVec::serialize_from_iter::<With<T, W>, _, _>(items, to)
            }
        }

        impl<T, W, D> DeserializeWith<ArchivedVec<W::Archived>, $collection<T>, D> for Each<W>
        where
            $collection<T>: FromIterator<T>,
            W: ArchiveWith<T> + DeserializeWith<W::Archived, T, D>,
            D: Fallible + ?Sized,
        {
            fn deserialize_with(
                all: &ArchivedVec<W::Archived>,
                with: &mut D,
            ) -> Result<$collection<T>, D::Error> {
                all.iter().map(|item| W::deserialize_with(item, with)).collect()
            }
        }
    )*};
}

each_item!(VecDeque, HashSet, BTreeSet);

impl<T, W: ArchiveWith<T>> ArchiveWith<Box<T>> for Each<W> {
    type Archived = ArchivedBox<W::Archived>;
    type Resolver = BoxResolver;

    fn resolve_with(boxed: &Box<T>, resolver: BoxResolver, out: Place<Self::Archived>) {
        ArchivedBox::resolve_from_ref(&via::<T, W>(boxed), resolver, out);
    }
}

impl<T, W: SerializeWith<T, S>, S: Fallible + Writer + ?Sized> SerializeWith<Box<T>, S>
    for Each<W>
{
    fn serialize_with(boxed: &Box<T>, to: &mut S) -> Result<BoxResolver, S::Error> {
        ArchivedBox::serialize_from_ref(&via::<T, W>(boxed), to)
    }
}

impl<T, W, D: Fallible + ?Sized> DeserializeWith<ArchivedBox<W::Archived>, Box<T>, D> for Each<W>
where
    W: ArchiveWith<T> + DeserializeWith<W::Archived, T, D>,
{
    fn deserialize_with(
        boxed: &ArchivedBox<W::Archived>,
        with: &mut D,
    ) -> Result<Box<T>, D::Error> {
        W::deserialize_with(boxed, with).map(Box::new)
    }
}

/// A `Result` is archived as two options, of which one is set.
type Either<A, B> = ArchivedTuple2<ArchivedOption<A>, ArchivedOption<B>>;

impl<T, E, V: ArchiveWith<T>, W: ArchiveWith<E>> ArchiveWith<Result<T, E>> for Each<(V, W)> {
    type Archived = Either<V::Archived, W::Archived>;
    type Resolver = (Option<V::Resolver>, Option<W::Resolver>);

    fn resolve_with(result: &Result<T, E>, resolver: Self::Resolver, out: Place<Self::Archived>) {
        let (value, error) = (result.as_ref().ok(), result.as_ref().err());
        (value.map(via::<T, V>), error.map(via::<E, W>)).resolve(resolver, out);
    }
}

impl<T, E, V, W, S: Fallible + ?Sized> SerializeWith<Result<T, E>, S> for Each<(V, W)>
where
    V: SerializeWith<T, S>,
    W: SerializeWith<E, S>,
{
    fn serialize_with(result: &Result<T, E>, to: &mut S) -> Result<Self::Resolver, S::Error> {
        Ok(match result {
            Ok(value) => (Some(V::serialize_with(value, to)?), None),
            Err(error) => (None, Some(W::serialize_with(error, to)?)),
        })
    }
}

impl<T, E, V, W, D> DeserializeWith<Either<V::Archived, W::Archived>, Result<T, E>, D>
    for Each<(V, W)>
where
    V: ArchiveWith<T> + DeserializeWith<V::Archived, T, D>,
    W: ArchiveWith<E> + DeserializeWith<W::Archived, E, D>,
    D: Fallible<Error: Source> + ?Sized,
{
    fn deserialize_with(
        either: &Either<V::Archived, W::Archived>,
        with: &mut D,
    ) -> Result<Result<T, E>, D::Error> {
        match (either.0.as_ref(), either.1.as_ref()) {
            (Some(value), None) => V::deserialize_with(value, with).map(Ok),
            (None, Some(error)) => W::deserialize_with(error, with).map(Err),
            _ => Err(refuse("a result is neither `Ok` nor `Err`")),
        }
    }
}

/// Wraps a field through which a type may contain itself, directly or by way of other types. It
/// refuses to write deeper than the receiver would read, so that the writer's stack cannot overflow.
pub struct Recursive<W>(PhantomData<W>);

/// The innermost wrapped field that a thread is writing.
#[derive(Clone, Copy)]
struct Level {
    start: usize,
    len: usize,
    /// How many of the wrapped fields around it were not inside the one before.
    depth: usize,
}

thread_local! {
    static LEVEL: Cell<Level> = const { Cell::new(Level { start: 0, len: 0, depth: 0 }) };
}

struct Restore(Level);

impl Drop for Restore {
    fn drop(&mut self) {
        LEVEL.set(self.0);
    }
}

impl<T, W: ArchiveWith<T>> ArchiveWith<T> for Recursive<W> {
    type Archived = W::Archived;
    type Resolver = W::Resolver;

    fn resolve_with(field: &T, resolver: W::Resolver, out: Place<W::Archived>) {
        W::resolve_with(field, resolver, out);
    }
}

impl<T, W, S> SerializeWith<T, S> for Recursive<W>
where
    W: SerializeWith<T, S>,
    S: Fallible<Error: Source> + ?Sized,
{
    fn serialize_with(field: &T, to: &mut S) -> Result<W::Resolver, S::Error> {
        let (outer, start) = (Restore(LEVEL.get()), std::ptr::from_ref(field).addr());
        // The limit counts pointers, and none leads to a field that lies inside the outer one.
        let depth = outer.0.depth + usize::from(start.wrapping_sub(outer.0.start) >= outer.0.len);
        if depth > MAX_DEPTH {
            return Err(refuse_size(super::refusal::too_deep()));
        }
        LEVEL.set(Level { start, len: size_of::<T>(), depth });
        W::serialize_with(field, to)
    }
}

impl<A, T, W: DeserializeWith<A, T, D>, D: Fallible + ?Sized> DeserializeWith<A, T, D>
    for Recursive<W>
{
    fn deserialize_with(field: &A, with: &mut D) -> Result<T, D::Error> {
        W::deserialize_with(field, with)
    }
}
