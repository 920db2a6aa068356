//! The file of a failed job, up to the jobs that a replay would run.

#![no_main]

use ringleader::fuzzing::{save_job, saved_job};
use ringleader::{Buffer, task};
use ringleader_fuzz::sow;

#[task]
fn length(text: &str, more: Buffer<u8>) -> usize {
    text.len() + more.len()
}

ringleader_fuzz::fuzz_target!(init: sow("saved_job", [seed()]), |bytes: &[u8]| {
    if let Err(error) = saved_job(bytes) {
        assert!(!error.to_string().contains(['\x1b', '\r']), "{error:?}");
    }
    assert_eq!(ringleader::heap_usage().unwrap().held, 0);
});

fn seed() -> Vec<u8> {
    let seed = save_job(length::job("text", Buffer::from_slice(&[1, 2]).unwrap())).unwrap();
    assert_eq!(saved_job(&seed).unwrap(), 2);
    seed
}
