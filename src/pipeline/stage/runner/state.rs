//! What a stage's worker does with its state between two items: it saves it, restores it, and runs jobs on it.

use std::sync::atomic::Ordering::Relaxed;

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Frame, Payload};

use super::{REPLAY_BYTES, Runner, call, gather};
use crate::base::{Error, Result};
use crate::executor::{catch, find_task};
use crate::pipeline::stage::frames::{
    Activity, NOT_RESTORED, NOT_SAVED, command, mark, stage_header,
};
use crate::protocol::call::Stop;
use crate::protocol::failure;
use crate::task::results::Results;
use crate::task::state;

impl Runner<'_> {
    #[cold]
    pub(super) fn take_checkpoint(&mut self) -> Result<()> {
        let cannot = |error: Error| self.forwarder.blame(error.during(NOT_SAVED));
        self.job_record.start(Activity::Save, false, true);
        let values = catch(state::save);
        self.job_record.end();
        let values = values.map_err(cannot)?;
        for (at, (key, value)) in values.iter().enumerate() {
            let marks = if at + 1 == values.len() { mark::LAST } else { 0 };
            // The leader then lets go of a large one's predecessor, and of the items since.
            let is_large = self
                .replayable
                .as_ref()
                .is_some_and(|it| it.bytes + value.shared_len() > REPLAY_BYTES / 8);
            let marks = marks | if is_large { mark::ATTENTION } else { 0 };
            let header = stage_header(command::CHECKPOINT, marks, 0, *key);
            self.forwarder.write(&header, value, Urgency::Silent).map_err(cannot)?;
        }
        self.replayable.iter_mut().for_each(|it| (it.items, it.bytes) = (0, 0));
        Ok(())
    }

    #[cold]
    pub(super) fn obey(&mut self, Frame { header, payload }: Frame) -> Result<()> {
        match header.flags {
            command::APPLY => self.apply(Frame { header, payload }),
            command::BEGIN => {
                self.has_begun = true;
                self.node.local.state_epoch.store(self.forwarder.router.epoch, Relaxed);
                self.forwarder.tell(stage_header(command::BEGUN, mark::ATTENTION, 0, 0))
            }
            command::REPLAY if header.depth & mark::LAST == 0 => {
                self.replayed.extend((header.depth & mark::CALLED != 0).then_some(payload));
                Ok(())
            }
            _ => self.replay(Frame { header, payload }),
        }
    }

    /// Runs a job between two items, and sends the leader its result.
    fn apply(&mut self, Frame { header, mut payload }: Frame) -> Result<()> {
        let (mut reply, mut marks) = (Payload::default(), mark::ATTENTION);
        if let Some(replayable) = &mut self.replayable {
            replayable.items += 1;
        }
        self.job_record.start(
            Activity::Job(header.call as u32),
            header.depth & mark::TIMED != 0,
            true,
        );
        let outcome = find_task(header.task)
            .and_then(|task| self.job_record.run(task, || (task.run)(&mut payload, &mut reply)));
        self.job_record.pause();
        if self.job_record.is_out_of_time() {
            marks |= mark::FAILED | mark::UNREPEATABLE;
            self.replayable.iter_mut().for_each(|it| it.bytes = REPLAY_BYTES);
        }
        let send = |marks, payload: &Payload| {
            let applied = stage_header(command::APPLIED, marks, header.call, 0);
            self.forwarder.write(&applied, payload, Urgency::Urgent)
        };
        if let Err(error) = outcome.and_then(|()| send(marks, &reply)) {
            failure::send(&error, |payload| send(marks | mark::FAILED, &payload))?;
        }
        self.job_record.end();
        Ok(())
    }

    /// Takes one step toward the state that the worker before this one had.
    fn replay(&mut self, Frame { header, mut payload }: Frame) -> Result<()> {
        self.replay_steps = self.replay_steps.wrapping_add(1);
        match header.flags {
            command::REPLAY => self.item_record.start(
                Activity::Replay(self.replay_steps),
                self.timeout.is_some(),
                true,
            ),
            _ => self.item_record.start(Activity::Restore, false, true),
        }
        let outcome = match header.flags {
            command::RESTORE => catch(|| state::restore(header.task, &mut payload)),
            command::REAPPLY => find_task(header.task).and_then(|task| {
                self.item_record.run(task, || (task.run)(&mut payload, &mut Payload::default()))
            }),
            _ => {
                self.node.local.state_epoch.store(header.call as u32, Relaxed);
                let splits = self.results.splits;
                let mut results = Results { splits, discards: true, ..Results::default() };
                let mut members = std::mem::take(&mut self.replayed);
                self.item_record.run(self.task, || {
                    if self.gathers {
                        members.extend(
                            (header.depth & mark::CALLED != 0)
                                .then(|| std::mem::take(&mut payload)),
                        );
                        payload = gather(self.task, members)?;
                    }
                    call(self.task, &mut payload, true, &mut results)
                })
            }
        };
        self.item_record.pause();
        let timeout = self.timeout.filter(|_| self.item_record.is_out_of_time());
        self.item_record.end();
        // What failed the first time may fail again.
        let failure = outcome.err().filter(|_| header.depth & mark::FAILED == 0);
        match timeout.map(|it| Stop::Timeout(it).error()).or(failure) {
            Some(error) => Err(self.forwarder.blame(error.during(NOT_RESTORED))),
            None => Ok(()),
        }
    }
}
