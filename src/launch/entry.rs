//! How a program turns into a worker when it is started as one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use std::thread::JoinHandle;

use ringleader_shm::sys::Socket;

use crate::executor::STACK_BYTES;
use crate::linked::Linked;
use crate::protocol::greeting::SOCKET_VARIABLE;
use crate::{Error, ErrorKind, Result};

static IS_INITIALISED: AtomicBool = AtomicBool::new(false);

/// The path of the test that [`init_tests!`](crate::init_tests) defines.
pub static WORKER_TESTS: Linked<&str> = Linked::new();

/// Must be the first line of `main`. In a worker process it serves jobs and never returns;
/// in any other it returns at once.
///
/// [`#[ringleader::main]`](macro@crate::main) does the same, and
/// [`init_tests!`](crate::init_tests) does it for tests.
pub fn init() {
    IS_INITIALISED.store(true, Relaxed);
    if let Some(socket) = inherited_socket() {
        super::boot::serve(socket);
    }
}

/// Like [`init`], for the test harness, whose threads have small stacks.
pub fn serve_if_test_worker() {
    if let Some(socket) = inherited_socket() {
        let thread = std::thread::Builder::new().name("rl-executor".into()).stack_size(STACK_BYTES);
        let _ = thread.spawn(|| super::boot::serve(socket)).map(JoinHandle::<()>::join);
    }
}

/// There is one only if this process was started as a worker.
fn inherited_socket() -> Option<Socket> {
    let place = std::env::var(SOCKET_VARIABLE).unwrap_or_default();
    let numbers =
        place.split_once(':').and_then(|(fd, inode)| fd.parse().ok().zip(inode.parse().ok()));
    // The programs that a worker starts inherit the variable, but not the socket.
    numbers.and_then(|(fd, inode)| Socket::inherited(fd, inode))
}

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

/// Lets the tests of this executable start clusters, under `cargo test` and nextest.
///
/// Write `ringleader::init_tests!();` once in each test file, or once among a crate's unit tests.
/// It defines a test named `ringleader_worker`, which passes at once unless it is run as a worker.
#[macro_export]
macro_rules! init_tests {
    () => {
        #[test]
        fn ringleader_worker() {
            $crate::__link!(WORKER_TESTS, concat!(module_path!(), "::ringleader_worker"));
            $crate::__private::serve_if_test_worker();
        }
    };
}
