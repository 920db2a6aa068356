//! The status page, from its bytes to the lines that `ps` and `top` show.

#![no_main]

#[allow(dead_code, reason = "the command uses the rest")]
#[path = "../../../cli/src/columns.rs"]
mod columns;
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

/// A cluster with a worker and a pipeline.
fn seed() -> Vec<u8> {
    let (rate, latency) = (&1.5_f64.to_le_bytes()[..], &[0, 1, 0, 2, 0, 3, 1, 4][..]);
    let cluster = b"\x01\x04name\x07\x09\0\0\0";
    let worker =
        [b"\x01\x01\x08\x05local\x02\x01\x03add\x01\0\x02\x03", rate, latency, rate].concat();
    let pipeline = [b"\x01\x03add\x01\x01\x02", latency, b"\x01\0\x05", rate].concat();
    let seed = [&[81; 9][..], cluster, &[1], &worker, &[9, 9, 0], &[1], &pipeline].concat();
    assert!(status_page(&seal(Input(&seed[1..]))).is_some());
    seed
}
