//! What the workers run. Runs are logged in files, which outlive every process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use ringleader::{Buffer, BufferMut, Context, Remote, Result, Sender, Worker, data, task};
use ringleader_shm::sys::monotonic_nanos;
use rustix::process::WaitOptions;

use crate::processes;
use crate::tally::TALLY;

static ISSUED: AtomicU64 = AtomicU64::new(0);
/// When each stopped job was known to be over.
static ENDS: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());

/// The first of `count` numbers that no job has had.
pub fn numbers(count: u64) -> u64 {
    ISSUED.fetch_add(count, Relaxed)
}

fn open_log(name: &str) -> File {
    let path = processes::folder().join(name);
    File::options().create(true).read(true).append(true).open(path).unwrap()
}

fn log_run(number: u64) {
    static LOG: LazyLock<File> = LazyLock::new(|| open_log("runs"));
    (&*LOG).write_all(&number.to_le_bytes()).unwrap();
}

fn log_sign_of_life(number: u64) {
    static LOG: LazyLock<File> = LazyLock::new(|| open_log("signs"));
    (&*LOG).write_all([number, monotonic_nanos()].map(u64::to_le_bytes).as_flattened()).unwrap();
}

pub fn note_end(number: u64) {
    ENDS.lock().unwrap().insert(number, monotonic_nanos());
}

pub fn check_ends() {
    let (mut log, mut words) = (BufReader::new(open_log("signs")), [[0; 8]; 2]);
    while log.read_exact(words.as_flattened_mut()).is_ok() {
        let [number, time] = words.map(u64::from_le_bytes);
        if ENDS.lock().unwrap().get(&number).is_some_and(|&end| end < time) {
            TALLY.violation(format_args!("job {number} has run after it had been stopped"));
        }
    }
}

pub fn check_runs() {
    let mut has_run = vec![false; ISSUED.load(Relaxed) as usize];
    let (mut log, mut word) = (BufReader::new(open_log("runs")), [0; 8]);
    while log.read_exact(&mut word).is_ok() {
        let number = u64::from_le_bytes(word);
        match has_run.get_mut(number as usize) {
            Some(has_run @ false) => *has_run = true,
            _ => TALLY.violation(format_args!("job {number} has run twice, or was never given")),
        }
    }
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

/// The child returns from the task too.
#[task]
pub fn fork_and_mix(number: u64) -> u64 {
    // SAFETY: the child only returns, whereupon the library ends it.
    match rustix::process::Pid::from_raw(unsafe { libc::fork() }.max(0)) {
        Some(child) => _ = rustix::process::waitpid(Some(child), WaitOptions::empty()),
        None => return 0,
    }
    mix_once(number)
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

#[data]
pub struct Errand {
    pub number: u64,
    pub words: Buffer<u64>,
    pub micros: u64,
    /// Whether it returns, with no words, when it is told to stop.
    pub heeds: bool,
    pub has_retries: bool,
}

/// Takes its time, and returns a copy of the words.
#[task]
pub fn dawdle(errand: Errand, context: &Context) -> Result<Buffer<u64>> {
    let Errand { number, words, micros, heeds, has_retries } = errand;
    let end = Instant::now() + Duration::from_micros(micros);
    if !has_retries {
        log_run(number);
    }
    loop {
        // An earlier attempt may be running still, on a host that is lost.
        if !has_retries {
            log_sign_of_life(number);
        }
        if heeds && context.is_cancelled() {
            return Ok(words.slice(..0));
        }
        match end.checked_duration_since(Instant::now()) {
            Some(left) => std::thread::sleep(left.min(Duration::from_millis(1))),
            None => return Buffer::from_slice(&words),
        }
    }
}

/// For jobs whose errors may go unseen. Only its name in a worker's death tells what has become of one.
#[task]
pub fn dawdle_unwatched(errand: Errand, context: &Context) -> Result<Buffer<u64>> {
    dawdle(errand, context)
}

#[task]
pub fn time_out(errand: Errand, next: Worker, micros: u64) -> Result<Buffer<u64>> {
    next.call(dawdle::job(errand).timeout(Duration::from_micros(micros)))
}
