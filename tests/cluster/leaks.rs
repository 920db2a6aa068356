//! Nothing grows with the number of workers that have come and gone.

use ringleader::heap_usage;

use crate::common::*;

fn mappings() -> usize {
    // Guard pages split a mapping, so only those that begin a file are counted.
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|it| it.contains("ringleader-") && it.contains(" 00000000 ")).count()
}

#[test]
fn results_of_many_dead_makers_take_few_descriptors_and_can_be_forwarded() {
    alone(|| {
        let cluster = builder(1).recycle_after(1).start().unwrap();
        let results = cluster.pool().map((0..150).map(|n| new_buffer::job(5000, n)));
        let buffers: Vec<_> = results.map(Result::unwrap).collect();
        until(|| descriptors().len() < 70);
        let (_other, reader) = one_worker();
        assert!(
            buffers.into_iter().zip(0..).all(|(it, n)| reader.call(is_all::job(it, n)).unwrap())
        );
    });
}

#[test]
fn ten_thousand_crashes_leave_descriptors_mappings_and_memory_flat() {
    #[task]
    fn crash_holding(_: Buffer<u8>, n: u64) -> Buffer<u8> {
        if n.is_multiple_of(11) { new_buffer(5000, 1).unwrap() } else { std::process::abort() }
    }
    alone(|| {
        let cluster = start(2);
        let resident = || status_of(std::process::id(), "VmRSS").parse::<usize>().unwrap() * 1024;
        let run = |jobs: u64| {
            let results = cluster
                .pool()
                .map((0..jobs).map(|n| Ok(crash_holding::job(new_buffer(5000, 1)?, n))));
            let deaths = results
                .filter(|it| it.as_ref().is_err_and(|it| it.kind() == ErrorKind::WorkerDied));
            assert_eq!(deaths.count() as u64, jobs / 11 * 10);
        };
        run(550);
        let before = resident();
        run(10_450);
        until(|| descriptors().len() < 40 && mappings() < 20 && heap_usage().unwrap().held == 0);
        assert!(resident() < before + 8 * MIB, "{before} grew to {}", resident());
    });
}

#[test]
fn a_cluster_that_is_dropped_leaves_no_descriptor_mapping_or_thread() {
    alone(|| {
        let threads = || threads_of(std::process::id()).len();
        heap_usage().unwrap();
        let before = (descriptors().len(), mappings(), threads());
        for workers in [0, 1, 3] {
            let cluster = Cluster::builder().workers(workers).start().unwrap();
            assert_eq!(cluster.pool().call(add::job(1, 2).timeout(NEVER)).unwrap(), 3);
        }
        // The executable stays open.
        until(|| (descriptors().len() - 1, mappings(), threads()) == before);
    });
}
