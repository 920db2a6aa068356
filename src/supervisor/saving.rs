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
        let save = move |FailedJob { unsaved, error, caller, timer }| {
            let replays = me.upgrade().map(|it| it.state().replays.clone()).unwrap_or_default();
            let first = init_jobs.iter().chain(unsaved.init_jobs.iter());
            let saved = (unsaved.jobs)().and_then(|later| {
                let jobs: Vec<_> =
                    first.chain(replays.values().map(|it| &**it)).chain(&later).collect();
                let name = jobs.last().map_or("", |it| it.task.short_name());
                folder.add(name, &Contents::new(&error, &jobs)?)
            });
            caller.tell(saved.as_deref().map_err(String::as_str));
            drop(timer);
        };
        spawn_thread("rl-saving", move || failed_jobs.into_iter().for_each(save))
            .map_err(|cause| cannot("start a thread", cause))?;
        self.node.saver.get_or_init(|| sender);
        Ok(())
    }
}
