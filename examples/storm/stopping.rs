//! The load of jobs that time out, are cancelled, or are dropped while they are pending.

use std::time::{Duration, Instant};

use fastrand::Rng;
use ringleader::{Buffer, Cluster, ErrorKind, Pending, Result, Worker};

use crate::tally::{TALLY, killed_for};
use crate::tasks::*;

/// Short enough that a task which does not look, or a worker that is stopped, often outlasts it.
pub const GRACE: Duration = Duration::from_millis(3);

/// How a job may end other than by a death, and from when on.
type Leave = Option<(ErrorKind, Instant)>;

fn any_time(random: &mut Rng) -> Duration {
    let bits = random.u32(6..15);
    Duration::from_micros(random.u64(..1 << bits))
}

/// With a buffer each way, which must be freed however the job ends.
fn any_errand(random: &mut Rng) -> Errand {
    let (number, len) = (numbers(1), crate::loads::any_len(random));
    let words = make_buffer(number, len).unwrap();
    Errand {
        number,
        words,
        micros: any_time(random).as_micros() as u64,
        heeds: random.bool(),
        has_retries: false,
    }
}

struct Watched {
    number: u64,
    len: usize,
    is_pooled: bool,
    leave: Leave,
    pending: Pending<Buffer<u64>>,
}

/// Without a worker, it goes to the pool. Some get a timeout, and some a deadline.
fn submit(
    cluster: &Cluster,
    worker: Option<&Worker>,
    job: ringleader::Job<'static, Buffer<u64>>,
    random: &mut Rng,
) -> (Pending<Buffer<u64>>, Leave) {
    let time = any_time(random);
    let end = Instant::now() + time;
    let (job, leave) = match random.u8(..4) {
        0 => (job.timeout(time), Some((ErrorKind::TimedOut, end))),
        1 => (job.deadline(end), Some((ErrorKind::TimedOut, end))),
        _ => (job, None),
    };
    match worker {
        Some(worker) => (worker.spawn(job), leave),
        None => (cluster.pool().spawn(job), leave),
    }
}

pub fn round(cluster: &Cluster, random: &mut Rng) -> Option<()> {
    let (workers, mut watched, mut unwatched) = (cluster.workers(), Vec::new(), Vec::new());
    for _ in 0..random.u8(1..8) {
        let (errand, worker) =
            (any_errand(random), random.choice(&workers).filter(|_| random.bool()));
        if random.u8(..4) == 0 {
            unwatched.push(submit(cluster, worker, dawdle_unwatched::job(errand), random).0);
        } else {
            let (number, len) = (errand.number, errand.words.len());
            let (pending, leave) = submit(cluster, worker, dawdle::job(errand), random);
            watched.push(Watched { number, len, is_pooled: worker.is_none(), leave, pending });
        }
    }
    std::thread::sleep(any_time(random) / 4);
    unwatched.into_iter().filter(|_| random.bool()).for_each(|pending| pending.cancel());
    for job in watched.iter_mut().filter(|it| it.leave.is_none() && random.bool()) {
        job.leave = Some((ErrorKind::Cancelled, Instant::now()));
        job.pending.cancel();
    }
    for Watched { number, len, is_pooled, leave, pending } in watched {
        let result = pending.wait();
        if let Err(error) = &result
            && is_pooled
            && killed_for(error).is_some()
            && !error.is_outcome_unknown()
        {
            TALLY.violation(format_args!("a pool's job has died for another's sake: {error:?}"));
        }
        judge(number, len, leave, result);
    }
    if random.u8(..4) == 0 {
        abandoned_map(cluster, random);
    }
    nested(random.choice(&workers)?, random.choice(&workers)?, random);
    Some(())
}

/// Its jobs time out and are tried again, and it is dropped before its end.
fn abandoned_map(cluster: &Cluster, random: &mut Rng) {
    let (time, retries, pool) = (any_time(random), random.u32(..3), cluster.pool());
    let leave = Some((ErrorKind::TimedOut, Instant::now() + time));
    let errands: Vec<_> =
        (0..8).map(|_| Errand { has_retries: retries > 0, ..any_errand(random) }).collect();
    let wanted: Vec<_> =
        errands[..random.usize(1..8)].iter().map(|it| (it.number, it.words.len())).collect();
    let job = |errand| dawdle_unwatched::job(errand).timeout(time).retries(retries);
    for ((number, len), result) in wanted.into_iter().zip(pool.map(errands.into_iter().map(job))) {
        judge(number, len, leave, result);
    }
}

/// One worker times another out.
fn nested(caller: &Worker, callee: &Worker, random: &mut Rng) {
    let (errand, time) = (any_errand(random), any_time(random));
    let (number, len) = (errand.number, errand.words.len());
    let leave = Some((ErrorKind::TimedOut, Instant::now() + time));
    let result = caller.call(time_out::job(errand, callee.clone(), time.as_micros() as u64));
    if result.as_ref().is_err_and(|it| it.kind() == ErrorKind::WorkerDied) {
        TALLY.lose_sight_of(callee.id());
    }
    judge(number, len, leave, result);
}

fn judge(number: u64, len: usize, leave: Leave, result: Result<Buffer<u64>>) {
    let now = Instant::now();
    match result.as_ref().map_err(|it| it.origin()) {
        Err(error) if leave.is_some_and(|(kind, from)| kind == error.kind() && from <= now) => {
            TALLY.stopped_job(error);
            if !error.is_outcome_unknown() {
                note_end(number);
            }
        }
        // A task that returns early returns nothing, and that must not pass for its value.
        _ => TALLY.expect(
            "a job that may be stopped",
            result.map(|it| is_whole(number, len, it)),
            true,
        ),
    }
}
