//! Ends a test executable whose test hangs.

#![allow(dead_code)]

use std::cell::Cell;
use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(240);

/// Ends the test executable if this thread's test hangs. Calling it again restarts the clock.
pub fn watchdog() {
    watchdog_for(PATIENCE);
}

pub fn watchdog_for(patience: Duration) {
    thread_local!(static LEASH: Cell<Option<mpsc::Sender<()>>> = const { Cell::new(None) });
    let (leash, released) = mpsc::channel();
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::thread::spawn(move || {
        if released.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            let _ = writeln!(std::io::stderr(), "{test} has hung");
            std::process::abort();
        }
    });
    LEASH.set(Some(leash));
}
