//! Buffers are shared or moved, never copied, and never held twice.

use std::sync::Arc;

use ringleader::Archived;

use crate::common::*;

#[task]
fn double(mut numbers: BufferMut<f32>) -> BufferMut<f32> {
    numbers.iter_mut().for_each(|number| *number *= 2.0);
    numbers
}

#[task]
fn echo(buffer: Buffer<u8>) -> Buffer<u8> {
    buffer
}

#[data]
struct Picture {
    title: String,
    planes: Vec<Buffer<u16>>,
}

#[test]
fn a_buffer_comes_back_as_the_same_memory() {
    let (_cluster, worker) = one_worker();
    let buffer = Buffer::from_slice(b"shared, not copied").unwrap();
    let part = worker.call(echo::job(buffer.slice(8..).slice(..=2))).unwrap();
    assert_eq!((&*part, part.as_ptr() == buffer[8..].as_ptr()), (&b"not"[..], worker.is_local()));
    assert!(worker.call(echo::job(Buffer::from_slice(&[]).unwrap())).unwrap().is_empty());
}

#[test]
fn chunks_are_changed_in_place_on_several_workers_and_joined() {
    let cluster = start(2);
    let mut numbers = BufferMut::<f32>::zeroed(10_001).unwrap();
    numbers.iter_mut().zip(0..).for_each(|(number, n)| *number = n as f32);
    let address = numbers.as_ptr();
    let doubled = cluster.pool().map(numbers.into_chunks(1000).into_iter().map(double::job));
    let numbers = BufferMut::join(doubled.map(Result::unwrap)).unwrap();
    assert!(numbers.as_ptr() == address || !cluster.workers()[0].is_local());
    assert!(numbers.iter().copied().eq((0..10_001).map(|n| 2.0 * n as f32)));
}

#[test]
fn parts_that_are_not_neighbours_are_joined_by_copying() {
    watchdog();
    let new = || BufferMut::<u8>::from_slice(&[1, 2, 3, 4, 5]).unwrap();
    assert_eq!(*BufferMut::join(new().into_chunks(2).into_iter().rev()).unwrap(), [5, 3, 4, 1, 2]);
    assert_eq!(*BufferMut::join([new(), new()]).unwrap(), [1, 2, 3, 4, 5, 1, 2, 3, 4, 5]);
    fails(BufferMut::<u8>::join([]), ErrorKind::Invalid, &["no parts"]);
    assert!(
        BufferMut::join(BufferMut::<u8>::zeroed(0).unwrap().into_chunks(4)).unwrap().is_empty()
    );
}

#[test]
fn a_zeroed_buffer_is_zero_after_reuse() {
    alone(|| {
        let mut first = BufferMut::<u64>::for_overwrite(1000).unwrap();
        first.fill(u64::MAX);
        let address = first.as_ptr();
        drop(first);
        let second = BufferMut::<u64>::zeroed(1000).unwrap();
        assert_eq!((second.as_ptr(), &*second), (address, &[0; 1000][..]));
    });
}

#[test]
fn buffers_inside_archives_are_read_in_place() {
    #[task]
    fn last_plane(picture: &Archived<Picture>) -> Picture {
        let plane = picture.planes.last().unwrap();
        Picture {
            title: format!("{} {}", picture.title, plane[0]),
            planes: vec![plane.to_buffer()],
        }
    }
    let (_cluster, worker) = one_worker();
    // More than a frame can list itself.
    let planes: Vec<_> = (0..5000).map(|n| Buffer::from_slice(&[n, n]).unwrap()).collect();
    let picture = Picture { title: "plane".into(), planes };
    let view = worker.view(last_plane::job(&picture)).unwrap();
    assert_eq!(view.title, "plane 4999");
    assert_eq!(view.planes[0].as_ptr() == picture.planes[4999].as_ptr(), worker.is_local());
}

#[test]
fn a_mutable_buffer_that_is_still_shared_cannot_travel() {
    #[task]
    fn first(shared: Arc<BufferMut<u8>>) -> u8 {
        shared[0]
    }
    let (_cluster, worker) = one_worker();
    let shared = Arc::new(BufferMut::from_slice(&[7]).unwrap());
    fails(worker.call(first::job(shared.clone())), ErrorKind::Invalid, &["BufferMut", "shares"]);
    assert_eq!(shared[0], 7);
    assert_eq!(worker.call(first::job(shared)).unwrap(), 7);
}

#[test]
fn a_mutable_buffer_cannot_be_sent_twice() {
    let (cluster, worker) = one_worker();
    let job = || double::job(BufferMut::zeroed(4).unwrap());
    fails(worker.call(job().retries(1)), ErrorKind::Invalid, &["BufferMut", "retries"]);
    fails(cluster.pool().broadcast(job()).remove(0), ErrorKind::Invalid, &["every worker"]);
    assert_eq!(worker.view(job()).unwrap().into_owned().unwrap().len(), 4);
}

