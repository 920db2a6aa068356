//! Submitted jobs, and the collector that sees to those for which no thread waits.
//!
//! A thread that wants a result first waits for it by itself, which is quickest. A job that takes
//! longer, has a callback or has been dropped is *watched*: the collector's thread polls it as a future.

use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyKeyboardInterrupt, PyRuntimeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyList;
use ringleader::{ErrorKind, Pending, Result};
use ringleader_shm::lock;
use ringleader_shm::sys::ForkGuard;
use slab::Slab;

use crate::errors::{OrRaise, exception_for};
use crate::function::Published;
use crate::parcel::Parcel;
use crate::reply::Reply;

/// The longest that a thread waits by itself. Meanwhile it holds the job's lock, and sees no signal.
const OWN_WAIT: Duration = Duration::from_millis(10);
/// The longest that a cancellation waits to learn whether its job has started.
const WITHDRAWAL_WAIT: Duration = Duration::from_millis(200);

/// The first of the pair that [`Call::outcome`] gives.
const RETURNED: u8 = 0;
const RAISED: u8 = 1;
const CANCELLED: u8 = 2;

/// A job's lock is taken before that of the table.
struct Table {
    state: Mutex<TableState>,
    changed: Condvar,
}

#[derive(Default)]
struct TableState {
    /// The jobs that are not known to have ended.
    open: Slab<Arc<Job>>,
    /// Those that the collector must look at.
    woken: Vec<Arc<Job>>,
    submitted: u64,
    is_closed: bool,
}

struct Job {
    table: Arc<Table>,
    place: usize,
    serial: u64,
    callee: Callee,
    state: Mutex<JobState>,
}

pub enum Callee {
    Function(Arc<Published>),
    Method(String),
}

impl Callee {
    fn name(&self) -> &str {
        match self {
            Self::Function(function) => &function.definition.name,
            Self::Method(name) => name,
        }
    }
}

struct JobState {
    progress: Progress,
    /// What the collector gives to Python when the job has ended.
    future: Option<Py<PyAny>>,
    is_withdrawn: bool,
}

enum Progress {
    Open(Pending<Reply>),
    Ended(Arc<Result<Reply>>),
}

impl Wake for Job {
    fn wake(self: Arc<Self>) {
        let table = self.table.clone();
        let mut state = lock(&table.state);
        state.woken.push(self);
        if state.woken.len() == 1 {
            table.changed.notify_one();
        }
    }
}

