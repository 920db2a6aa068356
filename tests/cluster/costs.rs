//! Exact counts of what the dispatch path must not do.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use ringleader::{Pool, WaitPolicy};

use crate::common::*;

struct Counting;

/// The bytes that the process has allocated and not freed.
static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

// SAFETY: it passes every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[task]
fn allocations() -> u64 {
    ALLOCATIONS.get()
}

/// How often the threads of a process, other than `except`, have been scheduled.
fn switches(pid: u32, except: Option<u32>) -> u64 {
    let threads = threads_of(pid).into_iter().filter(|&thread| Some(thread) != except);
    let kinds = ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"];
    threads
        .flat_map(|thread| kinds.map(|kind| status_of(thread, kind).parse::<u64>().unwrap()))
        .sum()
}

#[task]
fn this_thread() -> u32 {
    rustix::thread::gettid().as_raw_nonzero().get() as u32
}

/// The threads that have no part in a call: all but the caller's and the worker's executor.
struct Bystanders([(u32, Option<u32>); 2]);

impl Bystanders {
    fn of(worker: &Worker) -> Self {
        let executor = worker.call(this_thread::job()).unwrap();
        Self([(std::process::id(), Some(this_thread())), (worker.pid(), Some(executor))])
    }

    fn switches(&self) -> u64 {
        self.0.iter().map(|&(pid, except)| switches(pid, except)).sum()
    }

    /// One that is still starting could meet a call at a lock, and that costs a system call.
    fn wait_until_asleep(&self) {
        // A thread may wake one that was seen asleep, and then sleep itself.
        until(|| {
            let before = self.switches();
            self.0.iter().all(|&(pid, except)| all_asleep(pid, except)) && self.switches() == before
        });
    }
}

/// Returns twice `n`.
fn direct_calls(worker: &Worker, n: u64) -> u64 {
    worker.call(add::job(n, 0)).unwrap() + worker.spawn(add::job(n, 0)).wait().unwrap()
}

/// Returns twice `n`.
fn pool_calls(pool: &Pool, n: u64) -> u64 {
    let guarded = || add::job(n, 0).timeout(NEVER).retries(1);
    pool.call(guarded()).unwrap() + pool.spawn(guarded()).wait().unwrap()
}

fn small_calls(worker: &Worker, pool: &Pool, n: u64) -> u64 {
    direct_calls(worker, n) + pool_calls(pool, n)
}

#[test]
fn a_small_call_allocates_nothing_on_either_side() {
    for policy in [WaitPolicy::Adaptive, WaitPolicy::Sleep] {
        let (cluster, worker) = with_worker(builder(1).wait_policy(policy));
        let pool = cluster.pool();
        small_calls(&worker, &pool, 0);
        let counts = || [worker.call(allocations::job()).unwrap(), allocations()];
        counts();
        // An executor allocates its place among the sleepers when it first sleeps.
        until(|| all_asleep(worker.pid(), None));
        let before = counts();
        for n in 0..5000 {
            assert_eq!(small_calls(&worker, &pool, n), 4 * n);
        }
        assert_eq!(counts(), before);
        worker.call(filled::job(1, 1)).unwrap();
        assert!(counts().iter().zip(before).all(|(&after, before)| after > before));
    }
}

/// From now on a system call by this thread ends its process, unless the vDSO usually answers it.
#[task]
fn forswear_system_calls() {
    let allowed = [libc::SYS_getcpu, libc::SYS_clock_gettime];
    filter_system_calls(&allowed, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_KILL_PROCESS);
}

#[test]
fn a_small_call_makes_no_system_call_on_either_side() {
    static SUM: AtomicU64 = AtomicU64::new(0);
    alone(|| {
        // With any other policy, a side that is kept waiting yields or sleeps.
        let (_cluster, worker) = with_worker(builder(1).wait_policy(WaitPolicy::Spin));
        Bystanders::of(&worker).wait_until_asleep();
        let caller = worker.clone();
        let calls = move || direct_calls(&caller, 2);
        let forsworn = worker.clone();
        std::thread::spawn(move || {
            calls();
            forsworn.call(forswear_system_calls::job()).unwrap();
            forswear_system_calls();
            SUM.store((0..50).map(|_| calls()).sum(), Relaxed);
            loop {
                std::hint::spin_loop();
            }
        });
        until(|| SUM.load(Relaxed) == 200);
        fails(worker.call(this_thread::job()), ErrorKind::WorkerDied, &["SIGSYS"]);
    });
}

