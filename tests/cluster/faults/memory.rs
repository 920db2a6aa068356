//! Shared memory comes back after any death, stays whole while held, and respects limits.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use nix::sys::resource::{Resource, setrlimit};
use ringleader::{heap_usage, set_heap_limit};

use super::via;
use crate::common::*;

/// The memory that the heap segments which this process has open really take.
fn segment_bytes() -> usize {
    let is_segment = |fd: &_| {
        std::fs::read_link(fd).is_ok_and(|it| it.to_string_lossy().contains("ringleader-heap"))
    };
    let segments = descriptors().into_iter().filter(is_segment);
    segments.filter_map(|fd| fd.metadata().ok()).map(|it| it.blocks() as usize * 512).sum()
}

fn limit(resource: Resource, value: usize) {
    setrlimit(resource, value as u64, value as u64).unwrap();
}

#[task]
fn hoard(buffer: Buffer<u8>) {
    std::mem::forget(buffer);
}

#[task]
fn held() -> usize {
    heap_usage().unwrap().held
}

#[test]
fn what_a_killed_worker_held_can_be_used_again() {
    alone(|| {
        set_heap_limit(10 * MIB).unwrap();
        let (_cluster, worker) = with_worker(local(1));
        via(&worker).call(hoard::job(new_buffer(8 * MIB, 1).unwrap())).unwrap();
        fails(new_buffer(8 * MIB, 2), ErrorKind::OutOfMemory, &["10485760"]);
        kill(&worker);
        new_buffer(8 * MIB, 2).unwrap();
    });
}

#[test]
fn a_worker_gets_back_what_another_worker_died_holding() {
    let cluster = local(2).start().unwrap();
    let [maker, holder] = cluster.workers().try_into().unwrap();
    via(&holder).call(hoard::job(via(&maker).call(new_buffer::job(MIB, 1)).unwrap())).unwrap();
    assert_eq!(via(&maker).call(held::job()).unwrap(), MIB);
    kill(&holder);
    assert_eq!(via(&maker).call(held::job()).unwrap(), 0);
}

#[test]
fn a_small_result_keeps_its_bytes_and_no_more_of_its_dead_maker() {
    alone(|| {
        let (_cluster, maker) = with_worker(local(1));
        // The small one reuses the start of the large one's segment.
        drop(via(&maker).call(new_buffer::job(64 * MIB, 1)).unwrap());
        let small = via(&maker).call(new_buffer::job(5000, 2)).unwrap();
        let middle = via(&maker).call(new_buffer::job(16 * MIB, 3)).unwrap();
        kill(&maker);
        until(|| segment_bytes() < 17 * MIB);
        assert!(is_all(middle, 3));
        until(|| segment_bytes() < MIB);
        assert!(is_all(small, 2));
        until(|| segment_bytes() == 0);
    });
}

#[test]
fn idle_memory_goes_back_to_the_system() {
    alone(|| {
        let (_cluster, worker) = one_worker();
        via(&worker).view(echo_bytes::job(vec![1; 8 * MIB])).unwrap();
        assert!(segment_bytes() >= 8 * MIB);
        until(|| segment_bytes() < 3 * MIB);
    });
}

#[test]
fn small_blocks_go_back_though_they_are_more_than_one_round_checks() {
    #[task]
    fn blocks(count: usize) -> ringleader::Result<Vec<Buffer<u8>>> {
        (0..count).map(|_| Buffer::from_slice(&[1; 4096])).collect()
    }
    let (_cluster, worker) = with_worker(local(1));
    let resident = || status_of(worker.pid(), "RssShmem").parse::<usize>().unwrap() << 10;
    let mut blocks = worker.call(blocks::job(20_000)).unwrap();
    assert!(resident() > 75 * MIB);
    // Those that were lent first stay, so that the others are not simply next in line.
    blocks.truncate(5000);
    until(|| resident() < 40 * MIB);
    assert!(blocks.iter().all(|it| it.iter().all(|&byte| byte == 1)));
}

#[test]
fn the_result_of_a_dropped_pending_is_freed() {
    let (cluster, worker) = one_worker();
    drop((via(&worker).spawn(filled::job(MIB, 1)), cluster.pool().spawn(filled::job(MIB, 1))));
    assert_eq!(via(&worker).call(add::job(1, 2)).unwrap(), 3);
    until(|| via(&worker).call(held::job()).unwrap() == 0);
}

#[test]
fn a_hundred_thousand_views_fit_in_256_descriptors() {
    /// Text, because an unoptimised build checks the bytes of a vector one by one.
    #[task]
    fn page(n: usize) -> String {
        format!("{n:8}").repeat(300)
    }
    alone(|| {
        limit(Resource::RLIMIT_NOFILE, 256);
        let (_cluster, worker) = one_worker();
        let target = via(&worker);
        let pending: Vec<_> = (0..100_000).map(|n| target.spawn(page::job(n))).collect();
        let views: Vec<_> = pending.into_iter().map(|it| it.into_view().unwrap()).collect();
        assert!(views.iter().enumerate().all(|(n, view)| view.as_str() == page(n)));
    });
}