impl Job {
    fn lock(&self, py: Python<'_>) -> MutexGuard<'_, JobState> {
        self.state.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
    }

    fn end(self: &Arc<Self>, state: &mut JobState, outcome: Result<Reply>) {
        state.progress = Progress::Ended(Arc::new(outcome));
        let mut table = lock(&self.table.state);
        table.open.remove(self.place);
        if state.future.is_some() || table.is_closed {
            table.woken.push(self.clone());
            self.table.changed.notify_one();
        }
    }

    /// Whether it has ended. It does not block.
    fn check(self: &Arc<Self>, state: &mut JobState) -> bool {
        let Progress::Open(pending) = &mut state.progress else { return true };
        let outcome = pending.is_ready().then(|| pending.wait_timeout(Duration::ZERO)).flatten();
        outcome.map(|outcome| self.end(state, outcome)).is_some()
    }

    fn wait(self: &Arc<Self>, timeout: Duration) -> bool {
        let mut state = lock(&self.state);
        let Progress::Open(pending) = &mut state.progress else { return true };
        let outcome = pending.wait_timeout(timeout);
        let has_ended = outcome.map(|outcome| self.end(&mut state, outcome)).is_some();
        // The wait has taken the place of the collector's waker.
        if !has_ended && (state.future.is_some() || lock(&self.table.state).is_closed) {
            self.wake_by_ref();
        }
        has_ended
    }

    /// Gives its future, once it has ended.
    fn poll(self: Arc<Self>) -> Option<Py<PyAny>> {
        let mut state = lock(&self.state);
        if let Progress::Open(pending) = &mut state.progress {
            let waker = Waker::from(self.clone());
            let Poll::Ready(outcome) = Pin::new(pending).poll(&mut Context::from_waker(&waker))
            else {
                return None;
            };
            let future = state.future.take();
            self.end(&mut state, outcome);
            return future;
        }
        state.future.take()
    }

    /// Whether it is cancelled. With `even_if_running`, a job that has started is at least not retried.
    fn withdraw(self: &Arc<Self>, even_if_running: bool) -> bool {
        let mut state = lock(&self.state);
        if let Progress::Open(pending) = &state.progress
            && (even_if_running || !pending.__is_running())
        {
            pending.__withdraw();
            state.is_withdrawn = true;
            // One that is on its way between the queue and a worker takes a moment to be either.
            let began = Instant::now();
            while !self.check(&mut state)
                && matches!(&state.progress, Progress::Open(it) if !it.__is_running())
                && began.elapsed() < WITHDRAWAL_WAIT
            {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        matches!(&state.progress, Progress::Ended(outcome) if state.is_cancelled(outcome))
    }
}

impl JobState {
    /// A job that is stopped while it runs also fails with `Cancelled`, but names its worker's end.
    fn is_cancelled(&self, outcome: &Result<Reply>) -> bool {
        let is_unstarted =
            |it: &ringleader::Error| it.kind() == ErrorKind::Cancelled && it.stderr().is_none();
        self.is_withdrawn && outcome.as_ref().is_err_and(is_unstarted)
    }
}

#[pyclass(frozen, module = "ringleader._native")]
pub struct Call {
    job: ForkGuard<Arc<Job>>,
    collector: Py<Collector>,
}

#[pymethods]
impl Call {
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let job = self.job.get().or_raise(py)?;
        let timeout = timeout.map_or(OWN_WAIT, |seconds| {
            Duration::try_from_secs_f64(seconds.min(OWN_WAIT.as_secs_f64())).unwrap_or_default()
        });
        let has_ended = job.check(&mut job.lock(py));
        Ok(has_ended || !timeout.is_zero() && py.detach(|| job.wait(timeout)))
    }

    fn watch(&self, py: Python<'_>, future: Py<PyAny>) -> PyResult<bool> {
        let job = self.job.get().or_raise(py)?;
        let mut state = job.lock(py);
        if job.check(&mut state) {
            return Ok(true);
        }
        let _earlier = state.future.replace(future);
        drop(state);
        job.wake_by_ref();
        Ok(false)
    }

    fn is_running(&self, py: Python<'_>) -> PyResult<bool> {
        let job = self.job.get().or_raise(py)?;
        Ok(py.detach(
            || matches!(&lock(&job.state).progress, Progress::Open(it) if it.__is_running()),
        ))
    }

    fn withdraw(&self, py: Python<'_>) -> bool {
        self.job.get().is_ok_and(|job| py.detach(|| job.withdraw(false)))
    }

    fn outcome<'py>(&self, py: Python<'py>) -> PyResult<(u8, Option<Bound<'py, PyAny>>)> {
        let state = self.job.get().or_raise(py)?.lock(py);
        let outcome = match &state.progress {
            Progress::Ended(outcome) if state.is_cancelled(outcome) => {
                return Ok((CANCELLED, None));
            }
            Progress::Ended(outcome) => outcome.clone(),
            Progress::Open(_) => return Err(PyRuntimeError::new_err("the call has not ended")),
        };
        drop(state);
        let flush_if = |has_output| match has_output {
            true => self.collector.get().flush_output.call0(py).map(drop),
            false => Ok(()),
        };
        let (value, traceback) = match &*outcome {
            Ok(Reply::Quiet(value)) => (value, &None),
            Ok(Reply::Full(it)) => flush_if(it.has_output).map(|()| (&it.value, &it.traceback))?,
            Err(error) => {
                flush_if(error.stderr().is_some())?;
                return Ok((RAISED, Some(exception_for(py, error, Some(self.job.callee.name()))?)));
            }
        };
        let exception = match value.open(py) {
            Ok(value) if traceback.is_none() => return Ok((RETURNED, Some(value))),
            Ok(exception) => exception,
            Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => return Err(error),
            Err(error) => error.into_value(py).into_bound(py).into_any(),
        };
        if let Some(traceback) = traceback {
            let errors = py.import("ringleader._errors")?;
            errors.call_method1("add_remote_traceback", (&exception, traceback))?;
        }
        Ok((RAISED, Some(exception)))
    }
}

/// Removes from the deque `calls` the first ones that have quietly returned a small value, and gives
/// those values.
#[pyfunction]
pub fn take_results<'py>(calls: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyList>> {
    const MOST: usize = 1024;
    let (py, values) = (calls.py(), PyList::empty(calls.py()));
    for call in calls.try_iter()?.take(MOST) {
        let call = call?;
        let Some(job) = call.cast::<Call>().ok().and_then(|it| it.get().job.get().ok()) else {
            break;
        };
        let mut state = job.lock(py);
        job.check(&mut state);
        let Progress::Ended(outcome) = &state.progress else { break };
        let outcome = outcome.clone();
        drop(state);
        let Ok(Reply::Quiet(value @ (Parcel::Tiny(_) | Parcel::Short(_)))) = &*outcome else {
            break;
        };
        match value.open(py) {
            Ok(value) => values.append(value)?,
            Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => return Err(error),
            // `outcome` will tell.
            Err(_) => break,
        }
    }
    let remove = calls.getattr(intern!(py, "popleft"))?;
    (0..values.len()).try_for_each(|_| remove.call0().map(drop))?;
    Ok(values)
}

