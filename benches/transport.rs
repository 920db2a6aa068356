//! The ring by itself, and the doorbell beside other ways to wake a thread.

use std::hint::black_box;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use criterion::{BenchmarkId, Criterion, Throughput};
use raw_sync::Timeout;
use raw_sync::events::{Event, EventInit, EventState};
use ringleader_shm::Atomics;
use ringleader_shm::doorbell::{Bell, Bells};
use ringleader_shm::ring::{CONTROL_WORDS, Consumer, Producer, Ring};
use ringleader_shm::sys::MemoryFile;

fn shared(bytes: usize) -> ringleader_shm::sys::Mapping {
    MemoryFile::create("bench", bytes).unwrap().map_all().unwrap()
}

fn new_ring() -> (Producer, Consumer) {
    let ring =
        Ring::new(Atomics::over(shared(CONTROL_WORDS * 8)), Atomics::over(shared(128 << 10)));
    (Producer::new(ring.clone()), Consumer::new(ring))
}

fn pop(consumer: &mut Consumer) -> Option<u64> {
    consumer.pop(|record| record.iter().map(|word| word.load(Relaxed)).sum()).unwrap()
}

fn spin_until(mut is_done: impl FnMut() -> bool) {
    while !is_done() {
        std::hint::spin_loop();
    }
}

/// Runs `near` while another thread runs `far`, which must return once its flag is set and `finish`
/// has been called.
fn beside(far: impl FnOnce(&AtomicBool) + Send, near: impl FnOnce(), finish: impl FnOnce()) {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| far(&is_over));
        near();
        is_over.store(true, Relaxed);
        finish();
    });
}

fn ring(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("ring");
    group.throughput(Throughput::Elements(1));
    for words in [7, 63, 255] {
        let ((mut producer, mut consumer), record) = (new_ring(), vec![1; words]);
        let drain = |is_over: &AtomicBool| {
            spin_until(|| black_box(pop(&mut consumer)).is_none() && is_over.load(Relaxed))
        };
        let id = BenchmarkId::new("stream of bytes", (words + 1) * 8);
        let fill = || {
            _ = group
                .bench_function(id, |it| it.iter(|| spin_until(|| producer.try_push([&record]))))
        };
        beside(drain, fill, || ());
    }
    let ((mut ask, mut asked), (mut answer, mut answered)) = (new_ring(), new_ring());
    let echo = |is_over: &AtomicBool| {
        spin_until(|| {
            pop(&mut asked)
                .map_or_else(|| is_over.load(Relaxed), |word| !answer.try_push([&[word]]))
        });
    };
    let mut round_trip = || {
        ask.try_push([&[1]]);
        spin_until(|| pop(&mut answered).is_some());
    };
    beside(echo, || _ = group.bench_function("round trip", |it| it.iter(&mut round_trip)), || ());
}

/// A round trip in which each side sleeps until the other wakes it. `open` gives a thread its
/// functions to wake the other side and to sleep.
fn ping_pong<W: FnMut(), S: FnMut()>(
    criterion: &mut Criterion,
    name: &str,
    open: impl Fn(usize) -> (W, S) + Sync,
) {
    let (mut wake, mut sleep) = open(0);
    let far = |is_over: &AtomicBool| {
        let (mut wake, mut sleep) = open(1);
        sleep();
        while !is_over.load(Relaxed) {
            wake();
            sleep();
        }
    };
    let near = || {
        criterion
            .benchmark_group("wake-up round trip")
            .bench_function(name, |it| it.iter(|| (wake(), sleep())));
    };
    beside(far, near, open(0).0);
}

fn doorbell(criterion: &mut Criterion) {
    let bells = &Bells::new(Atomics::over(shared(Bells::WORDS * 4)));
    let turn = &[AtomicBool::new(false), AtomicBool::new(false)];
    ping_pong(criterion, "doorbell", |side| {
        let [ours, theirs] = [side, 1 - side].map(|nth| Bell::lendable().nth(nth).unwrap());
        let wake = move || {
            turn[1 - side].store(true, Relaxed);
            bells.ring(theirs);
        };
        let sleep = move || loop {
            let ticket = bells.ticket(ours);
            if turn[side].swap(false, Relaxed) {
                return;
            }
            bells.sleep(ours, ticket, None);
        };
        (wake, sleep)
    });

    let memory: &Atomics<AtomicU64> = &Atomics::over(shared(4096));
    let place = |side: usize| memory[side * 256..].as_ptr().cast_mut().cast();
    // SAFETY: each event has 2 KiB of its own, which outlives it.
    let _owners = [0, 1].map(|side| unsafe { Event::new(place(side), true) }.unwrap());
    ping_pong(criterion, "raw_sync event", |side| {
        // SAFETY: both were initialised above.
        let [ours, theirs] =
            [side, 1 - side].map(|it| unsafe { Event::from_existing(place(it)) }.unwrap().0);
        (
            move || theirs.set(EventState::Signaled).unwrap(),
            move || ours.wait(Timeout::Infinite).unwrap(),
        )
    });

    let sockets = &<[UnixStream; 2]>::from(UnixStream::pair().unwrap());
    ping_pong(criterion, "Unix socket", |side| {
        let (mut writer, mut reader) = (&sockets[side], &sockets[side]);
        (move || writer.write_all(&[0]).unwrap(), move || reader.read_exact(&mut [0]).unwrap())
    });
}

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    ring(&mut criterion);
    doorbell(&mut criterion);
    criterion.final_summary();
}
