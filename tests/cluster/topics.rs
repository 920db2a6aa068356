//! One publisher's items for any number of subscribers.

use std::path::PathBuf;

use futures::executor::block_on;
use ringleader::{Result, Sender, Topic};

use crate::common::*;

#[task]
fn listen(topic: Topic<u64>, keep: Option<usize>, gate: Option<PathBuf>) -> Result<Vec<u64>> {
    let subscription = keep.into_iter().fold(topic.subscribe(), |it, count| it.drop_oldest(count));
    gate.inspect(|gate| _ = pass(gate));
    subscription.iter().collect()
}

#[task]
fn publish(topic: Topic<u64>, from: u64, to: u64) -> Result<()> {
    (from..to).try_for_each(|n| Ok(topic.publish(n)?))
}

fn wait_for_subscribers<T>(topic: &Topic<T>, count: usize) {
    until(|| topic.subscriber_count().unwrap() == count);
}

#[test]
fn every_subscriber_gets_every_item_in_order_whoever_publishes() {
    let (cluster, [first, second, third]) = workers();
    for (owner, capacity) in [(cluster.leader(), 1), (third.clone(), 16), (first.clone(), 5000)] {
        let topic = owner.topic::<u64>(capacity).unwrap();
        topic.publish(u64::MAX).unwrap();
        let listeners =
            [&first, &second].map(|it| it.spawn(listen::job(topic.clone(), None, None)));
        let own = topic.subscribe();
        wait_for_subscribers(&topic, 3);
        let received = std::thread::scope(|scope| {
            let received = scope.spawn(|| own.iter().map(Result::unwrap).collect::<Vec<_>>());
            third.call(publish::job(topic.clone(), 0, 3000)).unwrap();
            publish(topic.clone(), 3000, 3100).unwrap();
            block_on(topic.publish_async(3100)).unwrap();
            topic.close().unwrap();
            received.join().unwrap()
        });
        for all in listeners.map(|it| it.wait().unwrap()).into_iter().chain([received]) {
            assert!(all.into_iter().eq(0..=3100));
        }
        fails(own.recv(), ErrorKind::Closed, &["topic is closed"]);
    }
}

#[test]
fn a_slow_subscriber_holds_the_publisher_back_until_it_leaves_or_dies() {
    let ((cluster, [owner, worker]), gate) = (workers(), Gate::new());
    for owner in [cluster.leader(), owner] {
        let topic = owner.topic::<u64>(4).unwrap();
        let subscription = topic.subscribe();
        (0..4).for_each(|n| topic.try_publish(n).unwrap());
        let full = topic.try_publish(4).unwrap_err();
        assert_eq!((full.kind(), full.into_item()), (ErrorKind::Full, Some(4)));
        assert_eq!(topic.publish_timeout(4, BRIEF).unwrap_err().kind(), ErrorKind::TimedOut);
        let depths = cluster.status().channels;
        assert!(depths.iter().any(
            |it| (it.owner, it.len, it.capacity, it.subscribers) == (owner.id(), 4, 4, Some(1))
        ));
        assert_eq!(block_on(subscription.recv_async()).unwrap(), 0);
        assert_eq!([(); 3].map(|()| subscription.recv().unwrap()), [1, 2, 3]);
        assert_eq!(
            (subscription.try_recv().unwrap(), subscription.recv_timeout(BRIEF).unwrap()),
            (None, None)
        );
        std::thread::scope(|scope| {
            scope.spawn(|| publish(topic.clone(), 4, 100).unwrap());
            assert_eq!(subscription.recv().unwrap(), 4);
            drop(subscription);
        });
    }
    let topic = cluster.leader().topic::<u64>(4).unwrap();
    let (listener, healthy) =
        (worker.spawn(listen::job(topic.clone(), None, Some(gate.path()))), topic.subscribe());
    let _held = gate.arrival();
    std::thread::scope(|scope| {
        scope.spawn(|| publish(topic.clone(), 0, 100).unwrap());
        assert!(
            (0..4).all(|n| healthy.recv().unwrap() == n)
                && healthy.recv_timeout(BRIEF).unwrap().is_none()
        );
        kill(&worker);
        assert!((4..100).all(|n| healthy.recv().unwrap() == n));
    });
    assert!(listener.wait().is_err() && topic.subscriber_count().unwrap() == 1);
}

#[test]
fn one_that_keeps_the_newest_holds_nobody_back_even_while_it_is_stopped() {
    let ((cluster, [owner, worker]), gate) = (workers(), Gate::new());
    for (owner, is_stopped) in [(cluster.leader(), false), (cluster.leader(), true), (owner, true)]
    {
        let topic = owner.topic::<u64>(8).unwrap();
        let listener = worker.spawn(listen::job(topic.clone(), Some(3), Some(gate.path())));
        let (held, own) = (gate.arrival(), topic.subscribe().drop_oldest(1));
        is_stopped.then(|| pause(worker.pid()));
        owner.call(publish::job(topic.clone(), 0, 5000)).unwrap();
        assert_eq!(
            (own.recv().unwrap(), own.dropped(), own.try_recv().unwrap()),
            (4999, 4999, None)
        );
        signal(worker.pid(), Signal::SIGCONT);
        topic.close().unwrap();
        // Its frames are read in order, so it has all that the topic has sent when this is answered.
        owner.call(flush_to::job(worker.clone())).unwrap();
        drop(held);
        assert_eq!(listener.wait().unwrap(), [4997, 4998, 4999]);
        assert_eq!(topic.publish(0).unwrap_err().kind(), ErrorKind::Closed);
        fails(topic.subscribe().recv(), ErrorKind::Closed, &["topic is closed"]);
    }
}

