//! Whether this executable turns into a worker when it is started as one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::base::linked::Linked;
use crate::base::{Error, ErrorKind, Result};

/// Set by [`init`](crate::init).
pub(crate) static IS_INITIALISED: AtomicBool = AtomicBool::new(false);

/// The path of the test that [`init_tests!`](crate::init_tests) defines.
pub static WORKER_TESTS: Linked<&str> = Linked::new();

/// The test that this executable must be told to run to become a worker, or `None` if its `main`
/// will see to it. Without either, each worker would start a cluster of its own.
pub(crate) fn worker_test() -> Result<Option<&'static str>> {
    match WORKER_TESTS.items().first() {
        // The test harness leaves the crate out of names.
        Some(test) => Ok(test.split_once("::").map(|(_, name)| name)),
        None if IS_INITIALISED.load(Relaxed) => Ok(None),
        None => Err(Error::new(
            ErrorKind::Launch,
            "this program cannot become a worker: call `ringleader::init()` first in `main`, \
             mark `main` with `#[ringleader::main]`, or put `ringleader::init_tests!();` in the \
             test file",
        )),
    }
}
