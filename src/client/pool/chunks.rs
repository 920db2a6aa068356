//! Changes a buffer in place, on all workers at once.
//!
//! Each thread of the pool gets a job, which claims runs of chunks through shared memory. Workers that
//! cannot write to the caller's memory are sent parts of the buffer instead.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::{BytesMut, Claimant, Claims};
use ringleader_shm::sys::closure_of;
use rkyv::with::Identity;

use super::handle::Pool;
use super::window::MapWindow;
use crate::base::{Error, ErrorKind, Result};
use crate::client::verbs::{Target, write};
use crate::codec;
use crate::codec::buffer::BufferMut;
use crate::codec::parameters::{Owned, Travels};
use crate::task::closure::{refuse_captures, task_of};
use crate::task::current::check_cancellation;
use crate::task::glue::{reply, with_arguments};
use crate::task::registry::{Instance, listed};
use crate::task::{Job, Task};

/// A job claims no further run after this time, so that its worker can serve others, be recycled or leave.
const TIME_SLICE: Duration = Duration::from_millis(10);
/// A part that is sent costs a job, so there are at most so many for each thread.
const MOST_PARTS: usize = 32;

/// The length of the next run, in whole chunks. It is half of one thread's share of what is `left`, so
/// runs get shorter toward the end, and all threads finish together.
fn run_len(left: usize, threads: usize, chunk_len: usize) -> usize {
    (left / threads.max(1) / 2).div_ceil(chunk_len).max(1).saturating_mul(chunk_len)
}

/// A part of the buffer, the length of a chunk, and the shared value.
type Parameters<T, S> = (Owned<BufferMut<T>, Identity>, (Owned<u64, Identity>, Owned<S, Identity>));

/// The job that changes one part.
struct PartClosure<T, S, F>(PhantomData<(T, S, F)>);

impl<T: Pod, S: Travels, F: Fn(&S, &mut [T]) + Send> Instance for PartClosure<T, S, F> {
    const TASK: &'static Task = &task_of::<Self, F>(|arguments, result| {
        // SAFETY: only `for_each_chunk` lists this function, and it has been given the closure.
        let closure = unsafe { closure_of::<F>() };
        let part = with_arguments::<Parameters<T, S>, _>(arguments, |(mut part, (len, shared))| {
            part.chunks_mut(len as usize).for_each(|chunk| closure(&shared, chunk));
            Ok(part)
        });
        reply::<BufferMut<T>, Identity>(part?, result)
    });
}

/// The job that claims runs for one time slice. Its result says whether any may be left.
struct ClaimingClosure<T, S, F>(PhantomData<(T, S, F)>);

impl<T: Pod, S: Travels, F: Fn(&S, &mut [T]) + Send> Instance for ClaimingClosure<T, S, F> {
    const TASK: &'static Task = &task_of::<Self, F>(|arguments, result| {
        // SAFETY: only `for_each_chunk` lists this function, and it has been given the closure.
        let closure = unsafe { closure_of::<F>() };
        let Some((mut claimant, threads, chunk_len)) = detach_claims(arguments)? else {
            return reply::<bool, Identity>(false, result);
        };
        let may_have_more = with_arguments::<Owned<S, Identity>, _>(arguments, |shared| {
            let run_len = |left| run_len(left, threads, chunk_len.saturating_mul(size_of::<T>()));
            let change = |run: &mut [u8]| {
                let chunks = bytemuck::cast_slice_mut(run).chunks_mut(chunk_len);
                chunks.for_each(|chunk| closure(&shared, chunk));
            };
            let began = Instant::now();
            while claimant.change_next(run_len, change) {
                check_cancellation()?;
                if began.elapsed() >= TIME_SLICE {
                    return Ok(true);
                }
            }
            Ok(false)
        });
        reply::<bool, Identity>(may_have_more?, result)
    });
}

/// Takes from a claiming job's arguments the buffer, the number of threads and the length of a chunk.
/// `None` if this process has been sent only a copy of the buffer.
fn detach_claims(arguments: &mut Payload) -> Result<Option<(Claimant, usize, usize)>> {
    arguments.check()?;
    let (Some(Attachment::Tag([threads, chunk_len, _])), Some(counts), Some(bytes)) =
        (arguments.pop(), arguments.pop(), arguments.pop())
    else {
        return Err(Error::invalid("the job lacks its buffer"));
    };
    Ok(Claimant::open([bytes, counts]).map(|it| (it, threads as usize, chunk_len as usize)))
}

