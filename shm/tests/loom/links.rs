//! Whole links: the running-job records, the backlog, and a bridge's end.

use loom::thread;
use ringleader_shm::doorbell::{Bell, Bells, Urgency};
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::heap::Heap;
use ringleader_shm::link::{Lane, Link, Port, RelayEnd, Relayed, RunningJob};

use crate::{connect, endpoint, model};

struct End {
    link: Link,
    port: Port,
    bells: Bells,
}

fn ends() -> [End; 2] {
    let heap = Heap::found().unwrap();
    let endpoints = [(); 2].map(|()| endpoint(&heap));
    let mut bells = endpoints.iter().map(|it| it.bells().clone());
    connect(endpoints.each_ref()).map(|(link, port)| End {
        link,
        port,
        bells: bells.next().unwrap(),
    })
}

/// The bridge sleeps on its service bell, as it would on its eventfd.
fn bridged() -> (End, RelayEnd, Bells) {
    let [mut process, End { link, port, bells }] = ends();
    process.link.lead_to(1, &process.port);
    (process, RelayEnd::new((link, port)), bells)
}

fn header(call: u64) -> Header {
    Header { call, ..Header::default() }
}

impl End {
    fn send(&mut self, lane: Lane, call: u64, urgency: Urgency) {
        self.link.send(lane, &header(call), &Payload::default(), urgency).unwrap();
        self.port.ring(self.link.take_wakes());
    }

    fn receive(&mut self, lane: Lane) -> Option<u64> {
        let header = self.link.receive(lane, &mut Payload::default()).unwrap();
        self.port.ring(self.link.take_wakes());
        header.map(|header| header.call)
    }

    /// Sends a frame, and if that has to wait, plays the service thread, which is asleep.
    fn send_through(&mut self, lane: Lane, call: u64) {
        let mut ticket = self.bells.ticket(Bell::SERVICE);
        self.send(lane, call, Urgency::Silent);
        while self.link.has_backlog(lane) {
            self.bells.sleep(Bell::SERVICE, ticket, None);
            ticket = self.bells.ticket(Bell::SERVICE);
            self.link.flush();
            self.port.ring(self.link.take_wakes());
        }
    }
}

fn serve(bells: &Bells, mut is_done: impl FnMut() -> bool) {
    loop {
        let ticket = bells.ticket(Bell::SERVICE);
        if is_done() {
            return;
        }
        bells.sleep(Bell::SERVICE, ticket, None);
    }
}

fn record(call: u64) -> RunningJob {
    RunningJob::new(call, 10 * call)
}

#[test]
fn a_note_never_shows_the_time_of_another_call() {
    model(3, || {
        let [caller, worker] = ends();
        let reader = thread::spawn(move || {
            caller.port.peer_jobs().for_each(|seen| assert_eq!(seen, record(seen.call)));
        });
        worker.port.record_start(0, record(1));
        assert!(worker.port.record_end(0));
        worker.port.record_start(0, record(2));
        reader.join().unwrap();
    });
}

#[test]
fn a_thread_whose_call_has_a_kill_order_starts_no_other() {
    model(3, || {
        let [caller, worker] = ends();
        worker.port.record_start(0, record(1));
        let judge = thread::spawn(move || caller.port.order_kill(1));
        let goes_on = worker.port.record_end(0);
        assert_ne!(judge.join().unwrap(), goes_on);
    });
}

#[test]
fn a_job_that_is_being_paused_is_never_missed_or_killed_by_mistake() {
    model(3, || {
        let [caller, worker] = ends();
        worker.port.record_start(0, record(1));
        let judge = thread::spawn(move || {
            assert_eq!(caller.port.peer_jobs().count(), 1);
            caller.port.order_kill(1)
        });
        let goes_on = worker.port.record_pause(0);
        assert_ne!(judge.join().unwrap(), goes_on);
    });
}

#[test]
fn a_revoked_job_has_a_record_or_its_worker_sees_the_revocation() {
    model(3, || {
        let [mut caller, worker] = ends();
        let revoker = thread::spawn(move || {
            caller.send(Lane::Control, 1, Urgency::Silent);
            caller.port.peer_jobs().count() == 1
        });
        worker.port.record_start(0, record(1));
        let sees_revocation = worker.link.is_ready(Lane::Control);
        assert!(revoker.join().unwrap() || sees_revocation);
    });
}

