//! What the release re-exported from other crates, which cargo-semver-checks does not follow.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use ringleader::{Archived, HeapUsage, WaitPolicy};

fn is_plain<T: Debug + Copy + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}

fn fields(usage: HeapUsage) -> [usize; 3] {
    [usage.held, usage.cached, usage.limit]
}

/// A program's own rkyv 0.8 must stay the library's.
fn archived(value: &Archived<String>) -> &rkyv::string::ArchivedString {
    let same: &ringleader::rkyv::string::ArchivedString = value;
    same
}

fn main() {
    is_plain::<HeapUsage>();
    is_plain::<WaitPolicy>();
    let _ = [WaitPolicy::default(), WaitPolicy::Adaptive, WaitPolicy::Spin, WaitPolicy::Sleep];
}
