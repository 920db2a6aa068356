//! Decides when a worker has done, or grown, enough.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Result;
use crate::node::cannot;

#[derive(Default)]
pub(crate) struct Retirement {
    max_jobs: Option<u64>,
    jobs_done: AtomicU64,
    /// The limit, and `/proc/self/statm`.
    max_resident: Option<(u64, File)>,
}

impl Retirement {
    pub fn new(max_jobs: Option<u64>, max_resident: Option<u64>) -> Result<Self> {
        let open = |limit| File::open("/proc/self/statm").map(|file| (limit, file));
        let max_resident = max_resident.map(open).transpose();
        let max_resident = max_resident.map_err(|cause| cannot("read its resident size", cause))?;
        Ok(Self { max_jobs, jobs_done: AtomicU64::new(0), max_resident })
    }

    #[inline]
    pub fn is_due_after_job(&self) -> bool {
        self.max_jobs.is_some_and(|max| self.jobs_done.fetch_add(1, Relaxed) + 1 >= max)
            || self.max_resident.as_ref().is_some_and(|(max, statm)| resident(statm) > Some(*max))
    }
}

/// The resident bytes that are neither files nor shared memory: those that a leak adds to.
pub(crate) fn resident(statm: &File) -> Option<u64> {
    let mut text = [0; 128];
    let len = statm.read_at(&mut text, 0).ok()?;
    let mut pages =
        std::str::from_utf8(&text[..len]).ok()?.split(' ').map(|it| it.parse::<u64>().ok());
    let (resident, shared) = (pages.nth(1)??, pages.next()??);
    Some(resident.saturating_sub(shared) * rustix::param::page_size() as u64)
}
