//! Every interleaving of the real ring, doorbell and ledger. Run with `RUSTFLAGS="--cfg loom"`.
//! A lost wake-up shows as a deadlock.

#![cfg(loom)]

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use loom::thread;
use ringleader_shm::Atomics;
use ringleader_shm::doorbell::{Bell, Bells, Ringer, Sleepers, Urgency};
use ringleader_shm::heap::ledger::{Card, Ledger};
use ringleader_shm::ring::{CONTROL_WORDS, Consumer, LINE, Producer, Ring};
use ringleader_shm::roster::{Roster, Seat};

fn model(preemptions: usize, run: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 10_000;
    builder.check(run);
}

fn ring() -> (Producer, Consumer) {
    let ring = Ring::new(Atomics::private(CONTROL_WORDS), Atomics::private(4 * LINE));
    (Producer::new(ring.clone()), Consumer::new(ring))
}

fn pop(consumer: &mut Consumer) -> Option<Vec<u64>> {
    consumer.pop(|record| record.iter().map(|word| word.load(Relaxed)).collect()).unwrap()
}

#[derive(Clone)]
struct Door {
    bells: Bells,
    sleepers: Sleepers,
}

impl Door {
    fn new() -> Self {
        let sleepers = Sleepers::new(Atomics::private(Sleepers::WORDS));
        Self { bells: Bells::new(Atomics::private(Bells::WORDS)), sleepers }
    }

    /// The sleeper's five steps, repeated until `look` succeeds.
    fn wait(&self, bell: Bell, patience: u32, mut look: impl FnMut() -> bool) {
        loop {
            let ticket = self.bells.ticket(bell);
            self.sleepers.mark(bell, patience);
            if !look() {
                self.bells.sleep(bell, ticket, None);
            }
            self.sleepers.unmark(bell);
            if look() {
                return;
            }
        }
    }

    fn ring(&self, bell: Option<Bell>) {
        bell.into_iter().for_each(|bell| self.bells.ring(bell));
    }
}

fn bell(nth: usize) -> Bell {
    Bell::lendable().nth(nth).unwrap()
}

#[test]
fn records_arrive_whole_through_a_full_ring_and_its_wrap() {
    // Two lines, whose second begins like the stamp that follows the last record; two; one.
    fn records() -> [Vec<u64>; 3] {
        [vec![1 << 63 | 5 << 32; LINE], vec![2; LINE], vec![3]]
    }
    model(2, || {
        let ((mut producer, mut consumer), door) = (ring(), Door::new());
        let far_door = door.clone();
        let sender = thread::spawn(move || {
            let mut ringer = Ringer::new(door.sleepers.clone());
            for record in records() {
                while !producer.try_push([&record]) {
                    let ticket = door.bells.ticket(Bell::SERVICE);
                    producer.want_room(true);
                    if producer.try_push([&record]) {
                        break;
                    }
                    door.bells.sleep(Bell::SERVICE, ticket, None);
                }
                door.ring(ringer.published(Urgency::Prompt));
            }
        });
        let mut received = Vec::new();
        far_door.wait(bell(0), 0, || {
            received.extend(std::iter::from_fn(|| pop(&mut consumer)));
            far_door.ring(consumer.take_room_made().then_some(Bell::SERVICE));
            received.len() >= 3
        });
        sender.join().unwrap();
        assert_eq!(received, records());
        assert_eq!(pop(&mut consumer), None);
    });
}

#[test]
fn the_end_of_a_batch_wakes_a_patient_sleeper() {
    model(4, || {
        let ((mut producer, mut consumer), door) = (ring(), Door::new());
        let far_door = door.clone();
        let sender = thread::spawn(move || {
            let mut ringer = Ringer::new(door.sleepers.clone());
            for word in 0..2 {
                assert!(producer.try_push([&[word]]));
                door.ring(ringer.published(Urgency::Batchable));
            }
            door.ring(ringer.end_batch());
        });
        let mut count = 0;
        far_door.wait(bell(0), 100, || {
            count += std::iter::from_fn(|| pop(&mut consumer)).count();
            count == 2
        });
        sender.join().unwrap();
    });
}

