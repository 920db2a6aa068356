//! Stages whose workers are replaced between items.

use std::collections::HashSet;
use std::path::PathBuf;

use ringleader::{Membership, Remote, Result};

use crate::common::*;

#[task]
fn leak(n: u64) -> (u64, u32) {
    std::hint::black_box(vec![1_u8; 4 * MIB].leak());
    (n, pid())
}

fn processes(results: &[(u64, u32)]) -> usize {
    results.iter().map(|it| it.1).collect::<HashSet<_>>().len()
}

#[test]
fn a_stage_that_leaks_is_recycled_and_keeps_its_order() {
    let cluster = builder(1).recycle_above(32 * MIB).start().unwrap();
    let (changes, pipeline) =
        (cluster.subscribe(), cluster.pipeline().then(leak::stage()).start().unwrap());
    let results: Vec<_> = pipeline.map(0..40).map(Result::unwrap).collect();
    assert!(results.iter().map(|it| it.0).eq(0..40));
    assert!(processes(&results) >= 5, "{results:?}");
    assert_eq!(pipeline.status().stages[0].deaths, 0);
    drop(cluster);
    assert!(!changes.iter().any(|it| matches!(it, Membership::Died(..))));
}

#[test]
fn every_kind_of_stage_is_recycled_and_runs_each_item_once() {
    #[task]
    fn spread(item: (PathBuf, u64)) -> Result<Vec<BufferMut<u64>>> {
        append(&item.0, item.1);
        (0..item.1 % 4).map(|_| BufferMut::from_slice(&[item.1])).collect()
    }
    #[task]
    fn increment(mut part: BufferMut<u64>) -> BufferMut<u64> {
        part[0] += 1;
        part
    }
    #[task]
    fn total(parts: Vec<BufferMut<u64>>) -> u64 {
        parts.iter().map(|part| part[0]).sum()
    }
    #[task]
    fn same(n: u64) -> u64 {
        n
    }
    #[task]
    fn both(pair: (u64, u64)) -> u64 {
        pair.0 + pair.1
    }
    for (items, workers) in [(1, 1), (3, 2)] {
        let (cluster, log) = (builder(2).recycle_after(items).start().unwrap(), Log::new());
        let pipeline = (cluster.pipeline().flat_map(spread::stage()))
            .then(increment::stage().workers(workers))
            .join(total::stage().workers(workers))
            .fork(same::stage(), same::stage().workers(workers), both::stage())
            .start()
            .unwrap();
        let first = pipeline.status().stages;
        let results = pipeline.map((0..24).map(|n| (log.path().to_owned(), n)));
        let expected: Vec<_> = (0..24).map(|n| 2 * (n % 4) * (n + 1)).collect();
        assert_eq!(results.map(Result::unwrap).collect::<Vec<_>>(), expected);
        assert!(log.lines().into_iter().eq(0..24));
        for (first, last) in first.iter().zip(pipeline.status().stages) {
            assert!(first.workers != last.workers && last.deaths == 0, "{last:?}");
        }
    }
}

#[test]
fn a_stage_with_state_is_recycled_only_if_it_asks() {
    #[task(state)]
    fn counter() -> u64 {
        0
    }
    #[task]
    fn count(#[state] counter: &mut u64, _item: u64) -> u64 {
        *counter += 1;
        *counter
    }
    let cluster = builder(1).recycle_after(2).init(counter::job()).start().unwrap();
    let counts = |stage| {
        let pipeline = cluster.pipeline().then(stage).start().unwrap();
        pipeline.map(0..5).collect::<Result<Vec<u64>>>().unwrap()
    };
    assert_eq!(counts(count::stage()), [1, 2, 3, 4, 5]);
    assert_eq!(counts(count::stage().allow_recycling()), [1, 2, 1, 2, 1]);
    for (stage, expected) in [(leak::stage(), 3), (leak::stage().init(counter::job()), 1)] {
        let pipeline = cluster.pipeline().then(stage).start().unwrap();
        assert_eq!(processes(&pipeline.map(0..5).collect::<Result<Vec<_>>>().unwrap()), expected);
    }
}

#[test]
fn a_recycled_stage_stays_for_its_references_and_holds_up_no_item() {
    #[task]
    fn keep(n: u64, context: &Context) -> Result<Remote<u64>> {
        context.this_worker()?.put(n)
    }
    let cluster = builder(1).recycle_after(1).start().unwrap();
    let pipeline = cluster.pipeline().then(keep::stage()).start().unwrap();
    let kept: Vec<_> = pipeline.map(0..4).map(Result::unwrap).collect();
    assert_eq!(kept.iter().map(|it| it.owner().id()).collect::<HashSet<_>>().len(), 4);
    assert!(kept.iter().map(|it| it.fetch().unwrap()).eq(0..4));
    let owners: Vec<_> = kept.into_iter().map(|it| it.owner()).collect();
    until(|| !owners.iter().any(Worker::is_alive));
}
