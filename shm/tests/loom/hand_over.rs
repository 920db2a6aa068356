//! Who reads a ring: a thread that waits for a frame, or the service thread.
//!
//! `Node` makes the calls that `src/node` makes, in the same order. A frame is just its number.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use loom::sync::Mutex;
use loom::sync::atomic::AtomicBool;
use loom::thread;
use ringleader_shm::doorbell::{Bell, Bells, Notifier, Sleepers, Urgency};
use ringleader_shm::ring::{Consumer, Probe, Producer};
use ringleader_shm::{Atomics, Changes, Parker, Watchers};

use crate::{bell, model, pop, ring};

const FRAMES: usize = 5;

struct Node {
    bells: Bells,
    sleepers: Sleepers,
    probe: Probe,
    state: Mutex<State>,
}

struct State {
    consumer: Consumer,
    watchers: Watchers,
    has_come: [bool; FRAMES],
    wakers: [Option<Waker>; FRAMES],
    is_stopped: bool,
}

struct Sender {
    producer: Producer,
    notifier: Notifier,
    bells: Bells,
    has_rung_service: bool,
}

impl Sender {
    fn send(&mut self, frame: usize, urgency: Urgency) {
        assert!(self.producer.try_push([&[frame as u64]]));
        if let Some(bell) = self.notifier.published(urgency) {
            self.has_rung_service |= bell == Bell::SERVICE;
            self.bells.ring(bell);
        }
    }
}

fn node() -> (Rc<Node>, Sender) {
    let (producer, consumer) = ring();
    let bells = Bells::new(Atomics::private(Bells::WORDS));
    let sleepers = Sleepers::new(Atomics::private(Sleepers::WORDS));
    let notifier = Notifier::new(sleepers.clone());
    let sender = Sender { producer, notifier, bells: bells.clone(), has_rung_service: false };
    let probe = consumer.probe();
    let (watchers, has_come, wakers) = Default::default();
    let state = Mutex::new(State { consumer, watchers, has_come, wakers, is_stopped: false });
    (Rc::new(Node { bells, sleepers, probe, state }), sender)
}

impl Node {
    fn parker(&self, nth: usize) -> Arc<Parker> {
        Arc::new(Parker::new(self.bells.clone(), bell(nth)))
    }

    /// Reads up to `frame`, or everything, and wakes others once the lock is released.
    fn read<R>(&self, frame: Option<usize>, then: impl FnOnce(&mut State) -> R) -> R {
        let (mut state, mut woken) = (self.state.lock().unwrap(), Vec::new());
        while frame.is_none_or(|frame| !state.has_come[frame])
            && let Some(record) = pop(&mut state.consumer)
        {
            state.has_come[record[0] as usize] = true;
            woken.extend(state.wakers[record[0] as usize].take());
        }
        let result = then(&mut state);
        drop(state);
        woken.into_iter().for_each(Waker::wake);
        result
    }

    fn poll(&self, frame: usize, parker: &Arc<Parker>) -> bool {
        self.read(Some(frame), |state| {
            state.wakers[frame] = Some(parker.clone().into());
            state.has_come[frame]
        })
    }

    fn has_read(&self, frame: usize) -> bool {
        self.state.lock().unwrap().has_come[frame]
    }

    fn leave(&self, parker: &Parker) {
        parker.clear([&self.sleepers]);
        if self.probe.is_ready() {
            self.read(None, |_| ());
        }
    }

    /// A thread's wait.
    fn wait(&self, frame: usize, parker: &Arc<Parker>) {
        loop {
            let ticket = parker.set([(&self.sleepers, 0)]);
            let has_come = self.poll(frame, parker);
            if !has_come {
                parker.sleep(ticket, None);
            }
            self.leave(parker);
            if has_come {
                return;
            }
        }
    }

    /// One that times out.
    fn give_up(&self, parker: &Parker, wake_threshold: u32) {
        parker.set([(&self.sleepers, wake_threshold)]);
        self.leave(parker);
    }

    fn watch(&self) {
        self.state.lock().unwrap().watchers.add(Some(&self.sleepers));
        if self.probe.is_ready() {
            self.bells.ring(Bell::SERVICE);
        }
    }

    fn unwatch(&self) {
        self.state.lock().unwrap().watchers.remove(Some(&self.sleepers));
    }

    /// An async task's wait. A parker that marks no ring stands for its runtime.
    fn wait_async(&self, frame: usize, runtime: &Arc<Parker>) {
        let ticket = runtime.set([]);
        if !self.poll(frame, runtime) {
            self.watch();
            runtime.sleep(ticket, None);
            self.unwatch();
        }
        assert!(self.has_read(frame));
    }

