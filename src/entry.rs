//! How a program turns into a worker, or a bridge, when it is started as one.

use std::sync::atomic::Ordering::Relaxed;

use ringleader_shm::sys::{Message, Socket, leave_terminal};

use crate::base::{Result, cannot, log};
use crate::executor::STACK_BYTES;
use crate::protocol::forking::FORK;
use crate::worker::boot;
use crate::worker::fork_server::{self, Fork};
use crate::worker::readiness::IS_INITIALISED;

/// Must be the first line of `main`. In a worker process it serves jobs and never returns, and so
/// it does if `RINGLEADER_BRIDGE` makes the program stand as a bridge. With `RINGLEADER_REPLAY` it
/// [replays](crate::replay) that file and exits. In any other process it returns at once.
///
/// [`#[ringleader::main]`](macro@crate::main) does the same, and
/// [`init_tests!`](crate::init_tests) does it for tests.
pub fn init() {
    IS_INITIALISED.store(true, Relaxed);
    play_part();
}

/// Like [`init`], for the test harness, whose threads have small stacks.
pub fn serve_if_test_worker() {
    let thread = std::thread::Builder::new().name("rl-executor".into()).stack_size(STACK_BYTES);
    match thread.spawn(play_part) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(_) => play_part(),
    }
}

/// Returns only if this process has none.
fn play_part() {
    match Socket::inherited().inspect(|_| leave_terminal()).map(serve) {
        Some(Ok(())) => std::process::exit(0),
        Some(Err(error)) => log::give_up(&error),
        #[cfg(feature = "bridge")]
        None => crate::hosts::stand_if_asked().unwrap_or_else(|error| log::give_up(&error)),
        #[cfg(not(feature = "bridge"))]
        None => {}
    }
    crate::cluster::replay_if_asked();
}

/// Like [`init`], for an interpreter, which may also be started as a fork server. It returns when the
/// process has played its part, so that the interpreter can exit in its own way; or with false at once.
pub fn serve_interpreter(fork: Fork<'_>) -> Result<bool> {
    IS_INITIALISED.store(true, Relaxed);
    let Some(socket) = Socket::inherited() else {
        #[cfg(feature = "bridge")]
        crate::hosts::stand_if_asked()?;
        return Ok(false);
    };
    leave_terminal();
    let first = first_message(&socket)?;
    if first.bytes != FORK {
        return answer(socket, first).map(|()| true);
    }
    let forked =
        fork_server::serve(socket, first, fork).map_err(|it| cannot("fork workers", it))?;
    forked.map_or(Ok(()), serve).map(|()| true)
}

fn first_message(socket: &Socket) -> Result<Message> {
    socket.next().map_err(|cause| cannot("read the greeting", cause))
}

fn serve(socket: Socket) -> Result<()> {
    first_message(&socket).and_then(|first| answer(socket, first))
}

fn answer(socket: Socket, first: Message) -> Result<()> {
    #[cfg(feature = "bridge")]
    if first.bytes.starts_with(ringleader_bridge::hub::OPENING) {
        boot::set_name("rl-bridge");
        return Ok(ringleader_bridge::hub::serve(socket, first)?);
    } else if first.bytes == ringleader_bridge::exit_socket::SHARED_WORKER {
        return crate::hosts::serve_clients(socket);
    }
    boot::serve(socket, first)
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
