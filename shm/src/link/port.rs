//! The part of a link that any thread may use without a lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Lane;
use crate::doorbell::{Bells, Due, Sleepers};
use crate::ring::{LINE, Probe};
use crate::sync::{AtomicU64, Atomics};

/// The most threads that a process can run one peer's jobs on.
pub const MAX_EXECUTORS: usize = 64;

/// What one side tells the other without frames: its CPU, then a line for each executor thread.
pub(super) const BOARD_WORDS: usize = (2 + MAX_EXECUTORS) * LINE;
const CPU: usize = 0;
const CONDEMNED: u64 = 1 << 63;

/// What an executor thread is running. It outlives the process, for its supervisor to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Note {
    /// The call. It is above zero and below 2⁶³.
    pub call: u64,
    /// When it started, in nanoseconds of `CLOCK_MONOTONIC`, or zero if nobody asked.
    pub started: u64,
}

/// Polls a link's rings, marks their sleepers and rings the peer.
pub struct Port {
    pub(super) probes: [Probe; 2],
    pub(super) sleepers: [Sleepers; 2],
    pub(super) peer_bells: Bells,
    pub(super) board: Atomics<AtomicU64>,
    pub(super) peer_board: Atomics<AtomicU64>,
}

impl Port {
    /// Whether a frame seems to be waiting in `lane`.
    #[inline]
    pub fn is_ready(&self, lane: Lane) -> bool {
        self.probes[lane as usize].is_ready()
    }

    /// Who in this process sleeps on `lane`.
    pub fn sleepers(&self, lane: Lane) -> &Sleepers {
        &self.sleepers[lane as usize]
    }

    /// Rings what [`Link::take_due`](super::Link::take_due) returned.
    #[inline]
    pub fn ring(&self, due: Due) {
        self.peer_bells.ring_due(due);
    }

    /// Tells the peer which CPU this thread waits on, and says whether the peer last waited there.
    #[inline]
    pub fn shares_cpu(&self) -> bool {
        let cpu = rustix::thread::sched_getcpu() as u64 + 1;
        if self.board[CPU].load(Relaxed) != cpu {
            self.board[CPU].store(cpu, Relaxed);
        }
        self.peer_board[CPU].load(Relaxed) == cpu
    }

    /// Notes what executor thread number `executor` starts to run for the peer.
    #[inline]
    pub fn post_note(&self, executor: usize, note: Note) {
        let at = (2 + executor) * LINE;
        // Release: [note] a reader who sees this time also sees that the old call has ended.
        self.board[at + 1].store(note.started, Release);
        // Release: [note]
        self.board[at].store(note.call, Release);
    }

    /// Takes the note down. False if the peer has [condemned](Self::condemn) the call: the process
    /// is about to be killed, and must not start another job.
    #[inline]
    #[must_use]
    pub fn clear_note(&self, executor: usize) -> bool {
        let clear = |call| (call & CONDEMNED == 0).then_some(0);
        self.board[(2 + executor) * LINE].fetch_update(Relaxed, Relaxed, clear).is_ok()
    }

    /// Which of this process's executor threads has noted `call`.
    pub fn executor_of(&self, call: u64) -> Option<usize> {
        let mut lines = self.board[2 * LINE..].chunks(LINE);
        lines.position(|line| line[0].load(Relaxed) & !CONDEMNED == call)
    }

    /// What the peer is running for this process, or was when it died.
    pub fn peer_notes(&self) -> impl Iterator<Item = Note> {
        self.peer_board[2 * LINE..].chunks(LINE).filter_map(|line| {
            // Acquire: [note]
            let (call, started) = (line[0].load(Acquire), line[1].load(Acquire));
            let is_current = call != 0 && line[0].load(Relaxed) == call;
            is_current.then_some(Note { call: call & !CONDEMNED, started })
        })
    }

    /// If the peer is still running `call`, makes sure that its thread starts nothing else, and
    /// returns true. Killing the peer then cannot hit that thread's next job.
    pub fn condemn(&self, call: u64) -> bool {
        let mut notes = self.peer_board[2 * LINE..].iter().step_by(LINE);
        notes.any(|note| note.compare_exchange(call, call | CONDEMNED, Relaxed, Relaxed).is_ok())
    }
}
