//! Exact counts of what the dispatch path must not do.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ringleader::WaitPolicy;

use crate::common::*;

struct Counting;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

// SAFETY: it passes every request on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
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

fn all_asleep(pid: u32, except: Option<u32>) -> bool {
    threads_of(pid)
        .into_iter()
        .all(|thread| Some(thread) == except || state_of(thread) == Some('S'))
}

#[test]
fn a_small_call_allocates_nothing_on_either_side() {
    for policy in [WaitPolicy::Adaptive, WaitPolicy::Sleep] {
        let (_cluster, worker) = with_worker(builder(1).wait_policy(policy));
        let counts = || [worker.call(allocations::job()).unwrap(), allocations()];
        counts();
        // An executor allocates its place among the sleepers when it first sleeps.
        until(|| all_asleep(worker.pid(), None));
        let before = counts();
        for n in 0..5000 {
            assert_eq!(worker.call(add::job(n, 1)).unwrap(), n + 1);
            assert_eq!(worker.spawn(add::job(n, 2)).wait().unwrap(), n + 2);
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
        let caller = worker.clone();
        let calls = move || {
            caller.call(add::job(1, 0)).unwrap() + caller.spawn(add::job(1, 0)).wait().unwrap()
        };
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
        until(|| SUM.load(Relaxed) == 100);
        fails(worker.call(this_thread::job()), ErrorKind::WorkerDied, &["SIGSYS"]);
    });
}

#[test]
fn a_call_wakes_no_other_thread_and_an_idle_cluster_wakes_none() {
    alone(|| {
        let (_cluster, worker) = one_worker();
        let (leader, caller, executor) =
            (std::process::id(), Some(this_thread()), worker.call(this_thread::job()).ok());
        until(|| all_asleep(leader, caller) && all_asleep(worker.pid(), None));
        let bystanders = || switches(leader, caller) + switches(worker.pid(), executor);
        let before = bystanders();
        (0..5000).for_each(|n| assert_eq!(worker.call(add::job(n, 0)).unwrap(), n));
        until(|| all_asleep(worker.pid(), None));
        let idle = switches(worker.pid(), None);
        // The idleness is what is tested.
        std::thread::sleep(std::time::Duration::from_millis(1500));
        assert_eq!((bystanders(), switches(worker.pid(), None)), (before, idle));
    });
}
