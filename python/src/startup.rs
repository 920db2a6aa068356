//! Turns this process into a fork server, a worker or a bridge.

use pyo3::prelude::*;
use ringleader::__private::{INTERPRETER, RUNNING_NAME, serve_interpreter};

use crate::errors::OrRaise;
use crate::{from_rust, worker};

/// Plays the part that this process was started for. False if it has none.
#[pyfunction]
pub fn serve(py: Python<'_>, fork: Py<PyAny>) -> PyResult<bool> {
    RUNNING_NAME.get_or_init(|| worker::running);
    INTERPRETER.get_or_init(|| from_rust::INTERPRETER);
    let mut fork = || Python::attach(|py| Ok(fork.call0(py)?.extract(py)?));
    py.detach(|| serve_interpreter(&mut fork)).or_raise(py)
}
