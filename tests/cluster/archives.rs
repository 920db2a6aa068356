//! Archived buffers in users' own `Deserialize`, and types that contain each other.

use std::cell::RefCell;

use ringleader::rkyv::rancor::{BoxedError, Fallible, Source};
use ringleader::rkyv::with::{ArchiveWith, DeserializeWith, SerializeWith};
use ringleader::rkyv::{self, Archive, Place, Serialize};
use ringleader::{ArchivedBuffer, View};

use crate::common::*;

type Kept = View<(Buffer<u8>, Vec<u8>)>;

thread_local! {
    static KEPT: RefCell<Option<Kept>> = const { RefCell::new(None) };
}

/// Reads the buffer in every way that there is, and then that of the kept view.
struct Inspect;

impl ArchiveWith<Buffer<u8>> for Inspect {
    type Archived = ArchivedBuffer<u8>;
    type Resolver = <Buffer<u8> as Archive>::Resolver;

    fn resolve_with(field: &Buffer<u8>, resolver: Self::Resolver, out: Place<Self::Archived>) {
        field.resolve(resolver, out);
    }
}

impl<S: Fallible<Error: Source> + ?Sized> SerializeWith<Buffer<u8>, S> for Inspect {
    fn serialize_with(field: &Buffer<u8>, to: &mut S) -> Result<Self::Resolver, S::Error> {
        field.serialize(to)
    }
}

impl<D: Fallible + ?Sized> DeserializeWith<ArchivedBuffer<u8>, Buffer<u8>, D> for Inspect {
    fn deserialize_with(field: &ArchivedBuffer<u8>, _: &mut D) -> Result<Buffer<u8>, D::Error> {
        let here: &[u8] = field;
        let elsewhere = std::thread::scope(|scope| scope.spawn(|| &**field).join().unwrap());
        let mut seen = [here, elsewhere, &field.to_buffer()].concat();
        if let Some(kept) = KEPT.take() {
            seen.extend(&*rkyv::deserialize::<Buffer<u8>, BoxedError>(&kept.0).unwrap());
            seen.extend(&*kept.0);
            seen.extend(&*kept.into_owned().unwrap().0);
        }
        seen.extend(here);
        Ok(Buffer::from_slice(&seen).unwrap())
    }
}

#[data]
struct Inspected {
    #[rkyv(with = Inspect)]
    buffer: Buffer<u8>,
    padding: Vec<u8>,
}

#[test]
fn a_deserializer_reads_its_own_frames_buffers_and_those_of_a_kept_view() {
    #[task]
    fn inspected(padding: usize) -> ringleader::Result<Inspected> {
        Ok(Inspected { buffer: Buffer::from_slice(b"a")?, padding: vec![0; padding] })
    }
    #[task]
    fn other(padding: usize) -> ringleader::Result<(Buffer<u8>, Vec<u8>)> {
        Ok((Buffer::from_slice(b"b")?, vec![0; padding]))
    }
    #[task]
    fn seen(argument: Inspected) -> Vec<u8> {
        argument.buffer.to_vec()
    }
    let (_cluster, worker) = one_worker();
    // A body is in a ring, or else in the shared heap.
    for padding in [0, 5000] {
        assert_eq!(worker.call(seen::job(inspected(padding).unwrap())).unwrap(), b"aaaa");
        KEPT.set(Some(worker.view(other::job(padding)).unwrap()));
        assert_eq!(*worker.call(inspected::job(padding)).unwrap().buffer, *b"aaabbba");
    }
}

#[data]
struct Even(Option<Box<Odd>>);

#[data]
struct Odd {
    inner: Inner,
    _name: String,
}

#[data]
enum Inner {
    Next(Vec<Even>),
}

#[test]
fn types_that_contain_each_other_are_stopped_while_they_are_written() {
    fn nested(pointers: usize) -> Even {
        let wrap = |even, _| {
            Even(Some(Box::new(Odd { inner: Inner::Next(vec![even]), _name: "".into() })))
        };
        (0..pointers / 2).fold(Even(None), wrap)
    }
    #[task]
    fn pointers(mut even: &ringleader::Archived<Even>) -> usize {
        let mut count = 0;
        while let Some(odd) = even.0.as_ref() {
            let ArchivedInner::Next(next) = &odd.inner;
            (even, count) = (&next[0], count + 2);
        }
        count
    }
    #[task]
    fn make(pointers: usize) -> Even {
        nested(pointers)
    }
    let (_cluster, worker) = one_worker();
    let test = || {
        assert_eq!(worker.call(pointers::job(nested(510))).unwrap(), 510);
        fails(worker.call(pointers::job(nested(512))), ErrorKind::TooLarge, &["512 deep"]);
        // Dropping it would overflow the stack too.
        let endless = Box::leak(Box::new(nested(200_000)));
        fails(worker.call(pointers::job(&*endless)), ErrorKind::TooLarge, &["512 deep"]);
        fails(worker.call(make::job(10_000)), ErrorKind::TooLarge, &["result", "512 deep"]);
    };
    let thread = std::thread::Builder::new().stack_size(8 * MIB);
    std::thread::scope(|scope| thread.spawn_scoped(scope, test).unwrap().join().unwrap());
}
