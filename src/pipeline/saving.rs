//! Saves the items that stages have failed on. An item's error goes on only when it can name the file.

use std::sync::{Arc, Mutex};
use std::task::Waker;

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;

use super::journal::Journal;
use super::recovery::OpenCall;
use super::stage::envelope::Content;
use super::stage::frames::EnvelopeId;
use crate::base::{Error, WorkerId};
use crate::executor::catch;
use crate::protocol::saved_job::Obstacle;
use crate::runtime::{Node, Unsaved};
use crate::task::EncodedJob;

/// One call of a stage's task.
pub(super) struct FailedItem {
    pub instance: usize,
    pub first: EnvelopeId,
    /// The worker that waits to send the error on. `None` if it has died of the item.
    pub survivor: Option<WorkerId>,
    pub error: Error,
}

impl Journal {
    /// The jobs that repeat a call whose envelopes are unfinished.
    pub fn unsaved(&mut self, item: &FailedItem, call: &OpenCall) -> Result<Unsaved, Obstacle> {
        let mut values = Vec::new();
        for id in call.members(item.first) {
            let envelope = self.unfinished(item.instance, id);
            if let Some(value) = envelope.filter(|it| it.content == Content::Value) {
                Obstacle::in_payload(&value.payload).map_or(Ok(()), Err)?;
                values.push(value.payload.share());
            }
        }
        let stage = self.layout.stage_of(item.instance).ok_or(Obstacle::Part)?;
        let (task, gathers) = (stage.task, stage.mode.joins() || stage.batching.is_some());
        let applied = self.recoveries[item.instance].applied.clone();
        // Gathering runs the user's code, so it is left to the saving thread.
        let jobs = move || {
            let payload: Payload = match task.gather.filter(|_| gathers) {
                Some(gather) => catch(|| gather(values)).map_err(|it| it.to_string())?,
                None => values.pop().ok_or("its item is gone")?,
            };
            let failed = EncodedJob { payload, ..EncodedJob::blank(task) };
            Ok(applied.iter().map(|it| it.share()).chain([failed]).collect())
        };
        Ok(Unsaved { init_jobs: stage.init_jobs.clone(), jobs: Box::new(jobs) })
    }
}

/// The items of one graph that are with the saving thread.
#[derive(Default)]
pub(super) struct Saving {
    /// The instance of each.
    awaited: Vec<usize>,
    done: Arc<Mutex<Vec<FailedItem>>>,
}

impl Saving {
    /// `waker` is woken when it is [done](Self::take_done), whether or not there is a file.
    pub fn start(
        &mut self,
        node: &Node,
        item: FailedItem,
        unsaved: Result<Unsaved, Obstacle>,
        waker: &Waker,
    ) {
        self.awaited.push(item.instance);
        let (done, waker) = (self.done.clone(), waker.clone());
        node.save(unsaved, item.error.clone(), move |error| {
            lock(&done).push(FailedItem { error, ..item });
            waker.wake();
        });
    }

    pub fn is_awaited_by(&self, instance: usize) -> bool {
        self.awaited.contains(&instance)
    }

    #[inline]
    pub fn take_done(&mut self) -> Option<FailedItem> {
        self.awaited.first()?;
        let item = lock(&self.done).pop()?;
        let at = self.awaited.iter().position(|&it| it == item.instance)?;
        self.awaited.swap_remove(at);
        Some(item)
    }
}
