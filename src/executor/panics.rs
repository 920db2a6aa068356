//! Turns a task's panic into an error that says where it happened.

use std::any::Any;
use std::backtrace::Backtrace;
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use ringleader_shm::sys::Generation;

use crate::base::{Error, ErrorKind, Result, log};
use crate::task::current::CurrentJob;

struct Report {
    text: String,
    backtrace: Backtrace,
}

thread_local! {
    static LATEST: Cell<Option<Box<Report>>> = const { Cell::new(None) };
    /// Whether there is one. It is quicker to read, having no destructor.
    static HAS_REPORT: Cell<bool> = const { Cell::new(false) };
}

/// Panics in jobs are recorded for their callers. All others go to the hook that was there.
pub(crate) fn install_panic_hook() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let (previous, process) = (panic::take_hook(), Generation::current());
        panic::set_hook(Box::new(move |info| {
            if cfg!(panic = "abort") || CurrentJob::get().is_none() || process.is_inherited() {
                return previous(info);
            }
            let place = info.location().map(|place| format!(" at {place}")).unwrap_or_default();
            let text = format!("panicked{place}: {}", message(info.payload()));
            let report = Box::new(Report { text, backtrace: Backtrace::force_capture() });
            HAS_REPORT.set(true);
            // A second panic may abort, and then stderr is all that the caller gets.
            if let Ok(Some(first)) = LATEST.try_with(|latest| latest.replace(Some(report))) {
                log::write_all(rustix::stdio::stderr(), format!("{}\n", first.text).as_bytes());
                previous(info);
            }
        }));
    });
}

fn message(payload: &(dyn Any + Send)) -> &str {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("a value that is not text")
}

#[inline(always)]
pub(crate) fn catch<T>(run: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = panic::catch_unwind(AssertUnwindSafe(run));
    match result {
        Ok(result) if !HAS_REPORT.get() => result,
        result => {
            let report = take_report();
            result.unwrap_or_else(|payload| Err(describe(report, &*payload)))
        }
    }
}

#[cold]
fn take_report() -> Option<Report> {
    HAS_REPORT.set(false);
    LATEST.take().map(|report| *report)
}

#[cold]
fn describe(report: Option<Report>, payload: &(dyn Any + Send)) -> Error {
    match report {
        Some(Report { text, backtrace }) => {
            Error::new(ErrorKind::Panicked, text).with_backtrace(Some(backtrace.to_string()))
        }
        // It was resumed from another thread, or the program has replaced our hook.
        None => Error::new(ErrorKind::Panicked, format!("panicked: {}", message(payload))),
    }
}
