//! A `SystemTime` travels as its distance from 1970, which may be negative.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rkyv::bytecheck::CheckBytes;
use rkyv::munge::munge;
use rkyv::rancor::{Fallible, Source};
use rkyv::rend::{i64_le, u32_le};
use rkyv::with::{ArchiveWith, DeserializeWith, Identity, SerializeWith};
use rkyv::{Place, Portable};

use super::refusal::refuse;

const NANOS_PER_SECOND: i128 = 1_000_000_000;

/// A `SystemTime` inside an archive.
#[derive(Debug, Portable, CheckBytes, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[bytecheck(crate = rkyv::bytecheck)]
#[repr(C)]
pub struct ArchivedSystemTime {
    seconds: i64_le,
    /// They count forward, also before 1970.
    nanos: u32_le,
}

impl ArchivedSystemTime {
    /// The time, unless a `SystemTime` cannot hold it.
    pub fn to_system_time(&self) -> Option<SystemTime> {
        let seconds = Duration::from_secs(self.seconds.to_native().unsigned_abs());
        let whole = match self.seconds.to_native() {
            0.. => UNIX_EPOCH.checked_add(seconds),
            _ => UNIX_EPOCH.checked_sub(seconds),
        };
        whole?.checked_add(Duration::from_nanos(self.nanos.to_native().into()))
    }
}

/// The rkyv wrapper for a `SystemTime`. The macros apply it wherever they see that name; write
/// `#[rkyv(with = ringleader::AsSystemTime)]` on a field whose type is an alias of it.
#[derive(Debug)]
#[non_exhaustive]
pub struct AsSystemTime;

impl ArchiveWith<SystemTime> for AsSystemTime {
    type Archived = ArchivedSystemTime;
    type Resolver = ();

    fn resolve_with(time: &SystemTime, (): (), out: Place<ArchivedSystemTime>) {
        let since_1970 = match time.duration_since(UNIX_EPOCH) {
            Ok(after) => after.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        munge!(let ArchivedSystemTime { seconds, nanos } = out);
        seconds.write((since_1970.div_euclid(NANOS_PER_SECOND) as i64).into());
        nanos.write((since_1970.rem_euclid(NANOS_PER_SECOND) as u32).into());
    }
}

impl<S: Fallible + ?Sized> SerializeWith<SystemTime, S> for AsSystemTime {
    fn serialize_with(_: &SystemTime, _: &mut S) -> Result<(), S::Error> {
        Ok(())
    }
}

impl<D: Fallible<Error: Source> + ?Sized> DeserializeWith<ArchivedSystemTime, SystemTime, D>
    for AsSystemTime
{
    fn deserialize_with(time: &ArchivedSystemTime, _: &mut D) -> Result<SystemTime, D::Error> {
        time.to_system_time().ok_or_else(|| refuse("a time is out of range"))
    }
}

/// Chooses the wrapper for a type that is called `SystemTime`, and may be one of the user's own.
pub trait TimeWrapper<const IS_STANDARD: bool> {
    /// The wrapper.
    type Wrapper;
}

impl TimeWrapper<true> for () {
    type Wrapper = AsSystemTime;
}

impl TimeWrapper<false> for () {
    type Wrapper = Identity;
}
