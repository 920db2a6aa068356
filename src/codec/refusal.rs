//! Why a value cannot be written or read, as an error that rkyv can carry and as one of ours.

use rkyv::rancor::{BoxedError, Source};

use crate::base::{Error, ErrorKind, Result};

/// How many pointers deep a value may be nested. Checking and decoding recurse once for each.
pub(crate) const MAX_DEPTH: usize = 512;
/// A body is aligned to this. A type that needs more could be read only at a lucky address.
const MAX_ALIGN: usize = 16;

/// The cause of an encoding error that is reported as [`ErrorKind::TooLarge`].
#[derive(Debug)]
struct OverLimit(String);

impl std::fmt::Display for OverLimit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for OverLimit {}

#[cold]
pub(super) fn refuse_size<E: Source>(why: impl Into<String>) -> E {
    E::new(OverLimit(why.into()))
}

pub(super) fn too_deep() -> String {
    format!("it is nested more than {MAX_DEPTH} deep")
}

/// An error that rkyv can carry.
#[cold]
pub(crate) fn refuse<E: Source>(why: impl Into<String>) -> E {
    E::new(std::io::Error::other(why.into()))
}

/// It costs nothing, because `align` is a constant.
#[inline(always)]
pub(super) fn check_alignment(align: usize) -> Result<(), BoxedError> {
    if align > MAX_ALIGN {
        return Err(refuse(format!(
            "a type is aligned to {align}, and only the elements of a buffer can pass {MAX_ALIGN}"
        )));
    }
    Ok(())
}

#[cold]
pub(super) fn explain(error: BoxedError) -> Error {
    // Rkyv names this cause only in the innermost of the notes that it wraps an error in.
    let chain = std::iter::successors(Some(BoxedError::inner(&error)), |it| it.source());
    let innermost_note = chain.filter(|it| it.source().is_some()).last();
    if innermost_note.is_some_and(|note| format!("{note:#}").contains("maximum subtree depth")) {
        return Error::new(ErrorKind::TooLarge, too_deep());
    }
    let is_over_limit = BoxedError::inner(&error).is::<OverLimit>();
    let kind = if is_over_limit { ErrorKind::TooLarge } else { ErrorKind::Invalid };
    Error::new(kind, error.to_string())
}
