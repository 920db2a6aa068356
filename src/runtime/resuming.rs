//! Polls the futures that have been woken, and drops the actors that have been released.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::link::Lane;

use super::futures::DetachedJob;
use super::node::{Node, serve_caller};
use crate::base::Result;
use crate::connection::Wakeup;
use crate::executor::catch;
use crate::protocol::call::Stop;
use crate::protocol::{flag, kind};
use crate::task::current::CurrentJob;
use crate::task::glue::exit_if_forked;

thread_local! {
    /// Counts the wakeups that have found no future. One may have been for a future that was being
    /// polled, and was waiting in that poll.
    static MISSES: Cell<u64> = const { Cell::new(0) };
}

/// Where on its thread's stack a future is polled.
#[derive(Clone, Copy, Default)]
pub(super) struct Level {
    pub slot: usize,
    /// The least depth that a job has there.
    pub depth: u8,
}

impl Node {
    /// For the first executor thread, between two jobs.
    pub fn resume_futures(&self) {
        self.resume_futures_at(Level::default(), |_, poll| poll());
    }

    /// `around` gets each future's depth, and what polls it.
    pub(super) fn resume_futures_at(
        &self,
        level: Level,
        mut around: impl FnMut(u8, &mut dyn FnMut()),
    ) {
        for wakeup in self.local.wakeups.take_round() {
            match wakeup {
                Wakeup::Released(key) => self.release_actor(key, level.depth),
                Wakeup::Job(slot) => match self.take_future(slot) {
                    Some(job) => {
                        let (depth, mut job) = (job.header.depth, Some(job));
                        around(depth, &mut || {
                            job.take().into_iter().for_each(|it| self.resume(it, level))
                        });
                    }
                    None => MISSES.set(MISSES.get() + 1),
                },
            }
        }
    }

    fn resume(&self, mut job: DetachedJob, level: Level) {
        let (caller, slot, misses) = (job.caller.clone(), job.waker.slot, MISSES.get());
        let outer = serve_caller(Some(caller.clone()));
        let header = Header { depth: job.header.depth.max(level.depth), ..job.header };
        let current =
            CurrentJob { first_slot: level.slot as u16, ..self.job_in(slot, job.task, &header) };
        let (caller, _current) = (&caller.connection, current.enter());
        job.waker.reset();
        caller.record_suspension(slot, false);
        match self.poll(&mut job, &current) {
            Poll::Pending => {
                caller.record_suspension(slot, true);
                let is_news = !std::mem::replace(&mut job.has_been_polled, true);
                if is_news && header.flags & flag::MOVABLE != 0 {
                    let header =
                        Header { kind: kind::SUSPENDED, call: header.call, ..Header::default() };
                    caller.lock().signal(Lane::Control, header, Urgency::Prompt);
                }
                if MISSES.get() != misses {
                    job.waker.reset();
                    job.waker.wake_by_ref();
                }
                self.put_future(job);
            }
            Poll::Ready(outcome) => {
                let dropped = catch(|| {
                    drop(job.future);
                    Ok(())
                });
                drop(job.measured);
                let mut outcome = outcome.and_then(|value| dropped.map(|()| value));
                if header.flags & flag::UNWANTED != 0 {
                    outcome.iter_mut().for_each(Payload::clear);
                }
                caller.answer_now(slot, &header, outcome.as_mut().map_err(|it| it.clone()));
                self.local.wakeups.remove_job(slot);
            }
        }
        serve_caller(outer);
    }

    fn poll(&self, job: &mut DetachedJob, current: &CurrentJob) -> Poll<Result<Payload>> {
        if self.local.cancel_flags.is_cancelled(current) {
            return Poll::Ready(Err(Stop::Cancel.error()));
        }
        let waker = Waker::from(Arc::clone(&job.waker));
        let poll = || job.future.as_mut().poll(&mut Context::from_waker(&waker));
        catch(|| Ok(exit_if_forked(poll, |it| matches!(it, Poll::Ready(Err(_))))))
            .unwrap_or_else(|panic| Poll::Ready(Err(panic)))
    }
}
