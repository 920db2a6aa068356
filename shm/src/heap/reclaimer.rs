//! Gives unneeded memory back to the system, away from the dispatch path.
//!
//! The thread exists only while there may be something to give back. While blocks are lent it sleeps
//! on a word of the liveness table, and whoever releases one wakes it. References can also lapse
//! with nobody to say so, as when a link is closed, so it looks by itself too, after ever longer
//! pauses.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::segment::{AWAITS_RELEASE, ROUND_REQUESTED};
use super::state::{Heap, Reclaimer};
use crate::sync::{fence, futex, lock};

/// How long warm memory must go unused before it is given back. That takes at most twice as long.
const IDLE: Duration = Duration::from_millis(750);
/// A busy heap wakes it after every round, so it rests this long, and longer after a long round.
const SHORTEST_REST: Duration = Duration::from_millis(20);
/// The most small blocks that one round checks. No other thread can allocate meanwhile.
const SMALL_PER_ROUND: usize = 4096;
/// Fewer spare bytes than this are not worth a thread.
pub const NEGLIGIBLE: usize = 1 << 20;

impl Reclaimer {
    /// Asks for a round soon.
    #[inline]
    pub fn notify(heap: &Arc<Heap>) {
        if !heap.reclaimer.is_near.load(Relaxed) {
            Self::wake(heap);
        }
    }

    /// Asks for a round now.
    pub fn wake(heap: &Arc<Heap>) {
        // A real thread cannot take part in a model.
        if cfg!(loom) {
            return;
        }
        let (mut is_running, word) =
            (lock(&heap.reclaimer.is_running), heap.liveness.futex_of(heap.key));
        if !*is_running {
            let heap = heap.clone();
            *is_running = crate::sys::spawn_thread("rl-reclaimer", move || run(&heap)).is_ok();
        }
        heap.reclaimer.is_near.store(*is_running, Relaxed);
        if heap.liveness.swap_futex(heap.key, ROUND_REQUESTED) != ROUND_REQUESTED {
            futex::wake(word);
        }
    }
}

fn run(heap: &Heap) {
    let (reclaimer, word) = (&heap.reclaimer, heap.liveness.futex_of(heap.key));
    let set_word = |value| heap.liveness.swap_futex(heap.key, value);
    let (mut last_cooled, mut pause) = (Instant::now(), IDLE);
    // How many small blocks are still to be checked.
    let mut unchecked = 0;
    loop {
        // The lock orders this against `wake`.
        let is_running = lock(&reclaimer.is_running);
        let is_requested = set_word(AWAITS_RELEASE) == ROUND_REQUESTED;
        drop(is_running);
        // SeqCst: [reclaim] either this round sees a release, or the releaser sees the word.
        fence(SeqCst);
        let began = Instant::now();
        let orphans_left = heap.imports.sweep();
        let mut allocator = lock(&heap.allocator);
        if is_requested || unchecked == 0 {
            unchecked = allocator.small_lent();
        }
        allocator.check_some_lent(unchecked.min(SMALL_PER_ROUND));
        unchecked = unchecked.saturating_sub(SMALL_PER_ROUND);
        drop(allocator);
        let rest = (20 * began.elapsed()).clamp(SHORTEST_REST, IDLE / 2);
        if last_cooled.elapsed() >= IDLE {
            last_cooled = Instant::now();
            let unneeded = lock(&heap.allocator).take_unneeded();
            for (segment, extent) in unneeded {
                let punched = segment.punch(extent.range());
                lock(&heap.allocator).add_punched(extent, punched);
            }
        }

        // Under this lock, a block freed later finds `is_near` as it is set here.
        let allocator = lock(&heap.allocator);
        let has_warm = allocator.warm_bytes() > NEGLIGIBLE;
        let has_lent = allocator.warm_bytes() + allocator.lent_bytes() > NEGLIGIBLE;
        reclaimer.is_near.store(has_warm, Relaxed);
        drop(allocator);

        let mut is_running = lock(&reclaimer.is_running);
        if !(has_lent || orphans_left || word.load(Relaxed) == ROUND_REQUESTED) {
            set_word(0);
            *is_running = false;
            return;
        }
        // With a round due soon anyway, other processes need not wake it.
        let expected = if has_warm && set_word(0) == AWAITS_RELEASE { 0 } else { AWAITS_RELEASE };
        drop(is_running);
        std::thread::sleep(rest);
        if unchecked > 0 {
            // A release may go unannounced meanwhile, so the next pass must come soon.
            pause = if has_warm { Duration::ZERO } else { pause };
            continue;
        }
        pause = if has_warm {
            IDLE.saturating_sub(last_cooled.elapsed())
        } else {
            (2 * pause).max(IDLE)
        };
        futex::wait(word, expected, Some(pause));
        if word.load(Relaxed) != expected {
            pause = Duration::ZERO;
        }
    }
}