/// A job that nobody wants any more still runs, and a shutdown waits for it.
impl Drop for Call {
    fn drop(&mut self) {
        let Ok(job) = self.job.get() else { return };
        if !job.state.try_lock().is_ok_and(|it| matches!(it.progress, Progress::Ended(_))) {
            job.wake_by_ref();
        }
    }
}

#[pyclass(frozen, module = "ringleader._native")]
pub struct Collector {
    table: ForkGuard<Arc<Table>>,
    flush_output: Py<PyAny>,
}

fn closed() -> PyErr {
    PyRuntimeError::new_err("cannot schedule new futures after shutdown")
}

impl Collector {
    pub fn add(this: &Bound<'_, Self>, pending: Pending<Reply>, callee: Callee) -> PyResult<Call> {
        let table = this.get().table.get().or_raise(this.py())?;
        let mut state = lock(&table.state);
        if state.is_closed {
            drop(state);
            pending.__withdraw();
            return Err(closed());
        }
        state.submitted += 1;
        let job = Arc::new(Job {
            table: table.clone(),
            place: state.open.vacant_key(),
            serial: state.submitted,
            callee,
            state: Mutex::new(JobState {
                progress: Progress::Open(pending),
                future: None,
                is_withdrawn: false,
            }),
        });
        state.open.insert(job.clone());
        Ok(Call { job: ForkGuard::new(job), collector: this.clone().unbind() })
    }

    fn open_jobs(table: &Table) -> Vec<Arc<Job>> {
        lock(&table.state).open.iter().map(|it| it.1.clone()).collect()
    }
}

#[pymethods]
impl Collector {
    #[new]
    fn new(flush_output: Py<PyAny>) -> Self {
        let table = Table { state: Mutex::default(), changed: Condvar::new() };
        Self { table: ForkGuard::new(Arc::new(table)), flush_output }
    }

    pub fn check_open(&self, py: Python<'_>) -> PyResult<()> {
        let table = self.table.get().or_raise(py)?;
        if lock(&table.state).is_closed { Err(closed()) } else { Ok(()) }
    }

    fn collect(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        let Ok(table) = self.table.get() else { return Vec::new() };
        let is_idle =
            |it: &mut TableState| it.woken.is_empty() && !(it.is_closed && it.open.is_empty());
        py.detach(|| {
            loop {
                let state = table.changed.wait_while(lock(&table.state), is_idle);
                let woken =
                    std::mem::take(&mut { state.unwrap_or_else(PoisonError::into_inner) }.woken);
                let is_over = woken.is_empty();
                let futures: Vec<_> = woken.into_iter().filter_map(Job::poll).collect();
                if is_over || !futures.is_empty() {
                    return futures;
                }
            }
        })
    }

    fn close(&self) {
        let Ok(table) = self.table.get() else { return };
        let state = &mut *lock(&table.state);
        if !std::mem::replace(&mut state.is_closed, true) {
            state.woken.extend(state.open.iter().map(|it| it.1.clone()));
            table.changed.notify_one();
        }
    }

    fn withdraw_all(&self, py: Python<'_>, stop_retries: bool) {
        let Ok(table) = self.table.get() else { return };
        py.detach(|| {
            let mut jobs = Self::open_jobs(table);
            // The newest first, or each that is taken from a worker would make room for the next.
            jobs.sort_unstable_by_key(|it| std::cmp::Reverse(it.serial));
            jobs.iter().for_each(|job| _ = job.withdraw(stop_retries));
        });
    }
}
