//! Long waits that release the GIL and answer Ctrl-C.

use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use ringleader_shm::lock;

const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// Runs `work` on a thread of its own. After an interrupt that thread drops the result.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send + 'static,
) -> PyResult<T> {
    let (give, take) = mpsc::channel();
    std::thread::Builder::new().name("rl-starting".into()).spawn(move || give.send(work()))?;
    let take = Mutex::new(take);
    loop {
        match py.detach(|| lock(&take).recv_timeout(SIGNAL_CHECK)) {
            Ok(result) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => py.check_signals()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("a thread of ringleader has panicked"));
            }
        }
    }
}
