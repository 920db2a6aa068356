//! What the targets share.

mod input;
mod seeds;

pub use input::Input;
#[cfg(feature = "libfuzzer-sys")]
pub use libfuzzer_sys::fuzz_target;
pub use seeds::sow;

/// Lets a target be linted without libFuzzer.
#[cfg(not(feature = "libfuzzer-sys"))]
#[macro_export]
macro_rules! fuzz_target {
    (init: $init:expr, $run:expr) => {
        const _: (fn(), fn(&[u8])) = (|| $init, $run);
    };
}
