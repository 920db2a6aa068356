//! Atomics and futexes under loom.
//!
//! Loom's atomics cannot lie in a mapping, so these hold the number of one, which they are given
//! on first use. Real links and heaps then run in a model, and pay only for the words they touch.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::{self, Ordering, Ordering::Relaxed};

use loom::sync::{Condvar, Mutex};

struct Word {
    value: loom::sync::atomic::AtomicU64,
    futex: std::cell::OnceCell<(Mutex<()>, Condvar)>,
}

thread_local! {
    /// The words, and how many are in use. All the threads of a model run on one real thread.
    static WORDS: RefCell<(Vec<Rc<Word>>, u32)> = RefCell::default();
}

/// Begins a run that touches at most so many words. They are made now, because loom takes the making
/// of an atomic for a write that other threads could race with.
pub fn begin(words: usize) {
    let word = |_| Rc::new(Word { value: 0.into(), futex: <_>::default() });
    WORDS.set(((0..words).map(word).collect(), 0));
}

fn word_of(number: &atomic::AtomicU32) -> Rc<Word> {
    WORDS.with_borrow_mut(|(words, used)| {
        if number.load(Relaxed) == 0 {
            *used += 1;
            number.store(*used, Relaxed);
        }
        words.get(number.load(Relaxed) as usize - 1).expect("the model needs more words").clone()
    })
}

macro_rules! atomic {
    ($name:ident, $int:ty, $size:literal, $($change:ident)*) => {
        /// Stands for the standard one, and has its layout.
        #[derive(Default)]
        #[repr(C, align($size))]
        pub struct $name(atomic::AtomicU32);

        #[allow(missing_docs)]
        impl $name {
            pub fn load(&self, order: Ordering) -> $int {
                word_of(&self.0).value.load(order) as $int
            }

            pub fn compare_exchange(
                &self,
                old: $int,
                new: $int,
                set: Ordering,
                fetch: Ordering,
            ) -> Result<$int, $int> {
                let found = word_of(&self.0).value.compare_exchange(old.into(), new.into(), set, fetch);
                found.map(|it| it as $int).map_err(|it| it as $int)
            }

            $(pub fn $change(&self, value: $int, order: Ordering) -> $int {
                word_of(&self.0).value.$change(value.into(), order) as $int
            })*
        }
    };
}

atomic!(AtomicU32, u32, 4, swap fetch_add);
atomic!(AtomicU64, u64, 8, fetch_add fetch_and fetch_or fetch_max);

#[allow(missing_docs)]
impl AtomicU32 {
    /// These words also get swaps, which loom would let undo a plain store that came after them.
    pub fn store(&self, value: u32, order: Ordering) {
        self.swap(value, order);
    }
}

#[allow(missing_docs)]
impl AtomicU64 {
    pub fn store(&self, value: u64, order: Ordering) {
        word_of(&self.0).value.store(value, order);
    }

    pub fn fetch_update(
        &self,
        set: Ordering,
        fetch: Ordering,
        mut change: impl FnMut(u64) -> Option<u64>,
    ) -> Result<u64, u64> {
        // Loom reorders a write only with the latest access to its word. A load here would be that
        // access, and hide the loads of other threads. An exchange that fails counts as a write.
        let (Ok(mut old) | Err(mut old)) = self.compare_exchange(u64::MAX, u64::MAX, fetch, fetch);
        loop {
            match self.compare_exchange(old, change(old).ok_or(old)?, set, fetch) {
                Ok(old) => return Ok(old),
                Err(found) => old = found,
            }
        }
    }
}

pub(crate) mod futex {
    use std::time::Duration;

    use super::{AtomicU32, Relaxed, word_of};

    /// It never times out, so a lost wake-up shows as a deadlock.
    pub fn wait(word: &AtomicU32, expected: u32, _: Option<Duration>) {
        let modelled = word_of(&word.0);
        let (queue, woken) = modelled.futex.get_or_init(Default::default);
        let mut queue = queue.lock().unwrap();
        while word.load(Relaxed) == expected {
            queue = woken.wait(queue).unwrap();
        }
    }

    pub fn wake(word: &AtomicU32) {
        let modelled = word_of(&word.0);
        let (queue, woken) = modelled.futex.get_or_init(Default::default);
        let _queue = queue.lock().unwrap();
        woken.notify_one();
    }
}
