//! Decides when a worker is replaced, and when pools should stop hoping for one.
//!
//! A death during or after a job is the job's fault, and the worker's post is refilled at once. Any
//! other early end is a setback, and each setback in a row doubles the pause.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::node::{LastDays, Standing};
use crate::protocol::Post;
use crate::{Error, ErrorKind, WorkerId};

const FIRST_PAUSE: Duration = Duration::from_millis(25);
/// The longest pause while jobs still wait for the post, and once they no longer do.
const LONGEST_HOPEFUL_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A worker that lives this long has started well.
const INFANCY: Duration = Duration::from_secs(1);
/// After this many workers in a row have failed to run a job, jobs stop waiting for the post.
const MAX_FAILURES: u32 = 5;

/// Start a worker for this post, after this pause.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Order(pub Post, pub Duration);

#[derive(Default)]
struct Record {
    /// Who holds it, and since when. While nobody does, one [`Order`] for it is outstanding.
    holder: Option<(WorkerId, Instant)>,
    setbacks: u32,
    failures: u32,
    last_failure: Option<Error>,
}

impl Record {
    fn fail(&mut self, error: Error) {
        self.failures = self.failures.saturating_add(1);
        self.last_failure = Some(error);
    }

    fn is_hopeless(&self) -> bool {
        self.holder.is_none() && self.failures >= MAX_FAILURES
    }

    fn set_back(&mut self, post: Post) -> Order {
        let pause = FIRST_PAUSE * (1 << self.setbacks.min(16));
        self.setbacks = self.setbacks.saturating_add(1);
        Order(
            post,
            pause.min(if self.is_hopeless() { LONGEST_PAUSE } else { LONGEST_HOPEFUL_PAUSE }),
        )
    }
}

pub(super) struct Keeper {
    replaces_the_dead: bool,
    posts: BTreeMap<Post, Record>,
}

impl Keeper {
    pub fn new(replaces_the_dead: bool) -> Self {
        Self { replaces_the_dead, posts: BTreeMap::new() }
    }

    pub fn post_of(&self, worker: WorkerId) -> Option<Post> {
        let holds = |record: &Record| record.holder.is_some_and(|holder| holder.0 == worker);
        self.posts.iter().find(|(_, record)| holds(record)).map(|(&post, _)| post)
    }

    /// A worker has come up. False if its post no longer exists.
    pub fn joined(&mut self, post: Post, worker: WorkerId, now: Instant) -> bool {
        if post == Post(worker) {
            self.posts.insert(post, Record::default());
        }
        self.posts.get_mut(&post).map(|record| record.holder = Some((worker, now))).is_some()
    }

    pub fn launch_failed(&mut self, post: Post, error: Error) -> Option<Order> {
        let record = self.posts.get_mut(&post)?;
        record.fail(error);
        Some(record.set_back(post))
    }

    pub fn retired(&mut self, worker: WorkerId) -> Option<Order> {
        let post = self.post_of(worker)?;
        self.posts.insert(post, Record::default());
        Some(Order(post, Duration::ZERO))
    }

    pub fn died(&mut self, worker: WorkerId, last_days: &LastDays, now: Instant) -> Option<Order> {
        let post = self.post_of(worker)?;
        if !self.replaces_the_dead {
            self.posts.remove(&post);
            return None;
        }
        let record = self.posts.get_mut(&post)?;
        let (_, since) = record.holder?;
        if last_days.started_a_job || (now - since >= INFANCY && !last_days.left_jobs_waiting) {
            return self.retired(worker);
        }
        record.holder = None;
        if last_days.left_jobs_waiting {
            record.fail(last_days.error.clone());
        }
        Some(record.set_back(post))
    }

    /// Abolishes the post of `worker`.
    pub fn dismiss(&mut self, worker: WorkerId) {
        self.post_of(worker).and_then(|post| self.posts.remove(&post));
    }

    pub fn has(&self, post: Post) -> bool {
        self.posts.contains_key(&post)
    }

    pub fn abolish(&mut self, post: Post) {
        self.posts.remove(&post);
    }

    pub fn dismiss_all(&mut self) {
        self.posts.clear();
    }

    pub fn standings(&self) -> impl Iterator<Item = (Post, Standing)> {
        let hopeless = |error: Error| {
            let action = format!("{MAX_FAILURES} replacements in a row have failed; the last");
            Standing::Hopeless(error.during(&action).with_kind(ErrorKind::Launch))
        };
        self.posts.iter().map(move |(&post, record)| {
            let failure = record.last_failure.as_ref().filter(|_| record.is_hopeless());
            let vacancy = || failure.cloned().map_or(Standing::Vacant, hopeless);
            (post, record.holder.map_or_else(vacancy, |(holder, _)| Standing::Held(holder)))
        })
    }
}

#[cfg(test)]
mod tests;
