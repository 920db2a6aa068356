//! Decides when a worker has done, or grown, enough.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use ringleader_shm::frame::Payload;
use ringleader_shm::heap::Heap;
use ringleader_shm::sys::descriptor_limit;

use crate::base::{Result, cannot};

/// The default is for a leader, which never retires.
#[derive(Default)]
pub(crate) struct Retirement {
    is_replaceable: bool,
    max_jobs: Option<u64>,
    jobs_done: AtomicU64,
    has_worked: AtomicBool,
    /// It has worked and has no limits, so only a shortage of descriptors matters.
    is_only_watching: AtomicBool,
    /// The limit, and `/proc/self/statm`.
    max_resident: Option<(u64, File)>,
}

impl Retirement {
    pub fn new(max_jobs: Option<u64>, max_resident: Option<u64>) -> Result<Self> {
        let open = |limit| File::open("/proc/self/statm").map(|file| (limit, file));
        let max_resident = max_resident.map(open).transpose();
        let max_resident = max_resident.map_err(|cause| cannot("read its resident size", cause))?;
        Ok(Self { is_replaceable: true, max_jobs, max_resident, ..Self::default() })
    }

    fn has_limit(&self) -> bool {
        self.max_jobs.is_some() || self.max_resident.is_some()
    }

    #[inline(always)]
    pub fn is_due_after_job(&self, heap: &Heap) -> bool {
        (!self.is_only_watching.load(Relaxed) || heap.lacks_descriptors()) && self.count_job(heap)
    }

    #[inline(never)]
    fn count_job(&self, heap: &Heap) -> bool {
        let is_due = heap.take_descriptor_shortage() && self.has_leaked_descriptors(heap);
        if !self.has_worked.swap(true, Relaxed) {
            self.is_only_watching.store(!self.has_limit(), Relaxed);
        }
        is_due
            || self.max_jobs.is_some_and(|max| self.jobs_done.fetch_add(1, Relaxed) + 1 >= max)
            || self.max_resident.as_ref().is_some_and(|(max, statm)| resident(statm) > Some(*max))
    }

    /// Whether `arguments` were lost for want of a descriptor, which a new worker would have.
    #[inline]
    pub(crate) fn is_due_before_job(&self, heap: &Heap, arguments: &Payload) -> bool {
        matches!(arguments.check(), Err(ringleader_shm::Error::NoDescriptors(_)))
            && self.has_leaked_descriptors(heap)
    }

    /// A replacement would not help a worker that has run nothing, or whose limit is simply too low
    /// for the segments that it is sent. Their jobs fail instead of moving on for ever.
    #[cold]
    fn has_leaked_descriptors(&self, heap: &Heap) -> bool {
        let segments = heap.imported_segments() as u64;
        self.is_replaceable && self.has_worked.load(Relaxed) && 2 * segments < descriptor_limit()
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
