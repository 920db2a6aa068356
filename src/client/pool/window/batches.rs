//! How a map fills a batch, sends it, and gives its jobs slots of their own when it ends.

use std::time::{Duration, Instant};

use ringleader_shm::frame::Payload;

use super::{MapWindow, READ_AHEAD, Slot, State};
use crate::base::Result;
use crate::client::pool::batch::Logged;
use crate::client::verbs::write;
use crate::task::{EncodedJob, Job};

/// A batch that was sent so long ago is taken apart, whatever else finishes.
const OVERDUE: Duration = Duration::from_millis(50);

impl<T> MapWindow<T> {
    /// Like [`Self::push`], but it may be held until [`Self::flush`], to go in a batch. `left` says how many
    /// jobs are sure to follow.
    #[inline(always)]
    pub fn push_or_hold(&mut self, job: Result<&mut Job<'_, T>>, left: impl FnOnce() -> usize) {
        let (job, batch) = match (job, &mut self.unsent) {
            (Ok(job), Some(batch)) if batch.is_like(job) => (job, batch),
            (job, _) => return self.push_or_begin(job, left),
        };
        let mut arguments = Payload::default();
        let written = job.write_arguments(&mut arguments);
        if written.is_err() || !batch.try_add(&arguments) {
            self.send_apart(written.map(|()| &mut arguments));
        } else if batch.lacks() == 0 {
            self.send_batch();
        }
    }

    #[inline(always)]
    fn push_or_begin(&mut self, job: Result<&mut Job<'_, T>>, left: impl FnOnce() -> usize) {
        self.flush();
        let job = match job {
            Ok(job) if self.batching.len() > 0 && self.limit.is_none() => job,
            job => return self.push(job),
        };
        let decode = job.decoder();
        let mut encoded = EncodedJob::blank(job.task());
        let written = write(&self.node, job, &mut encoded);
        if written.is_ok() {
            let most = (READ_AHEAD * self.calls.workers()).saturating_sub(self.len());
            self.unsent = self.batching.begin(&encoded, decode, left(), most);
        }
        if self.unsent.is_none() {
            self.send(written.map(|()| &mut encoded), decode);
        }
    }

    /// Sends the batch, and then a job like those in it whose arguments do not fit there.
    #[cold]
    fn send_apart(&mut self, arguments: Result<&mut Payload>) {
        let Some(batch) = &self.unsent else { return };
        let (mut job, decode) = (batch.blank_job(), batch.decode);
        let written = arguments.map(|it| job.payload.take_from(it));
        self.send_batch();
        self.send(written.map(|()| &mut job), decode);
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        if self.unsent.is_some() {
            self.send_batch();
        }
    }

    #[inline(never)]
    fn send_batch(&mut self) {
        let Some(batch) = self.unsent.take() else { return };
        self.batching.count_undone(batch.lacks());
        let slot = self.slots.vacant_key();
        let sent = batch
            .encode(self.node.endpoint.heap())
            .and_then(|(mut job, log)| self.calls.submit(&mut job, slot, true).map(|()| log));
        let Ok(log) = sent else {
            self.batching.count_undone(batch.len());
            return batch.singles(0).for_each(|mut job| self.send(Ok(&mut job), batch.decode));
        };
        self.add(Ok(State::Running(batch.task, batch.decode)));
        self.slots[slot].is_batch = true;
        self.read += batch.len() - 1;
        self.batches.insert(slot, (batch, log, Instant::now()));
    }

    /// If `slot` has a batch, leaves it only the job that the call's outcome belongs to. The results
    /// before that get a slot, and each job after it is deferred. Returns how many results those are.
    pub(super) fn split(&mut self, slot: usize) -> usize {
        let Some((batch, log, _)) = self.batches.remove(&slot) else { return 0 };
        let (logged, first) = ((log.close() as usize).min(batch.len() - 1), self.slots[slot].index);
        let (task, decode, mut slots) = (batch.task, batch.decode, Vec::new());
        if logged > 0 {
            self.held_bytes += log.size();
            let results = State::Logged(Box::new(Logged { task, decode, log, left: logged }));
            slots.push(self.slots.insert(Slot::new(first, results)));
        }
        self.slots[slot].index += logged;
        if !self.is_ordered {
            self.order.extend(&slots);
        }
        slots.push(slot);
        for (job, index) in batch.singles(logged + 1).zip(first + logged + 1..) {
            let single = self.slots.insert(Slot::new(index, State::Running(task, decode)));
            self.deferred.insert(index, (single, Box::new(job)));
            slots.push(single);
        }
        self.batching.count_undone(batch.len() - logged - 1);
        if self.is_ordered
            && let Some(at) = self.order.iter().position(|&it| it == slot)
        {
            let mut later = self.order.split_off(at + 1);
            self.order.pop_back();
            self.order.extend(slots);
            self.order.append(&mut later);
        }
        logged
    }

    /// Makes sure that no job is held up by a slow one in its batch.
    pub fn split_all(&mut self) {
        self.flush();
        while let Some((&slot, _)) = self.batches.first_key_value() {
            self.split(slot);
        }
    }

    pub(super) fn split_overdue(&mut self) {
        let now = Instant::now();
        while let Some((&slot, _)) = self.batches.iter().find(|(_, it)| now - it.2 >= OVERDUE) {
            self.split(slot);
        }
    }
}
