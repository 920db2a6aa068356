//! What the workers run. Each run is logged in one file, which outlives every process.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ringleader::{Buffer, BufferMut, Remote, Result, Sender, Worker, task};

use crate::processes;
use crate::tally::TALLY;

static ISSUED: AtomicU64 = AtomicU64::new(0);

/// The first of `count` numbers that no job has had.
pub fn numbers(count: u64) -> u64 {
    ISSUED.fetch_add(count, Relaxed)
}

fn log_path() -> PathBuf {
    processes::folder().join("runs")
}

fn log_run(number: u64) {
    static LOG: LazyLock<File> =
        LazyLock::new(|| File::options().create(true).append(true).open(log_path()).unwrap());
    (&*LOG).write_all(&number.to_le_bytes()).unwrap();
}

pub fn check_runs() -> crate::Result {
    let mut has_run = vec![false; ISSUED.load(Relaxed) as usize];
    let (mut log, mut word) = (BufReader::new(File::open(log_path())?), [0; 8]);
    while log.read_exact(&mut word).is_ok() {
        let number = u64::from_le_bytes(word);
        match has_run.get_mut(number as usize) {
            Some(has_run @ false) => *has_run = true,
            _ => TALLY.violation(format_args!("job {number} has run twice, or was never given")),
        }
    }
    Ok(())
}

/// Also the task for jobs with retries, which may run again.
#[task]
pub fn mix(number: u64) -> u64 {
    number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

#[task]
pub fn mix_once(number: u64) -> u64 {
    log_run(number);
    mix(number)
}

#[task]
pub fn pass_on(number: u64, next: Worker) -> Result<u64> {
    next.call(mix_once::job(number))
}

pub fn pattern(number: u64, len: usize) -> impl Iterator<Item = u64> {
    (0..len as u64).map(move |at| mix(number) ^ at)
}

#[task]
pub fn make_buffer(number: u64, len: usize) -> Result<Buffer<u64>> {
    Buffer::from_slice(&pattern(number, len).collect::<Vec<_>>())
}

#[task]
pub fn is_whole(number: u64, len: usize, words: Buffer<u64>) -> bool {
    words.iter().copied().eq(pattern(number, len))
}

#[task]
pub fn make_vector(number: u64, len: usize) -> Vec<u64> {
    log_run(number);
    pattern(number, len).collect()
}

#[task]
pub fn is_kept_whole(number: u64, len: usize, words: Remote<Vec<u64>>) -> Result<bool> {
    Ok(words.view()?.iter().map(|it| it.to_native()).eq(pattern(number, len)))
}

#[task]
pub fn produce(count: u64, len: usize, items: Sender<Vec<u64>>) -> Result<()> {
    (0..count).try_for_each(|at| Ok(items.send(pattern(at, len).collect())?))
}

/// Its first word is a number, which is one more after each stage.
#[task]
pub fn step(mut words: BufferMut<u64>) -> BufferMut<u64> {
    log_run(words[0]);
    words.iter_mut().for_each(|word| *word = word.wrapping_add(1));
    words
}
