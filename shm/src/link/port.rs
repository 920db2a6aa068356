//! The part of a link that any thread may use without a lock.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Lane;
use super::setup::PeerBells;
use crate::Result;
use crate::doorbell::{Due, Sleepers};
use crate::ring::{LINE, Probe};
use crate::sync::{AtomicU64, Atomics};

/// The most jobs that a process can be running for one peer, on all threads and at all depths.
pub const NOTE_SLOTS: usize = 1024;

/// What one side tells the other without frames: its CPU, then two words for each note.
pub(super) const BOARD_WORDS: usize = NOTES + 2 * NOTE_SLOTS;
const NOTES: usize = 2 * LINE;
const CPU: usize = 0;
/// Set by a process that has dropped its end of a link to a bridge.
const HAS_LEFT: usize = 1;
/// The highest slot that was ever used. Reading further would fault in pages.
const REACH: usize = LINE;
/// The words of [`Files`](super::files::Files).
pub(super) const FILES: usize = LINE + 1;
const CONDEMNED: u64 = 1 << 63;

/// A job that is running. It outlives the process, for its supervisor to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Note {
    /// The call. It is above zero and below 2⁶³.
    pub call: u64,
    /// When it started, in nanoseconds of `CLOCK_MONOTONIC`, or zero if nobody asked.
    pub started: u64,
}

/// Dropping it tells a bridge that this end is gone, though its process is not.
pub(super) struct Leave(Atomics<AtomicU64>);

impl Drop for Leave {
    fn drop(&mut self) {
        self.0[HAS_LEFT].store(1, Relaxed);
    }
}

/// Polls a link's rings, marks their sleepers and rings the peer.
pub struct Port {
    pub(super) probes: [Probe; 2],
    pub(super) sleepers: [Sleepers; 2],
    /// Unset until the peer has taken up a [`Proposal`](super::Proposal).
    pub(super) peer_bells: OnceLock<PeerBells>,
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
        if let Some(bells) = self.peer_bells.get() {
            bells.ring_due(due);
        }
    }

    /// Completes a link that this end proposed, and makes up for the rings that it had to skip.
    pub fn learn_bells(&self, file: OwnedFd) -> Result<()> {
        let bells = PeerBells::open(file)?;
        self.peer_bells.get_or_init(|| bells).ring_due(Due::ALL);
        Ok(())
    }

    /// Whether the peer has its end of the link.
    pub fn is_taken_up(&self) -> bool {
        self.peer_bells.get().is_some()
    }

    /// Tells the peer which CPU this thread waits on, and says whether the peer last waited there.
    #[inline]
    pub fn shares_cpu(&self) -> bool {
        let cpu = crate::sys::current_cpu() as u64 + 1;
        if self.board[CPU].load(Relaxed) != cpu {
            self.board[CPU].store(cpu, Relaxed);
        }
        self.peer_board[CPU].load(Relaxed) == cpu
    }

    pub(super) fn leave(&self) -> Leave {
        Leave(self.board.clone())
    }

    pub(super) fn has_peer_left(&self) -> bool {
        self.peer_board[HAS_LEFT].load(Relaxed) != 0
    }

    pub(super) fn replace_notes(&self, notes: impl Iterator<Item = Note>) {
        used_notes(&self.board).iter().step_by(2).for_each(|call| call.store(0, Relaxed));
        notes.take(NOTE_SLOTS).enumerate().for_each(|(slot, note)| self.post_note(slot, note));
    }

    /// Whether the peer has [condemned](Self::condemn) a call that this process is running.
    pub fn is_condemned(&self) -> bool {
        used_notes(&self.board).iter().step_by(2).any(|call| call.load(Relaxed) & CONDEMNED != 0)
    }

    /// Notes a job that starts to run for the peer.
    #[inline]
    pub fn post_note(&self, slot: usize, note: Note) {
        let at = NOTES + 2 * slot;
        if slot > 0 && self.board[REACH].load(Relaxed) < slot as u64 {
            self.board[REACH].fetch_max(slot as u64, Relaxed);
        }
        // Release: [note] a reader who sees this time also sees that the old call has ended.
        self.board[at + 1].store(note.started, Release);
        // Release: [note]
        self.board[at].store(note.call, Release);
    }

    /// Says that the job's task has returned, so that no more of its time is counted.
    pub fn stop_clock(&self, slot: usize) {
        self.board[NOTES + 2 * slot + 1].store(0, Relaxed);
    }

    /// Takes the note down. False if the peer has [condemned](Self::condemn) the call: the process
    /// is about to be killed, and must not start another job.
    #[inline]
    #[must_use]
    pub fn clear_note(&self, slot: usize) -> bool {
        let clear = |call| (call & CONDEMNED == 0).then_some(0);
        // Release: [note] a reader who sees it gone also sees the reply in the ring.
        self.board[NOTES + 2 * slot].fetch_update(Release, Relaxed, clear).is_ok()
    }

    /// The slots and calls that this process has noted.
    pub fn own_notes(&self) -> impl Iterator<Item = (usize, u64)> {
        let calls =
            used_notes(&self.board).iter().step_by(2).map(|call| call.load(Relaxed) & !CONDEMNED);
        calls.enumerate().filter(|&(_, call)| call != 0)
    }

    /// What the peer is running for this process, or was when it died.
    pub fn peer_notes(&self) -> impl Iterator<Item = Note> {
        used_notes(&self.peer_board).chunks(2).filter_map(|note| {
            // Acquire: [note]
            let (call, started) = (note[0].load(Acquire), note[1].load(Acquire));
            // Acquire: [note]
            let is_current = call != 0 && note[0].load(Acquire) == call;
            is_current.then_some(Note { call: call & !CONDEMNED, started })
        })
    }

    /// If the peer is still running `call`, makes sure that its thread starts nothing else, and
    /// returns true. Killing the peer then cannot hit that thread's next job.
    pub fn condemn(&self, call: u64) -> bool {
        let mut notes = used_notes(&self.peer_board).iter().step_by(2);
        // Acquire: [note]
        notes.any(|note| note.compare_exchange(call, call | CONDEMNED, Acquire, Acquire).is_ok())
    }
}

fn used_notes(board: &[AtomicU64]) -> &[AtomicU64] {
    let slots = board[REACH].load(Relaxed).min(NOTE_SLOTS as u64 - 1) as usize + 1;
    &board[NOTES..NOTES + 2 * slots]
}
