//! A worker is killed at each step of each protocol.

use ringleader::{Remote, Result, WaitPolicy};
use ringleader_shm::crash::Point;

use crate::common::*;

#[task]
fn forward(buffer: Buffer<u8>, next: Worker) -> Result<Buffer<u8>> {
    let is_whole = next.call(is_all::job(buffer.clone(), 7))?;
    Ok(if is_whole { buffer } else { buffer.slice(..0) })
}

#[task]
fn pass_reference(bytes: Remote<Vec<u8>>, next: Option<Worker>) -> Result<Vec<u8>> {
    match next {
        Some(next) => next.call(pass_reference::job(bytes, None)),
        None => bytes.fetch(),
    }
}

/// With a buffer of `len` bytes. Returns the errors. Whatever it gets must be right.
pub fn use_everything(one: &Worker, other: &Worker, len: usize) -> Vec<Error> {
    let calls = || Ok(one.call(add::job(1, 2))? == 3);
    let buffers = || {
        let buffer = other.call(new_buffer::job(len, 7))?;
        let back = one.call(forward::job(buffer, other.clone()))?;
        Ok(back.len() == len && is_all(back, 7))
    };
    let references = || {
        let bytes = other.keep(filled::job(5000, 7))?;
        Ok(one.call(pass_reference::job(bytes, Some(other.clone())))? == [7; 5000])
    };
    let results: [Result<bool>; 3] = [calls(), buffers(), references()];
    results.into_iter().filter_map(|it| it.map(|is_right| assert!(is_right)).err()).collect()
}

fn survive(point: Point, nth: u32) {
    let folder = tempfile::tempdir().unwrap();
    let (proof, context) = (folder.path().join("crashed"), format!("{point:?}, pass {nth}"));
    let plan = format!("{point:?}:{nth}:{}", proof.display());
    let settings = builder(2).wait_policy(WaitPolicy::Sleep).env("RINGLEADER_CRASH_AT", plan);
    let cluster = match settings.start() {
        Ok(cluster) => cluster,
        Err(error) => {
            assert!(error.kind() == ErrorKind::Launch && proof.exists(), "{context}: {error:?}");
            return assert_mentions(error, &["SIGKILL"]);
        }
    };
    let round = || {
        let [one, other] = cluster.workers().try_into().ok()?;
        let errors = use_everything(&one, &other, 5000);
        for error in &errors {
            let is_true = error.origin().kind() == ErrorKind::WorkerDied && proof.exists();
            assert!(is_true, "{context}: {error:?}");
        }
        Some(errors.is_empty() && [one, other].iter().any(|it| it.id() > 3.into()))
    };
    // It ends when a replacement has worked without an error.
    until(|| round() == Some(true));
    assert!(proof.exists(), "{context}");
    until(|| cluster.pool().broadcast(held::job()).into_iter().all(|it| it.unwrap() == 0));
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "release builds have no crash points")]
fn a_death_at_any_step_hangs_nobody_and_leaks_nothing() {
    use Point::*;
    for &point in Point::OF_WORKERS {
        let passes = match point {
            SegmentPassed | HandshakeRead | HandshakePrepared | HandshakeAnswered => 1,
            _ => 6,
        };
        (1..=passes).for_each(|nth| survive(point, nth));
    }
}
