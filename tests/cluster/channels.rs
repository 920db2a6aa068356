//! Channels, with each kind of owner.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use futures::executor::block_on;
use futures::{FutureExt, StreamExt};
use ringleader::{Pending, Receiver, Result, Select, Sender, WaitPolicy};

use crate::common::*;

#[task]
fn produce(numbers: Range<u64>, to: Sender<u64>) -> Result<()> {
    numbers.into_iter().try_for_each(|n| Ok(to.send(n)?))
}

#[task]
fn consume(from: Receiver<u64>) -> Result<Vec<u64>> {
    from.into_iter().collect()
}

/// Runs a test with the channel in the leader and in a worker that is busy with a task.
fn with_each_owner(test: impl Fn(&Cluster, &Worker)) {
    let ((cluster, [_, _, owner]), gate) = (workers(), Gate::new());
    let _busy = owner.spawn(gate.job());
    let _held = gate.arrival();
    test(&cluster, &cluster.leader());
    test(&cluster, &owner);
}

#[test]
fn every_item_reaches_one_consumer_in_its_producers_order() {
    const EACH: u64 = 1500;
    for policy in [WaitPolicy::Adaptive, WaitPolicy::Sleep] {
        let (cluster, [a, b, c, d]) = all_workers(builder(4).wait_policy(policy));
        let owners = [(&a, 2), (&c, 1), (&c, 2), (&cluster.leader(), 2)];
        for (capacity, (owner, consumers)) in
            [0, 1, 7, 5000].into_iter().flat_map(|it| owners.map(|owner| (it, owner)))
        {
            let (sender, receiver) = owner.channel(capacity).unwrap();
            let taken: Vec<_> = [&c, &d][..consumers]
                .iter()
                .map(|it| it.spawn(consume::job(receiver.clone())))
                .collect();
            let made = [(&a, 0), (&b, EACH)]
                .map(|(it, first)| it.spawn(produce::job(first..first + EACH, sender.clone())));
            drop((sender, receiver));
            made.into_iter().try_for_each(Pending::wait).unwrap();
            let mut all = Vec::new();
            for numbers in taken.into_iter().map(|it| it.wait().unwrap()) {
                assert!(
                    [false, true].iter().all(|&second| numbers
                        .iter()
                        .filter(|&&n| (n >= EACH) == second)
                        .is_sorted())
                );
                all.extend(numbers);
            }
            all.sort_unstable();
            assert!(all.into_iter().eq(0..2 * EACH));
        }
    }
}

#[task]
fn fill(to: Sender<u64>, most: u64) -> u64 {
    (0..most).take_while(|&n| to.try_send(n).is_ok()).count() as u64
}

#[task]
fn send_and_stay(to: Sender<u64>, gate: &Path) {
    to.send(9).unwrap();
    pass(gate);
}

#[test]
fn the_bound_is_exact_though_an_idle_sender_has_credit() {
    with_each_owner(|cluster, owner| {
        let ((sender, receiver), gate) = (owner.channel(100).unwrap(), Gate::new());
        let [idle, eager] = [0, 1].map(|at| cluster.workers()[at].clone());
        let staying = idle.spawn(send_and_stay::job(sender.clone(), gate.path()));
        let held = gate.arrival();
        assert_eq!(eager.call(fill::job(sender.clone(), 1000)).unwrap(), 99);
        assert_eq!(
            (sender.len().unwrap(), receiver.len().unwrap(), sender.capacity()),
            (100, 100, 100)
        );
        let full = sender.try_send(1).unwrap_err();
        assert_eq!((full.kind(), full.into_item()), (ErrorKind::Full, Some(1)));
        let late = sender.send_timeout(2, BRIEF).unwrap_err();
        assert_eq!((late.kind(), late.into_item()), (ErrorKind::TimedOut, Some(2)));
        assert_eq!(receiver.recv().unwrap(), 9);
        assert_eq!(eager.call(fill::job(sender.clone(), 1000)).unwrap(), 1);
        drop(held);
        staying.wait().unwrap();
    });
}

