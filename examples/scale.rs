//! Runs each kind of work at its usual size and at ten times that, and compares the CPU time and
//! the peak memory. It exits with 1 if either grows clearly faster than the work.
//!
//! `cargo run --release --example scale`
//!
//! Each run has a process of its own, because a peak cannot be reset.

use std::process::{Command, ExitCode, Stdio};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use ringleader::{BufferMut, Cluster, Receiver, Topic, actor, task};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;
/// Does so much work, and returns how much has arrived.
type Work = fn(&Cluster, u64) -> Result<u64>;

const MIB: u64 = 1 << 20;
const FACTOR: u64 = 10;
/// Quadratic work would give 100.
const WORST_RATIO: f64 = 12.0;
/// The least figures of so many runs count.
const RUNS: usize = 3;

const LOADS: [(&str, u64, Work); 18] = [
    ("calls, one at a time", 100_000, calls),
    ("jobs spawned on a worker, then read", 200_000, backlog_of_a_worker),
    ("jobs spawned on a pool, then read", 200_000, backlog_of_a_pool),
    ("jobs of a map", 500_000, map),
    ("items through a channel", 1_000_000, stream),
    ("items that fill a channel", 200_000, backlog_of_a_channel),
    ("items through three stages", 200_000, pipeline),
    ("items from a source through a checkpointed stage", 200_000, graph),
    ("items of a topic", 200_000, topic),
    ("items of a stream", 500_000, streamed),
    ("items of a range", 10_000_000, range),
    ("references, all alive at once", 20_000, references),
    ("actors, all alive at once", 10_000, actors),
    ("methods spawned on an actor, then read", 200_000, methods),
    ("async jobs of a map", 100_000, async_jobs),
    ("bytes changed in chunks", 16 * MIB, chunks),
    ("bytes of an argument and a result", 16 * MIB, payload),
    ("bytes of a buffer", 16 * MIB, buffer),
];

#[task]
fn same(number: u64) -> u64 {
    number
}

#[task]
fn drain(numbers: Receiver<u64>) -> ringleader::Result<u64> {
    numbers.iter().sum()
}

#[task]
fn ones(count: usize) -> impl Iterator<Item = u64> {
    std::iter::repeat_n(1, count)
}

#[task(state, checkpoint)]
fn zero() -> u64 {
    0
}

#[task]
fn add_up(#[state] sum: &mut u64, number: u64) -> u64 {
    *sum += number;
    number
}

#[task]
fn publish(topic: Topic<u64>, count: u64) -> ringleader::Result<()> {
    (0..count).try_for_each(|_| Ok(topic.publish(1)?))
}

#[task]
async fn same_later(number: u64) -> u64 {
    number
}

struct Constant(u64);

#[actor]
impl Constant {
    fn new(number: u64) -> Self {
        Self(number)
    }

    fn get(&self) -> u64 {
        self.0
    }
}

#[task]
fn echo(bytes: &[u8]) -> Vec<u8> {
    bytes.to_vec()
}

#[task]
fn fill(mut bytes: BufferMut<u8>) -> BufferMut<u8> {
    bytes.fill(1);
    bytes
}

fn total(numbers: impl IntoIterator<Item = ringleader::Result<u64>>) -> Result<u64> {
    Ok(numbers.into_iter().sum::<ringleader::Result<u64>>()?)
}

fn calls(cluster: &Cluster, count: u64) -> Result<u64> {
    let worker = &cluster.workers()[0];
    total((0..count).map(|_| worker.call(same::job(1))))
}

fn backlog_of_a_worker(cluster: &Cluster, count: u64) -> Result<u64> {
    let worker = &cluster.workers()[0];
    let pending: Vec<_> = (0..count).map(|_| worker.spawn(same::job(1))).collect();
    total(pending.into_iter().map(|it| it.wait()))
}

fn backlog_of_a_pool(cluster: &Cluster, count: u64) -> Result<u64> {
    let pool = cluster.pool();
    let pending: Vec<_> = (0..count).map(|_| pool.spawn(same::job(1))).collect();
    total(pending.into_iter().map(|it| it.wait()))
}

fn map(cluster: &Cluster, count: u64) -> Result<u64> {
    total(cluster.pool().map((0..count).map(|_| same::job(1))))
}

fn stream(cluster: &Cluster, count: u64) -> Result<u64> {
    let worker = &cluster.workers()[0];
    let (sender, receiver) = worker.channel(1024)?;
    let sum = worker.spawn(drain::job(receiver));
    (0..count).try_for_each(|_| sender.send(1))?;
    drop(sender);
    Ok(sum.wait()?)
}

fn backlog_of_a_channel(cluster: &Cluster, count: u64) -> Result<u64> {
    let worker = &cluster.workers()[0];
    let (sender, receiver) = worker.channel(count as usize)?;
    (0..count).try_for_each(|_| sender.send(1))?;
    drop(sender);
    Ok(worker.call(drain::job(receiver))?)
}

fn pipeline(cluster: &Cluster, count: u64) -> Result<u64> {
    let stages = cluster.pipeline().then(same::stage()).then(same::stage()).then(same::stage());
    total(stages.start()?.map((0..count).map(|_| 1)))
}

fn graph(cluster: &Cluster, count: u64) -> Result<u64> {
    let (graph, stage) = (cluster.graph(), add_up::stage().init(zero::job()));
    let output =
        graph.source(ones::job(count as usize)).then(stage.checkpoint_every(1000)).output();
    let _running = graph.start()?;
    total(output.iter())
}

