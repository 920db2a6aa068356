//! Loads that would upset the others, so each round has a small cluster of its own. Unless one of its
//! workers is killed from outside, it must come to exactly the right result.

use std::fmt::Debug;
use std::fs::File;
use std::time::{Duration, Instant};

use fastrand::Rng;
use ringleader::{
    Buffer, BufferMut, Cluster, ClusterBuilder, Context, ErrorKind, Membership, Pending, Receiver,
    Result, Worker, task,
};
use rustix::process::{Resource, Rlimit, Signal, getpid, kill_process, setrlimit};

use crate::loads::any_len;
use crate::processes::{self, Process};
use crate::tally::{TALLY, is_killed_from_outside};
use crate::tasks::*;

/// Longer than the watchdog waits.
const NEVER: Duration = Duration::from_secs(3600);

pub fn round(_: &Cluster, random: &mut Rng) -> Option<()> {
    let all: [fn(&mut Rng); 8] = [
        interrupts,
        nested_timeouts,
        narrow_escapes,
        stopped_caller,
        stopped_worker,
        scarce_descriptors,
        growing_results,
        stray_writes,
    ];
    random.choice(all).map(|load| load(random))
}

fn workers(count: usize) -> ClusterBuilder {
    Cluster::builder().workers(count).cancel_grace(NEVER).silence_output()
}

/// In one round of four, a worker is killed at some moment.
fn check<T: PartialEq + Debug>(
    (name, builder, right): (&str, ClusterBuilder, T),
    random: &mut Rng,
    work: impl FnOnce(&Cluster, &[Worker], &mut Rng) -> Result<T>,
) {
    let Some(cluster) = TALLY.survive("a cluster apart", builder.start()) else { return };
    let (changes, workers) = (cluster.subscribe(), cluster.workers());
    let Some(victim) = random.choice(&workers).and_then(|it| Process::open(it.pid())) else {
        return;
    };
    let strike = (random.u8(..4) == 0).then(|| Duration::from_micros(random.u64(..20_000)));
    let result = std::thread::scope(|scope| {
        if let Some(pause) = strike {
            scope.spawn(move || {
                std::thread::sleep(pause);
                victim.signal(Signal::KILL)
            });
        }
        work(&cluster, &workers, random)
    });
    TALLY.survive("the shutdown of a cluster apart", cluster.shutdown());
    let was_struck = changes.try_iter().any(|change| match change {
        Membership::Died(_, why) => is_killed_from_outside(&why),
        _ => false,
    });
    match result {
        Ok(value) if value == right => TALLY.expect(name, Ok(value), right),
        _ if was_struck => {}
        result => TALLY.violation(format_args!("{name}: {result:?} in place of {right:?}")),
    }
}

fn kind_of<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|it| it.origin().kind())
}

#[task]
fn receive(context: &Context, items: Receiver<u64>) -> Result<u64> {
    context.emit(())?;
    items.recv()
}

/// A receiver that has been interrupted takes no item, and nobody is killed for it.
fn interrupts(random: &mut Rng) {
    let right = vec![(Some(ErrorKind::Cancelled), 7); 10];
    check(("an interrupt", workers(2), right), random, |cluster, workers, random| {
        let attempt = |_| {
            let (worker, owner) = (&workers[0], &workers[random.usize(..workers.len())]);
            let owner = if random.bool() { owner.clone() } else { cluster.leader() };
            let (sender, receiver) = owner.channel(1)?;
            let (job, mut events) = receive::job(receiver.clone()).with_events::<()>();
            let pending = worker.spawn(job);
            events.next().transpose()?;
            std::thread::sleep(Duration::from_micros(random.u64(..2000)));
            worker.interrupt();
            let kind = kind_of(pending.wait());
            sender.send(7)?;
            drop(sender);
            Ok((kind, receiver.recv()?))
        };
        (0..10).map(attempt).collect()
    });
}

#[task]
fn hang() {
    std::thread::sleep(NEVER);
}

#[task]
fn outwait_child(context: &Context, micros: u64) -> Result<bool> {
    let child = context.pool()?.call(hang::job().timeout(Duration::from_micros(micros)));
    Ok(kind_of(child) == Some(ErrorKind::TimedOut))
}

/// A child's timeout leaves its parent alive.
fn nested_timeouts(random: &mut Rng) {
    let builder = workers(3).cancel_grace(Duration::ZERO);
    check(("a nested timeout", builder, true), random, |cluster, _, random| {
        cluster.pool().call(outwait_child::job(random.u64(..5000)))
    });
}

/// Returns at about the moment at which its worker is killed.
#[task]
fn overstay(context: &Context, micros: u64) {
    while !context.is_cancelled() {
        std::thread::sleep(Duration::from_micros(50));
    }
    let end = Instant::now() + Duration::from_micros(micros);
    while Instant::now() < end {}
}

#[task]
fn mix_slowly(number: u64) -> u64 {
    let mixed = mix_once(number);
    std::thread::sleep(Duration::from_millis(2));
    mixed
}

