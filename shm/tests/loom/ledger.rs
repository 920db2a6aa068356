//! The ledger and the roster.

use std::rc::Rc;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;
use ringleader_shm::Atomics;
use ringleader_shm::heap::ledger::{Card, Ledger};
use ringleader_shm::roster::{Roster, Seat};

use crate::model;

#[test]
fn a_block_that_is_being_forwarded_is_never_taken_for_free() {
    model(4, || {
        let roster = Roster::private(4);
        let [first, second] = [(); 2].map(|()| roster.admit(None).unwrap());
        let ledger = Arc::new(Ledger::new(Atomics::private(Ledger::words_for(1)), 1, roster));
        // The receiver gets the earlier cell, which a scan reads first.
        let spare = ledger.grant(Card(0), second.key()).unwrap();
        let held = ledger.grant(Card(0), first.key()).unwrap();
        ledger.release(spare);
        let contents = Rc::new(UnsafeCell::new(1));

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
    let roster = Roster::private(4);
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

#[test]
fn a_hold_that_spills_out_of_its_card_is_not_missed() {
    model(3, || {
        let roster = Roster::private(8);
        let seats = [(); 6].map(|()| roster.admit(None).unwrap());
        let ledger = Arc::new(Ledger::new(Atomics::private(Ledger::words_for(1)), 1, roster));
        let [sender, others @ .., receiver] = seats;
        let held = ledger.grant(Card(0), sender.key()).unwrap();
        // The traces of the dead fill the card.
        others.into_iter().for_each(|it| _ = ledger.grant_traced(Card(0), it.key()));
        let makers_ledger = ledger.clone();
        let maker = thread::spawn(move || assert!(makers_ledger.is_held(Card(0))));
        ledger.grant(Card(0), receiver.key()).unwrap();
        ledger.release(held);
        maker.join().unwrap();
    });
}

#[test]
fn a_holder_that_lets_go_and_then_dies_leaves_no_trace() {
    model(3, || {
        let (ledger, [holder]) = ledger_with_holders();
        let hold = ledger.grant_traced(Card(0), holder.key()).unwrap();
        let owners_ledger = ledger.clone();
        let owner = thread::spawn(move || {
            owners_ledger.take_traces(Card(0), |key| panic!("{key:?} is said to have held it"));
        });
        ledger.release(hold);
        drop(holder);
        owner.join().unwrap();
    });
}

#[test]
fn the_last_seat_goes_to_only_one_of_two() {
    model(3, || {
        let roster = Roster::private(1);
        let far_roster = roster.clone();
        let other = thread::spawn(move || far_roster.admit(None).ok());
        let seats = [roster.admit(None).ok(), other.join().unwrap()];
        let [seat] = &seats.iter().flatten().collect::<Vec<_>>()[..] else { panic!("not one") };
        assert!(roster.is_alive(seat.key()));
    });
}

#[test]
fn the_late_end_of_an_orphan_does_not_unseat_its_successor() {
    model(3, || {
        let roster = Roster::private(2);
        let parent = roster.admit(None).unwrap();
        let orphan = roster.admit(Some(parent.key())).unwrap();
        drop(parent);
        let end = thread::spawn(move || orphan.close());
        let successors = [(); 2].map(|()| roster.admit(None).ok());
        end.join().unwrap();
        for key in successors.iter().flatten().map(Seat::key) {
            assert!(roster.is_alive(key) && !roster.is_closed(key));
        }
    });
}

#[test]
fn whoever_finds_a_seat_retaken_sees_all_that_its_last_occupant_did() {
    model(3, || {
        let roster = Roster::private(1);
        let (seat, contents) = (roster.admit(None).unwrap(), Rc::new(UnsafeCell::new(1)));
        let (key, far_roster, far_contents) = (seat.key(), roster.clone(), contents.clone());
        let maker = thread::spawn(move || {
            if !far_roster.is_alive(key) {
                // SAFETY: loom fails the model if this races with the occupant's read.
                far_contents.with_mut(|it| unsafe { *it = 2 });
            }
        });
        let newcomer = thread::spawn(move || roster.admit(None).ok());
        // SAFETY: as above.
        assert_eq!(contents.with(|it| unsafe { *it }), 1);
        drop(seat);
        maker.join().unwrap();
        newcomer.join().unwrap();
    });
}
