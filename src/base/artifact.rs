//! Files that every worker can read in place.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::ops::Deref;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use ringleader_shm::sys::MappedFile;

use crate::base::{Error, ErrorKind, Result};

/// The names and paths of a cluster's artifacts must fit in a handshake.
const MAX_DESCRIPTION: usize = 8 << 10;
/// What is percent-encoded in them, beside all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

/// The contents of a file that was named with
/// [`ClusterBuilder::artifact`](crate::ClusterBuilder::artifact). It derefs to its bytes, which all
/// the workers of a host share. Clones are cheap.
#[derive(Clone)]
pub struct Artifact(Arc<(PathBuf, MappedFile)>);

impl Artifact {
    /// Where the file is on this host, for code that wants to open it by itself.
    pub fn path(&self) -> &Path {
        &self.0.0
    }
}

impl Deref for Artifact {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0.1
    }
}

impl AsRef<[u8]> for Artifact {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Artifact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Artifact").field("path", &self.path()).field("len", &self.len()).finish()
    }
}

/// A cluster's artifacts on one host. Each is mapped when it is first used.
#[derive(Debug, Clone, Default)]
pub(crate) struct Artifacts(BTreeMap<String, (PathBuf, OnceLock<Artifact>)>);

impl FromIterator<(String, PathBuf)> for Artifacts {
    fn from_iter<I: IntoIterator<Item = (String, PathBuf)>>(paths: I) -> Self {
        Self(paths.into_iter().map(|(name, path)| (name, (path, OnceLock::new()))).collect())
    }
}

impl Artifacts {
    /// Checks that the files are there.
    pub fn find(paths: Vec<(String, PathBuf)>) -> Result<Self> {
        let find = |(name, path): (String, PathBuf)| {
            let why = match std::fs::canonicalize(&path) {
                Ok(whole) if whole.is_file() => return Ok((name, whole)),
                Ok(_) => "it is not a file".into(),
                Err(cause) => cause.to_string(),
            };
            Err(Error::invalid(format!("cannot use {path:?} as the artifact `{name}`: {why}")))
        };
        paths.into_iter().map(find).collect()
    }

    pub fn paths(&self) -> impl Iterator<Item = (&String, &PathBuf)> {
        self.0.iter().map(|(name, (path, _))| (name, path))
    }

    pub fn get(&self, name: &str) -> Result<Artifact> {
        let missing = || Error::invalid(format!("the cluster has no artifact `{name}`"));
        let (path, mapped) = self.0.get(name).ok_or_else(missing)?;
        if let Some(artifact) = mapped.get() {
            return Ok(artifact.clone());
        }
        let bytes = File::open(path).and_then(|file| MappedFile::new(&file));
        let bytes = bytes.map_err(|cause| {
            Error::invalid(format!("cannot read the artifact `{name}` at {path:?}: {cause}"))
        })?;
        Ok(mapped.get_or_init(|| Artifact(Arc::new((path.clone(), bytes)))).clone())
    }

    /// One line of text: each name and path, with spaces between them.
    pub fn describe(&self) -> Result<String> {
        let words =
            self.paths().flat_map(|(name, path)| [name.as_bytes(), path.as_os_str().as_bytes()]);
        let text =
            words.map(|it| percent_encode(it, ESCAPED).to_string()).collect::<Vec<_>>().join(" ");
        let why = || format!("the names and paths of the artifacts pass {MAX_DESCRIPTION} bytes");
        if text.len() <= MAX_DESCRIPTION {
            Ok(text)
        } else {
            Err(Error::new(ErrorKind::TooLarge, why()))
        }
    }

    pub fn parse(text: &str) -> Self {
        let words: Vec<Vec<u8>> =
            text.split(' ').map(|it| percent_decode_str(it).collect()).collect();
        let pair = |[name, path]: &[Vec<u8>; 2]| {
            (String::from_utf8_lossy(name).into_owned(), OsString::from_vec(path.clone()).into())
        };
        words.as_chunks().0.iter().map(pair).collect()
    }
}