#[test]
fn a_limit_on_the_heap_is_exact_and_refuses_only_its_job() {
    let (_cluster, worker) = with_worker(local(1).heap_limit(MIB));
    fails(via(&worker).view(filled::job(MIB - 15, 1)), ErrorKind::TooLarge, &["result", "1048576"]);
    let view = via(&worker).view(filled::job(MIB - 16, 1)).unwrap();
    fails(via(&worker).view(filled::job(5000, 1)), ErrorKind::OutOfMemory, &["1048576"]);
    drop(view);
    assert_eq!(via(&worker).view(filled::job(5000, 1)).unwrap().len(), 5000);
    fails(BufferMut::<u64>::zeroed(usize::MAX), ErrorKind::TooLarge, &["overflow"]);
    fails(BufferMut::<u8>::zeroed(usize::MAX), ErrorKind::TooLarge, &["limit"]);
}

#[test]
fn large_payloads_never_touch_dev_shm() {
    #[task]
    fn backing(bytes: &[u8]) -> String {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let contains = |line: &&str| {
            let mut bounds =
                line.split(['-', ' ']).map(|it| usize::from_str_radix(it, 16).unwrap());
            (bounds.next().unwrap()..bounds.next().unwrap()).contains(&bytes.as_ptr().addr())
        };
        assert!(!maps.contains("/dev/shm"));
        maps.lines().find(contains).unwrap().to_owned()
    }
    let (_cluster, worker) = one_worker();
    let line = via(&worker).call(backing::job(vec![0; 200_000_000])).unwrap();
    assert_mentions(line, &["r--s", "/memfd:ringleader-heap"]);
}

#[test]
fn a_limit_on_file_size_is_an_error_and_not_a_signal() {
    alone(|| {
        limit(Resource::RLIMIT_FSIZE, 2 * MIB);
        let (_cluster, worker) = one_worker();
        assert_eq!(via(&worker).view(echo_bytes::job(vec![1; MIB])).unwrap().len(), MIB);
        fails(
            via(&worker).call(echo_bytes::job(vec![1; 3 * MIB])),
            ErrorKind::OutOfMemory,
            &["ulimit -f"],
        );
        limit(Resource::RLIMIT_FSIZE, 1000);
        fails(builder(1).start(), ErrorKind::OutOfMemory, &["ulimit -f"]);
    });
}

#[test]
fn a_limit_on_address_space_is_an_error_on_either_side() {
    #[task]
    fn tighten() {
        let used: usize = status_of(std::process::id(), "VmSize").parse().unwrap();
        limit(Resource::RLIMIT_AS, used * 1024 + 300 * MIB);
    }
    alone(|| {
        let (_cluster, worker) = one_worker();
        via(&worker).call(tighten::job()).unwrap();
        let large = BufferMut::zeroed(1024 * MIB).unwrap().freeze();
        fails(
            via(&worker).call(is_all::job(large, 0)),
            ErrorKind::OutOfMemory,
            &["worker 2", "ulimit -v"],
        );
        assert_eq!(heap_usage().unwrap().held, 0);
        tighten();
        fails(BufferMut::<u8>::zeroed(2048 * MIB), ErrorKind::OutOfMemory, &["ulimit -v"]);
        assert_eq!(via(&worker).call(add::job(1, 2)).unwrap(), 3);
    });
}

#[test]
fn running_out_of_descriptors_fails_one_call_and_no_later_one() {
    alone(|| {
        let (_cluster, worker) = one_worker();
        limit(Resource::RLIMIT_NOFILE, 64);
        let files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        fails(via(&worker).call(filled::job(5000, 1)), ErrorKind::OutOfMemory, &["ulimit -n"]);
        drop(files);
        assert_eq!(via(&worker).call(filled::job(5000, 2)).unwrap(), [2; 5000]);
    });
}

#[test]
fn a_worker_that_once_read_a_buffer_does_not_pin_its_dead_makers_memory() {
    #[task]
    fn pinned() -> usize {
        segment_bytes()
    }
    let cluster = start(2);
    let [maker, reader] = cluster.workers().try_into().unwrap();
    assert!(
        via(&reader)
            .call(is_all::job(via(&maker).call(new_buffer::job(16 * MIB, 1)).unwrap(), 1))
            .unwrap()
    );
    kill(&maker);
    until(|| via(&reader).call(pinned::job()).unwrap() < MIB);
}

#[test]
fn a_release_wakes_the_maker_to_give_its_memory_back() {
    let (_cluster, worker) = with_worker(local(1));
    let buffer = via(&worker).call(new_buffer::job(64 * MIB, 1)).unwrap();
    let reclaimer = || thread_named(worker.pid(), "rl-reclaimer");
    // The seconds for which it has gone to sleep, from the last argument of its futex call.
    let asleep_for = || {
        let call = std::fs::read_to_string(format!("/proc/{}/syscall", reclaimer())).ok()?;
        let mut words = call.split(' ');
        words.next().filter(|it| *it == libc::SYS_futex.to_string())?;
        let timeout = u64::from_str_radix(words.nth(3)?.strip_prefix("0x")?, 16).ok()?;
        let (memory, mut seconds) = (File::open(format!("/proc/{}/mem", worker.pid())), [0; 8]);
        memory.ok()?.read_exact_at(&mut seconds, timeout).ok().map(|()| u64::from_ne_bytes(seconds))
    };
    until(|| asleep_for().is_some_and(|seconds| (6..100).contains(&seconds)));
    let released = std::time::Instant::now();
    drop(buffer);
    until(|| status_of(worker.pid(), "RssShmem").parse::<usize>().unwrap() < 8 << 10);
    assert!(released.elapsed() < Duration::from_secs(5), "it has slept on");
}
