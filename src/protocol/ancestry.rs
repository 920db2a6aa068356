//! Tells which calls a job descends from, so that a waiting task knows its own descendants.
//!
//! The call of a job's parent is its first *ancestor*. A caller sends the list of them ahead of each job
//! that is at least two deep. A shallower job needs none: only its own caller can have a task that it
//! descends from, and that one knows.

use std::collections::BTreeMap;

use ringleader_shm::frame::{INLINE_LIMIT, Payload};

use super::completions::CallId;
use crate::base::WorkerId;

/// How deep calls may be nested.
pub(crate) const MAX_DEPTH: usize = 128;
const _: () = assert!(MAX_DEPTH * size_of::<Ancestor>() <= INLINE_LIMIT);

/// A call between any two members, as two words: its caller above its callee, and its id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ancestor([u64; 2]);

impl Ancestor {
    pub fn new(caller: WorkerId, callee: WorkerId, call: CallId) -> Self {
        Self([caller.0 << 32 | callee.0, call.0])
    }

    pub fn caller(self) -> WorkerId {
        WorkerId(self.0[0] >> 32)
    }

    pub fn callee(self) -> WorkerId {
        WorkerId(self.0[0] & u64::from(u32::MAX))
    }

    pub fn call(self) -> CallId {
        CallId(self.0[1])
    }

    /// Its caller gives the place to another call only after this one has ended.
    fn place(self) -> (WorkerId, u32) {
        (self.caller(), self.call().0 as u32)
    }
}

/// The ancestors of the jobs that one process has been sent. Each list stays until its place is reused.
#[derive(Default)]
pub(crate) struct Ancestry(BTreeMap<(WorkerId, u32), (CallId, Vec<Ancestor>)>);

impl Ancestry {
    pub fn insert(&mut self, job: Ancestor, list: &Payload) {
        let (call, ancestors) = self.0.entry(job.place()).or_insert((job.call(), Vec::new()));
        let words = list.body().chunks_exact(size_of::<Ancestor>());
        *call = job.call();
        ancestors.clear();
        ancestors.extend(words.map(|it| Ancestor(bytemuck::pod_read_unaligned(it))));
    }

    /// `job` and its ancestors, the nearest first.
    pub fn lineage(&self, job: Ancestor) -> impl Iterator<Item = Ancestor> {
        let ancestors = self.0.get(&job.place()).filter(|it| it.0 == job.call());
        std::iter::once(job).chain(ancestors.into_iter().flat_map(|it| &it.1).copied())
    }

    pub fn list_for_child(&self, parent: Ancestor) -> Payload {
        let words: Vec<_> = self.lineage(parent).take(MAX_DEPTH).map(|it| it.0).collect();
        let mut list = Payload::default();
        list.set_body(bytemuck::cast_slice(&words));
        list
    }

    pub fn forget(&mut self, caller: WorkerId) {
        let places = (caller, 0)..=(caller, u32::MAX);
        while let Some((&place, _)) = self.0.range(places.clone()).next() {
            self.0.remove(&place);
        }
    }
}
