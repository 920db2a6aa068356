//! The files that hosts are offered. Each is opened and hashed once, so every host gets the same.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ringleader_shm::lock;

use crate::host_info::Runtime;
use crate::store::{Digest, digest_of};
use crate::{Error, Result};

pub(crate) struct CachedArtifact {
    pub file: File,
    pub digest: Digest,
    pub len: u64,
    /// An error if it is no program.
    pub runtime: Result<Runtime>,
}

/// The files that have been offered so far.
#[derive(Default)]
pub struct ArtifactCache(Mutex<HashMap<PathBuf, Arc<CachedArtifact>>>);

impl ArtifactCache {
    pub(crate) fn get(&self, path: &Path) -> Result<Arc<CachedArtifact>> {
        let mut artifact_cache = lock(&self.0);
        if let Some(artifact) = artifact_cache.get(path) {
            return Ok(artifact.clone());
        }
        let unreadable = |cause| Error::invalid(format!("cannot read it: {cause}"));
        let file = File::open(path).map_err(unreadable)?;
        let (digest, len) = digest_of(&file).map_err(unreadable)?;
        let artifact = Arc::new(CachedArtifact { runtime: Runtime::of(&file), file, digest, len });
        Ok(artifact_cache.entry(path.into()).or_insert(artifact).clone())
    }
}
