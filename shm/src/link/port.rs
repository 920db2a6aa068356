//! The part of a link that any thread may use without a lock.
//!
//! Each side has a *status block* in the link's memory. There a worker thread publishes a record of
//! the job that it runs for the peer, from before the job starts until its reply is in the ring. The
//! record outlives the process, so after a crash the caller knows which jobs may have run.
//!
//! The record also lets a caller take a job back without the worker's help:
//!
//! | The worker | The caller |
//! |---|---|
//! | 1. publishes the record | 1. publishes a revocation in the control lane |
//! | 2. a fence | 2. a fence |
//! | 3. reads the control lane | 3. reads the records, and then the replies |
//!
//! The fences ensure that the worker sees the revocation, or the caller sees the record. So a
//! revoked job that has neither a record nor a reply will never start.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::Lane;
use super::cursor::{CURSORS, Cursor, CursorPosition};
use crate::Result;
use crate::doorbell::{Bells, PendingWakes, Sleepers};
use crate::ring::{LINE, Probe};
use crate::sync::{AtomicU64, Atomics, fence};
use crate::sys::MemoryFile;

/// The first slots are for the jobs on the threads' stacks.
pub const STACK_SLOTS: usize = 1024;
/// The most jobs that a process can be running. The other slots are for jobs that can be suspended.
pub const JOB_SLOTS: usize = STACK_SLOTS + 4096;

/// The length of a status block. It is an even number of lines, which CPUs fetch in pairs.
pub(super) const STATUS_WORDS: usize = CURSORS_AT + 2 * CURSORS;
/// The CPU that this side last waited on, plus one.
const CPU: usize = 0;
/// Set by a process that has dropped its end of a link to a bridge.
const HAS_LEFT: usize = 1;
/// A bridge raises it whenever a part of a large block has gone to the other host, or come from it.
const TRANSFERS: usize = 2;
/// The highest slot that was ever used. Reading further would fault in pages.
const REACH: usize = LINE;
/// The words of [`Files`](super::files::Files).
pub(super) const FILES: usize = LINE + 1;
/// Two words for each slot: the call with the flags below, and its start.
const RECORDS: usize = 2 * LINE;
pub(super) const CURSORS_AT: usize = RECORDS + 2 * JOB_SLOTS;

const KILL_ORDER: u64 = 1 << 63;
const PAUSED: u64 = 1 << 61;
const SUSPENDED: u64 = 1 << 60;
const FLAGS: u64 = KILL_ORDER | PAUSED | SUSPENDED;
/// Bit 0 of a record's start time. Only the worker writes that word, so a plain store sets it.
const CONFIRMED: u64 = 1;

/// The record of a job that has started, and whose reply is not in the ring.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RunningJob {
    /// The call. It is above zero, and bits 60, 61 and 63 are clear.
    pub call: u64,
    /// When it started, in nanoseconds of `CLOCK_MONOTONIC`, or zero if nobody asked.
    pub started: u64,
    /// Its thread is busy with something else, so it can neither time out nor get a kill order.
    pub is_paused: bool,
    /// It waits without a thread. Its time runs, but it cannot get a kill order.
    pub is_suspended: bool,
    /// The worker has found no revocation. Until then it may still give the job back.
    pub is_confirmed: bool,
}

impl RunningJob {
    /// The record of a job that has its thread.
    #[inline(always)]
    pub fn new(call: u64, started: u64) -> Self {
        Self { call, started, is_paused: false, is_suspended: false, is_confirmed: false }
    }

    /// The record as it lies in a status block.
    #[inline(always)]
    pub fn to_words(self) -> [u64; 2] {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        let flags = flag(self.is_paused, PAUSED) | flag(self.is_suspended, SUSPENDED);
        [self.call | flags, self.started & !CONFIRMED | flag(self.is_confirmed, CONFIRMED)]
    }

    /// The other way round.
    pub fn from_words([call, started]: [u64; 2]) -> Self {
        let (is_paused, is_suspended) = (call & PAUSED != 0, call & SUSPENDED != 0);
        let (started, is_confirmed) = (started & !CONFIRMED, started & CONFIRMED != 0);
        Self { call: call & !FLAGS, started, is_paused, is_suspended, is_confirmed }
    }
}

/// Dropping it tells a bridge that this end is gone, though its process is not.
pub(super) struct Leave(Atomics<AtomicU64>);

impl Drop for Leave {
    fn drop(&mut self) {
        let _window = self.0.write_window();
        self.0[HAS_LEFT].store(1, Relaxed);
    }
}

pub(super) const BELL_BYTES: usize = Bells::WORDS * 4;

/// How the other end of a link is woken.
pub(super) enum PeerBells {
    Process(Bells),
    /// An eventfd, because a bridge waits for sockets too.
    Bridge(OwnedFd),
}

impl PeerBells {
    pub fn open(file: OwnedFd) -> Result<Self> {
        if !crate::sys::is_memory_file(&file) {
            return Ok(Self::Bridge(file));
        }
        let words = Atomics::over(MemoryFile::adopt(file, BELL_BYTES)?.map_all()?);
        Ok(Self::Process(Bells::new(words)))
    }

