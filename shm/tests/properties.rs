//! The ring and the heap against simple models, with a fixed seed.

#![cfg(not(loom))]

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, BodyWriter, Header, Payload, SmallBody};
use ringleader_shm::heap::{Bytes, Heap, Log, LogWriter};
use ringleader_shm::link::{Endpoint, Introduction, Lane, Link};
use ringleader_shm::ring::{CONTROL_WORDS, Consumer, LINE, Producer, Ring};
use ringleader_shm::sys::{MemoryFile, Socket};
use ringleader_shm::{Atomics, Error};

const LINES: usize = 16;

#[path = "../../tests/support/mod.rs"]
mod support;

fn config(cases: u32) -> ProptestConfig {
    support::watchdog();
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// Often one that could be mistaken for a stamp.
fn word() -> impl Strategy<Value = u64> + Clone {
    prop_oneof![
        any::<u64>(),
        (0..150_u64, 0..40_u64).prop_map(|(at, len)| 1 << 63 | at << 32 | len)
    ]
}

/// Mostly short, so that whole laps pass without a long one.
fn record() -> impl Strategy<Value = Vec<u64>> {
    prop_oneof![8 => vec(word(), 0..LINE), 2 => vec(word(), 0..LINES / 4 * LINE)]
}

fn connect(heaps: [&Arc<Heap>; 2]) -> [Link; 2] {
    connect_over_file(heaps).0
}

fn connect_over_file(heaps: [&Arc<Heap>; 2]) -> ([Link; 2], MemoryFile) {
    let ends = heaps.map(|heap| Endpoint::new(heap.clone()).unwrap());
    let (first, file) = ends[0].offer().unwrap();
    let second = ends[1].accept(file.as_fd().try_clone_to_owned().unwrap()).unwrap();
    let [of_first, of_second] = [(0, &first), (1, &second)].map(|(at, half)| Introduction {
        process: heaps[at].key(),
        inbox: half.inbox(),
        bells: ends[at].bell_file().try_clone_to_owned().unwrap(),
    });
    let sockets = Socket::pair().unwrap();
    (
        [first.join(sockets.0, of_second).unwrap().0, second.join(sockets.1, of_first).unwrap().0],
        file,
    )
}

fn pass_on([sender, receiver]: &mut [Link; 2], bytes: Bytes) -> Bytes {
    let mut payload = Payload::default();
    payload.attach(vec![Attachment::Shared(bytes)]);
    sender.send(Lane::Jobs, &Header::default(), &payload, Urgency::Prompt).unwrap();
    receiver.receive(Lane::Jobs, &mut payload).unwrap().unwrap();
    match payload.attachments() {
        [Attachment::Shared(bytes)] => bytes.clone(),
        other => panic!("{other:?}"),
    }
}

#[derive(Debug, Clone)]
enum Step {
    Allocate {
        len: usize,
        zeroed: bool,
    },
    /// Sends a block on to the next process, and keeps it or not.
    Forward {
        which: usize,
        keep: bool,
    },
    Drop(usize),
}

fn step() -> impl Strategy<Value = Step> {
    let len = prop_oneof![4 => 0..3000_usize, 2 => 0..200_000_usize, 1 => 0..3_000_000_usize];
    prop_oneof![
        (len, any::<bool>()).prop_map(|(len, zeroed)| Step::Allocate { len, zeroed }),
        any::<(usize, bool)>().prop_map(|(which, keep)| Step::Forward { which, keep }),
        any::<usize>().prop_map(Step::Drop),
    ]
}

proptest! {
    #![proptest_config(config(200))]

    #[test]
    fn a_ring_is_a_queue(steps in vec(proptest::option::weighted(0.45, record()), 0..300)) {
        let ring = Ring::new(Atomics::private(CONTROL_WORDS), Atomics::private(LINES * LINE));
        let (mut producer, mut consumer) = (Producer::new(ring.clone()), Consumer::new(ring));
        let mut model = VecDeque::new();
        for step in steps {
            if let Some(record) = step {
                let (head, tail) = record.split_at(record.len() / 3);
                // What lies past a record's end may look like a stamp too.
                let word = |at: usize| record.get(at).or(record.first()).copied().unwrap_or(0);
                let has_fitted = match (record.len() / LINE, record.len() % 3) {
                    (0, 1..) => producer.try_push_line(word, record.len()),
                    (1, 1..) if producer.try_push_pair(word, record.len()) => true,
                    _ => producer.try_push([head, tail]),
                };
                prop_assert!(has_fitted || !model.is_empty());
                model.extend(has_fitted.then_some(record));
            } else {
                let popped = consumer.pop(|words| words.iter().map(|it| it.load(Relaxed)).collect());
                prop_assert_eq!(popped.unwrap(), model.pop_front());
            }
        }
    }

    #[test]
    fn a_garbled_ring_gives_records_or_an_error_and_then_ends(words in vec(word(), LINES * LINE)) {
        let memory = Atomics::private(LINES * LINE);
        let mut consumer = Consumer::new(Ring::new(Atomics::private(CONTROL_WORDS), memory.clone()));
        for (at, (slot, word)) in memory.iter().zip(words).enumerate() {
            // Half of the stamps have the right position.
            let placed = 1 << 63 | ((at / LINE) as u64) << 32 | (word as u32 as u64).wrapping_sub(1) as u32 as u64;
            slot.store(if word & 4 == 0 { placed } else { word }, Relaxed);
        }
        let lengths: Vec<_> = std::iter::from_fn(|| consumer.pop(<[_]>::len).ok()?).take(2 * LINES).collect();
        prop_assert!(lengths.len() < 2 * LINES && lengths.iter().all(|&len| len < LINES / 4 * LINE));
    }
}

proptest! {
    #![proptest_config(config(48))]

    #[test]
    fn blocks_stay_whole_while_anyone_holds_them_and_all_come_back(steps in vec(step(), 0..150)) {
        const LIMIT: usize = 6 << 20;
        let creator = Heap::found().unwrap();
        creator.set_limit(LIMIT);
        let leases = [(); 2].map(|()| creator.admit().unwrap());
        let join = |at: usize| Heap::join(creator.liveness_file().try_clone_to_owned().unwrap(), leases[at].key());
        let heaps = [creator.clone(), join(0).unwrap(), join(1).unwrap()];
        let mut links = [0, 1, 2].map(|at| connect([&heaps[at], &heaps[(at + 1) % 3]]));

        // Each with its holder and the step that made it.
        let mut held: Vec<(Bytes, usize, usize)> = Vec::new();
        let is_filled = |bytes: &[u8], byte| bytes == vec![byte; bytes.len()];
        let size = |len: usize| len.max(1).next_multiple_of(256);
        for (serial, step) in steps.into_iter().enumerate() {
            let blocks: std::collections::BTreeMap<_, _> = held.iter().map(|it| (it.2, size(it.0.len()))).collect();
            let taken: usize = blocks.values().sum();
            match step {
                Step::Allocate { len, zeroed } => match if zeroed { creator.allocate_zeroed(len) } else { creator.allocate(len) } {
                    Ok(mut bytes) => {
                        prop_assert!(taken + size(len) <= LIMIT && (!zeroed || is_filled(&bytes, 0)));
                        bytes.fill(serial as u8 + 1);
                        held.push((bytes.freeze(), 0, serial));
                    }
                    Err(error) => prop_assert!(matches!(error, Error::Exhausted(_)) && taken + size(len) > LIMIT),
                },
                _ if held.is_empty() => {}
                Step::Forward { which, keep } => {
                    let (bytes, holder, made) = held.swap_remove(which % held.len());
                    held.extend(keep.then(|| (bytes.clone(), holder, made)));
                    held.push((pass_on(&mut links[holder], bytes), (holder + 1) % 3, made));
                }
                Step::Drop(which) => {
                    let (bytes, _, made) = held.swap_remove(which % held.len());
                    prop_assert!(is_filled(&bytes, made as u8 + 1));
                }
            }
        }
        prop_assert!(held.drain(..).all(|(bytes, _, made)| is_filled(&bytes, made as u8 + 1)));
        let usage = creator.usage();
        prop_assert!(usage.held == 0 && usage.cached <= LIMIT, "{usage:?}");
    }
}

#[test]
fn a_mutable_handle_that_reaches_past_its_block_is_refused() {
    const LEN: u64 = 12_345;
    support::watchdog();
    let heap = Heap::found().unwrap();
    let ([mut sender, mut receiver], file) = connect_over_file([&heap, &heap]);
    let (mut sent, mut received) = (Payload::default(), Payload::default());
    sent.push(Attachment::Exclusive(heap.allocate(LEN as usize).unwrap()));
    sender.send(Lane::Control, &Header::default(), &sent, Urgency::Prompt).unwrap();
    let words = Atomics::<AtomicU64>::over(file.map_all().unwrap());
    words.iter().find(|it| it.load(Relaxed) == LEN).unwrap().store(2 * LEN, Relaxed);
    receiver.receive(Lane::Control, &mut received).unwrap();
    support::assert_mentions(received.check().unwrap_err(), &["outside its block"]);
}

#[test]
fn a_body_of_any_length_arrives_whole_in_a_payload_that_is_reused() {
    support::watchdog();
    let heap = Heap::found().unwrap();
    let [mut sender, mut receiver] = connect([&heap, &heap]);
    let (mut sent, mut received, header) =
        (Payload::default(), Payload::default(), Header { call: 7, ..Header::default() });
    // Enough to wrap the ring in the middle of each kind of frame.
    for (round, len) in (0..20_000).map(|round| (round, round * 37 % 131)) {
        let body: Vec<_> = (round..round + len).map(|byte| byte as u8).collect();
        sent.rewind();
        let mut writer = BodyWriter::new(&mut sent);
        body.chunks(1 + round % 100).for_each(|chunk| writer.write(chunk));
        sender.send(Lane::Control, &header, &sent, Urgency::Prompt).unwrap();
        let mut small: Option<(usize, SmallBody)> = None;
        if round % 2 == 0 {
            receiver.receive_small(Lane::Control, &header, |len, body| small = Some((len, body)));
        }
        match small {
            Some((len, small)) => assert_eq!(bytemuck::cast_slice::<_, u8>(&small)[..len], body),
            None => {
                assert_eq!(receiver.receive(Lane::Control, &mut received).unwrap(), Some(header));
                assert_eq!(received.body(), body);
            }
        }
    }
}

#[test]
fn both_ends_of_a_log_agree_on_the_last_body_before_it_was_closed() {
    support::watchdog();
    let heap = Heap::found().unwrap();
    for least in 0..200 {
        let mut log = Log::new(&heap, 1 << 16).unwrap();
        let mut writer = LogWriter::open(log.attachment()).unwrap();
        let appending = std::thread::spawn(move || {
            let mut body = Payload::default();
            let is_appended = |number: &u64| {
                body.set_body(&number.to_le_bytes());
                writer.append_unless_closed(&body)
            };
            (0..).take_while(is_appended).count() as u64
        });
        while log.count() < least {
            std::thread::yield_now();
        }
        let count = log.close();
        assert_eq!(appending.join().unwrap(), count);
        let mut body = Payload::default();
        assert!(
            (0..count).all(|number| log.read(&mut body) && body.body() == number.to_le_bytes())
        );
    }
}

#[test]
fn a_limit_that_is_no_round_number_misaligns_no_block() {
    support::watchdog();
    let heap = Heap::found().unwrap();
    heap.set_limit(1_000_001);
    for len in [999_936, 990_000] {
        drop(heap.allocate(len).unwrap());
        assert_eq!(heap.usage().held, 0);
    }
    let blocks: Vec<_> = (0..900).map(|_| heap.allocate(1024).unwrap()).collect();
    assert!(blocks.iter().all(|it| it.as_ptr().addr().is_multiple_of(64)));
}
