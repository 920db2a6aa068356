//! Gives unneeded memory back to the system, away from the dispatch path.
//!
//! The thread exists only while there may be something to give back. While blocks are lent it sleeps
//! on a word of the roster, and whoever releases one wakes it. Holds can also lapse with nobody to
//! say so, as when a link is closed, so it looks by itself too, after ever longer pauses.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Heap;
use super::segment::{AWAITS_RELEASE, SUMMONED};
use crate::sync::{fence, futex, lock};

/// How long warm memory must go unused before it is given back. That takes at most twice as long.
const IDLE: Duration = Duration::from_millis(750);
/// A busy heap summons it after every round, so it rests this long, and longer after a long round.
const SHORTEST_REST: Duration = Duration::from_millis(20);
/// Fewer spare bytes than this are not worth a thread.
pub const NEGLIGIBLE: usize = 1 << 20;

#[derive(Default)]
pub struct Janitor {
    is_running: Mutex<bool>,
    /// It will make a round within `IDLE`, so there is no need to summon it for spare bytes.
    is_near: AtomicBool,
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
        let (mut is_running, word) =
            (lock(&heap.janitor.is_running), heap.roster.futex_of(heap.key));
        if !*is_running {
            let heap = heap.clone();
            *is_running = crate::sys::spawn_thread("rl-janitor", move || run(&heap)).is_ok();
        }
        heap.janitor.is_near.store(*is_running, Relaxed);
        if word.swap(SUMMONED, Relaxed) != SUMMONED {
            futex::wake(word);
        }
    }
}

fn run(heap: &Heap) {
    let (janitor, word) = (&heap.janitor, heap.roster.futex_of(heap.key));
    let (mut last_cooled, mut pause) = (Instant::now(), IDLE);
    loop {
        // The lock orders this against `summon`.
        let is_running = lock(&janitor.is_running);
        word.store(AWAITS_RELEASE, Relaxed);
        drop(is_running);
        // SeqCst: [reclaim] either this round sees a release, or the releaser sees the word.
        fence(SeqCst);
        let began = Instant::now();
        let orphans_left = heap.imports.sweep();
        lock(&heap.allocator).check_lent();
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
        janitor.is_near.store(has_warm, Relaxed);
        drop(allocator);

        let mut is_running = lock(&janitor.is_running);
        if !(has_lent || orphans_left || word.load(Relaxed) == SUMMONED) {
            word.store(0, Relaxed);
            *is_running = false;
            return;
        }
        // With a round due soon anyway, other processes need not wake it.
        let expected =
            if has_warm && word.swap(0, Relaxed) == AWAITS_RELEASE { 0 } else { AWAITS_RELEASE };
        drop(is_running);
        std::thread::sleep(rest);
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
