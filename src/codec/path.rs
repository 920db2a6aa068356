//! Paths travel as their bytes, which need not be UTF-8.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::ffi::OsStr;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rkyv::bytecheck::CheckBytes;
use rkyv::munge::munge;
use rkyv::rancor::Fallible;
use rkyv::ser::{Allocator, Writer};
use rkyv::vec::{ArchivedVec, VecResolver};
use rkyv::with::{ArchiveWith, DeserializeWith, SerializeWith};
use rkyv::{Place, Portable};

/// A `PathBuf` inside an archive. It dereferences to [`Path`].
#[derive(Portable, CheckBytes)]
#[bytecheck(crate = rkyv::bytecheck)]
#[repr(transparent)]
pub struct ArchivedPath(ArchivedVec<u8>);

impl Deref for ArchivedPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl AsRef<Path> for ArchivedPath {
    fn as_ref(&self) -> &Path {
        self
    }
}

impl Borrow<Path> for ArchivedPath {
    fn borrow(&self) -> &Path {
        self
    }
}

// Maps are laid out by the hash and order of the original keys, so these must be `Path`'s.
impl Hash for ArchivedPath {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (**self).hash(state);
    }
}

impl<P: AsRef<Path> + ?Sized> PartialEq<P> for ArchivedPath {
    fn eq(&self, other: &P) -> bool {
        **self == *other.as_ref()
    }
}

impl Eq for ArchivedPath {}

impl PartialOrd for ArchivedPath {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for ArchivedPath {
    fn cmp(&self, other: &Self) -> Ordering {
        (**self).cmp(other)
    }
}

impl fmt::Debug for ArchivedPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// The rkyv wrapper for a `PathBuf`. The macros apply it wherever they see that name; write
/// `#[rkyv(with = ringleader::AsPath)]` on a field whose type is an alias of it.
#[derive(Debug)]
#[non_exhaustive]
pub struct AsPath;

impl ArchiveWith<PathBuf> for AsPath {
    type Archived = ArchivedPath;
    type Resolver = VecResolver;

    fn resolve_with(path: &PathBuf, resolver: VecResolver, out: Place<ArchivedPath>) {
        munge!(let ArchivedPath(bytes) = out);
        ArchivedVec::resolve_from_len(path.as_os_str().len(), resolver, bytes);
    }
}

impl<S: Fallible + Allocator + Writer + ?Sized> SerializeWith<PathBuf, S> for AsPath {
    fn serialize_with(path: &PathBuf, serializer: &mut S) -> Result<VecResolver, S::Error> {
        ArchivedVec::serialize_from_slice(path.as_os_str().as_bytes(), serializer)
    }
}

impl<D: Fallible + ?Sized> DeserializeWith<ArchivedPath, PathBuf, D> for AsPath {
    fn deserialize_with(path: &ArchivedPath, _: &mut D) -> Result<PathBuf, D::Error> {
        Ok(path.to_path_buf())
    }
}
