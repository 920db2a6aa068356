//! Turns the library's errors into the exceptions of `ringleader/_errors.py`.

use std::os::unix::process::ExitStatusExt;

use pyo3::prelude::*;
use ringleader::Error;

/// `function` names the Python function whose job has failed.
pub fn exception_for<'py>(
    py: Python<'py>,
    error: &Error,
    function: Option<&str>,
) -> PyResult<Bound<'py, PyAny>> {
    // The task is one of this crate's, which means nothing to the reader.
    let task = error.task().map(|task| format!("task `{task}`")).unwrap_or_default();
    let text = error.to_string();
    let text = text.strip_prefix(&task).unwrap_or(&text);
    let exit_code = error.exit_status().and_then(|it| it.code().or(it.signal().map(|it| -it)));
    let details = (format!("{:?}", error.kind()), text, function, exit_code, error.stderr());
    py.import("ringleader._errors")?.call_method1("from_native", details)
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T, E: Into<Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.or_else(|error| Err(PyErr::from_value(exception_for(py, &error.into(), None)?)))
    }
}