/// The kill for one job's timeout never hits the job behind it.
fn narrow_escapes(random: &mut Rng) {
    let builder = workers(1).standby(1).cancel_grace(Duration::from_micros(300));
    check(("a job behind a timeout", builder, true), random, |cluster, _, random| {
        let (pool, timeout) = (cluster.pool(), Duration::from_micros(100));
        (0..20).try_fold(true, |is_right, _| {
            let late = pool.spawn(overstay::job(random.u64(..600)).timeout(timeout));
            let number = numbers(1);
            let next = pool.spawn(mix_slowly::job(number));
            let has_timed_out = kind_of(late.wait()) == Some(ErrorKind::TimedOut);
            Ok(next.wait()? == mix(number) && has_timed_out && is_right)
        })
    });
}

/// Leaves more results than its ring holds unread, until it is resumed.
#[task]
fn call_and_stop(context: &Context, callee: Worker) -> Result<bool> {
    let first: Vec<_> = (0..300).map(|_| callee.spawn(vector::job(200))).collect();
    context.emit(())?;
    let _ = kill_process(getpid(), Signal::STOP);
    let lens = first.into_iter().map(|it| it.wait().map(|it| it.len()));
    Ok(lens.sum::<Result<usize>>()? == 300 * 200)
}

#[task]
fn vector(len: usize) -> Vec<u64> {
    pattern(0, len).collect()
}

/// A stopped caller delays nobody else.
fn stopped_caller(random: &mut Rng) {
    check(("a stopped caller", workers(2), true), random, |_, workers, _| {
        let [caller, callee] = workers else { return Ok(true) };
        let Some(process) = Process::open(caller.pid()) else { return Ok(true) };
        let (job, mut events) = call_and_stop::job(callee.clone()).with_events::<()>();
        let mut pending = caller.spawn(job);
        events.next();
        let answers = (0..300).map(|it| Ok(callee.call(mix::job(it))? == mix(it)));
        let answers = answers.collect::<Result<Vec<_>>>();
        loop {
            process.signal(Signal::CONT);
            if let Some(result) = pending.wait_timeout(Duration::from_millis(5)) {
                return Ok(result? && !answers?.contains(&false));
            }
        }
    });
}

/// A time limit holds though the worker never answers.
fn stopped_worker(random: &mut Rng) {
    let builder = workers(1).cancel_grace(Duration::ZERO).shutdown_grace(Duration::ZERO);
    check(
        ("a stopped worker", builder, Some(ErrorKind::TimedOut)),
        random,
        |_, workers, random| {
            let process = Process::open(workers[0].pid());
            process.iter().for_each(|it| _ = it.signal(Signal::STOP));
            let (time, job) = (Duration::from_micros(random.u64(..5000)), hang::job());
            let job =
                if random.bool() { job.timeout(time) } else { job.deadline(Instant::now() + time) };
            Ok(kind_of(workers[0].call(job)))
        },
    );
}

#[task]
fn use_up_descriptors() {
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) });
    std::mem::forget(std::iter::from_fn(|| File::open("/dev/null").ok()).collect::<Vec<_>>());
}

/// A worker that can receive no more memory is replaced, and its jobs move.
fn scarce_descriptors(random: &mut Rng) {
    check(("scarce descriptors", workers(1), vec![true; 20]), random, |cluster, _, random| {
        cluster.pool().call(use_up_descriptors::job())?;
        let job = |number| {
            let len = any_len(random);
            make_buffer(number, len).map(|words| is_whole::job(number, len, words))
        };
        cluster.pool().map((0..20).map(job).collect::<Result<Vec<_>>>()?).collect()
    });
}

#[task]
fn untouched(len: usize) -> Result<Buffer<u8>> {
    BufferMut::for_overwrite(len).map(BufferMut::freeze)
}

/// A map that has grown used to small results must not let large ones fill the heap.
fn growing_results(random: &mut Rng) {
    let builder = workers(1).heap_limit(256 << 20);
    check(("results that grow", builder, 400), random, |cluster, _, _| {
        let lens = std::iter::repeat_n(0, 3000).chain([1 << 20; 400]);
        let mut results = cluster.pool().map(lens.map(untouched::job)).skip(3000);
        results.try_fold(0, |count, buffer| {
            std::thread::sleep(Duration::from_micros(if count < 20 { 2000 } else { 0 }));
            buffer.map(|it| count + (it.len() >> 20))
        })
    });
}

#[task]
fn write_to(words: Buffer<u64>) {
    // SAFETY: none; the write must be stopped.
    unsafe { words.as_ptr().cast_mut().write_volatile(0) };
}

/// With guarded memory, a stray write costs its own job, which is saved.
fn stray_writes(random: &mut Rng) {
    let Ok(folder) = tempfile::tempdir_in(processes::folder()) else { return };
    let builder = workers(2).guard_memory().save_failed_jobs(folder.path());
    check(("a stray write", builder, true), random, |cluster, _, random| {
        let (pool, len) = (cluster.pool(), any_len(random));
        let words = pool.call(make_buffer::job(1, len))?;
        let stray = pool.spawn(write_to::job(words.clone()));
        let others: Vec<_> =
            (0..20).map(|_| pool.spawn(is_whole::job(1, len, words.clone()))).collect();
        let is_saved = stray.wait().is_err_and(|it| it.saved_job().is_some_and(|it| it.exists()));
        let others = others.into_iter().map(Pending::wait).collect::<Result<Vec<_>>>()?;
        Ok(is_saved && !others.contains(&false) && is_whole(1, len, words))
    });
}
