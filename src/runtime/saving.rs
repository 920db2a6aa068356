//! Hands failed jobs to the saving thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::failed_job::{Caller, FailedJob, Unsaved};
use super::node::Node;
use crate::base::Error;
use crate::protocol::call::Call;
use crate::protocol::flag;
use crate::protocol::saved_job::Obstacle;
use crate::task::EncodedJob;

/// The longest that an error waits for its job to be saved.
const SAVING_TIME: Duration = Duration::from_secs(10);

/// Takes a failed call's arguments.
pub(super) fn take_unsaved(call: &mut Call) -> Result<Unsaved, Obstacle> {
    let reference = (call.route.flags & flag::KEPT != 0).then(|| call.job.payload.pop());
    let obstacle = if call.route.pool.is_some() { Obstacle::of(&call.job) } else { call.obstacle };
    let payload = std::mem::take(&mut call.job.payload);
    let job = EncodedJob { payload, ..EncodedJob::blank(call.job.task) };
    reference.flatten().into_iter().for_each(|it| call.job.payload.push(it));
    obstacle
        .map_or(Ok(Unsaved { init_jobs: Arc::default(), jobs: Box::new(|| Ok(vec![job])) }), Err)
}

impl Node {
    pub fn saves_failed_jobs(&self) -> bool {
        self.saver.get().is_some()
    }

    /// Gives `tell` the error once it names the file, or says why there is none. That may be at once.
    #[cold]
    pub fn save(
        &self,
        unsaved: Result<Unsaved, Obstacle>,
        error: Error,
        tell: impl FnOnce(Error) + Send + 'static,
    ) {
        let node = self.to_arc();
        node.unsaved_jobs.fetch_add(1, Relaxed);
        let caller = Caller::new(error.clone(), move |error| {
            tell(error);
            node.unsaved_jobs.fetch_sub(1, Relaxed);
        });
        let unsaved = match unsaved {
            Ok(unsaved) => unsaved,
            Err(why) => return caller.tell(Err(&format!("it {why}"))),
        };
        let (late, why) = (caller.clone(), format!("that takes more than {SAVING_TIME:?}"));
        let timer = self.schedule(Instant::now() + SAVING_TIME, move |_| late.tell(Err(&why)));
        let failed = FailedJob { unsaved, error, caller: caller.clone(), timer };
        if self.saver.get().is_none_or(|saver| saver.try_send(failed).is_err()) {
            caller.tell(Err("too many others wait for that"));
        }
    }
}
