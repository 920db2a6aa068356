//! Lets a process find a closure that another process of the same build has named.
//!
//! A peer never names an address. Each use of [`list_at_load`] adds a function to the executable's
//! `.init_array`, so every process lists all such closures before `main`, also those in code that
//! it never runs.

/// A list of closures of the type `F`, or of that and others.
pub trait ClosureList<F> {
    /// Adds one. It runs before `main`, where only locks and the allocator are sure to work.
    fn add(closure: F);
}

/// Has every process of this build add `closure`, which captures nothing, to the list `L`.
#[inline(never)]
pub fn list_at_load<L: ClosureList<F>, F: Copy + Send + 'static>(_closure: F) {
    extern "C" fn add<L: ClosureList<F>, F: Copy>() {
        // SAFETY: the assertion below shows that `F` has no bytes. The program has code that makes a
        // value of it, and whoever has one may copy it and send it anywhere.
        L::add(unsafe { std::ptr::dangling::<F>().read() });
    }
    const {
        assert!(
            size_of::<F>() == 0,
            "this closure runs in other processes, so it cannot capture anything: use only its argument"
        );
    }
    // SAFETY: no instruction is emitted. The section is an array of pointers to C functions.
    unsafe {
        std::arch::asm!(
            ".pushsection .init_array,\"aw\",%init_array",
            ".balign 8",
            ".quad {}",
            ".popsection",
            sym add::<L, F>,
            options(nomem, nostack, preserves_flags),
        );
    }
}