#[test]
fn an_owner_that_keeps_its_own_queue_from_running_dry_gets_the_items_of_others() {
    #[task]
    fn send_and_keep(to: Sender<u64>, gate: &Path) {
        for number in 1..=3 {
            to.send(number).unwrap();
        }
        pass(gate);
    }
    let ((cluster, worker), gate) = (one_worker(), Gate::new());
    let (sender, receiver) = cluster.leader().channel(64).unwrap();
    (0..4).for_each(|_| sender.send(0).unwrap());
    let _sending = worker.spawn(send_and_keep::job(sender.clone(), gate.path()));
    let _held = gate.arrival();
    while receiver.recv().unwrap() != 3 {
        sender.send(0).unwrap();
    }
}

#[test]
fn items_can_be_peeked_viewed_tried_and_timed() {
    with_each_owner(|_, owner| {
        let (sender, receiver) = owner.channel::<Vec<u8>>(4).unwrap();
        assert!(receiver.is_empty().unwrap() && receiver.try_peek().unwrap().is_none());
        assert_eq!(
            (receiver.try_recv().unwrap(), receiver.recv_timeout(BRIEF).unwrap()),
            (None, None)
        );
        for len in [0, 80, 81, 2000, MIB] {
            sender.send(vec![1; len]).unwrap();
            assert_eq!((receiver.peek().unwrap().len(), receiver.len().unwrap()), (len, 1));
            assert_eq!(receiver.recv_timeout(Duration::ZERO).unwrap(), Some(vec![1; len]));
        }
        sender.send(vec![2; MIB]).unwrap();
        assert_eq!(
            receiver.try_peek().unwrap().unwrap().as_ptr(),
            receiver.recv_view().unwrap().as_ptr()
        );
        assert_eq!(&receiver.owner(), owner);
    });
}

#[test]
fn after_a_close_receivers_drain_and_senders_get_their_item_back() {
    with_each_owner(|_, owner| {
        let (sender, receiver) = owner.channel::<BufferMut<u8>>(2).unwrap();
        let item = |byte| BufferMut::from_slice(&[byte; 3000]).unwrap();
        [1, 2].into_iter().for_each(|byte| sender.send(item(byte)).unwrap());
        std::thread::scope(|scope| {
            let blocked = scope.spawn(|| sender.send(item(3)).unwrap_err());
            assert_eq!(sender.try_send(item(4)).unwrap_err().into_item().unwrap()[2999], 4);
            receiver.peek().unwrap();
            receiver.close().unwrap();
            let unsent = blocked.join().unwrap();
            assert_eq!((unsent.kind(), unsent.into_item().unwrap()[2999]), (ErrorKind::Closed, 3));
        });
        assert_eq!(receiver.iter().map(|it| it.unwrap()[0]).collect::<Vec<_>>(), [1, 2]);
        fails(receiver.recv(), ErrorKind::Closed, &["closed"]);
        fails(receiver.try_recv(), ErrorKind::Closed, &["closed"]);
    });
}

#[task]
fn send_until_closed(to: Sender<u64>) -> u64 {
    (0..).find_map(|n| to.send(n).err()).unwrap().into_item().unwrap()
}

#[test]
fn a_close_in_mid_stream_loses_no_item_that_was_accepted() {
    with_each_owner(|cluster, owner| {
        for round in 0..20 {
            let (sender, receiver) = owner.channel(64).unwrap();
            let sent = cluster.workers()[0].spawn(send_until_closed::job(sender));
            let before = receiver.iter().take(round * 13).count();
            receiver.close().unwrap();
            assert_eq!((before + receiver.iter().count()) as u64, sent.wait().unwrap());
        }
        let (sender, receiver) = owner.channel(4).unwrap();
        let sent = cluster.workers()[0].spawn(send_until_closed::job(sender));
        receiver.recv().unwrap();
        drop(receiver);
        assert!(sent.wait().unwrap() >= 1);
    });
}

#[task]
fn reuse_one_block(to: Sender<Buffer<u8>>, log: &Path) -> Result<()> {
    for byte in 0..50 {
        to.send(new_buffer(64 << 10, byte)?)?;
        append(log, byte.into());
    }
    Ok(())
}

