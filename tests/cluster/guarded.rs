//! `guard_memory`: tasks that write where they should not.

use std::ops::Range;

use crate::common::*;

const PAGE: usize = 4096;

fn guarded(workers: usize) -> ClusterBuilder {
    builder(workers).guard_memory()
}

/// Its addresses, and whether it is shared and writable.
fn mappings() -> Vec<(Range<usize>, bool, bool)> {
    let mapping = |line: &str| {
        let [start, end, access] = line.split(['-', ' ']).take(3).collect::<Vec<_>>()[..] else {
            unreachable!()
        };
        let address = |text| usize::from_str_radix(text, 16).unwrap();
        (address(start)..address(end), line.contains("/memfd:"), access.starts_with("rw"))
    };
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().map(mapping).collect()
}

fn scribble(addresses: Range<usize>, dice: &mut Dice) {
    let stride = (addresses.len() / 100_000).max(1);
    for at in addresses.step_by(stride) {
        let byte = dice.below(256) as u8;
        // SAFETY: none; the damage is the point.
        unsafe { std::ptr::with_exposed_provenance_mut::<u8>(at).write_volatile(byte) };
    }
}

/// A mapping is writable for the moment in which another thread of the library writes to it.
fn wait_for_other_threads() {
    let others = || threads_of(std::process::id()).into_iter();
    let me = ringleader_shm::sys::thread_id();
    until(|| others().all(|it| it == me || matches!(state_of(it), None | Some('S'))));
}

#[data]
#[derive(Clone, Copy, Debug)]
enum Target {
    /// All shared memory that it can write to.
    Writable,
    /// That, and then its private memory.
    Everything,
    /// A byte of some shared mapping that it has not been lent.
    Stray,
}

#[task]
fn run_wild(target: Target, seed: u64, _lent: BufferMut<u8>, _shown: Buffer<u8>) {
    let dice = &mut Dice(seed);
    wait_for_other_threads();
    let those = |shared, writable| -> Vec<_> {
        mappings()
            .into_iter()
            .filter(|it| (it.1, it.2) == (shared, writable))
            .map(|it| it.0)
            .collect()
    };
    let (lent, others, private) = (those(true, true), those(true, false), those(false, true));
    assert!(!lent.is_empty() && others.len() > 4);
    lent.into_iter().for_each(|it| scribble(it, dice));
    match target {
        Target::Writable => {}
        Target::Stray => {
            let mapping = &others[dice.below(others.len())];
            let at = mapping.start + dice.below(mapping.len());
            scribble(at..at + 1, dice);
        }
        Target::Everything => {
            private.into_iter().for_each(|it| scribble(it, dice));
            std::process::abort();
        }
    }
}

#[task]
fn fill(mut buffer: BufferMut<u8>, byte: u8) -> BufferMut<u8> {
    buffer.fill(byte);
    buffer
}

#[test]
fn tasks_that_scribble_over_all_they_can_harm_no_other_data() {
    let (cluster, mut dice) = (guarded(1).start().unwrap(), Dice(18));
    let pool = cluster.pool();
    let mut kept = Vec::new();
    for round in 0..24 {
        let byte = round as u8;
        let len = [100, 3000, PAGE, 70_001, MIB][dice.below(5)];
        // Data of the leader's, data of the worker's, and data that has been lent and returned.
        kept.push((new_buffer(len, byte).unwrap(), byte));
        kept.push((pool.call(new_buffer::job(len, byte)).unwrap(), byte));
        let returned = pool.call(fill::job(BufferMut::zeroed(len).unwrap(), byte)).unwrap();
        kept.push((returned.freeze(), byte));
        let viewed = pool.spawn(filled::job(len, byte));

        // The middle of a buffer whose other parts stay here.
        let whole = BufferMut::from_slice(&vec![byte; 3 * len - 1]).unwrap();
        let [before, lent, after] = whole.into_chunks(len).try_into().unwrap();
        kept.extend([before, after].map(|it| (it.freeze(), byte)));
        let target = [Target::Writable, Target::Stray, Target::Everything][round % 3];
        let shown = kept[dice.below(kept.len())].0.clone();
        let wild = pool.spawn(run_wild::job(target, dice.below(1 << 30) as u64, lent, shown));
        let later: Vec<_> = (0..20).map(|it| pool.spawn(add::job(it, 1))).collect();

        match target {
            Target::Writable => wild.wait().unwrap(),
            Target::Stray => drop(fails(wild.wait(), ErrorKind::WorkerDied, &["SIGSEGV"])),
            Target::Everything => drop(fails(wild.wait(), ErrorKind::WorkerDied, &[])),
        }
        assert_eq!(viewed.wait().unwrap(), vec![byte; len]);
        assert!(later.into_iter().map(|it| it.wait().unwrap()).eq(1..=20));
        assert!(kept.iter().all(|(buffer, byte)| is_all(buffer.clone(), *byte)), "{round}");
    }
}

