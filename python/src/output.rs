//! Brings what workers print and log to a Python thread of the leader.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};

use pyo3::prelude::*;
use ringleader::{OutputLine, OutputStream, Worker, task};
use ringleader_shm::lock;
use ringleader_shm::sys::PerProcess;

/// While so many bytes are unread, workers that print or log wait.
const MOST_UNREAD: usize = 1 << 20;
/// In the place of a descriptor's number: a pickled log record.
const LOG_RECORD: u8 = 0;

/// Of the executors that are running.
static QUEUES: PerProcess<Mutex<BTreeMap<u64, Arc<Queue>>>> = PerProcess::new();

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    entries: VecDeque<(u8, Vec<u8>)>,
    unread: usize,
    is_closed: bool,
}

impl Queue {
    fn push(&self, kind: u8, bytes: Vec<u8>) {
        let is_full = |it: &mut State| it.unread >= MOST_UNREAD && !it.is_closed;
        let state = self.changed.wait_while(lock(&self.state), is_full);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        state.unread += bytes.len();
        match state.entries.back_mut() {
            Some((last, text)) if *last == kind && kind != LOG_RECORD => text.extend(bytes),
            _ => state.entries.push_back((kind, bytes)),
        }
        self.changed.notify_all();
    }

    pub fn push_line(&self, line: OutputLine<'_>) {
        let end: &[u8] = if line.is_progress { b"" } else { b"\n" };
        self.push(
            if line.stream == OutputStream::Stdout { 1 } else { 2 },
            [line.bytes, end].concat(),
        );
    }
}

#[pyclass(frozen, module = "ringleader._native")]
pub struct Output {
    pub number: u64,
    pub queue: Arc<Queue>,
}

#[pymethods]
impl Output {
    #[new]
    fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (number, queue) = (NEXT.fetch_add(1, Relaxed), Arc::<Queue>::default());
        lock(QUEUES.get()).insert(number, queue.clone());
        Self { number, queue }
    }

    fn wait(&self, py: Python<'_>) -> bool {
        let Queue { state, changed } = &*self.queue;
        py.detach(|| {
            let state =
                changed.wait_while(lock(state), |it| it.entries.is_empty() && !it.is_closed);
            !state.unwrap_or_else(PoisonError::into_inner).entries.is_empty()
        })
    }

    fn take(&self) -> Vec<(u8, Vec<u8>)> {
        let mut state = lock(&self.queue.state);
        if std::mem::take(&mut state.unread) >= MOST_UNREAD {
            self.queue.changed.notify_all();
        }
        std::mem::take(&mut state.entries).into()
    }

    fn close(&self) {
        lock(QUEUES.get()).remove(&self.number);
        lock(&self.queue.state).is_closed = true;
        self.queue.changed.notify_all();
    }
}

#[task(name = "ringleader::python::log")]
fn log(output: u64, record: Vec<u8>) {
    let queue = lock(QUEUES.get()).get(&output).cloned();
    queue.inspect(|queue| queue.push(LOG_RECORD, record));
}

static LOG_DESTINATION: OnceLock<(Worker, u64)> = OnceLock::new();
static HAS_OUTPUT: AtomicBool = AtomicBool::new(false);

pub fn send_logs_to(leader: Worker, output: u64) {
    LOG_DESTINATION.get_or_init(|| (leader, output));
}

/// False if the leader could not be given the record.
#[pyfunction]
pub fn send_log(py: Python<'_>, record: Vec<u8>) -> bool {
    note_output();
    let send = |(leader, output): &(Worker, u64)| leader.call(log::job(*output, record)).is_ok();
    py.detach(|| LOG_DESTINATION.get().is_some_and(send))
}

#[pyfunction]
pub fn note_output() {
    HAS_OUTPUT.store(true, Relaxed);
}

/// Whether this worker has printed or logged since it was last asked.
pub fn take_note() -> bool {
    HAS_OUTPUT.load(Relaxed) && HAS_OUTPUT.swap(false, Relaxed)
}
