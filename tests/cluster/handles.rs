//! Handles that are passed around at random, while their holders are killed.

use std::sync::Mutex;

use ringleader::{Receiver, Remote, Result, Sender};

use crate::common::*;

#[data]
#[derive(Clone)]
enum Handle {
    /// Its value is a buffer that is full of this byte.
    Reference(Remote<Buffer<u8>>, u8),
    Sending(Sender<Buffer<u8>>),
    Receiving(Receiver<Buffer<u8>>),
}

static HAND: Mutex<Vec<Handle>> = Mutex::new(Vec::new());

fn pick(nth: usize) -> Option<Handle> {
    let hand = HAND.lock().unwrap();
    hand.get(nth.checked_rem(hand.len())?).cloned()
}

#[task]
fn hold(handle: Handle) {
    HAND.lock().unwrap().push(handle);
}

#[task]
fn make(owner: Worker, byte: u8) -> Result<()> {
    if byte.is_multiple_of(4) {
        let (sender, receiver) = owner.channel(4)?;
        [Handle::Sending(sender), Handle::Receiving(receiver)].into_iter().for_each(hold);
    } else {
        let reference = owner.keep(new_buffer::job(8192, byte))?;
        reference.wait()?;
        hold(Handle::Reference(reference, byte));
    }
    Ok(())
}

/// The handle may be its only one, and is in flight when this returns.
#[task]
fn give(nth: usize, to: Worker, keeps_a_copy: bool) -> Result<()> {
    let mut hand = HAND.lock().unwrap();
    let Some(at) = nth.checked_rem(hand.len()) else { return Ok(()) };
    let handle = if keeps_a_copy { hand[at].clone() } else { hand.swap_remove(at) };
    drop(hand);
    drop(to.spawn(hold::job(handle)));
    Ok(())
}

/// Only its owner's death may make a handle useless.
#[task]
fn try_out(nth: usize) {
    let (outcome, owner) = match pick(nth) {
        None => return,
        Some(Handle::Reference(it, byte)) => {
            (it.fetch().map(|buffer| assert!(is_all(buffer, byte))), it.owner())
        }
        Some(Handle::Sending(it)) => {
            drop(it.try_send(new_buffer(8192, 1).unwrap()));
            (it.len().map(drop), it.owner())
        }
        Some(Handle::Receiving(it)) => {
            it.try_recv().into_iter().flatten().for_each(|buffer| assert!(is_all(buffer, 1)));
            (it.len().map(drop), it.owner())
        }
    };
    assert!(outcome.is_ok() || !owner.is_alive(), "{outcome:?}");
}

#[task]
fn let_go() {
    let _handles = std::mem::take(&mut *HAND.lock().unwrap());
}

fn play(seed: u64) {
    let (cluster, mut dice) = (start(4), Dice(seed));
    let mut pending = Vec::new();
    for _ in 0..600 {
        let members: Vec<_> = cluster.workers().into_iter().chain([cluster.leader()]).collect();
        let [actor, other] = [(); 2].map(|()| members[dice.below(members.len())].clone());
        let nth = dice.below(1000);
        match dice.below(40) {
            0 if actor != cluster.leader() => kill(&actor),
            1 => pending.push(actor.spawn(let_go::job())),
            2..10 => pending.push(actor.spawn(make::job(other, nth as u8))),
            10..28 => pending.push(actor.spawn(give::job(nth, other, nth % 3 == 0))),
            _ => pending.push(actor.spawn(try_out::job(nth))),
        }
        if pending.len() > 8 {
            let ended = pending.remove(0).wait();
            assert!(
                ended.as_ref().is_err_and(|it| it.origin().kind() == ErrorKind::WorkerDied)
                    || ended.is_ok(),
                "{ended:?}"
            );
        }
    }
    pending.into_iter().for_each(|it| drop(it.wait()));
    until(|| cluster.workers().len() == 4);
    let members: Vec<_> = cluster.workers().into_iter().chain([cluster.leader()]).collect();
    let total = || members.iter().map(|it| it.call(held::job()).unwrap()).sum::<usize>();
    members[0].call(make::job(members[1].clone(), 1)).unwrap();
    assert!(total() > 8192);
    // A handle that was still in flight needs another round.
    until(|| {
        members.iter().for_each(|it| it.call(let_go::job()).unwrap());
        total() == 0
    });
}

#[test]
fn no_handle_fails_early_and_no_block_is_left() {
    alone(|| (0..6).for_each(play));
}

#[task]
fn echo(reference: Remote<Buffer<u8>>) -> Remote<Buffer<u8>> {
    reference
}

#[test]
fn a_handle_survives_in_flight_and_is_freed_by_its_last_holders_death() {
    let ((_cluster, [owner, holder]), gate) = (workers(), Gate::new());
    let reference = owner.keep(new_buffer::job(MIB, 3)).unwrap();
    let reference = owner.call(echo::job(reference)).unwrap();
    let _busy = holder.spawn(gate.job());
    let at_gate = gate.arrival();
    // The only handle is now in a ring.
    let echoed = holder.spawn(echo::job(reference));
    assert!(owner.call(held::job()).unwrap() >= MIB);
    drop(at_gate);
    let reference = echoed.wait().unwrap();
    assert!(is_all(reference.fetch().unwrap(), 3));
    holder.call(hold::job(Handle::Reference(reference, 3))).unwrap();
    assert!(owner.call(held::job()).unwrap() >= MIB);
    kill(&holder);
    until(|| owner.call(held::job()).unwrap() == 0);
}