    #[inline]
    pub fn ring_all(&self, wakes: PendingWakes) {
        match self {
            Self::Process(bells) => bells.ring_all(wakes),
            Self::Bridge(_) if wakes.is_empty() => {}
            Self::Bridge(eventfd) => drop(rustix::io::write(eventfd, &1_u64.to_ne_bytes())),
        }
    }
}

/// Polls a link's rings, marks their sleepers and rings the peer.
pub struct Port {
    pub(super) probes: [Probe; 2],
    pub(super) sleepers: [Sleepers; 2],
    /// Unset until the peer has accepted a [`LinkOffer`](super::LinkOffer).
    pub(super) peer_bells: OnceLock<PeerBells>,
    pub(super) status: Atomics<AtomicU64>,
    pub(super) peer_status: Atomics<AtomicU64>,
    pub(super) cursors: Atomics<AtomicU64>,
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

    /// Rings what [`Link::take_wakes`](super::Link::take_wakes) returned.
    #[inline]
    pub fn ring(&self, wakes: PendingWakes) {
        if let Some(bells) = self.peer_bells.get() {
            bells.ring_all(wakes);
        }
    }

    /// Completes a link that this end offered, and makes up for the rings that it had to skip.
    pub fn learn_bells(&self, file: OwnedFd) -> Result<()> {
        let bells = PeerBells::open(file)?;
        self.peer_bells.get_or_init(|| bells).ring_all(PendingWakes::ALL);
        Ok(())
    }

    /// Whether the peer has its end of the link.
    pub fn is_accepted(&self) -> bool {
        self.peer_bells.get().is_some()
    }

    /// Tells the peer which CPU this thread waits on, and says whether the peer last waited there.
    #[inline]
    pub fn shares_cpu(&self) -> bool {
        let cpu = crate::sys::current_cpu() as u64 + 1;
        if self.status[CPU].load(Relaxed) != cpu {
            let _window = self.status.write_window();
            self.status[CPU].store(cpu, Relaxed);
        }
        self.peer_status[CPU].load(Relaxed) == cpu
    }

    pub(super) fn leave(&self) -> Leave {
        Leave(self.status.clone())
    }

    pub(super) fn has_peer_left(&self) -> bool {
        self.peer_status[HAS_LEFT].load(Relaxed) != 0
    }

    pub(super) fn count_transfer(&self) {
        let _window = self.status.write_window();
        self.status[TRANSFERS].fetch_add(1, Relaxed);
    }

    /// A number that changes while the peer, a bridge, moves large blocks to or from its other host.
    pub fn transfers(&self) -> u64 {
        self.peer_status[TRANSFERS].load(Relaxed)
    }

    /// A cursor for items that this process sends ahead, if one is free.
    pub fn open_cursor(&self) -> Option<Cursor> {
        Cursor::open(&self.cursors)
    }

    /// [Advances](CursorPosition::advance) a cursor that the peer has opened.
    #[inline]
    pub fn advance_cursor(&self, position: &mut CursorPosition) -> Option<bool> {
        let _window = self.peer_status.write_window();
        position.advance(&self.peer_status[CURSORS_AT..][..CURSORS])
    }

    pub(super) fn replace_records(&self, jobs: impl Iterator<Item = RunningJob>) {
        let _window = self.status.write_window();
        used_records(&self.status).iter().step_by(2).for_each(|call| call.store(0, Relaxed));
        jobs.take(JOB_SLOTS).enumerate().for_each(|(slot, job)| self.record_start(slot, job));
    }

    /// Whether the peer has [ordered a kill](Self::order_kill) for a job of this process.
    pub fn has_kill_order(&self) -> bool {
        let mut calls = used_records(&self.status).iter().step_by(2);
        calls.any(|call| call.load(Relaxed) & KILL_ORDER != 0)
    }

    #[inline(always)]
    fn record(&self, slot: usize) -> &[AtomicU64; 2] {
        &self.status.as_chunks().0[RECORDS / 2 + slot]
    }

    fn own_job(&self, slot: usize) -> RunningJob {
        RunningJob::from_words(self.record(slot).each_ref().map(|word| word.load(Relaxed)))
    }

    /// Publishes the record of a job. Look for revocations after this, and before the job starts.
    #[inline]
    pub fn record_start(&self, slot: usize, job: RunningJob) {
        self.set_record(slot, job);
        // SeqCst: [revoke]
        fence(SeqCst);
    }

    /// Only writes the record, or with a call of zero removes it. That is enough for work that is
    /// never revoked and gets no kill order.
    #[inline(always)]
    pub fn set_record(&self, slot: usize, job: RunningJob) {
        let _window = self.status.write_window();
        let (record, [call, started]) = (self.record(slot), job.to_words());
        if slot > 0 && self.status[REACH].load(Relaxed) < slot as u64 {
            self.status[REACH].fetch_max(slot as u64, Relaxed);
        }
        // Release: [record] a reader who sees this time also sees that the old call has ended.
        record[1].store(started, Release);
        // Release: [record]
        record[0].store(call, Release);
    }