#[test]
fn a_rendezvous_waits_for_its_receiver_and_its_sender_may_reuse_its_buffer() {
    with_each_owner(|cluster, owner| {
        let ((sender, receiver), log) = (owner.channel(0).unwrap(), Log::new());
        assert_eq!(sender.try_send(new_buffer(1, 0).unwrap()).unwrap_err().kind(), ErrorKind::Full);
        let sending = cluster.workers()[0].spawn(reuse_one_block::job(sender, log.path()));
        let mut kept = Vec::new();
        for byte in 0..50 {
            receiver.peek().unwrap();
            assert_eq!((log.lines().len(), receiver.len().unwrap()), (byte.into(), 0));
            let buffer = receiver.recv().unwrap();
            assert!(is_all(buffer.clone(), byte));
            // The others' memory is used again.
            kept.extend((byte % 5 == 0).then_some((buffer, byte)));
        }
        sending.wait().unwrap();
        assert!(kept.into_iter().all(|(buffer, byte)| is_all(buffer, byte)));
    });
}

#[task]
fn produce_and_crash(count: u64, to: Sender<u64>) {
    (0..count).for_each(|n| to.send(n).unwrap());
    crash();
}

#[test]
fn a_producers_death_is_told_apart_from_a_close() {
    for count in [0, 30] {
        with_each_owner(|cluster, owner| {
            let (sender, receiver) = owner.channel(8).unwrap();
            let producer = cluster.workers()[0].clone();
            let _doomed = producer.spawn(produce_and_crash::job(count, sender));
            let mut items: Vec<_> = receiver.iter().collect();
            let death =
                fails(items.pop().unwrap(), ErrorKind::WorkerDied, &["a sender", "SIGABRT"]);
            assert_eq!(death.worker(), Some(producer.id()));
            assert!(items.into_iter().map(Result::unwrap).eq(0..count));
            fails(receiver.recv(), ErrorKind::WorkerDied, &["a sender"]);
        });
    }
}

#[test]
fn the_other_producers_go_on_after_one_has_died() {
    with_each_owner(|cluster, owner| {
        let (sender, receiver) = owner.channel(8).unwrap();
        let _doomed = cluster.workers()[0].spawn(produce_and_crash::job(2, sender.clone()));
        let mut items = receiver.iter();
        assert!(items.by_ref().take(2).map(Result::unwrap).eq(0..2));
        fails(items.next().unwrap(), ErrorKind::WorkerDied, &["SIGABRT"]);
        (0..8).for_each(|n| sender.try_send(n).unwrap());
        drop(sender);
        assert!(items.map(Result::unwrap).eq(0..8));
    });
}

#[test]
fn a_consumers_death_frees_the_senders_and_an_owners_death_frees_everyone() {
    let (cluster, [owner, consumer, other]) = workers();
    let (sender, receiver) = cluster.leader().channel(0).unwrap();
    let _consuming = consumer.spawn(consume::job(receiver));
    sender.send(1).unwrap();
    kill(&consumer);
    assert_eq!((0..).find_map(|n| sender.send(n).err()).unwrap().kind(), ErrorKind::Closed);

    let [(full, _kept), (_also_kept, empty)] =
        [0, 1].map(|capacity| owner.channel::<u64>(capacity).unwrap());
    let consuming = started(|job| other.spawn(job), consume::job(empty.clone()));
    std::thread::scope(|scope| {
        let blocked = scope.spawn(|| full.send(5).unwrap_err());
        kill(&owner);
        let unsent = blocked.join().unwrap();
        assert_eq!((unsent.kind(), unsent.into_item()), (ErrorKind::WorkerDied, Some(5)));
    });
    assert_eq!(consuming.wait().unwrap_err().origin().kind(), ErrorKind::WorkerDied);
    assert_eq!(empty.iter().count(), 1);
    fails(owner.channel::<u8>(1), ErrorKind::WorkerDied, &["SIGKILL"]);
    fails(other.channel::<u8>((1 << 24) + 1), ErrorKind::TooLarge, &["16777216"]);
}

