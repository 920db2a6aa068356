//! Queues and values at their extremes.

use ringleader::{Codec, Coded};

use super::via;
use crate::common::*;

#[test]
fn a_million_jobs_can_be_spawned_before_any_result_is_read() {
    let (_cluster, worker) = one_worker();
    let target = via(&worker);
    let pending: Vec<_> = (0..1_000_000).map(|n| target.spawn(add::job(n, 1))).collect();
    assert!(pending.into_iter().map(|it| it.wait().unwrap()).eq(1..=1_000_000));
}

#[test]
fn both_rings_can_be_full_at_once_while_the_caller_does_something_else() {
    let ((_cluster, worker), gate) = (with_worker(builder(1).queue_limit(10_000)), Gate::new());
    let target = via(&worker);
    let pending: Vec<_> =
        (0..3000).map(|n| target.spawn(echo_bytes::job([n as u8; 1500]))).collect();
    target.cast(gate.job()).unwrap();
    // No thread of ours is waiting, so only the service threads can move the frames.
    drop(gate.arrival());
    for (n, pending) in pending.into_iter().enumerate() {
        assert_eq!(pending.wait().unwrap(), [n as u8; 1500]);
    }
}

#[test]
fn every_size_around_each_limit_arrives_intact() {
    let (_cluster, worker) = one_worker();
    let target = via(&worker);
    // The body is 16 bytes longer. The limits are a line, a short body, a ring and a segment.
    let sizes = (0..70).chain(2000..2070).chain((4 * MIB - 40..4 * MIB + 9).step_by(8));
    for len in sizes {
        let bytes: Vec<_> = (0..251).cycle().skip(len % 251).take(len).collect();
        assert!(target.call(echo_bytes::job(&bytes)).unwrap() == bytes, "at {len} bytes");
    }
}

#[data]
struct Chain(Option<Box<Chain>>);

impl Chain {
    fn new(links: usize) -> Self {
        (0..links).fold(Self(None), |rest, _| Self(Some(Box::new(rest))))
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        while let Some(mut next) = self.0.take() {
            self.0 = next.0.take();
        }
    }
}

#[test]
fn nesting_past_the_limit_fails_only_its_call() {
    #[task]
    fn chain(links: usize) -> Chain {
        Chain::new(links)
    }
    #[task]
    fn depth(chain: Chain) -> usize {
        std::iter::successors(chain.0.as_ref(), |link| link.0.as_ref()).count()
    }
    let (_cluster, worker) = one_worker();
    let target = via(&worker);
    fails(target.call(chain::job(1_000_000)), ErrorKind::TooLarge, &["chain", "nested", "512"]);
    fails(target.call(depth::job(Chain::new(512))), ErrorKind::TooLarge, &["arguments", "nested"]);
    assert_eq!(target.call(depth::job(target.call(chain::job(511)).unwrap())).unwrap(), 511);
}

#[test]
fn a_result_too_deep_to_read_is_refused_by_the_caller() {
    /// A field that has a wrapper of the user's has no guard in the writer.
    #[data]
    struct Folder(#[rkyv(with = ringleader::rkyv::with::Identity)] Vec<Folder>);
    #[task]
    fn folders(depth: usize) -> Folder {
        (0..depth).fold(Folder(vec![]), |inner, _| Folder(vec![inner]))
    }
    let (_cluster, worker) = one_worker();
    let target = via(&worker);
    fails(target.call(folders::job(1000)), ErrorKind::TooLarge, &["folders", "decode", "512"]);
    fails(target.call(folders::job(1_000_000)), ErrorKind::WorkerDied, &["overflow"]);
}

/// Cannot write 1, and cannot read 2.
struct Picky;

impl Codec<u8> for Picky {
    type Error = &'static str;

    fn encode(&value: &u8) -> Result<Vec<u8>, Self::Error> {
        if value == 1 { Err("will not write one") } else { Ok(vec![value]) }
    }

    fn decode(bytes: &[u8]) -> Result<u8, Self::Error> {
        if bytes == [2] { Err("will not read two") } else { Ok(bytes[0]) }
    }
}

#[test]
fn a_value_that_cannot_be_encoded_or_decoded_fails_only_its_job() {
    #[task]
    fn tenth(value: Coded<u8, Picky>) -> Coded<u8, Picky> {
        Coded::new(*value / 10)
    }
    let (_cluster, worker) = one_worker();
    let mut results =
        [1, 2, 10, 20, 30].map(|it| via(&worker).call(tenth::job(it.into()))).into_iter();
    for cause in [
        "cannot encode its arguments: will not write one",
        "cannot decode its arguments: will not read two",
        "cannot encode its result: will not write one",
        "cannot decode its result: will not read two",
    ] {
        fails(results.next().unwrap(), ErrorKind::Invalid, &["tenth", cause]);
    }
    assert_eq!(results.next().unwrap().unwrap().into_inner(), 3);
}