fn topic(cluster: &Cluster, count: u64) -> Result<u64> {
    let worker = &cluster.workers()[0];
    let topic = worker.topic(1024)?;
    let subscription = topic.subscribe();
    let _publishing = worker.spawn(publish::job(topic, count));
    total(subscription.iter())
}

fn streamed(cluster: &Cluster, count: u64) -> Result<u64> {
    total(cluster.pool().stream(ones::job(count as usize)))
}

fn range(cluster: &Cluster, count: u64) -> Result<u64> {
    total(cluster.pool().map_range(0..count, (), |(), _| 1))
}

fn references(cluster: &Cluster, count: u64) -> Result<u64> {
    let pool = cluster.pool();
    let kept =
        (0..count).map(|_| pool.keep(same::job(1))).collect::<ringleader::Result<Vec<_>>>()?;
    total(kept.iter().map(|it| it.fetch()))
}

fn actors(cluster: &Cluster, count: u64) -> Result<u64> {
    let pool = cluster.pool();
    let actors = (0..count).map(|_| pool.create(ConstantActor::new(1)));
    total(actors.collect::<ringleader::Result<Vec<_>>>()?.iter().map(|it| it.get().call()))
}

fn methods(cluster: &Cluster, count: u64) -> Result<u64> {
    let actor = cluster.pool().create(ConstantActor::new(1))?;
    let pending: Vec<_> = (0..count).map(|_| actor.get().spawn()).collect();
    total(pending.into_iter().map(|it| it.wait()))
}

fn async_jobs(cluster: &Cluster, count: u64) -> Result<u64> {
    total(cluster.pool().map((0..count).map(|_| same_later::job(1))))
}

fn chunks(cluster: &Cluster, len: u64) -> Result<u64> {
    let bytes = BufferMut::<u8>::zeroed(len as usize)?;
    let bytes = cluster.pool().for_each_chunk(bytes, 4096, (), |(), chunk| chunk.fill(1))?;
    Ok(bytes.iter().copied().map(u64::from).sum())
}

fn payload(cluster: &Cluster, len: u64) -> Result<u64> {
    let bytes = cluster.workers()[0].call(echo::job(vec![1; len as usize]))?;
    Ok(bytes.into_iter().map(u64::from).sum())
}

fn buffer(cluster: &Cluster, len: u64) -> Result<u64> {
    let bytes = cluster.workers()[0].call(fill::job(BufferMut::zeroed(len as usize)?))?;
    Ok(bytes.iter().copied().map(u64::from).sum())
}

/// The CPU seconds of this process and its ended workers, and the MiB of the largest of them.
fn usage() -> [f64; 2] {
    let [own, workers] =
        [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN].map(|who| getrusage(who).unwrap());
    let time = own.user_time() + own.system_time() + workers.user_time() + workers.system_time();
    [time.num_microseconds() as f64 / 1e6, own.max_rss().max(workers.max_rss()) as f64 / 1024.0]
}

/// Does one run, and prints its usage.
fn run(load: &str, size: u64) -> Result {
    let (_, _, work) = LOADS.iter().find(|it| it.0 == load).ok_or("no such load")?;
    let cluster = Cluster::builder().workers(2).start()?;
    let arrived = work(&cluster, size)?;
    if arrived != size {
        return Err(format!("{arrived} of {size} have arrived").into());
    }
    cluster.shutdown()?;
    let [seconds, mebibytes] = usage();
    println!("{seconds} {mebibytes}");
    Ok(())
}

fn measure(load: &str, size: u64) -> Result<[f64; 2]> {
    let mut least = [f64::INFINITY; 2];
    for _ in 0..RUNS {
        let mut command = Command::new(std::env::current_exe()?);
        let output = command.args([load, &size.to_string()]).stderr(Stdio::inherit()).output()?;
        if !output.status.success() {
            return Err(format!("{size} {load}: {}", output.status).into());
        }
        let figures = String::from_utf8(output.stdout)?;
        for (least, figure) in least.iter_mut().zip(figures.split_whitespace()) {
            *least = least.min(figure.parse()?);
        }
    }
    Ok(least)
}

fn compare() -> Result {
    println!("{:60}{:^24}{:^24}", "", "CPU seconds", "peak MiB");
    println!("{:60}{}", "", format!("{:>8}{:>7}x{:>8}", "1x", FACTOR, "ratio").repeat(2));
    let mut superlinear = Vec::new();
    for (load, size, _) in LOADS {
        let (usual, large) = (measure(load, size)?, measure(load, FACTOR * size)?);
        print!("{size:>9} {load:50}");
        for ((usual, large), digits) in usual.into_iter().zip(large).zip([3, 0]) {
            print!("{usual:8.digits$}{large:8.digits$}{:8.1}", large / usual);
        }
        println!();
        if usual.iter().zip(large).any(|(usual, large)| large > WORST_RATIO * usual) {
            superlinear.push(load);
        }
    }
    match superlinear.is_empty() {
        true => Ok(()),
        false => Err(format!("a ratio is above {WORST_RATIO}: {}", superlinear.join("; ")).into()),
    }
}

fn main() -> ExitCode {
    ringleader::init();
    let outcome = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => compare(),
        [load, size] => size.parse().map_err(Into::into).and_then(|size| run(load, size)),
        _ => Err("it takes no arguments".into()),
    };
    outcome
        .inspect_err(|why| eprintln!("scale: {why}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