    fn serve(&self) {
        loop {
            let ticket = self.bells.ticket(Bell::SERVICE);
            self.state.lock().unwrap().watchers.renew(Some(&self.sleepers));
            if self.read(None, |state| state.is_stopped) {
                return;
            }
            self.bells.sleep(Bell::SERVICE, ticket, None);
        }
    }

    fn stop_service(&self) {
        self.state.lock().unwrap().is_stopped = true;
        self.bells.ring(Bell::SERVICE);
    }

    fn spawn(self: &Rc<Self>, run: fn(&Self)) -> thread::JoinHandle<()> {
        let node = self.clone();
        thread::spawn(move || run(&node))
    }
}

#[test]
fn the_service_thread_wakes_a_task_for_a_frame_that_follows_another() {
    model(2, || {
        let (node, mut sender) = node();
        let service = node.spawn(Node::serve);
        let task = node.spawn(|node| {
            node.wait_async(1, &node.parker(0));
            node.stop_service();
        });
        (0..2).for_each(|frame| sender.send(frame, Urgency::Prompt));
        [service, task].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_waiter_that_gives_up_reads_an_urgent_frame_or_leaves_it_to_the_service_thread() {
    model(4, || {
        let (node, mut sender) = node();
        let waiter = node.spawn(|node| node.give_up(&node.parker(0), 0));
        sender.send(0, Urgency::Urgent);
        waiter.join().unwrap();
        assert!(node.has_read(0) || sender.has_rung_service);
    });
}

#[test]
fn a_waiter_with_a_threshold_that_gives_up_hands_a_watched_ring_back() {
    model(3, || {
        let (node, mut sender) = node();
        node.watch();
        let waiter = node.spawn(|node| node.give_up(&node.parker(0), 100));
        (0..2).for_each(|frame| sender.send(frame, Urgency::Batchable));
        waiter.join().unwrap();
        assert!(node.has_read(1) || sender.has_rung_service);
    });
}

#[test]
fn wake_threshold_does_not_outlast_the_waiter_that_has_the_timeout() {
    model(2, || {
        let (node, mut sender) = node();
        let with_threshold = node.spawn(|node| node.give_up(&node.parker(0), 100));
        let waiter = node.spawn(|node| node.wait(0, &node.parker(1)));
        sender.send(0, Urgency::Batchable);
        [with_threshold, waiter].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_waiter_that_is_lapped_as_it_leaves_does_not_lose_an_urgent_frame() {
    model(2, || {
        let (node, mut sender) = node();
        node.parker(0).set([(&node.sleepers, 0)]);
        (0..2).for_each(|frame| sender.send(frame, Urgency::Silent));
        sender.send(2, Urgency::Urgent);
        let waiter = node.spawn(|node| node.leave(&node.parker(0)));
        node.read(Some(1), |_| ());
        (3..5).for_each(|frame| sender.send(frame, Urgency::Silent));
        waiter.join().unwrap();
        assert!(node.has_read(2) || sender.has_rung_service);
    });
}

#[test]
fn a_stale_waker_does_not_use_up_a_parker() {
    model(3, || {
        let (node, mut sender) = node();
        let parker = node.parker(0);
        let (far_node, stale) = (node.clone(), Waker::from(parker.clone()));
        let waiter = thread::spawn(move || far_node.wait(0, &parker));
        let latecomer = thread::spawn(move || stale.wake());
        sender.send(0, Urgency::Silent);
        node.read(None, |_| ());
        [waiter, latecomer].into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn an_executor_that_has_seen_a_change_counted_has_seen_the_change() {
    model(4, || {
        let parker = node().0.parker(0);
        let intake = Rc::new((Changes::default(), AtomicBool::new(false), Mutex::new(None)));
        let far_intake = intake.clone();
        let stopper = thread::spawn(move || {
            let (changes, is_stopped, sleeper) = &*far_intake;
            is_stopped.store(true, Relaxed);
            changes.add();
            let waker = sleeper.lock().unwrap().take();
            waker.into_iter().for_each(Waker::wake);
        });
        let (changes, is_stopped, sleeper) = &*intake;
        // One that only polls would not look again.
        assert!(changes.count() == 1 || is_stopped.load(Relaxed));
        let ticket = parker.set([]);
        *sleeper.lock().unwrap() = Some(parker.clone().into());
        if changes.count() == 1 {
            parker.sleep(ticket, None);
        }
        assert!(is_stopped.load(Relaxed));
        stopper.join().unwrap();
    });
}