#[test]
fn what_a_task_has_returned_or_frozen_is_read_only_to_it() {
    /// Returns the first half, and where it was.
    #[task]
    fn half_of(buffer: BufferMut<u8>, keeps_rest: bool) -> (BufferMut<u8>, usize) {
        let (address, len) = (buffer.as_ptr().expose_provenance(), buffer.len());
        let mut halves = fill(buffer, 1).into_chunks(len / 2);
        if keeps_rest {
            std::mem::forget(halves.pop());
        }
        (halves.swap_remove(0), address)
    }
    #[task]
    fn write_at(address: usize) {
        scribble(address..address + 50, &mut Dice(1));
    }
    #[task]
    fn write_to_frozen() {
        write_at(new_buffer(100, 1).unwrap().as_ptr().expose_provenance());
    }
    let cluster = guarded(1).start().unwrap();
    let pool = cluster.pool();
    for (len, keeps_rest) in [(100, false), (100, true), (MIB, false), (MIB + 2, true)] {
        let buffer = BufferMut::zeroed(len).unwrap();
        let (half, address) = pool.call(half_of::job(buffer, keeps_rest)).unwrap();
        // A part whose pages the worker still needs has come as a copy.
        assert_eq!(pool.call(write_at::job(address)).is_ok(), keeps_rest);
        assert!(is_all(half.freeze(), 1));
    }
    fails(pool.call(write_to_frozen::job()), ErrorKind::WorkerDied, &["SIGSEGV"]);
}

#[test]
fn a_buffer_that_waits_in_a_guarded_worker_is_read_only_there() {
    /// The first chunk's task runs into the second.
    #[task]
    fn overrun(mut chunk: BufferMut<u8>) -> BufferMut<u8> {
        if chunk[0] == 1 {
            let end = chunk.as_mut_ptr_range().end.expose_provenance();
            scribble(end..end + 50, &mut Dice(1));
        }
        chunk
    }
    #[task]
    fn write_after_sending(to: ringleader::Sender<BufferMut<u8>>) -> ringleader::Result<()> {
        let mut buffer = BufferMut::<u8>::zeroed(100)?;
        let address = buffer.as_mut_ptr().expose_provenance();
        to.send(buffer)?;
        scribble(address..address + 50, &mut Dice(1));
        Ok(())
    }
    let (cluster, worker) = with_worker(local(1).guard_memory());
    let (sender, _receiver) = worker.channel(1).unwrap();
    fails(worker.call(write_after_sending::job(sender)), ErrorKind::WorkerDied, &["SIGSEGV"]);

    let pipeline = cluster.pipeline().then(overrun::stage()).start().unwrap();
    let mut whole = BufferMut::zeroed(MIB).unwrap();
    whole[0] = 1;
    let mut results = pipeline.map(whole.into_chunks(MIB / 4));
    fails(results.next().unwrap(), ErrorKind::WorkerDied, &["SIGSEGV"]);
    assert!(results.map(|it| is_all(it.unwrap().freeze(), 0)).eq([true; 3]));
}

#[test]
fn a_large_buffer_is_lent_to_a_guarded_worker_without_a_copy() {
    let (_cluster, worker) = with_worker(local(1).guard_memory());
    for len in [64 << 10, 1920 * 1080 * 3, MIB + 1] {
        let buffer = BufferMut::zeroed(len).unwrap();
        let address = buffer.as_ptr();
        let buffer = worker.call(fill::job(buffer, 1)).unwrap();
        assert_eq!(worker.call(fill::job(buffer, 2)).unwrap().as_ptr(), address);
    }
}
