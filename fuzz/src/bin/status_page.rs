//! The status page, from its bytes to the lines that `ps` and `top` show.

#![no_main]

#[allow(dead_code, reason = "the command uses the rest")]
#[path = "../../../cli/src/columns.rs"]
mod columns;
#[path = "../../../cli/src/drawing.rs"]
mod drawing;
#[path = "../../../cli/src/pipelines.rs"]
mod pipelines;
#[path = "../../../cli/src/text.rs"]
mod text;
#[allow(dead_code, reason = "the command uses the rest")]
#[path = "../../../cli/src/units.rs"]
mod units;

#[path = "../../../src/base/hash.rs"]
mod hash;

use ringleader::fuzzing::status_page;
use ringleader_fuzz::{Input, sow};

ringleader_fuzz::fuzz_target!(init: sow("status_page", [seed()]), |bytes: &[u8]| {
    status_page(bytes);
    let mut input = Input(bytes);
    let width = input.byte().checked_sub(1).map(usize::from);
    if let Some(status) = status_page(&seal(input)) {
        for (_, line) in columns::lines(&status, width) {
            assert!(!line.contains(char::is_control), "{line:?}");
        }
    }
});

/// A page with a time, a body and the right hash, which no fuzzer would guess.
fn seal(mut input: Input<'_>) -> Vec<u8> {
    let (time, body) = (input.word(), input.0);
    let words = [body.len() as u64, time].map(u64::to_le_bytes).concat();
    let hash = hash::extend(hash::of(&words), body).to_le_bytes();
    [&b"ringldr2"[..], &words, &hash, body].concat()
}

/// A cluster with a worker, a pipeline, a leader and a channel.
fn seed() -> Vec<u8> {
    let (rate, latency) = (&1.5_f64.to_le_bytes()[..], &[0, 1, 0, 2, 0, 3, 1, 4][..]);
    let cluster = b"\x01\x04name\x07\x09\0\0\0";
    let worker = b"\x01\x01\x08\x05local\x02\x01\x03add\x01\0\x02\x03";
    let worker = [worker, rate, latency, rate, &[9, 9, 0]].concat();
    let recent = [rate, rate, latency].concat();
    let stage = [b"\x03add\x01\x02\x01\x02\x03", rate, latency, b"\x01a\x01", &recent].concat();
    // From an input to the stage, and from there to an output that drops.
    let edges = b"\x02\0\0\x01\0\x03\0\x01\0\x02\0\x04\x01\x05";
    let pipeline = [&[1], &stage[..], b"\x01\0\x05\0\x04", rate, latency, edges].concat();
    let (one, channel) = (&[1][..], b"\x01\x03\x07\0");
    let seed =
        [&[81; 9], &cluster[..], one, &worker, one, &pipeline, one, &worker, one, channel].concat();
    assert!(status_page(&seal(Input(&seed[1..]))).is_some());
    seed
}
