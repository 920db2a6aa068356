//! The size, depth and alignment of values, and the heap that holds them.

use bytemuck::{Pod, Zeroable};
use ringleader::{Serde, heap_usage, set_heap_limit};
use serde_json::Value;

use crate::common::*;

#[task]
fn length(buffer: Buffer<u8>) -> usize {
    buffer.len()
}

#[test]
fn the_heap_takes_three_quarters_of_the_memory() {
    capped(|| {
        let limit = heap_usage().unwrap().limit;
        assert!(limit.abs_diff(ringleader_shm::sys::memory_limit() / 4 * 3) < 256);
        // Untouched, it takes no memory.
        let most = limit / 256 * 256;
        let refusal = [&(most + 1).to_string()[..], &most.to_string()];
        fails(BufferMut::<u8>::for_overwrite(most + 1), ErrorKind::TooLarge, &refusal);
        let all = BufferMut::<u8>::for_overwrite(most).unwrap();
        fails(BufferMut::<u8>::for_overwrite(1), ErrorKind::OutOfMemory, &["limit"]);
        drop(all);
        BufferMut::<u8>::for_overwrite(1).unwrap();
    });
}

#[test]
fn an_argument_list_can_fill_the_heap() {
    #[task]
    fn count(bytes: &[u8]) -> usize {
        bytes.len()
    }
    capped(|| {
        set_heap_limit(MIB).unwrap();
        let (_cluster, worker) = one_worker();
        // The body is 16 bytes longer.
        let call = |len| worker.call(count::job(vec![1; len]));
        fails(call(MIB - 15), ErrorKind::TooLarge, &["arguments", "limit of 1048576"]);
        assert_eq!(call(MIB - 16).unwrap(), MIB - 16);
    });
}

#[test]
fn a_buffer_is_under_a_tebibyte_whatever_the_heap_allows() {
    capped(|| {
        const MOST: usize = (1 << 40) - (64 << 10);
        set_heap_limit(usize::MAX).unwrap();
        let (_cluster, worker) = one_worker();
        fails(BufferMut::<u8>::for_overwrite(MOST + 1), ErrorKind::TooLarge, &[&MOST.to_string()]);
        let buffer = BufferMut::for_overwrite(MOST).unwrap().freeze();
        assert_eq!(worker.call(length::job(buffer)).unwrap(), MOST);
    });
}

#[test]
fn a_serde_value_has_128_levels() {
    #[task]
    fn levels(value: Serde<Value>) -> usize {
        std::iter::successors(value.get(0), |it| it.get(0)).count()
    }
    capped(|| {
        let (_cluster, worker) = one_worker();
        let nested = |levels| (0..levels).fold(Value::Null, |it, _| Value::Array(vec![it]));
        let call = |count| worker.call(levels::job(Serde::new(nested(count))));
        fails(call(129), ErrorKind::Invalid, &["levels", "nested more than 128"]);
        assert_eq!(call(128).unwrap(), 128);
    });
}

macro_rules! aligned {
    ($name:ident, $align:literal) => {
        #[data]
        #[rkyv(attr(repr(align($align))))]
        #[derive(Clone, Copy)]
        #[repr(C, align($align))]
        struct $name([u8; $align]);
        // SAFETY: it is only bytes, with no padding.
        unsafe impl Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl Pod for $name {}
    };
}
aligned!(To16, 16);
aligned!(To32, 32);
aligned!(To256, 256);

#[test]
fn archives_and_slices_align_to_16_and_buffers_to_256() {
    #[task]
    fn fit(value: To16, slice: &[To16], buffer: Buffer<To256>) -> (u8, usize, usize) {
        (value.0[15], slice.len(), buffer.as_ptr().addr() % 256)
    }
    #[task]
    fn wide_value(_value: To32, _padding: &[u8]) {}
    #[task]
    fn wide_slice(_slice: &[To32]) {}
    #[task]
    fn wide_result() -> To32 {
        To32([0; 32])
    }
    capped(|| {
        let (_cluster, worker) = one_worker();
        let why = ["aligned to 32", "16"];
        // In a ring and in a block, whose addresses differ in alignment.
        for len in [1, 2, 3, 1000] {
            fails(worker.call(wide_slice::job(vec![To32([0; 32]); len])), ErrorKind::Invalid, &why);
            let padded = wide_value::job(To32([0; 32]), vec![0; 32 * len]);
            fails(worker.call(padded), ErrorKind::Invalid, &why);
            let buffer = BufferMut::zeroed(len).unwrap().freeze();
            let job = fit::job(To16([7; 16]), vec![To16([0; 16]); len], buffer);
            assert_eq!(worker.call(job).unwrap(), (7, len, 0));
        }
        fails(worker.call(wide_result::job()), ErrorKind::Invalid, &why);
    });
}

#[test]
fn an_error_keeps_64_causes() {
    #[task]
    fn fail(causes: usize) -> anyhow::Result<()> {
        Err((1..causes).rev().fold(anyhow::anyhow!("{causes}"), anyhow::Error::context))
    }
    capped(|| {
        let (_cluster, worker) = with_worker(builder(1).env("RUST_LIB_BACKTRACE", "0"));
        for causes in [64, 65] {
            let error = fails(worker.call(fail::job(causes)), ErrorKind::Failed, &[]);
            let chain = std::iter::successors(std::error::Error::source(&error), |it| it.source());
            assert!(chain.map(|it| it.to_string()).eq((1..=64).map(|n| n.to_string())), "{error}");
        }
    });
}

/// No test can start that many processes, so this one takes their seats.
#[test]
fn shared_memory_has_131_072_holders() {
    capped(|| {
        let heap = ringleader_shm::heap::Heap::found().unwrap();
        let mut seats: Vec<_> = (1..131_072).map(|_| heap.admit().unwrap()).collect();
        assert_mentions(heap.admit().err().unwrap(), &["all 131072 seats"]);
        seats.pop();
        heap.admit().unwrap();
    });
}
