//! Both ends of a ring, while a peer writes anything into its lines and its control words.
//!
//! The ring is small, so that short inputs wrap it. `frame` reads those of a real link.

#![no_main]

use std::hint::black_box;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ringleader_fuzz::{Input, sow};
use ringleader_shm::Atomics;
use ringleader_shm::ring::{CONTROL_WORDS, Consumer, LINE, Producer, Ring};

ringleader_fuzz::fuzz_target!(init: sow("ring", [[2, 5, 9, 6, 3, 7, 12, 8, 8, 8]]), |bytes: &[u8]| {
    run(Input(bytes));
});

fn run(mut input: Input<'_>) {
    let lines = 4 << (input.byte() % 5);
    // Apart, so that the sanitizer sees a step out of either.
    let (control, words) = (Atomics::private(CONTROL_WORDS), Atomics::private(lines * LINE));
    let ring = Ring::new(control.clone(), words.clone());
    let (mut producer, mut consumer) = (Producer::new(ring.clone()), Consumer::new(ring.clone()));
    let (probe, longest) = (consumer.probe(), ring.max_record());
    let read = |record: &[AtomicU64]| {
        assert!(record.len() <= longest);
        black_box(record.iter().fold(0, |all, word| all ^ word.load(Relaxed)));
    };
    while let Some(step) = input.step() {
        let number = usize::from(input.byte());
        match step % 14 {
            0 => words[(number * 2 + usize::from(step >> 7)) % words.len()]
                .store(input.word(), Relaxed),
            // Chance seldom gives a stamp the right position.
            1 | 2 => {
                let position = consumer.head() + number as u64;
                let len =
                    if step % 14 == 1 { input.byte() as i8 as u32 } else { input.word() as u32 };
                let stamp = 1 << 63 | position << 32 | u64::from(len);
                words[position as usize % lines * LINE].store(stamp, Relaxed);
            }
            3 => control[number % 2].store(input.word(), Relaxed),
            4 => producer.want_room(number % 2 == 0),
            5 => _ = producer.try_push([&vec![input.word(); number % (longest + 1)]]),
            6 => {
                let word = input.word();
                producer.try_push_line(|_| word, number % LINE);
            }
            7 => _ = producer.try_push_pair(|at| at as u64, LINE + number % LINE),
            8 => _ = consumer.pop(read),
            9 => {
                // A peer that has stopped writing cannot keep its reader busy.
                let records = std::iter::from_fn(|| consumer.pop(read).ok()?);
                assert!(records.take(lines + 1).count() <= lines);
            }
            10 => match consumer.peek_line().map(|(len, _)| len / LINE) {
                Some(0) => consumer.skip(1),
                Some(1) => {
                    _ = consumer.read_run(|len, (_, second)| match len / LINE {
                        0 => Some(1),
                        1 => second.map(|_| 2),
                        _ => None,
                    });
                }
                _ => consumer.skip_padding(),
            },
            11 => consumer.free_up_to(input.word()),
            12 if number == 0 => consumer.stop_reporting(),
            12 => consumer.report(),
            _ => {
                consumer.read_ahead();
                consumer.take_room_made();
                assert!(producer.freed() <= producer.tail());
            }
        }
        assert_eq!(probe.is_ready(), consumer.is_ready());
    }
}
