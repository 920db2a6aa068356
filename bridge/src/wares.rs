//! The files that hosts are offered. Each is opened and hashed once, so every host gets the same.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use ringleader_shm::lock;

use crate::facts::Runtime;
use crate::store::{Digest, digest_of};
use crate::{Error, Result};

pub(crate) struct Ware {
    pub file: File,
    pub digest: Digest,
    pub len: u64,
    /// An error if it is no program.
    pub runtime: Result<Runtime>,
}

/// The files that have been offered so far.
#[derive(Default)]
pub struct Wares(Mutex<HashMap<PathBuf, Arc<Ware>>>);

impl Wares {
    pub(crate) fn get(&self, path: &Path) -> Result<Arc<Ware>> {
        let mut wares = lock(&self.0);
        if let Some(ware) = wares.get(path) {
            return Ok(ware.clone());
        }
        let unreadable = |cause| Error::invalid(format!("cannot read it: {cause}"));
        let file = File::open(path).map_err(unreadable)?;
        let (digest, len) = digest_of(&file).map_err(unreadable)?;
        let ware = Arc::new(Ware { runtime: Runtime::of(&file), file, digest, len });
        Ok(wares.entry(path.into()).or_insert(ware).clone())
    }
}
