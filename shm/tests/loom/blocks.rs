//! The lifetimes of blocks and tokens, in whole heaps that are joined by links.
//!
//! A heap's locks are real ones, so each heap is used by one thread at a time.

use std::cell::Cell;
use std::sync::Arc;

use loom::thread;
use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Header, Payload};
use ringleader_shm::heap::{Bytes, Heap};
use ringleader_shm::link::{Lane, Link};
use ringleader_shm::liveness::Lease;

use crate::{connect, endpoint, model};

fn leader() -> Arc<Heap> {
    let heap = Heap::found().unwrap();
    heap.set_limit(1 << 20);
    heap
}

fn worker(leader: &Heap) -> (Arc<Heap>, Lease) {
    let lease = leader.admit().unwrap();
    let heap =
        Heap::join(leader.liveness_file().try_clone_to_owned().unwrap(), lease.key()).unwrap();
    heap.set_limit(1 << 20);
    (heap, lease)
}

fn link(heaps: [&Arc<Heap>; 2]) -> [Link; 2] {
    connect(heaps.map(endpoint).each_ref()).map(|(link, _)| link)
}

fn send(link: &mut Link, attachment: Attachment) {
    let mut payload = Payload::default();
    payload.push(attachment);
    link.send(Lane::Jobs, &Header::default(), &payload, Urgency::Silent).unwrap();
}

fn receive(link: &mut Link) -> Attachment {
    let mut payload = Payload::default();
    link.receive(Lane::Jobs, &mut payload).unwrap().unwrap();
    payload.pop().unwrap()
}

fn block(heap: &Arc<Heap>, byte: u8) -> Attachment {
    Attachment::Shared(heap.copy(&[byte]).unwrap().freeze())
}

fn bytes(attachment: Attachment) -> Bytes {
    let Attachment::Shared(bytes) = attachment else { panic!("{attachment:?}") };
    bytes
}

#[test]
fn a_block_is_reused_only_when_it_has_been_forwarded_and_dropped() {
    model(2, || {
        let creator = leader();
        let (holder, _lease) = worker(&creator);
        let [mut from_creator, mut to_holder] = link([&creator, &holder]);
        let [mut onward, mut arrival] = link([&holder, &holder]);
        // The first copy takes the earlier cell, which the forwarded one then gets.
        let original = bytes(block(&creator, 1));
        let [mut spare_out, mut spare_in] = link([&creator, &holder]);
        send(&mut spare_out, Attachment::Shared(original.clone()));
        send(&mut from_creator, Attachment::Shared(original));
        drop(receive(&mut spare_in));
        let held = receive(&mut to_holder);

        let creators_heap = creator.clone();
        let reuse = thread::spawn(move || block(&creators_heap, 2));
        send(&mut onward, held);
        let forwarded = bytes(receive(&mut arrival));
        drop(reuse.join().unwrap());
        assert_eq!(*forwarded, [1]);
        drop(forwarded);
        assert_eq!(creator.usage().held, 0);
    });
}

#[test]
fn a_holder_does_not_punch_out_what_a_dying_creator_has_reused() {
    model(4, || {
        let holder = leader();
        let (creator, lease) = worker(&holder);
        let [mut out, mut receiver] = link([&creator, &holder]);
        send(&mut out, block(&creator, 1));
        let (held, spare) = (receive(&mut receiver), block(&creator, 0));

        let last_days = thread::spawn(move || {
            // The same bytes come back under the spare's entry.
            creator.usage();
            drop(spare);
            send(&mut out, block(&creator, 2));
            drop(lease);
        });
        drop(held);
        last_days.join().unwrap();
        assert_eq!(*bytes(receive(&mut receiver)), [2]);
    });
}

#[test]
fn an_orphan_is_not_punched_out_while_another_holds_it() {
    model(2, || {
        let holder = leader();
        let (creator, lease) = worker(&holder);
        let [mut out, mut receiver] = link([&creator, &holder]);
        let original = bytes(block(&creator, 1));
        let [first, second] = [(); 2].map(|()| {
            send(&mut out, Attachment::Shared(original.clone()));
            bytes(receive(&mut receiver))
        });
        drop(lease);

        let read = |held: Bytes| assert_eq!(*held, [1]);
        let other = thread::spawn(move || read(first));
        read(second);
        other.join().unwrap();
    });
}

#[test]
fn the_owner_of_a_token_hears_of_the_last_two_handles_going_at_once() {
    thread_local!(static HAS_HEARD: Cell<bool> = const { Cell::new(false) });
    model(2, || {
        let heap = leader();
        heap.on_last_handle(|_| HAS_HEARD.set(true));
        let token = heap.mint(&[0; 8]).unwrap();
        let [first, second] = [(); 2].map(|()| token.duplicate().unwrap());
        HAS_HEARD.set(false);

        let other = thread::spawn(move || drop(first));
        drop(second);
        other.join().unwrap();
        assert!(HAS_HEARD.get() && token.is_alone());
    });
}

#[test]
fn an_owner_is_not_alone_while_its_token_is_being_accepted() {
    model(2, || {
        let owner = leader();
        let (holder, _lease) = worker(&owner);
        let [mut out, mut receiver] = link([&owner, &holder]);
        let token = owner.mint(&[0; 8]).unwrap();
        // The holder gets the earlier cell, which a scan reads first.
        let [mut spare_out, spare_in] = link([&owner, &holder]);
        send(&mut spare_out, Attachment::Token(token.clone()));
        send(&mut out, Attachment::Token(token.clone()));
        drop(spare_in);

        let owners_token = token.clone();
        let review = thread::spawn(move || assert!(!owners_token.is_alone()));
        let accepted = receive(&mut receiver);
        // References under the link's key no longer count.
        drop(receiver);
        review.join().unwrap();
        drop(accepted);
        assert!(token.is_alone());
    });
}