    /// Has the time of a confirmed job count from `now`.
    #[inline]
    pub fn record_restart(&self, slot: usize, now: u64) {
        let _window = self.status.write_window();
        // Release: [record] as it replaces the store of the time.
        self.record(slot)[1].store(now | CONFIRMED, Release);
    }

    /// [Confirms](RunningJob::is_confirmed) the job.
    #[inline(always)]
    pub fn record_confirmation(&self, slot: usize) {
        let _window = self.status.write_window();
        let started = &self.record(slot)[1];
        // Release: [record] as it replaces the store of the time.
        started.store(started.load(Relaxed) | CONFIRMED, Release);
    }

    /// [Pauses](RunningJob::is_paused) the job. It fails as [`Self::record_end`] does.
    #[must_use]
    pub fn record_pause(&self, slot: usize) -> bool {
        let _window = self.status.write_window();
        let pause = |call| (call & KILL_ORDER == 0).then_some(call | PAUSED);
        // Release: [record] as it may replace the store that published the record.
        self.record(slot)[0].fetch_update(Release, Relaxed, pause).is_ok()
    }

    /// Ends a pause of so many nanoseconds, which do not count toward the job's time.
    pub fn record_resume(&self, slot: usize, paused_for: u64) {
        let job = self.own_job(slot);
        let started = if job.started == 0 { 0 } else { job.started + paused_for };
        self.record_start(slot, RunningJob { started, is_paused: false, ..job });
    }

    /// Gives the job of slot `from` a [suspended](RunningJob::is_suspended) record in the higher slot
    /// `to`. Its old record must be [removed](Self::record_end) after that.
    pub fn copy_record(&self, from: usize, to: usize) {
        self.set_record(to, RunningJob { is_suspended: true, ..self.own_job(from) });
    }

    /// Says whether the job is suspended from now on. It fails as [`Self::record_end`] does.
    #[must_use]
    pub fn record_suspension(&self, slot: usize, is_suspended: bool) -> bool {
        let _window = self.status.write_window();
        let flag = if is_suspended { SUSPENDED } else { 0 };
        let change = |call| (call & KILL_ORDER == 0).then_some(call & !SUSPENDED | flag);
        // Release: [record] as it may replace the store that published the record.
        self.record(slot)[0].fetch_update(Release, Relaxed, change).is_ok()
    }

    /// Removes the record. False if the peer has [ordered a kill](Self::order_kill) for the job: the
    /// process is about to end, and the thread must not start another.
    #[inline]
    #[must_use]
    pub fn record_end(&self, slot: usize) -> bool {
        let _window = self.status.write_window();
        let clear = |call| (call & KILL_ORDER == 0).then_some(0);
        // Release: [record] a reader who sees it gone also sees the reply in the ring.
        self.record(slot)[0].fetch_update(Release, Relaxed, clear).is_ok()
    }

    /// The slots and calls that this process has records for.
    pub fn own_jobs(&self) -> impl Iterator<Item = (usize, u64)> {
        let words = used_records(&self.status).iter().step_by(2);
        let calls = words.map(|call| call.load(Relaxed) & !FLAGS);
        calls.enumerate().filter(|&(_, call)| call != 0)
    }

    /// What the peer is running for this process, or was when it died.
    pub fn peer_jobs(&self) -> impl Iterator<Item = RunningJob> {
        // SeqCst: [revoke]
        fence(SeqCst);
        // The reach is read each time: a job whose record has gone may have got a higher one.
        let record_of = |slot: usize| used_records(&self.peer_status).get(2 * slot..2 * slot + 2);
        (0..).map_while(record_of).filter_map(|record| {
            // Acquire: [record]
            let mut call = record[0].load(Acquire);
            // A record that changes is read again. To skip it would say that a job which has only
            // been paused or resumed has not started.
            while call != 0 {
                // Acquire: [record]
                let (started, again) = (record[1].load(Acquire), record[0].load(Acquire));
                if std::mem::replace(&mut call, again) == again {
                    return Some(RunningJob::from_words([call, started]));
                }
            }
            None
        })
    }

    /// If the peer is running `call`, makes sure that its thread starts nothing else, and returns
    /// true. Killing the peer then cannot hit that thread's next job.
    pub fn order_kill(&self, call: u64) -> bool {
        let _window = self.peer_status.write_window();
        let mut records = used_records(&self.peer_status).iter().step_by(2);
        // Acquire: [record]
        records.any(|it| it.compare_exchange(call, call | KILL_ORDER, Acquire, Acquire).is_ok())
    }
}

fn used_records(status: &[AtomicU64]) -> &[AtomicU64] {
    let slots = status[REACH].load(Relaxed).min(JOB_SLOTS as u64 - 1) as usize + 1;
    &status[RECORDS..RECORDS + 2 * slots]
}
