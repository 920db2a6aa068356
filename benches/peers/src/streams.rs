//! Channels and pipelines, and a channel between threads.

use std::hint::black_box;

use ringleader::{BufferMut, Cluster, Receiver, Sender, task};

use crate::measure::{self, Sample};

type Item = [u64; 8];

const CAPACITY: usize = 1024;
const BATCH: u64 = 1000;

#[task]
fn produce(to: Sender<Item>) {
    (0..).map(|n| to.send([n; 8])).find(Result::is_err);
}

#[task]
fn bump(mut buffer: BufferMut<u8>) -> BufferMut<u8> {
    buffer[0] = buffer[0].wrapping_add(1);
    buffer
}

fn consume(mut receive: impl FnMut() -> Item) -> Sample {
    let mut next = 0;
    measure::throughput(BATCH, || {
        for _ in 0..BATCH {
            assert_eq!(black_box(receive())[7], next);
            next += 1;
        }
    })
}

/// From a worker to the leader.
pub fn channel(consumer_owns_it: bool) -> Sample {
    let cluster = Cluster::builder().workers(1).start().unwrap();
    let worker = cluster.workers().remove(0);
    let owner = if consumer_owns_it { cluster.leader() } else { worker.clone() };
    let (sender, receiver): (_, Receiver<Item>) = owner.channel(CAPACITY).unwrap();
    worker.cast(produce::job(sender)).unwrap();
    consume(|| receiver.recv().unwrap())
}

pub fn crossbeam() -> Sample {
    let (sender, receiver) = crossbeam_channel::bounded::<Item>(CAPACITY);
    std::thread::scope(|scope| {
        scope.spawn(move || (0..).map(|n| sender.send([n; 8])).find(Result::is_err));
        consume(move || receiver.recv().unwrap())
    })
}

pub fn pipeline() -> Sample {
    let cluster = Cluster::builder().workers(0).start().unwrap();
    let pipeline = cluster.pipeline().then(bump::stage()).then(bump::stage()).then(bump::stage());
    let pipeline = pipeline.start().unwrap();
    let mut buffer = BufferMut::zeroed(1 << 20).ok();
    measure::latency(|| {
        pipeline.send(buffer.take().unwrap()).unwrap();
        buffer = Some(pipeline.recv().unwrap().unwrap());
    })
}
