//! The refcount table and the liveness table.

use std::rc::Rc;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;
use ringleader_shm::Atomics;
use ringleader_shm::heap::refcounts::{BlockEntry, RefcountTable};
use ringleader_shm::liveness::{Lease, LivenessTable};

use crate::model;

#[test]
fn a_block_that_is_being_forwarded_is_never_taken_for_free() {
    model(4, || {
        let liveness = LivenessTable::private(4);
        let [first, second] = [(); 2].map(|()| liveness.admit(None).unwrap());
        let refcounts = Arc::new(RefcountTable::new(
            Atomics::private(RefcountTable::words_for(1)),
            1,
            liveness,
        ));
        // The receiver gets the earlier cell, which a scan reads first.
        let spare = refcounts.grant(BlockEntry(0), second.key()).unwrap();
        let held = refcounts.grant(BlockEntry(0), first.key()).unwrap();
        refcounts.release(spare);
        let contents = Rc::new(UnsafeCell::new(1));

        let (creators_refcounts, creators_contents) = (refcounts.clone(), contents.clone());
        let creator = thread::spawn(move || {
            if !creators_refcounts.is_held(BlockEntry(0)) {
                // SAFETY: loom fails the model if this races with the holder's read.
                creators_contents.with_mut(|it| unsafe { *it = 2 });
            }
        });
        refcounts.grant(BlockEntry(0), second.key()).unwrap();
        refcounts.release(held);
        // SAFETY: as above.
        assert_eq!(contents.with(|it| unsafe { *it }), 1);
        // It dies holding the block.
        drop(second);
        creator.join().unwrap();
        assert!(!refcounts.is_held(BlockEntry(0)));
    });
}

fn refcounts_with_holders<const N: usize>() -> (Arc<RefcountTable>, [Lease; N]) {
    let liveness = LivenessTable::private(4);
    let leases = [(); N].map(|()| liveness.admit(None).unwrap());
    (
        Arc::new(RefcountTable::new(Atomics::private(RefcountTable::words_for(1)), 1, liveness)),
        leases,
    )
}

#[test]
fn of_two_handles_that_go_at_once_one_tells_the_owner() {
    model(3, || {
        let (refcounts, leases) = refcounts_with_holders::<3>();
        let [_owner, first, second] = leases
            .each_ref()
            .map(|lease| refcounts.grant_traced(BlockEntry(0), lease.key()).unwrap());
        let far_refcounts = refcounts.clone();
        let other = thread::spawn(move || {
            far_refcounts.release(first);
            far_refcounts.leaves_one_reference(BlockEntry(0))
        });
        refcounts.release(second);
        let has_told = refcounts.leaves_one_reference(BlockEntry(0));
        assert!(other.join().unwrap() || has_told);
    });
}

#[test]
fn an_owner_is_not_alone_while_a_handle_is_being_forwarded() {
    model(3, || {
        let (refcounts, [owner, sender, receiver]) = refcounts_with_holders();
        // The receiver gets the earliest cell, which a scan reads first.
        let [spare, _anchor, held] = [&receiver, &owner, &sender]
            .map(|it| refcounts.grant_traced(BlockEntry(0), it.key()).unwrap());
        refcounts.release(spare);
        let owners_refcounts = refcounts.clone();
        let review =
            thread::spawn(move || assert!(!owners_refcounts.has_one_reference(BlockEntry(0))));
        refcounts.grant(BlockEntry(0), receiver.key()).unwrap();
        refcounts.release(held);
        review.join().unwrap();
        receiver.close();
        assert!(refcounts.has_one_reference(BlockEntry(0)));
    });
}

#[test]
fn a_reference_that_spills_out_of_its_entry_is_not_missed() {
    model(3, || {
        let liveness = LivenessTable::private(8);
        let leases = [(); 6].map(|()| liveness.admit(None).unwrap());
        let refcounts = Arc::new(RefcountTable::new(
            Atomics::private(RefcountTable::words_for(1)),
            1,
            liveness,
        ));
        let [sender, others @ .., receiver] = leases;
        let held = refcounts.grant(BlockEntry(0), sender.key()).unwrap();
        // The traces of the dead fill the entry.
        others.into_iter().for_each(|it| _ = refcounts.grant_traced(BlockEntry(0), it.key()));
        let creators_refcounts = refcounts.clone();
        let creator = thread::spawn(move || assert!(creators_refcounts.is_held(BlockEntry(0))));
        refcounts.grant(BlockEntry(0), receiver.key()).unwrap();
        refcounts.release(held);
        creator.join().unwrap();
    });
}

#[test]
fn a_holder_that_lets_go_and_then_dies_leaves_no_trace() {
    model(3, || {
        let (refcounts, [holder]) = refcounts_with_holders();
        let reference = refcounts.grant_traced(BlockEntry(0), holder.key()).unwrap();
        let owners_refcounts = refcounts.clone();
        let owner = thread::spawn(move || {
            owners_refcounts
                .take_traces(BlockEntry(0), |key| panic!("{key:?} is said to have held it"));
        });
        refcounts.release(reference);
        drop(holder);
        owner.join().unwrap();
    });
}

#[test]
fn the_last_lease_goes_to_only_one_of_two() {
    model(3, || {
        let liveness = LivenessTable::private(1);
        let far_liveness = liveness.clone();
        let other = thread::spawn(move || far_liveness.admit(None).ok());
        let leases = [liveness.admit(None).ok(), other.join().unwrap()];
        let [lease] = &leases.iter().flatten().collect::<Vec<_>>()[..] else { panic!("not one") };
        assert!(liveness.is_alive(lease.key()));
    });
}

#[test]
fn the_late_end_of_an_orphan_does_not_evict_its_successor() {
    model(3, || {
        let liveness = LivenessTable::private(2);
        let parent = liveness.admit(None).unwrap();
        let orphan = liveness.admit(Some(parent.key())).unwrap();
        drop(parent);
        let end = thread::spawn(move || orphan.close());
        let successors = [(); 2].map(|()| liveness.admit(None).ok());
        end.join().unwrap();
        for key in successors.iter().flatten().map(Lease::key) {
            assert!(liveness.is_alive(key) && !liveness.is_closed(key));
        }
    });
}

#[test]
fn whoever_finds_a_lease_retaken_sees_all_that_its_last_occupant_did() {
    model(3, || {
        let liveness = LivenessTable::private(1);
        let (lease, contents) = (liveness.admit(None).unwrap(), Rc::new(UnsafeCell::new(1)));
        let (key, far_liveness, far_contents) = (lease.key(), liveness.clone(), contents.clone());
        let creator = thread::spawn(move || {
            if !far_liveness.is_alive(key) {
                // SAFETY: loom fails the model if this races with the occupant's read.
                far_contents.with_mut(|it| unsafe { *it = 2 });
            }
        });
        let newcomer = thread::spawn(move || liveness.admit(None).ok());
        // SAFETY: as above.
        assert_eq!(contents.with(|it| unsafe { *it }), 1);
        drop(lease);
        creator.join().unwrap();
        newcomer.join().unwrap();
    });
}
