//! The thread that saves failed jobs. It is apart because a disk may block.

use std::sync::mpsc;

use ringleader_shm::sys::spawn_thread;

use super::state::Supervisor;
use crate::base::{Result, cannot};
use crate::protocol::saved_job::Contents;
use crate::runtime::FailedJob;

/// How many failed jobs may wait for it.
const MOST_WAITING: usize = 64;

impl Supervisor {
    /// The thread ends with the node.
    pub(super) fn start_saving(&self) -> Result<()> {
        let Some(folder) = self.plan.failed_jobs.clone() else { return Ok(()) };
        let ((sender, failed_jobs), me) = (mpsc::sync_channel(MOST_WAITING), self.me.clone());
        let init_jobs: Vec<_> = self.plan.init_jobs.iter().map(|it| it.share()).collect();
        let save = move |FailedJob { job, error, caller, .. }: &FailedJob| {
            let replays = me.upgrade().map(|it| it.state().replays.clone()).unwrap_or_default();
            let jobs = init_jobs.iter().chain(replays.values().map(|it| &**it)).chain([job]);
            let contents = Contents::new(error, &jobs.collect::<Vec<_>>());
            let saved = contents.and_then(|it| folder.add(job.task.short_name(), &it));
            caller.tell(saved.as_deref().map_err(String::as_str));
        };
        spawn_thread("rl-saving", move || failed_jobs.into_iter().for_each(|it| save(&it)))
            .map_err(|cause| cannot("start a thread", cause))?;
        self.node.saver.get_or_init(|| sender);
        Ok(())
    }
}
