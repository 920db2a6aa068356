//! Calls, time limits, placement and the pools' queue together.

use std::time::Duration;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;

use super::world::{GRACE, Plan, World};
use crate::base::ErrorKind;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Debug, Clone)]
enum Step {
    Submit(Plan),
    Cancel(usize),
    Crash(usize),
    SetStopped(usize, bool),
    Wait(Duration),
}

fn plans() -> impl Strategy<Value = Plan> {
    let times =
        (option::weighted(0.9, (0..30_u64).prop_map(ms)), option::of((5..80_u64).prop_map(ms)));
    (times, any::<bool>(), 0..3_u32).prop_map(
        |((duration, timeout), heeds_cancellation, retries)| Plan {
            duration,
            heeds_cancellation,
            timeout,
            retries,
        },
    )
}

fn steps() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => plans().prop_map(Step::Submit),
        1 => (0..64_usize).prop_map(Step::Cancel),
        1 => (0..4_usize).prop_map(Step::Crash),
        1 => (0..4_usize, any::<bool>()).prop_map(|(at, is_stopped)| Step::SetStopped(at, is_stopped)),
        3 => (0..120_u64).prop_map(ms).prop_map(Step::Wait),
    ]
}

fn quick() -> Plan {
    Plan { duration: Some(ms(1)), heeds_cancellation: false, timeout: None, retries: 0 }
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn every_job_ends_once_and_only_its_own_fault_fails_it(workers in 1..4_usize, steps in vec(steps(), 0..50)) {
        let mut world = World::new(workers as u64);
        for step in steps {
            match step {
                Step::Submit(plan) => world.submit(plan),
                Step::Cancel(job) if job < world.jobs.len() => world.cancel(job),
                Step::Cancel(_) => {}
                Step::Crash(at) => world.crash(at % workers),
                Step::SetStopped(at, is_stopped) => world.workers[at % workers].is_stopped = is_stopped,
                Step::Wait(time) => world.advance(time),
            }
        }
        world.workers.iter_mut().for_each(|it| it.is_stopped = false);
        for job in 0..world.jobs.len() {
            if let Plan { duration: None, timeout: None, .. } = world.jobs[job].plan {
                world.cancel(job);
            }
        }
        for _ in 0..200 {
            if !world.is_quiet() {
                world.advance(ms(100));
            }
        }
        world.advance(ms(100));
        prop_assert!(world.is_quiet() && !world.has_timers());
        for (at, job) in world.jobs.iter().enumerate() {
            let Plan { duration, timeout, retries, .. } = job.plan;
            prop_assert_eq!(job.ends.len(), 1, "job {}", at);
            prop_assert!(job.starts <= 1 + retries, "job {} started {} times", at, job.starts);
            let is_in_time = duration.is_some_and(|it| timeout.is_none_or(|limit| it + ms(2) < limit));
            if is_in_time && !job.is_cancelled && !job.is_disturbed {
                prop_assert_eq!((job.ends[0], job.starts), (Ok(()), 1), "job {}", at);
            }
        }
    }

    #[test]
    fn a_timeout_holds_on_a_stopped_worker(timeout in (1..500_u64).prop_map(ms), head_start in 0..3_u64) {
        let mut world = World::new(1);
        world.submit(Plan { duration: None, timeout: Some(timeout), ..quick() });
        world.advance(ms(head_start));
        world.workers[0].is_stopped = true;
        world.advance((timeout * 3 / 2).max(ms(300)) + timeout / 4 + GRACE + ms(10));
        prop_assert_eq!(&world.jobs[0].ends, &[Err(ErrorKind::TimedOut)]);
    }

    #[test]
    fn jobs_leave_a_worker_that_hangs_or_is_stopped(workers in 2..5_u64, jobs in 1..40_usize, is_stopped: bool) {
        let mut world = World::new(workers);
        world.workers[0].is_stopped = is_stopped;
        let first = usize::from(!is_stopped);
        (0..first).for_each(|_| world.submit(Plan { duration: None, ..quick() }));
        (0..jobs).for_each(|_| world.submit(quick()));
        world.advance(ms(250));
        prop_assert!(world.jobs[first..].iter().all(|job| job.ends == [Ok(())] && job.starts == 1));
    }
}
