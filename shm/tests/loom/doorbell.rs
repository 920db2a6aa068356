//! A ring and its doorbell.

use std::sync::Arc;

use loom::sync::Mutex;
use loom::thread;
use ringleader_shm::Atomics;
use ringleader_shm::doorbell::{Bell, Bells, Notifier, Sleepers, Urgency};
use ringleader_shm::ring::LINE;

use crate::{bell, model, pop, ring};

#[derive(Clone)]
struct Doorbell {
    bells: Bells,
    sleepers: Sleepers,
}

impl Doorbell {
    fn new() -> Self {
        let sleepers = Sleepers::new(Atomics::private(Sleepers::WORDS));
        Self { bells: Bells::new(Atomics::private(Bells::WORDS)), sleepers }
    }

    /// The sleeper's five steps, repeated until `look` succeeds.
    fn wait(&self, bell: Bell, wake_threshold: u32, mut look: impl FnMut() -> bool) {
        loop {
            let ticket = self.bells.ticket(bell);
            self.sleepers.mark(bell, wake_threshold);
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

#[test]
fn records_arrive_whole_through_a_full_ring_and_its_wrap() {
    // Two lines, whose second begins like the stamp that follows the last record; two; one.
    fn records() -> [Vec<u64>; 3] {
        [vec![1 << 63 | 5 << 32; LINE], vec![2; LINE], vec![3]]
    }
    model(2, || {
        let ((mut producer, mut consumer), doorbell) = (ring(), Doorbell::new());
        let far_doorbell = doorbell.clone();
        let sender = thread::spawn(move || {
            let mut notifier = Notifier::new(doorbell.sleepers.clone());
            for record in records() {
                while !producer.try_push([&record]) {
                    let ticket = doorbell.bells.ticket(Bell::SERVICE);
                    producer.want_room(true);
                    if producer.try_push([&record]) {
                        break;
                    }
                    doorbell.bells.sleep(Bell::SERVICE, ticket, None);
                }
                doorbell.ring(notifier.published(Urgency::Prompt));
            }
        });
        let mut received = Vec::new();
        far_doorbell.wait(bell(0), 0, || {
            received.extend(std::iter::from_fn(|| pop(&mut consumer)));
            far_doorbell.ring(consumer.take_room_made().then_some(Bell::SERVICE));
            received.len() >= 3
        });
        sender.join().unwrap();
        assert_eq!(received, records());
        assert_eq!(pop(&mut consumer), None);
    });
}

#[test]
fn the_end_of_a_batch_wakes_a_sleeper_with_a_threshold() {
    model(4, || {
        let ((mut producer, mut consumer), doorbell) = (ring(), Doorbell::new());
        let far_doorbell = doorbell.clone();
        let sender = thread::spawn(move || {
            let mut notifier = Notifier::new(doorbell.sleepers.clone());
            for word in 0..2 {
                assert!(producer.try_push([&[word]]));
                doorbell.ring(notifier.published(Urgency::Batchable));
            }
            doorbell.ring(notifier.end_batch());
        });
        let mut count = 0;
        far_doorbell.wait(bell(0), 100, || {
            count += std::iter::from_fn(|| pop(&mut consumer)).count();
            count == 2
        });
        sender.join().unwrap();
    });
}

#[test]
fn a_sleeper_that_leaves_passes_on_what_was_meant_for_another() {
    model(2, || {
        let ((mut producer, consumer), doorbell) = (ring(), Doorbell::new());
        let shared = Arc::new(Mutex::new((consumer, [false; 2])));
        let waiters = [0, 1].map(|me| {
            let (doorbell, shared) = (doorbell.clone(), shared.clone());
            thread::spawn(move || {
                doorbell.wait(bell(me), 0, || {
                    let (consumer, arrived) = &mut *shared.lock().unwrap();
                    while let Some(record) = pop(consumer) {
                        let owner = record[0] as usize;
                        arrived[owner] = true;
                        doorbell.ring((owner != me).then(|| bell(owner)));
                    }
                    arrived[me]
                });
            })
        });
        let mut notifier = Notifier::new(doorbell.sleepers.clone());
        for owner in 0..2 {
            assert!(producer.try_push([&[owner]]));
            doorbell.ring(notifier.published(Urgency::Prompt));
        }
        waiters.into_iter().for_each(|waiter| waiter.join().unwrap());
    });
}

#[test]
fn a_sender_that_dies_before_it_rings_costs_no_other_its_wake_up() {
    model(3, || {
        let (doorbell, (mut producer, mut consumer)) = (Doorbell::new(), ring());
        let (far_doorbell, doomed_sleepers) = (doorbell.clone(), doorbell.sleepers.clone());
        let doomed =
            thread::spawn(move || _ = Notifier::new(doomed_sleepers).published(Urgency::Prompt));
        let sender = thread::spawn(move || {
            assert!(producer.try_push([&[7]]));
            doorbell.ring(Notifier::new(doorbell.sleepers.clone()).published(Urgency::Prompt));
        });
        let mut has_come = false;
        far_doorbell.wait(bell(0), 0, || {
            has_come |= pop(&mut consumer).is_some();
            has_come
        });
        [doomed, sender].into_iter().for_each(|thread| thread.join().unwrap());
    });
}