/// While a pool is in use, the service thread looks at it every 2 ms at most. A caller may have to
/// start that clock, or wait for a lock meanwhile.
#[test]
fn a_pool_call_with_a_timeout_makes_no_system_call_but_for_the_pools_clock() {
    const CALLS: u64 = 500;
    static SUM: AtomicU64 = AtomicU64::new(0);
    alone(|| {
        let (cluster, worker) = with_worker(builder(1).wait_policy(WaitPolicy::Spin));
        let pool = cluster.pool();
        pool_calls(&pool, 1);
        Bystanders::of(&worker).wait_until_asleep();
        worker.call(forswear_system_calls::job()).unwrap();
        let service = thread_named(std::process::id(), "rl-service");
        let wakes = || status_of(service, "voluntary_ctxt_switches").parse::<u128>().unwrap();
        let (began, before) = (Instant::now(), wakes());
        std::thread::spawn(move || {
            let allowed =
                [libc::SYS_getcpu, libc::SYS_clock_gettime, libc::SYS_futex, libc::SYS_sched_yield];
            filter_system_calls(&allowed, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_KILL_PROCESS);
            SUM.store((0..CALLS).map(|_| pool_calls(&pool, 1)).sum(), Relaxed);
            loop {
                std::hint::spin_loop();
            }
        });
        until(|| SUM.load(Relaxed) == 2 * CALLS);
        let (wakes, time) = (wakes() - before, began.elapsed());
        assert!(wakes <= 10 + 2 * time.as_millis(), "{wakes} in {time:?}");
        fails(worker.call(this_thread::job()), ErrorKind::WorkerDied, &["SIGSYS"]);
    });
}

#[test]
fn a_call_wakes_no_other_thread_and_an_idle_cluster_wakes_none() {
    alone(|| {
        let (_cluster, worker) = one_worker();
        let bystanders = Bystanders::of(&worker);
        bystanders.wait_until_asleep();
        let before = bystanders.switches();
        (0..5000).for_each(|n| assert_eq!(worker.call(add::job(n, 0)).unwrap(), n));
        until(|| all_asleep(worker.pid(), None));
        let idle = switches(worker.pid(), None);
        // The idleness is what is tested.
        std::thread::sleep(std::time::Duration::from_millis(1500));
        assert_eq!((bystanders.switches(), switches(worker.pid(), None)), (before, idle));
    });
}

#[test]
fn workers_that_have_ended_leave_no_timers_behind() {
    alone(|| {
        let cluster = local(1).shutdown_grace(NEVER).start().unwrap();
        let churn = |count| {
            for _ in 0..count {
                let worker = cluster.add_workers(1).unwrap().remove(0);
                worker.spawn(add::job(1, 2).timeout(NEVER)).wait().unwrap();
                let deadline = Instant::now() + NEVER;
                Pool::from(worker.clone()).call(add::job(1, 2).deadline(deadline)).unwrap();
                cluster.remove_workers([worker]).unwrap();
            }
            cluster.flush_output();
            LIVE_BYTES.load(Relaxed)
        };
        // The causes of the latest 256 ends are remembered.
        let before = churn(270);
        let growth = churn(100) - before;
        assert!(growth < 100 * 200, "{growth} bytes more");
    });
}

#[test]
fn a_queued_pool_job_takes_the_same_memory_however_many_wait() {
    alone(|| {
        let (cluster, gate) = (local(1).queue_limit(1 << 20).start().unwrap(), Gate::new());
        let (pool, _busy) = (cluster.pool(), cluster.pool().spawn(gate.job()));
        let (_held, before) = (gate.arrival(), LIVE_BYTES.load(Relaxed));
        for count in [1 << 13, 1 << 17] {
            (0..count).for_each(|_| pool.cast(add::job(1, 2)).unwrap());
            let each = (LIVE_BYTES.load(Relaxed) - before) / count;
            assert!(each < 550, "{each} bytes for each of {count}");
        }
    });
}
