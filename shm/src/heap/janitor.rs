//! Gives unneeded memory back to the system, away from the dispatch path.
//!
//! The thread exists only while there may be something to give back. Other processes release
//! blocks without telling anyone, so while some are lent it looks again after ever longer pauses.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::Heap;
use crate::sync::lock;

/// How long warm memory must go unused before it is given back.
const IDLE: Duration = Duration::from_secs(1);
/// Fewer spare bytes than this are not worth a thread.
pub const NEGLIGIBLE: usize = 1 << 20;

#[derive(Default)]
pub struct Janitor {
    state: Mutex<State>,
    summoned: Condvar,
    /// It will make a round within `IDLE`, so there is no need to summon it for spare bytes.
    is_near: AtomicBool,
}

#[derive(Default)]
struct State {
    is_running: bool,
    is_summoned: bool,
}

impl Janitor {
    /// Asks for a round soon.
    #[inline]
    pub fn notify(heap: &Arc<Heap>) {
        if !heap.janitor.is_near.load(Relaxed) {
            Self::summon(heap);
        }
    }

    /// Asks for a round now.
    pub fn summon(heap: &Arc<Heap>) {
        // A real thread cannot take part in a model.
        if cfg!(loom) {
            return;
        }
        let mut state = lock(&heap.janitor.state);
        state.is_summoned = true;
        if !state.is_running {
            let heap = heap.clone();
            state.is_running = crate::sys::spawn_thread("rl-janitor", move || run(&heap)).is_ok();
        }
        heap.janitor.is_near.store(state.is_running, Relaxed);
        heap.janitor.summoned.notify_one();
    }
}

fn run(heap: &Heap) {
    let janitor = &heap.janitor;
    let mut last_cooled = Instant::now();
    let mut pause = IDLE;
    loop {
        lock(&janitor.state).is_summoned = false;
        let orphans_left = heap.imports.sweep();
        lock(&heap.allocator).check_lent();
        if last_cooled.elapsed() >= IDLE {
            let unneeded = lock(&heap.allocator).take_unneeded();
            for (segment, extent) in unneeded {
                let punched = segment.punch(extent.range());
                lock(&heap.allocator).add_punched(extent, punched);
            }
            last_cooled = Instant::now();
        }

        // Under this lock, a block freed later finds `is_near` as it is set here.
        let allocator = lock(&heap.allocator);
        let has_warm = allocator.warm_bytes() > NEGLIGIBLE;
        let has_lent = allocator.warm_bytes() + allocator.lent_bytes() > NEGLIGIBLE;
        janitor.is_near.store(has_warm, Relaxed);
        drop(allocator);

        let mut state = lock(&janitor.state);
        if !(has_lent || orphans_left || state.is_summoned) {
            state.is_running = false;
            return;
        }
        pause = if has_warm { IDLE } else { pause.saturating_mul(2) };
        // A busy heap summons it after every round, so each pause starts with a short rest.
        drop(state);
        std::thread::sleep(Duration::from_millis(20));
        let state = lock(&janitor.state);
        let waited = janitor.summoned.wait_timeout_while(state, pause, |state| !state.is_summoned);
        if waited.unwrap_or_else(PoisonError::into_inner).0.is_summoned {
            pause = IDLE / 2;
        }
    }
}