#[test]
fn a_mutable_buffer_moves_on_with_a_job_that_never_started() {
    let cluster = start(1);
    let pool = cluster.pool();
    let _crash = pool.spawn(crash::job());
    assert_eq!(*pool.call(double::job(BufferMut::from_slice(&[1.0]).unwrap())).unwrap(), [2.0]);
}

#[test]
fn a_buffer_goes_from_worker_to_worker_and_across_clusters() {
    let ((first, maker), (_second, reader)) = (one_worker(), one_worker());
    let buffer = maker.call(new_buffer::job(MIB, 3)).unwrap();
    drop(first);
    assert!(reader.call(is_all::job(buffer.clone(), 3)).unwrap());
    let echoed = reader.call(echo::job(buffer.clone())).unwrap();
    assert_eq!(echoed.as_ptr() == buffer.as_ptr(), reader.is_local());
}

#[test]
fn a_buffer_stays_whole_until_the_last_of_many_holders_lets_go() {
    #[task]
    fn keep(buffer: Option<Buffer<u8>>) -> Option<Vec<u8>> {
        static KEPT: std::sync::Mutex<Option<Buffer<u8>>> = std::sync::Mutex::new(None);
        std::mem::replace(&mut *KEPT.lock().unwrap(), buffer).map(|old| old.to_vec())
    }
    alone(|| {
        let cluster = local(12).start().unwrap();
        let job = keep::job(Some(Buffer::from_slice(&[5; 1024]).unwrap()));
        assert!(cluster.pool().broadcast(job).iter().all(Result::is_ok));
        for worker in cluster.workers() {
            assert_eq!(ringleader::heap_usage().unwrap().held, 1024);
            Buffer::from_slice(&[6_u8; 1024]).unwrap();
            assert_eq!(worker.call(keep::job(None)).unwrap().unwrap(), [5; 1024]);
        }
        assert_eq!(ringleader::heap_usage().unwrap().held, 0);
    });
}

/// Writes `count` bytes from `start`, which is counted from the buffer's first byte.
#[task]
fn overrun(mut buffer: BufferMut<u8>, start: isize, count: usize) -> BufferMut<u8> {
    for at in (start..).take(count) {
        // SAFETY: none; the overrun is the point.
        unsafe { buffer.as_mut_ptr().wrapping_offset(at).write_volatile(0xee) };
    }
    buffer
}

#[task]
fn overrun_own(len: usize, start: isize, count: usize) -> ringleader::Result<()> {
    BufferMut::zeroed(len).map(|it| drop(overrun(it, start, count)))
}

#[test]
fn running_off_a_large_mutable_buffer_kills_that_worker_and_damages_nothing() {
    let cluster = start(1);
    let pool = cluster.pool();
    for len in [64 << 10, 100_001, 3 * MIB] {
        let (end, next_page) =
            (len as isize, len.next_multiple_of(rustix::param::page_size()) as isize);
        for (start, count) in [(-1, 1), (-8192, 1), (end - 9, 1 << 17), (next_page + 8192, 1)] {
            let neighbour = || [100, len].map(|len| new_buffer(len, 7).unwrap());
            let (before, buffer, after) =
                (neighbour(), BufferMut::zeroed(len).unwrap(), neighbour());
            let buffer = pool.call(overrun::job(buffer, 0, len)).unwrap();
            fails(
                pool.call(overrun::job(buffer, start, count)),
                ErrorKind::WorkerDied,
                &["SIGSEGV"],
            );
            fails(
                pool.call(overrun_own::job(len, start, count)),
                ErrorKind::WorkerDied,
                &["SIGSEGV"],
            );
            assert!(before.into_iter().chain(after).all(|it| is_all(it, 7)));
        }
    }
}

#[test]
fn guards_make_way_for_other_buffers_and_stay_under_the_kernels_limit() {
    let ((_cluster, worker), mut dice) = (one_worker(), Dice(18));
    let mut kept = Vec::new();
    for _ in 0..300 {
        let len = 1 + dice.below(200_000);
        kept.push(worker.call(overrun::job(BufferMut::zeroed(len).unwrap(), 0, len)).unwrap());
        if kept.len() > 5 {
            let buffer = kept.swap_remove(dice.below(5)).freeze();
            assert!(worker.call(is_all::job(buffer, 0xee)).unwrap());
        }
    }
    let mappings = ringleader::try_job((), |()| -> ringleader::Result<usize> {
        let _many = (0..40_000)
            .map(|_| BufferMut::<u8>::zeroed(64 << 10))
            .collect::<Result<Vec<_>, _>>()?;
        Ok(std::fs::read_to_string("/proc/self/maps").unwrap().lines().count())
    });
    assert!(worker.call(mappings).unwrap() < 17_000);
}