#[test]
fn async_ends_work_and_a_dropped_receive_loses_nothing() {
    with_each_owner(|cluster, owner| {
        let (sender, receiver) = owner.channel(3).unwrap();
        let producing = cluster.workers()[0].spawn(produce::job(0..300, sender.clone()));
        for n in 0..300 {
            let hasty = receiver.recv_async().now_or_never();
            assert_eq!(hasty.unwrap_or_else(|| block_on(receiver.recv_async())).unwrap(), n);
        }
        producing.wait().unwrap();
        let send = async move {
            for n in 0..100 {
                sender.send_async(n).await.unwrap();
            }
        };
        let ((), items) = block_on(futures::future::join(
            send,
            receiver.iter().into_stream().collect::<Vec<_>>(),
        ));
        assert!(items.into_iter().map(Result::unwrap).eq(0..100));
    });
}

#[test]
fn a_select_waits_for_several_and_passes_over_none() {
    with_each_owner(|cluster, owner| {
        let (words_in, words) = cluster.leader().channel::<String>(1).unwrap();
        let (numbers_in, numbers) = owner.channel::<u64>(1).unwrap();
        let both = Select::new().with(&words).with(&numbers);
        assert!(both.wait_timeout(BRIEF).is_none());
        let producing = cluster.workers()[0].spawn(produce::job(0..200, numbers_in));
        for n in 0..100 {
            assert_eq!((both.wait().unwrap(), numbers.try_recv().unwrap()), (1, Some(2 * n)));
            assert_eq!(
                (block_on(both.wait_async()).unwrap(), numbers.recv().unwrap()),
                (1, 2 * n + 1)
            );
        }
        producing.wait().unwrap();
        fails(numbers.recv(), ErrorKind::Closed, &[]);
        words_in.send("ready".into()).unwrap();
        let second: usize =
            (0..100).map(|_| both.wait_timeout(Duration::ZERO).unwrap().unwrap()).sum();
        assert!((30..70).contains(&second), "{second}");
    });
    fails(Select::new().wait(), ErrorKind::Invalid, &["nothing"]);
}

#[test]
fn a_stopped_owner_delays_no_timeout_for_long_and_loses_nothing() {
    let (_cluster, [owner]) = workers();
    let (sender, receiver) = owner.channel(2).unwrap();
    [1, 2].into_iter().for_each(|n| sender.send(n).unwrap());
    pause(owner.pid());
    assert_eq!(receiver.try_recv().unwrap(), None);
    signal(owner.pid(), Signal::SIGCONT);
    assert_eq!([(); 2].map(|()| receiver.recv().unwrap()), [1, 2]);
}

#[test]
fn a_shutdown_leaves_the_leaders_items_to_be_drained() {
    let cluster = start(1);
    let (sender, receiver) = cluster.leader().channel(4).unwrap();
    cluster.pool().call(produce::job(0..2, sender.clone())).unwrap();
    std::thread::scope(|scope| {
        let (_kept, empty) = cluster.leader().channel::<u8>(1).unwrap();
        let waiting = scope.spawn(move || empty.recv());
        cluster.shutdown().unwrap();
        fails(waiting.join().unwrap(), ErrorKind::Closed, &["shut down"]);
    });
    assert_eq!(sender.send(7).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!([(); 2].map(|()| receiver.recv().unwrap()), [0, 1]);
    fails(receiver.recv(), ErrorKind::Closed, &["shut down"]);
}

#[task]
fn sum_from_a_helper(context: &Context) -> Result<u64> {
    let (sender, receiver) = context.this_worker()?.channel(4)?;
    context.pool()?.cast(produce::job(0..100, sender))?;
    receiver.iter().sum()
}

#[test]
fn a_pool_keeps_a_channels_other_end_off_the_worker_that_waits() {
    let (_cluster, [a, _]) = workers();
    assert_eq!(a.call(sum_from_a_helper::job()).unwrap(), 4950);
}