#[test]
fn a_closed_cursor_has_counted_exactly_the_items_that_were_taken() {
    model(3, || {
        let [owner, receiver] = ends();
        let mut cursor = owner.port.open_cursor().unwrap();
        let mut position = cursor.start();
        let receiver = thread::spawn(move || {
            (0..2).filter_map(|_| receiver.port.advance_cursor(&mut position)).collect::<Vec<_>>()
        });
        let (early, late) = (cursor.newly_taken_or_ask_for_notice(), cursor.close());
        let reopened = owner.port.open_cursor().unwrap();
        let notices = receiver.join().unwrap();
        assert_eq!((early + late, reopened.close()), (notices.len(), 0));
        assert_eq!(notices.contains(&true), early == 0 && late > 0);
    });
}

/// The worker answers its call while the caller asks whether that `is_running`.
fn is_running_or_answered(is_running: fn(&Port) -> bool) {
    let [mut caller, mut worker] = ends();
    worker.port.record_start(0, record(1));
    let inspector = thread::spawn(move || {
        assert!(is_running(&caller.port) || caller.receive(Lane::Control) == Some(1));
    });
    worker.send(Lane::Control, 1, Urgency::Batchable);
    let _ = worker.port.record_end(0);
    inspector.join().unwrap();
}

#[test]
fn a_job_that_has_left_its_note_has_its_reply_in_the_ring() {
    model(3, || is_running_or_answered(|port| port.peer_jobs().count() == 1));
}

#[test]
fn a_job_that_cannot_get_a_kill_order_has_its_reply_in_the_ring() {
    model(3, || is_running_or_answered(|port| port.order_kill(1)));
}

#[test]
fn the_two_service_threads_clear_a_backlog_that_nobody_waits_for() {
    model(1, || {
        let [mut sender, mut receiver] = ends();
        (1..=3).for_each(|call| sender.send(Lane::Control, call, Urgency::Silent));
        let far = thread::spawn(move || {
            let (bells, mut calls) = (receiver.bells.clone(), Vec::new());
            serve(&bells, || {
                calls.extend(std::iter::from_fn(|| receiver.receive(Lane::Control)));
                calls.len() >= 3
            });
            assert_eq!(calls[..3], [1, 2, 3]);
        });
        sender.send_through(Lane::Control, 4);
        far.join().unwrap();
    });
}

fn relay(bridge: &mut RelayEnd) -> Option<u64> {
    bridge.receive(&mut Payload::default(), |_| false).unwrap().map(|it| it.header.call)
}

#[test]
fn a_dozing_bridge_reads_both_lanes_in_the_order_of_writing() {
    model(2, || {
        let (mut process, mut bridge, bells) = bridged();
        let far = thread::spawn(move || {
            let mut calls = Vec::new();
            serve(&bells, || {
                bridge.doze(true);
                calls.extend(std::iter::from_fn(|| relay(&mut bridge)));
                calls.len() == 2
            });
            assert_eq!(calls, [1, 2]);
        });
        process.send(Lane::Jobs, 1, Urgency::Silent);
        process.send(Lane::Control, 2, Urgency::Silent);
        far.join().unwrap();
    });
}

#[test]
fn credit_from_another_host_wakes_a_sender_that_is_held_up() {
    model(2, || {
        let (mut process, mut bridge, _) = bridged();
        (1..=3).for_each(|call| process.send(Lane::Jobs, call, Urgency::Prompt));
        assert_eq!(relay(&mut bridge), Some(1));
        let far = thread::spawn(move || {
            bridge.credit(Lane::Jobs, 1);
            bridge.ring();
        });
        process.send_through(Lane::Jobs, 4);
        far.join().unwrap();
    });
}

#[test]
fn a_bridge_is_woken_to_give_credit_for_what_has_been_read() {
    model(3, || {
        let (mut process, mut bridge, bells) = bridged();
        let frame = Relayed { lane: Lane::Jobs, header: header(1), urgency: Urgency::Prompt };
        bridge.deliver(frame, &Payload::default());
        let far = thread::spawn(move || serve(&bells, || bridge.collect_credit() == [1, 0]));
        assert_eq!(process.receive(Lane::Jobs), Some(1));
        far.join().unwrap();
    });
}
