//! Relays what workers print and log. It has a thread to itself, because a terminal or a callback may
//! block, and deaths must be noticed meanwhile.

use std::borrow::Cow;
use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use ringleader_shm::lock;
use tracing::Dispatch;

use super::logs::replay;
use super::pipes::{OutputStream, Pipes};
use super::poller::Poller;
use super::prefix::Prefixer;
use crate::base::event_queue::EventQueue;
use crate::base::{WorkerId, log};
use crate::runtime::Report;

thread_local! {
    static IS_OUTPUT_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// A line that a worker printed.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct OutputLine<'a> {
    /// Who printed it.
    pub worker: WorkerId,
    /// Where.
    pub stream: OutputStream,
    /// The line without its newline. One longer than 64 KiB comes in pieces.
    pub bytes: &'a [u8],
    /// Whether the line is unfinished and is being redrawn with `\r`, as a progress bar is. Such a
    /// line comes in pieces as it is written; for the last one, which may be empty, this is false.
    pub is_progress: bool,
}

impl<'a> OutputLine<'a> {
    /// The line as text, with invalid UTF-8 replaced.
    pub fn text(&self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.bytes)
    }
}

pub(crate) enum Destination {
    /// This process's own stdout and stderr, with the worker's id before each line.
    Prefixed,
    Callback(Box<dyn FnMut(OutputLine<'_>) + Send>),
}

#[derive(Clone)]
struct Source(WorkerId, OutputStream, Arc<Pipes>);

impl Source {
    fn token(&self) -> u64 {
        self.0.get() * 2 + self.1 as u64
    }
}

pub(super) struct Relay {
    /// `None` stands for the reports.
    poller: Poller<Option<Source>>,
    pub reports: Arc<EventQueue<Report>>,
    rounds: Mutex<Rounds>,
    round_done: Condvar,
}

/// A round reads every pipe.
#[derive(Default)]
struct Rounds {
    asked: u64,
    done: u64,
    is_last: bool,
    /// Whether the next round passes on unfinished lines too.
    ends_lines: bool,
    /// The user's code, to be run in the next round.
    actions: Vec<Box<dyn FnOnce() + Send>>,
}

impl Relay {
    /// The workers' events go to `dispatch`.
    pub fn start(destination: Destination, dispatch: Dispatch) -> io::Result<Arc<Self>> {
        let (poller, reports) = (Poller::new()?, EventQueue::new()?);
        poller.add(0, reports.flag.as_fd(), None)?;
        let relay = Arc::new(Self {
            poller,
            reports,
            rounds: Mutex::default(),
            round_done: Condvar::new(),
        });
        let thread = relay.clone();
        ringleader_shm::sys::spawn_thread("rl-output", move || thread.run(destination, &dispatch))?;
        Ok(relay)
    }

    pub fn add(&self, worker: WorkerId, pipes: &Arc<Pipes>) -> io::Result<()> {
        for stream in OutputStream::BOTH {
            let source = Source(worker, stream, pipes.clone());
            self.poller.add(source.token(), pipes.fd(stream), Some(source))?;
        }
        // What it printed while it started has been read already.
        if OutputStream::BOTH.into_iter().any(|stream| pipes.read(stream) > 0) {
            self.ask_for_round();
        }
        Ok(())
    }

    pub fn run_soon(&self, action: impl FnOnce() + Send + 'static) {
        lock(&self.rounds).actions.push(Box::new(action));
        self.poller.nudge();
    }

    pub fn ask_for_round(&self) -> u64 {
        let mut rounds = lock(&self.rounds);
        rounds.asked += 1;
        self.poller.nudge();
        rounds.asked
    }

    /// Waits until every whole line written so far has been passed on.
    pub fn flush(&self, timeout: Duration) {
        let round = self.ask_for_round();
        let rounds = lock(&self.rounds);
        drop(self.round_done.wait_timeout_while(rounds, timeout, |rounds| rounds.done < round));
    }

    /// Like [`Self::flush`], with unfinished lines too, for a process that is exiting.
    pub fn flush_unfinished(&self, timeout: Duration) {
        // A callback that exits would wait for itself.
        if !IS_OUTPUT_THREAD.get() {
            lock(&self.rounds).ends_lines = true;
            self.flush(timeout);
        }
    }

    /// Ends the thread after one more round.
    pub fn stop(&self, timeout: Duration) {
        lock(&self.rounds).is_last = true;
        self.flush(timeout);
    }

    fn run(&self, mut destination: Destination, dispatch: &Dispatch) {
        IS_OUTPUT_THREAD.set(true);
        let mut prefixers = <[Prefixer; 2]>::default();
        let mut relay = |source: &Option<Source>, ends_line| match source {
            Some(source) => {
                self.relay(source, ends_line, &mut destination, &mut prefixers[source.1 as usize])
            }
            None => self.log_reports(dispatch),
        };
        loop {
            let (ready, is_nudged) = self.poller.wait();
            if !is_nudged {
                ready.iter().for_each(|source| relay(source, false));
                continue;
            }
            let mut rounds = lock(&self.rounds);
            let (round, is_last) = (rounds.asked, rounds.is_last);
            let actions = std::mem::take(&mut rounds.actions);
            let ends_lines = std::mem::take(&mut rounds.ends_lines);
            drop(rounds);
            actions.into_iter().for_each(|action| drop(catch_unwind(AssertUnwindSafe(action))));
            self.poller.all().iter().for_each(|source| relay(source, ends_lines));
            if is_last {
                break;
            }
            self.finish_round(round);
        }
        drop(destination);
        self.finish_round(u64::MAX);
    }

    fn log_reports(&self, dispatch: &Dispatch) {
        self.reports.flag.lower();
        for report in self.reports.take() {
            let _ = catch_unwind(AssertUnwindSafe(|| match report {
                Report::Warning(error) => log::warn(error),
                Report::Log(worker, event, span) => replay(dispatch, worker, event, span),
            }));
        }
    }

    fn finish_round(&self, round: u64) {
        lock(&self.rounds).done = round;
        self.round_done.notify_all();
    }

    fn relay(
        &self,
        source: &Source,
        ends_line: bool,
        destination: &mut Destination,
        prefixer: &mut Prefixer,
    ) {
        let &Source(worker, stream, ref pipes) = source;
        pipes.read(stream);
        let mut text = Vec::new();
        let goes_on = pipes.take_lines(stream, ends_line, |bytes, is_progress| match destination {
            Destination::Callback(callback) => {
                let line = OutputLine { worker, stream, bytes, is_progress };
                let _ = catch_unwind(AssertUnwindSafe(|| callback(line)));
            }
            Destination::Prefixed => prefixer.write(&mut text, worker, bytes, is_progress),
        });
        match stream {
            OutputStream::Stdout => log::write_all(rustix::stdio::stdout(), &text),
            OutputStream::Stderr => log::write_all(rustix::stdio::stderr(), &text),
        }
        if !goes_on {
            self.poller.remove(source.token(), pipes.fd(stream));
        }
    }
}
