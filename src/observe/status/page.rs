//! The page in `/dev/shm` through which a named cluster shows itself to its own user.
//!
//! It is four words and a status: a mark with the version, the status's length, the time, and a
//! hash of all that follows the mark. The writer waits for nobody. A reader copies the page, and
//! copies it again if the hash shows that it was being written.

use std::time::Duration;

use ringleader_shm::sys::{Page, monotonic_nanos};

use crate::base::figures::ClusterStatus;
use crate::base::{Result, hash, log};

const MARK: [u8; 8] = *b"ringldr2";
const HEAD: usize = 32;
/// Writing takes microseconds, so only a leader that is stopped halfway uses these up.
const READS: u32 = 100;

fn encode(status: &ClusterStatus) -> Vec<u8> {
    let body = postcard::to_stdvec(status).unwrap_or_default();
    let words = [body.len() as u64, monotonic_nanos()].map(u64::to_le_bytes).concat();
    [&MARK[..], &words, &hash::extend(hash::of(&words), &body).to_le_bytes(), &body].concat()
}

pub(crate) fn decode(page: &[u8]) -> Option<ClusterStatus> {
    let (head, rest) = page.split_first_chunk::<HEAD>().filter(|it| it.0.starts_with(&MARK))?;
    let word = |at: usize| u64::from_le_bytes(head.as_chunks().0[at]);
    let body = rest
        .get(..word(1) as usize)
        .filter(|body| hash::extend(hash::of(&head[8..24]), body) == word(3))?;
    let age = Duration::from_nanos(monotonic_nanos().saturating_sub(word(2)));
    Some(ClusterStatus { age, ..postcard::from_bytes(body).ok()? })
}

/// The first failure turns it off.
#[derive(Default)]
pub(super) struct Writer {
    page: Option<Page>,
    is_off: bool,
}

impl Writer {
    pub fn publish(&mut self, status: &ClusterStatus) {
        let mut write = || match &mut self.page {
            _ if self.is_off => Ok(()),
            Some(page) => page.write(&encode(status)),
            None => self.page.insert(Page::create()?).write(&encode(status)),
        };
        if let Err(cause) = write() {
            *self = Self { page: None, is_off: true };
            let name = status.name.as_deref().unwrap_or_default();
            let why = match cause.kind() {
                std::io::ErrorKind::InvalidInput => "its status does not fit",
                _ => "/dev/shm cannot be used",
            };
            log::warn(format_args!(
                "the cluster {name:?} has no status page, because {why}: {cause}"
            ));
        }
    }
}

/// The [named](crate::ClusterBuilder::name) clusters that this user is running on this host, by
/// name. It removes the pages of those whose leaders have been killed.
pub fn named_clusters() -> Result<Vec<ClusterStatus>> {
    let read = |page: &ringleader_shm::sys::PageReader| {
        (0..READS).find_map(|tries| {
            std::thread::sleep(Duration::from_micros(tries.into()));
            decode(&page.read().ok()?)
        })
    };
    let mut clusters: Vec<_> = Page::all()?.iter().filter_map(read).collect();
    clusters.sort_by(|a, b| (&a.name, a.pid).cmp(&(&b.name, b.pid)));
    Ok(clusters)
}
