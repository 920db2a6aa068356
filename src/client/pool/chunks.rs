//! Changes a buffer in place, on all workers at once.

use std::marker::PhantomData;

use bytemuck::Pod;
use ringleader_shm::sys::closure_of;
use rkyv::with::Identity;

use super::handle::Pool;
use crate::base::Result;
use crate::client::verbs::Target;
use crate::codec;
use crate::codec::buffer::BufferMut;
use crate::codec::parameters::{Owned, Travels};
use crate::task::closure::{refuse_captures, task_of};
use crate::task::glue::{reply, with_arguments};
use crate::task::registry::{Instance, listed};
use crate::task::{Job, Task};

/// Parts get shorter toward the end, so that all threads finish together. Each has this share of what is
/// left for one thread, but no less than the second share of all that is for it.
const SHARE_OF_REST: usize = 2;
const LEAST_SHARE: usize = 32;

/// A run of chunks, their length, and the shared value.
type Parameters<T, S> = (Owned<BufferMut<T>, Identity>, (Owned<u64, Identity>, Owned<S, Identity>));

struct ChunkClosure<T, S, F>(PhantomData<(T, S, F)>);

impl<T: Pod, S: Travels, F: Fn(&S, &mut [T]) + Send> Instance for ChunkClosure<T, S, F> {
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

impl Pool {
    /// Calls `closure(&shared, chunk)` on the workers for each run of `chunk_len` elements, of which the
    /// last may be shorter, and gives the buffer back. The rules of [`job`](crate::job) hold for the
    /// closure. On one host nothing is copied.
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
        _closure: F,
    ) -> Result<BufferMut<T>>
    where
        T: Pod + Send,
        S: Travels + Sync,
        F: Fn(&S, &mut [T]) + Send,
    {
        const { refuse_captures::<F>() }
        assert!(chunk_len > 0, "a chunk must have at least one element");
        let (task, shared, len) = (listed::<ChunkClosure<T, S, F>>(), &shared, chunk_len as u64);
        let threads = self.members().workers.len().max(1) * self.node().config.threads;
        let least = buffer.len().div_ceil(threads * LEAST_SHARE);
        let part_len = |rest: usize| {
            let chunks = (rest / (threads * SHARE_OF_REST)).max(least).div_ceil(chunk_len);
            chunks.max(1).saturating_mul(chunk_len)
        };
        let job = |part| {
            Job::new(task, codec::decode_owned::<BufferMut<T>, Identity>, move |payload| {
                codec::encode::<Parameters<T, S>>((&part, (&len, shared)), payload)
            })
        };
        let parts = buffer.into_parts(part_len);
        BufferMut::join(self.map(parts.into_iter().map(job)).collect::<Result<Vec<_>>>()?)
    }
}
