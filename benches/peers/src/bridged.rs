//! Ringleader through two bridges on loopback, and the same bytes over bare TCP.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ringleader::{Bridge, BufferMut, Cluster, Host, Key, Worker};

use crate::helper::{self, Helper};
use crate::measure::{self, Sample};
use crate::{graphs, ours};

const BUFFER: usize = 64 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Traffic {
    Plain,
    Encrypted,
}

pub fn serve(key: &str, traffic: &str) {
    let bridge = Bridge::builder().listen(0).key(&Key::read(key).unwrap()).own_program();
    let bridge = if traffic == "Plain" { bridge.plain() } else { bridge }.bind().unwrap();
    rustix::stdio::dup2_stderr(std::fs::File::create("/dev/null").unwrap()).unwrap();
    helper::listening(bridge.address().unwrap());
    bridge.serve()
}

fn with_cluster(count: usize, traffic: Traffic, sample: impl FnOnce(&Cluster) -> Sample) -> Sample {
    let (key, file) =
        (Key::generate().unwrap(), format!("ringleader-peers-{}", std::process::id()));
    let file = std::env::temp_dir().join(file);
    key.write_new(&file).unwrap();
    let bridge = Helper::start(&["bridge", file.to_str().unwrap(), &format!("{traffic:?}")]);
    std::fs::remove_file(file).unwrap();
    let host = Host::bridge(bridge.address(), &key).workers(count);
    let host = if traffic == Traffic::Plain { host.plain() } else { host };
    sample(&Cluster::builder().workers(0).connect(host).start().unwrap())
}

fn with_workers(
    count: usize,
    traffic: Traffic,
    sample: impl FnOnce(&[Worker]) -> Sample,
) -> Sample {
    with_cluster(count, traffic, |cluster| sample(&cluster.workers()))
}

/// A stage on the other host, and then one on this.
pub fn stage() -> Sample {
    with_cluster(0, Traffic::Encrypted, |cluster| {
        let stages = cluster.pipeline().then(graphs::incrementing());
        graphs::rate_of(&stages.then(graphs::incrementing().on(["local"])).start().unwrap())
    })
}

pub fn call() -> Sample {
    with_workers(1, Traffic::Encrypted, |workers| measure::latency(|| ours::call_add(&workers[0])))
}

pub fn pipelined(window: usize) -> Sample {
    with_workers(1, Traffic::Encrypted, |workers| ours::in_flight(&workers[0], window))
}

/// It is a new buffer each time, so it must cross.
fn send_buffer(worker: &Worker) {
    let buffer = BufferMut::<u8>::for_overwrite(BUFFER).unwrap().freeze();
    assert_eq!(worker.call(ours::length::job(buffer)).unwrap(), BUFFER);
}

pub fn buffers(traffic: Traffic) -> Sample {
    with_workers(1, traffic, |workers| measure::latency(|| send_buffer(&workers[0])))
}

/// With the median as its p99, for other times to be compared with.
pub fn one_buffers_time() -> Sample {
    let sample = buffers(Traffic::Encrypted);
    Sample { p99: sample.p50, ..sample }
}

pub fn call_beside_buffers() -> Sample {
    with_workers(2, Traffic::Encrypted, |workers| {
        let is_done = AtomicBool::new(false);
        (0..3).for_each(|_| send_buffer(&workers[1]));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Relaxed) {
                    send_buffer(&workers[1]);
                }
            });
            let sample = measure::latency(|| ours::call_add(&workers[0]));
            is_done.store(true, Relaxed);
            sample
        })
    })
}

pub fn raw_buffers() -> Sample {
    let (sink, buffer) = (Helper::start(&["sink"]), vec![1; BUFFER]);
    let mut stream = TcpStream::connect(sink.address()).unwrap();
    stream.set_nodelay(true).unwrap();
    measure::latency(|| {
        stream.write_all(&buffer).and_then(|()| stream.read_exact(&mut [0])).unwrap()
    })
}

pub fn sink() {
    let (mut stream, mut buffer) = (helper::accept(), vec![1; BUFFER]);
    stream.set_nodelay(true).unwrap();
    while stream.read_exact(&mut buffer).and_then(|()| stream.write_all(&[0])).is_ok() {}
}
