//! Lists that macros add to from anywhere in a program, before `main`.
//!
//! The `inventory` and `linkme` crates do this too, but their expansions land in the user's crate,
//! where the first raises `unexpected_cfgs` and the second breaks `forbid(unsafe_code)`.

use std::sync::Mutex;

use ringleader_shm::lock;

/// A list that is filled while the program is loaded.
pub struct Linked<T>(Mutex<Vec<T>>);

impl<T: Copy> Linked<T> {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// Adds an item.
    pub fn add(&self, item: T) {
        lock(&self.0).push(item);
    }

    pub(crate) fn items(&self) -> Vec<T> {
        lock(&self.0).clone()
    }
}

/// Has the loader add an item to one of the lists in `__private`.
#[doc(hidden)]
#[macro_export]
macro_rules! __link {
    ($list:ident, $item:expr) => {
        const _: () = {
            extern "C" fn __add() {
                $crate::__private::$list.add($item);
            }
            // SAFETY: the section is an array of pointers to C functions, and this one uses only a
            // mutex and the allocator, which work before `main`.
            #[used]
            #[unsafe(link_section = ".init_array")]
            static __ADD: extern "C" fn() = __add;
        };
    };
}
