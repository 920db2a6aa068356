//! Lets a process find a closure that another process of the same build has named.
//!
//! A peer never names an address. Each use of [`run_at_load`] adds a function to the executable's
//! `.init_array`, so every process lists all such closures before `main`, also those in code that
//! it never runs.

/// Something to do before `main`, where only locks and the allocator are sure to work.
pub trait AtLoad {
    /// Does it. It may be called more than once.
    fn run();
}

/// Does nothing when it is called. But a program that has the call runs `L` in every process.
#[inline(always)]
pub fn run_at_load<L: AtLoad>() {
    extern "C" fn run<L: AtLoad>() {
        L::run();
    }
    // SAFETY: no instruction is emitted. The section is an array of pointers to C functions.
    unsafe {
        std::arch::asm!(
            ".pushsection .init_array,\"aw\",%init_array",
            ".balign 8",
            ".quad {}",
            ".popsection",
            sym run::<L>,
            options(nomem, nostack, preserves_flags),
        );
    }
}

/// Whether a closure of this type can be made again in another process.
pub const fn captures_nothing<F>() -> bool {
    size_of::<F>() == 0 && !std::mem::needs_drop::<F>()
}

/// The closure of the type `F`, if that [captures nothing](captures_nothing).
///
/// # Safety
///
/// The program must have code that makes a value of `F` and gives it up, to be called anywhere.
#[inline(always)]
pub unsafe fn closure_of<F: Send>() -> F {
    assert!(captures_nothing::<F>());
    // SAFETY: it has no bytes, and the caller promises that such a value may exist.
    unsafe { std::ptr::dangling::<F>().read() }
}
