//! The interleavings of the real lock-free code. Run with `RUSTFLAGS="--cfg loom"`.
//! A lost wake-up shows as a deadlock.

#![cfg(loom)]

mod blocks;
mod doorbell;
mod hand_over;
mod links;
mod lock;
mod refcounts;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ringleader_shm::doorbell::Bell;
use ringleader_shm::heap::Heap;
use ringleader_shm::link::{Endpoint, Introduction, Link, Port};
use ringleader_shm::ring::{CONTROL_WORDS, Consumer, LINE, Producer, Ring};
use ringleader_shm::sys::Socket;
use ringleader_shm::{Atomics, modelled};

fn model(preemptions: usize, run: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        modelled::begin(80);
        // The first thread's stack is too small for several links.
        loom::thread::Builder::new().stack_size(1 << 16).spawn(run).unwrap().join().unwrap();
    });
}

fn ring() -> (Producer, Consumer) {
    let ring = Ring::new(Atomics::private(CONTROL_WORDS), Atomics::private(4 * LINE));
    (Producer::new(ring.clone()), Consumer::new(ring))
}

fn pop(consumer: &mut Consumer) -> Option<Vec<u64>> {
    consumer.pop(|record| record.iter().map(|word| word.load(Relaxed)).collect()).unwrap()
}

fn bell(nth: usize) -> Bell {
    Bell::lendable().nth(nth).unwrap()
}

fn endpoint(heap: &Arc<Heap>) -> Endpoint {
    Endpoint::new(heap.clone()).unwrap()
}

/// Under loom, each ring of a link has room for three lines.
fn connect(ends: [&Endpoint; 2]) -> [(Link, Port); 2] {
    let (first, file) = ends[0].offer().unwrap();
    let second = ends[1].accept(file.as_fd().try_clone_to_owned().unwrap()).unwrap();
    let [of_first, of_second] = [(0, &first), (1, &second)].map(|(at, half)| Introduction {
        process: ends[at].heap().key(),
        inbox: half.inbox(),
        bells: ends[at].bell_file().try_clone_to_owned().unwrap(),
    });
    let sockets = Socket::pair().unwrap();
    [first.join(sockets.0, of_second).unwrap(), second.join(sockets.1, of_first).unwrap()]
}
