//! A worker's way into `ringleader/_worker.py`.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use ringleader::{Context, WorkerId};
use ringleader_shm::lock;

/// The Python function that runs now, or has run last.
static RUNNING: Mutex<String> = Mutex::new(String::new());

pub fn module(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    Ok(MODULE.get_or_try_init(py, || py.import("ringleader._worker").map(Bound::unbind))?.bind(py))
}

/// Says what `ringleader top` shows for the job that is running.
pub fn show_running(name: &str) {
    name.clone_into(&mut lock(&RUNNING));
}

pub fn running() -> String {
    lock(&RUNNING).clone()
}

#[pyfunction]
pub fn is_caller_leader() -> bool {
    Context::current().caller().is_ok_and(|it| it.id() == WorkerId::LEADER)
}

/// An exception with its traceback, as text.
pub fn describe(py: Python<'_>, error: PyErr) -> String {
    let text = || module(py)?.call_method1("describe", (error.into_value(py),))?.extract();
    text().unwrap_or_else(|error: PyErr| error.to_string())
}