impl Pool {
    /// Calls `closure(&shared, chunk)` on the workers for each run of `chunk_len` elements, of which the
    /// last may be shorter, and gives the buffer back. The rules of [`job`](crate::job) hold for the
    /// closure. On one host nothing is copied, and each worker claims more chunks as it gets through them.
    ///
    /// The first panic or crash is returned, and the buffer is lost with it.
    ///
    /// ```
    /// # fn main() -> ringleader::Result<()> {
    /// # ringleader::init();
    /// # let cluster = ringleader::Cluster::builder().workers(2).start()?;
    /// let image = ringleader::BufferMut::from_slice(&[1.0_f32; 4096])?;
    /// let image = cluster.pool().for_each_chunk(image, 256, 0.5_f32, |gain, chunk| {
    ///     chunk.iter_mut().for_each(|value| *value *= gain);
    /// })?;
    /// assert_eq!(image[4095], 0.5);
    /// # Ok(()) }
    /// ```
    ///
    /// # Panics
    ///
    /// If `chunk_len` is zero.
    #[track_caller]
    pub fn for_each_chunk<T, S, F>(
        &self,
        buffer: BufferMut<T>,
        chunk_len: usize,
        shared: S,
        closure: F,
    ) -> Result<BufferMut<T>>
    where
        T: Pod + Send,
        S: Travels + Sync,
        F: Fn(&S, &mut [T]) + Send,
    {
        const { refuse_captures::<F>() }
        assert!(chunk_len > 0, "a chunk must have at least one element");
        drop(closure);
        let chunks = buffer.len().div_ceil(chunk_len);
        let (mut bytes, mut finished) = (buffer.into_bytes(), 0);
        if let Some(pool) = self.fixed_if_sharing_memory() {
            let job = || {
                let (task, shared) = (listed::<ClaimingClosure<T, S, F>>(), &shared);
                Job::new(task, codec::decode_owned::<bool, Identity>, |payload| {
                    codec::encode::<Owned<S, Identity>>(shared, payload)
                })
            };
            let threads = pool.threads().min(chunks);
            (bytes, finished) = pool.run_claiming_jobs(bytes, (threads, chunk_len), job)?;
            if finished == bytes.len() {
                return Ok(BufferMut::new(bytes));
            }
        }
        let done = (finished > 0).then(|| Ok(BufferMut::new(bytes.split_to(finished))));
        let (rest, threads) = (BufferMut::<T>::new(bytes), self.threads());
        let shortest = rest.len().div_ceil(threads * MOST_PARTS).div_ceil(chunk_len) * chunk_len;
        let parts = rest.into_parts(|left| run_len(left, threads, chunk_len).max(shortest));
        let (task, shared, len) = (listed::<PartClosure<T, S, F>>(), &shared, chunk_len as u64);
        let job = |part| {
            Job::new(task, codec::decode_owned::<BufferMut<T>, Identity>, move |payload| {
                codec::encode::<Parameters<T, S>>((&part, (&len, shared)), payload)
            })
        };
        let parts = done.into_iter().chain(self.map(parts.into_iter().map(job)));
        BufferMut::join(parts.collect::<Result<Vec<_>>>()?)
    }

    /// Keeps a `job` that claims runs on each of `threads`. Returns the bytes, and how many are finished.
    fn run_claiming_jobs<'a>(
        &self,
        bytes: BytesMut,
        (threads, chunk_len): (usize, usize),
        job: impl Fn() -> Job<'a, bool>,
    ) -> Result<(BytesMut, usize)> {
        self.node().check_open()?;
        let claims = Claims::new(self.node().endpoint.heap(), bytes)?;
        let submit = |jobs: &mut MapWindow<bool>| {
            let mut job = job();
            jobs.push_with(job.task(), job.decoder(), |node, encoded| {
                write(node, &mut job, encoded)?;
                encoded.check_repeatable("it cannot be in the shared value")?;
                let tag = Attachment::Tag([threads as u64, chunk_len as u64, 0]);
                claims.attachments().chain([tag]).for_each(|it| encoded.payload.push(it));
                Ok(())
            });
        };
        let (mut jobs, mut closed) = (MapWindow::new(self, false), None);
        (0..threads).for_each(|_| submit(&mut jobs));
        while jobs.len() > 0 {
            match jobs.pop().map(|(_, outcome)| outcome) {
                // These workers have left, but the caller's pool may have others by now.
                Some(Err(error)) if error.kind() == ErrorKind::Closed => closed = Some(error),
                Some(Err(error)) => return Err(error),
                // A job that is still waiting for a busy worker is not needed.
                Some(Ok(_)) if claims.is_finished() => break,
                Some(Ok(true)) => submit(&mut jobs),
                Some(Ok(false)) => {}
                None => jobs.wait(),
            }
        }
        let unfinished = || Error::invalid("a worker has left a chunk unfinished");
        claims.close().ok_or_else(|| closed.unwrap_or_else(unfinished))
    }
}
