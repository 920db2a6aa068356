//! The frames of pipelines, which wait here for the thread that handles them.
//!
//! A worker serves one pipeline for all its life, so these frames need no address.

use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use ringleader_shm::frame::{Frame, Header, Payload};
use ringleader_shm::link::Lane;

use super::state::{Connection, Locked, State};
use crate::protocol::call::CallEvent;
use crate::protocol::frames::ATTENTION;
use crate::protocol::kind;

/// So many frames get attention, whether or not one of them asks for it.
const MOST_UNATTENDED: usize = 1 << 14;

#[inline(always)]
pub(super) fn is_of_stream(header: &Header) -> bool {
    matches!(header.kind, kind::ENVELOPE | kind::JOURNAL | kind::STAGE)
}

impl Connection {
    /// Whether there seems to be something to [take](Locked::take_stream).
    #[inline]
    pub fn has_stream_frames(&self) -> bool {
        self.has_stream_frames.load(Relaxed)
    }
}

impl Locked<'_> {
    /// Keeps a frame, and the small ones of its kind right behind it. Returns whether that was all
    /// that the ring held.
    #[inline(never)]
    pub(super) fn on_stream_frame(&mut self, header: &Header, payload: &mut Payload) -> bool {
        let connection = self.connection;
        let State { stream, link, calls, link_waiters, .. } = &mut **self;
        if stream.is_closed || connection.local.has_left_stage.load(Relaxed) {
            payload.clear();
            return false;
        }
        let mut marks = header.depth;
        stream.frames.push(Frame { header: *header, payload: Payload::default() });
        stream.frames.last_mut().into_iter().for_each(|it| it.payload.take_from(payload));
        let is_wanted = |header: &Header| {
            marks |= if is_of_stream(header) { header.depth } else { 0 };
            is_of_stream(header)
        };
        let has_drained = link
            .as_mut()
            .is_some_and(|it| it.receive_lines(Lane::Control, is_wanted, &mut stream.frames));
        connection.has_stream_frames.store(true, Relaxed);
        if !link_waiters.is_empty() {
            calls.events.extend(link_waiters.drain().map(CallEvent::Wake));
        }
        if marks & ATTENTION != 0 || stream.frames.len() >= MOST_UNATTENDED {
            calls.events.extend(stream.attendant.clone().map(CallEvent::Wake));
        }
        has_drained
    }

    /// Moves the frames that have been read to the end of `into`.
    pub fn take_stream(&mut self, into: &mut Vec<Frame>) {
        match into.is_empty() {
            true => std::mem::swap(into, &mut self.stream.frames),
            false => into.append(&mut self.stream.frames),
        }
        self.connection.has_stream_frames.store(false, Relaxed);
    }

    /// Has `waker` woken by each frame that asks for attention.
    pub fn attend_stream(&mut self, waker: &Waker) {
        self.stream.attendant = Some(waker.clone());
    }

    /// Spares the first items the page faults of their rings, for the memory that those take.
    pub fn prefault_stream(&self) {
        self.link.iter().for_each(|link| link.prefault(Lane::Control));
    }

    /// Drops the frames that are here, and all that come later.
    pub fn close_stream(&mut self) {
        (self.stream.is_closed, self.stream.attendant) = (true, None);
        self.take_stream(&mut Vec::new());
    }

    /// Wakes a peer that was left asleep until more frames would have come.
    #[inline]
    pub fn end_stream_batch(&mut self) {
        self.end_batch();
        // This tells the peer where its sender runs, by which it decides how to wait.
        self.connection.shares_cpu();
    }
}