#[test]
fn a_sleeper_that_leaves_passes_on_what_was_meant_for_another() {
    model(2, || {
        let ((mut producer, consumer), door) = (ring(), Door::new());
        let shared = Arc::new(Mutex::new((consumer, [false; 2])));
        let waiters = [0, 1].map(|me| {
            let (door, shared) = (door.clone(), shared.clone());
            thread::spawn(move || {
                door.wait(bell(me), 0, || {
                    let (consumer, arrived) = &mut *shared.lock().unwrap();
                    while let Some(record) = pop(consumer) {
                        let owner = record[0] as usize;
                        arrived[owner] = true;
                        door.ring((owner != me).then(|| bell(owner)));
                    }
                    arrived[me]
                });
            })
        });
        let mut ringer = Ringer::new(door.sleepers.clone());
        for owner in 0..2 {
            assert!(producer.try_push([&[owner]]));
            door.ring(ringer.published(Urgency::Prompt));
        }
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn a_sender_that_dies_before_it_rings_costs_no_other_its_wake_up() {
    model(3, || {
        let (door, (mut producer, mut consumer)) = (Door::new(), ring());
        let (far_door, doomed_sleepers) = (door.clone(), door.sleepers.clone());
        let doomed =
            thread::spawn(move || _ = Ringer::new(doomed_sleepers).published(Urgency::Prompt));
        let sender = thread::spawn(move || {
            assert!(producer.try_push([&[7]]));
            door.ring(Ringer::new(door.sleepers.clone()).published(Urgency::Prompt));
        });
        let mut has_come = false;
        far_door.wait(bell(0), 0, || {
            has_come |= pop(&mut consumer).is_some();
            has_come
        });
        [doomed, sender].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_block_that_is_being_forwarded_is_never_taken_for_free() {
    model(4, || {
        let roster = Roster::new(Atomics::private(5));
        let [first, second] = [(); 2].map(|()| roster.admit(None).unwrap());
        let ledger = Arc::new(Ledger::new(Atomics::private(Ledger::words_for(1)), 1, roster));
        // The receiver gets the earlier cell, which a scan reads first.
        let spare = ledger.grant(Card(0), second.key()).unwrap();
        let held = ledger.grant(Card(0), first.key()).unwrap();
        ledger.release(spare);
        let contents = std::rc::Rc::new(UnsafeCell::new(1));

        let (makers_ledger, makers_contents) = (ledger.clone(), contents.clone());
        let maker = thread::spawn(move || {
            if !makers_ledger.is_held(Card(0)) {
                // SAFETY: loom fails the model if this races with the holder's read.
                makers_contents.with_mut(|it| unsafe { *it = 2 });
            }
        });
        ledger.grant(Card(0), second.key()).unwrap();
        ledger.release(held);
        // SAFETY: as above.
        assert_eq!(contents.with(|it| unsafe { *it }), 1);
        // It dies holding the block.
        drop(second);
        maker.join().unwrap();
        assert!(!ledger.is_held(Card(0)));
    });
}

fn ledger_with_holders<const N: usize>() -> (Arc<Ledger>, [Seat; N]) {
    let roster = Roster::new(Atomics::private(5));
    let seats = [(); N].map(|()| roster.admit(None).unwrap());
    (Arc::new(Ledger::new(Atomics::private(Ledger::words_for(1)), 1, roster)), seats)
}

#[test]
fn of_two_handles_that_go_at_once_one_tells_the_owner() {
    model(3, || {
        let (ledger, seats) = ledger_with_holders::<3>();
        let [_owner, first, second] =
            seats.each_ref().map(|seat| ledger.grant_traced(Card(0), seat.key()).unwrap());
        let far_ledger = ledger.clone();
        let other = thread::spawn(move || {
            far_ledger.release(first);
            far_ledger.leaves_one_hold(Card(0))
        });
        ledger.release(second);
        let has_told = ledger.leaves_one_hold(Card(0));
        assert!(other.join().unwrap() || has_told);
    });
}

#[test]
fn an_owner_is_not_alone_while_a_handle_is_being_forwarded() {
    model(3, || {
        let (ledger, [owner, sender, receiver]) = ledger_with_holders();
        // The receiver gets the earliest cell, which a scan reads first.
        let [spare, _anchor, held] =
            [&receiver, &owner, &sender].map(|it| ledger.grant_traced(Card(0), it.key()).unwrap());
        ledger.release(spare);
        let owners_ledger = ledger.clone();
        let review = thread::spawn(move || assert!(!owners_ledger.has_one_hold(Card(0))));
        ledger.grant(Card(0), receiver.key()).unwrap();
        ledger.release(held);
        review.join().unwrap();
        receiver.close();
        assert!(ledger.has_one_hold(Card(0)));
    });
}
