//! Tells the user of a task's wait that cannot end, or may not.

use std::sync::Once;

use ringleader_shm::frame::{Attachment, Frame};
use ringleader_shm::heap::Token;

use super::{Beneath, OVERDUE, STACK, SUSPICIOUS, TaskWait};
use crate::base::{Error, Result};
use crate::executor::find_task;
use crate::protocol::admission::Awaited;
use crate::protocol::{Label, flag};

impl<T> TaskWait<'_, T> {
    #[cold]
    pub(super) fn warn_of_admission(&self) {
        static WARNING: Once = Once::new();
        let (waiting, other) = (self.job.task.name(), name_of(&self.frame));
        WARNING.call_once(|| {
            self.node.warn(Error::invalid(format!(
                "`{other}` has waited {OVERDUE:?} for `{waiting}`, which is waiting too, and now runs above it \
                 on the same thread; if it needs a lock that `{waiting}` holds, neither will end"
            )));
        });
    }

    /// Fails if it waits for a reference that a job beneath it is to set.
    pub(super) fn check_promises(&self) -> Result<()> {
        match self.admission.awaited {
            Awaited::References { ref results, is_open: false }
                if results.iter().all(|it| self.admission.promises.contains(&it.0)) =>
            {
                Err(deadlock(
                    "it waits for a reference whose own job is running on the same thread",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Fails if the wait can never end, and warns if it seems so.
    #[cold]
    pub(super) fn diagnose(&self) -> Result<()> {
        let found = match &self.admission.awaited {
            Awaited::Channel { end, .. } => self.find_other_end(end),
            _ => self.find_needed_job(),
        };
        match found {
            Some((why, true)) => return Err(deadlock(&why)),
            Some((why, false)) => {
                let why = format!("possible deadlock, after a wait of {SUSPICIOUS:?}: {why}");
                self.node.warn(Error::invalid(why).on_worker(self.node.id));
            }
            None => {}
        }
        Ok(())
    }

    /// Looks for a job that has the other end of the channel, and cannot run while this task waits.
    /// Also tells whether that is the only handle on that end.
    fn find_other_end(&self, end: &Token) -> Option<(String, bool)> {
        let (ours, waiting) = (Label::parse(end.label()).ok()?, self.job.task.name());
        let is_other_end = |token: &Token| {
            Label::parse(token.label())
                .is_ok_and(|it| it.object == ours.object && it.role != ours.role)
        };
        // The owner has a count of its own. Those on other hosts cannot be seen from here.
        let is_only = |token: &Token| {
            ours.owner.host == self.node.identity.info.host && token.count_references() == Some(2)
        };
        let beneath = STACK.with_borrow(|stack| {
            let partner = stack.iter().find_map(|it| match &it.awaited {
                Awaited::Channel { end, is_only_handle } if is_other_end(end) => Some((it, *is_only_handle && is_only(end))),
                _ => None,
            });
            let stage = |it: &&Beneath| it.job.flags & flag::STAGE != 0;
            let (other, is_certain) = partner.or(stack.last().filter(|it| !stage(it)).map(|it| (it, false)))?;
            let (other, verb) = (other.job.task.name(), if partner.is_some() { "has" } else { "may have" });
            Some((format!("`{waiting}` waits for a channel, and `{other}`, beneath it on the same thread, {verb} the other end"), is_certain))
        });
        beneath.or_else(|| {
            self.find_queued(|job| {
                let token = job.payload.attachments().iter().find_map(|it| match it {
                    Attachment::Token(token) if is_other_end(token) => Some(token),
                    _ => None,
                })?;
                let why = format!("`{waiting}` waits for a channel, and `{}`, queued behind it, has the other end", name_of(job));
                Some((why, self.node.config.threads == 1 && job.header.flags & flag::MOVABLE == 0 && is_only(token)))
            })
        })
    }

    /// Looks for a job that others wait for, and that is held back because it needs this task's result.
    fn find_needed_job(&self) -> Option<(String, bool)> {
        self.find_queued(|job| {
            let reference = Label::at_end_of(&job.payload).filter(|_| job.header.flags & flag::KEPT != 0)?;
            self.admission.needed_references().any(|it| it == reference.object).then(|| {
                let (waiting, other) = (self.job.task.name(), name_of(job));
                (format!("`{waiting}` waits for a reference that depends on `{other}`, which is queued behind it"), false)
            })
        })
    }

    fn find_queued<R>(&self, look: impl Fn(&Frame) -> Option<R>) -> Option<R> {
        self.source.callers.iter().find_map(|caller| caller.lock().queued_jobs().find_map(&look))
    }
}

fn name_of(job: &Frame) -> &'static str {
    find_task(job.header.task).map_or("an unknown task", |task| task.name())
}

fn deadlock(why: &str) -> Error {
    Error::invalid(format!("deadlock: {why}"))
}
