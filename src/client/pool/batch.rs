//! Decides which jobs of a map travel together, and takes such a [batch](BatchArguments) apart again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::{Heap, Log};

use super::handle::Pool;
use crate::base::{Error, Result};
use crate::client::verbs::Target;
use crate::protocol::flag;
use crate::runtime::BatchArguments;
use crate::task::{Decode, EncodedJob, Job, Options, Task};

/// How long a batch should take a worker.
const BATCH_TIME: Duration = Duration::from_millis(1);
/// The rate of a map is measured over at least this time, or a quarter of it until there are batches.
const PERIOD: Duration = Duration::from_millis(1);
/// The fewest jobs that are worth a batch, and the most in one.
const SHORTEST: usize = 32;
const LONGEST: usize = 1024;
/// The most bytes in the results of jobs that are batched.
const LONGEST_RESULT: usize = 256;
/// So many jobs go singly for each that a batch has left undone, which bounds the waste.
const SINGLES_FOR_EACH_UNDONE: usize = 8;

/// What a map has learned of its jobs.
pub(super) struct Batching {
    pool: Pool,
    period_start: Instant,
    finished_in_period: usize,
    /// How many jobs a batch should have. It is zero while they are slow, or their results large.
    len: usize,
    result_size: usize,
    singles_due: usize,
}

impl Batching {
    pub fn new(pool: &Pool) -> Self {
        Self {
            pool: pool.clone(),
            period_start: Instant::now(),
            finished_in_period: 0,
            len: 0,
            result_size: 0,
            singles_due: 0,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// So many jobs have finished. If the last had a result, that was of this size.
    pub fn count(&mut self, finished: usize, result_size: Option<usize>) {
        self.finished_in_period += finished;
        self.result_size = result_size.unwrap_or(self.result_size);
        if self.finished_in_period < SHORTEST && self.len == 0 {
            return;
        }
        let now = Instant::now();
        let elapsed = now - self.period_start;
        if elapsed >= if self.len == 0 { PERIOD / 4 } else { PERIOD } {
            let per_thread = std::mem::take(&mut self.finished_in_period) / self.pool.threads();
            let len = (per_thread as f32 * BATCH_TIME.div_duration_f32(elapsed)) as usize;
            let is_worth_it = len >= SHORTEST && self.result_size <= LONGEST_RESULT;
            self.len = if is_worth_it && self.may_batch() { len.min(LONGEST) } else { 0 };
            self.period_start = now;
        }
    }

    /// A job that is saved when it fails needs a call of its own. A lone thread runs jobs in their order, which
    /// those that a batch leaves undone would break.
    fn may_batch(&self) -> bool {
        self.pool.threads() > 1
            && !self.pool.node().config.recycles
            && self.pool.shares_memory_with(&self.pool.members())
            && self.pool.route(0).flags & flag::SAVED == 0
    }

    pub fn count_undone(&mut self, jobs: usize) {
        self.singles_due = (self.singles_due + SINGLES_FOR_EACH_UNDONE * jobs).min(16 * LONGEST);
    }

    /// A batch with `job`, and room for some of the `left` that follow it, unless it should go alone. It
    /// gets no more than `most`.
    pub fn begin<T>(
        &mut self,
        job: &EncodedJob,
        decode: Decode<T>,
        left: usize,
        most: usize,
    ) -> Option<Batch<T>> {
        if self.singles_due > 0 {
            self.singles_due -= 1;
            return None;
        }
        // Toward the end they get shorter, so that all threads finish together.
        let room = self.len.min(most).min(left / (2 * self.pool.threads()));
        let is_fit = job.task.start.is_none() && are_simple(&job.options) && is_small(&job.payload);
        if room < SHORTEST || !is_fit {
            return None;
        }
        let mut batch = Batch {
            task: job.task,
            decode,
            timeout: job.options.timeout,
            arguments: BatchArguments::new(job.payload.body(), room, job.options.timeout),
            len: 0,
            room,
            log_size: room * Log::size_of_body(2 * self.result_size.min(LONGEST_RESULT)),
        };
        batch.try_add(&job.payload).then_some(batch)
    }
}

#[inline(always)]
fn are_simple(options: &Options) -> bool {
    options.retries == 0 && options.rare.is_none()
}

#[inline(always)]
fn is_small(arguments: &Payload) -> bool {
    arguments.is_plain() && arguments.body().len() <= BatchArguments::LONGEST
}

/// Neighbouring jobs that differ only in their arguments.
pub(super) struct Batch<T> {
    pub task: &'static Task,
    pub decode: Decode<T>,
    timeout: Option<Duration>,
    arguments: BatchArguments,
    len: usize,
    room: usize,
    log_size: usize,
}

impl<T> Batch<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    /// How many more jobs it should get.
    #[inline(always)]
    pub fn lacks(&self) -> usize {
        self.room - self.len
    }

    /// Whether a job differs from those in it only in its arguments.
    #[inline(always)]
    pub fn is_like(&self, job: &Job<'_, T>) -> bool {
        std::ptr::eq(job.task(), self.task)
            && std::ptr::fn_addr_eq(job.decoder(), self.decode)
            && job.options().timeout == self.timeout
            && are_simple(job.options())
    }

    #[inline(always)]
    pub fn try_add(&mut self, arguments: &Payload) -> bool {
        let fits = is_small(arguments);
        if fits {
            self.arguments.push(arguments.body());
            self.len += 1;
        }
        fits
    }

    /// The job that stands for them all, and the log of its results.
    pub fn encode(&self, heap: &Arc<Heap>) -> Result<(EncodedJob, Log)> {
        let (arguments, log) =
            (heap.copy(self.arguments.as_bytes())?, Log::new(heap, self.log_size)?);
        let mut job = self.blank_job();
        job.payload.push(Attachment::Shared(arguments.freeze()));
        job.payload.push(log.attachment());
        Ok((job, log))
    }

    /// Its jobs from the one at `first` on, each by itself.
    pub fn singles(&self, first: usize) -> impl Iterator<Item = EncodedJob> {
        let bodies = (first < self.len).then(|| self.arguments.bodies().skip(first));
        bodies.into_iter().flatten().map(|body| {
            let mut job = self.blank_job();
            job.payload.set_body(body);
            job
        })
    }

    pub fn blank_job(&self) -> EncodedJob {
        let mut job = EncodedJob::blank(self.task);
        job.options.timeout = self.timeout;
        job
    }
}

/// The results in the log of a batch.
pub(super) struct Logged<T> {
    pub task: &'static Task,
    pub decode: Decode<T>,
    pub log: Log,
    /// How many have not been read.
    pub left: usize,
}

impl<T> Logged<T> {
    /// `value` is only room to work in.
    #[inline(always)]
    pub fn next(&mut self, value: &mut Payload) -> Result<T> {
        self.left -= 1;
        if !self.log.read(value) {
            return Err(self.undecodable(None));
        }
        (self.decode)(value).map_err(|error| self.undecodable(Some(error)))
    }

    #[cold]
    fn undecodable(&self, cause: Option<Error>) -> Error {
        let cause = cause.unwrap_or_else(|| Error::invalid("its log is damaged, or the parent's"));
        cause.during("cannot decode its result").in_task(self.task.name())
    }
}
