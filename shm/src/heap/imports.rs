//! The segments of other processes that this one has been given.
//!
//! A peer sends each segment once, so it must be kept for as long as anyone could name it: until
//! its creator is dead (it is then an *orphan*) and none of its blocks is held anywhere.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::segment::{Segment, SegmentId};
use crate::Result;
use crate::liveness::LivenessTable;
use crate::sync::lock;
use crate::sys::MemoryFile;

/// How many orphans keep their descriptors. Blocks of the others are forwarded as copies.
const OPEN_ORPHANS: usize = 32;

enum Import {
    Received { len: usize, file: Arc<MemoryFile> },
    Open { segment: Arc<Segment>, trimmed: bool },
}

pub struct Imports {
    liveness: LivenessTable,
    table: Mutex<BTreeMap<SegmentId, Import>>,
}

impl Imports {
    pub fn new(liveness: LivenessTable) -> Self {
        Self { liveness, table: Mutex::default() }
    }

    pub fn add(&self, id: SegmentId, len: usize, file: MemoryFile) {
        lock(&self.table).entry(id).or_insert(Import::Received { len, file: Arc::new(file) });
    }

    pub fn len(&self) -> usize {
        lock(&self.table).len()
    }

    pub fn contains(&self, id: SegmentId) -> bool {
        lock(&self.table).contains_key(&id)
    }

    pub fn has_orphans(&self) -> bool {
        lock(&self.table).keys().any(|id| !self.liveness.is_alive(id.creator))
    }

    pub fn open(&self, id: SegmentId) -> Result<Option<Arc<Segment>>> {
        let mut table = lock(&self.table);
        let Some(import) = table.get_mut(&id) else { return Ok(None) };
        let segment = match import {
            Import::Open { segment, .. } => return Ok(Some(segment.clone())),
            Import::Received { len, file } => {
                Segment::open(id, *len, file.clone(), &self.liveness)?
            }
        };
        let segment = Arc::new(segment);
        *import = Import::Open { segment: segment.clone(), trimmed: false };
        Ok(Some(segment))
    }

    /// Drops the orphans that nobody needs, and trims the rest to what is held. Returns whether
    /// any is left that only other processes hold, since their release will not be announced.
    pub fn sweep(&self) -> bool {
        let is_orphan = |id: &&SegmentId| !self.liveness.is_alive(id.creator);
        let orphans: Vec<_> = lock(&self.table).keys().filter(is_orphan).copied().collect();
        let (mut kept, mut held_elsewhere) = (0, false);
        for id in orphans {
            let Ok(Some(segment)) = self.open(id) else { continue };
            if segment.refcounts.held_entries().next().is_none() {
                // A process that has not heard of the death may still have it open.
                segment.trim();
                lock(&self.table).remove(&id);
                continue;
            }
            // Two of the references are the table's and ours.
            let held_here = Arc::strong_count(&segment) > 2;
            let first_time = match lock(&self.table).get_mut(&id) {
                Some(Import::Open { trimmed, .. }) => !std::mem::replace(trimmed, true),
                _ => false,
            };
            if first_time || !held_here {
                segment.trim();
            }
            held_elsewhere |= !held_here;
            kept += 1;
            if kept > OPEN_ORPHANS {
                segment.close_file();
            }
        }
        held_elsewhere
    }
}