/// Makes a request that the worker answers even while it runs a task.
#[task]
fn flush_to(worker: Worker) -> Result<()> {
    worker.channel::<u8>(1).map(drop)
}

#[test]
fn a_topic_closes_with_its_last_handle() {
    let (cluster, worker) = one_worker();
    for owner in [cluster.leader(), worker.clone()] {
        let topic = owner.topic::<u64>(16).unwrap();
        let subscription = topic.subscribe();
        worker.cast(publish::job(topic, 0, 100)).unwrap();
        assert!(subscription.iter().map(Result::unwrap).eq(0..100));
    }
}

#[test]
fn subscribers_learn_of_the_owners_death_after_its_items() {
    let (_cluster, worker) = one_worker();
    let topic = worker.topic::<u64>(16).unwrap();
    let subscription = topic.subscribe();
    worker.call(publish::job(topic.clone(), 0, 3)).unwrap();
    kill(&worker);
    let kinds: Vec<_> = subscription.iter().map(|it| it.map_err(|error| error.kind())).collect();
    assert_eq!(kinds, [Ok(0), Ok(1), Ok(2), Err(ErrorKind::WorkerDied)]);
    assert_eq!(topic.publish(0).unwrap_err().kind(), ErrorKind::WorkerDied);
    fails(topic.subscribe().drop_oldest(1).recv(), ErrorKind::WorkerDied, &["SIGKILL"]);
}

#[test]
fn a_large_item_is_written_once_for_all_subscribers() {
    #[task]
    fn keep_one(topic: Topic<Vec<u8>>, lengths: Sender<usize>, gate: PathBuf) -> Result<usize> {
        let item = topic.subscribe().recv_view()?;
        lengths.send(item.len())?;
        pass(&gate);
        held()
    }
    alone(|| {
        let ((cluster, all), gates) = (all_workers::<4>(local(4)), [(); 4].map(|()| Gate::new()));
        let (topic, (sender, lengths)) =
            (cluster.leader().topic(2).unwrap(), cluster.leader().channel(4).unwrap());
        let jobs: Vec<_> = all
            .iter()
            .zip(&gates)
            .map(|(it, gate)| it.spawn(keep_one::job(topic.clone(), sender.clone(), gate.path())))
            .collect();
        wait_for_subscribers(&topic, 4);
        topic.publish(vec![1_u8; 8 * MIB]).unwrap();
        assert!((0..4).all(|_| lengths.recv().unwrap() == 8 * MIB));
        assert!((8 * MIB..10 * MIB).contains(&held().unwrap()));
        gates.iter().for_each(|gate| drop(gate.arrival()));
        assert!(jobs.into_iter().all(|it| it.wait().unwrap() < MIB));
        drop((topic, sender, lengths));
        until(|| held().unwrap() == 0);
    });
}

#[test]
fn what_does_not_fit_a_topic_is_refused() {
    let (cluster, worker) = one_worker();
    fails(worker.topic::<u8>(0), ErrorKind::Invalid, &["from 1 to 65536"]);
    fails(worker.topic::<u8>(65_537), ErrorKind::TooLarge, &["65537"]);
    let topic = cluster.leader().topic(1).unwrap();
    let refusal = topic.publish(BufferMut::from_slice(&[7_u8]).unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("freeze") && refusal.into_item().unwrap()[0] == 7);
}

#[test]
fn a_task_that_waits_for_an_item_can_be_cancelled() {
    let (cluster, worker) = one_worker();
    let topic = cluster.leader().topic::<u64>(1).unwrap();
    let listener = worker.spawn(listen::job(topic.clone(), None, None));
    wait_for_subscribers(&topic, 1);
    listener.cancel();
    fails(listener.wait(), ErrorKind::Cancelled, &[]);
    wait_for_subscribers(&topic, 0);
    assert!(worker.is_alive());
}

#[test]
fn the_status_shows_the_leader_and_how_full_channels_are() {
    let (cluster, worker) = one_worker();
    let channels = [(cluster.leader(), 3), (worker.clone(), 5)].map(|(owner, len)| {
        let (sender, receiver) = owner.channel::<u8>(8).unwrap();
        (0..len).for_each(|n| sender.send(n).unwrap());
        (sender, receiver)
    });
    let depths = || {
        cluster
            .status()
            .channels
            .iter()
            .map(|it| (it.owner, it.len, it.capacity))
            .collect::<Vec<_>>()
    };
    assert_eq!(depths(), [(cluster.leader().id(), 3, 8), (worker.id(), 5, 8)]);
    let leader = cluster.status().leader.unwrap();
    assert!(leader.pid == Some(std::process::id()) && leader.memory > 0);
    drop(channels);
    until(|| depths().is_empty());
}
