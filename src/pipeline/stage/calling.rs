//! Calls tasks in a worker of a graph, each under a running-job record.

use std::sync::Arc;

use ringleader_shm::frame::{Attachment, Header, Payload};
use ringleader_shm::link::RunningJob;
use ringleader_shm::sys::monotonic_nanos;

use super::frames::Activity;
use crate::base::{Result, WorkerId, heap};
use crate::connection::Connection;
use crate::executor::catch;
use crate::protocol::flag;
use crate::runtime::Node;
use crate::task::Task;
use crate::task::current::CancelFlags;

/// One slot of the worker's status block.
pub(super) struct Record<'a> {
    node: &'a Node,
    leader: Arc<Connection>,
    slot: usize,
    cancel_flags: &'a CancelFlags,
    /// What it says now.
    header: Header,
}

impl<'a> Record<'a> {
    pub fn new(node: &'a Node, leader: &Arc<Connection>, slot: usize) -> Self {
        let cancel_flags = &node.local.cancel_flags;
        Self { node, leader: leader.clone(), slot, cancel_flags, header: Header::default() }
    }

    /// The leader may kill the worker for work that `has_timeout`, so only that needs the whole
    /// protocol. `is_sampled` has its start recorded, for the figures of a stage that is stuck.
    #[inline(always)]
    pub fn start(&mut self, activity: Activity, has_timeout: bool, is_sampled: bool) {
        self.header.call = activity.to_call().0;
        self.header.flags = if has_timeout { flag::TIMED } else { 0 };
        if has_timeout {
            return self.leader.record_start(self.slot, &self.header);
        }
        self.cancel_flags.set(self.slot, 0);
        self.set(self.header.call, if is_sampled { monotonic_nanos() } else { 0 }, false);
    }

    #[inline(always)]
    fn set(&self, call: u64, started: u64, is_paused: bool) {
        if let Some(port) = self.leader.port() {
            port.set_record(self.slot, RunningJob { is_paused, ..RunningJob::new(call, started) });
        }
    }

    /// Calls `task` through `call`, and catches its panic.
    #[inline(always)]
    pub fn run(&self, task: &'static Task, call: impl FnOnce() -> Result<()>) -> Result<()> {
        catch(
            #[inline(always)]
            || {
                let _measured = self
                    .node
                    .is_measuring()
                    .then(|| self.node.measure(task, WorkerId::LEADER, self.header.call));
                let _current = self.node.job_in(self.slot, task, &self.header).enter();
                call()
            },
        )
    }

    /// Whether the work has been told to stop because it is out of time.
    #[inline(always)]
    pub fn is_out_of_time(&self) -> bool {
        self.header.flags != 0 && self.cancel_flags.is_set(self.slot, self.header.call)
    }

    /// The task has returned, so the time from now on is not its own.
    #[inline(always)]
    pub fn pause(&self) {
        match self.header.flags {
            0 => self.set(self.header.call, 0, true),
            _ => self.leader.record_pause(self.slot),
        }
    }

    /// Its last journal entry is in the ring.
    #[inline(always)]
    pub fn end(&self) {
        self.set(0, 0, false);
    }
}

/// Replaces each `BufferMut` with a copy, so that the leader's stays as it was for a replay.
#[inline]
pub(super) fn copy_exclusive_buffers(payload: &mut Payload) -> Result<()> {
    for attachment in payload.parts().1.into_iter().flatten() {
        if let Attachment::Exclusive(bytes) = attachment {
            *bytes = heap::get()?.copy(bytes)?;
        }
    }
    Ok(())
}
