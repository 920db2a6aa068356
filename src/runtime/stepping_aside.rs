//! Lets a future give its thread to the others, and be polled again soon.
//!
//! A future usually wakes itself for that. But `FuturesUnordered` returns to the runtime whenever two have done
//! so, and that costs a system call. So where many step aside together, the first wakes the later ones when it
//! is polled again or dropped. Its owner may do neither, so a timer wakes them too.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

use ringleader_shm::lock;
use ringleader_shm::sys::Generation;

use super::node::Node;

/// So many wake themselves. A small group is not worth a timer.
const SELF_WAKING: usize = 16;
const LONGEST_WAIT: Duration = Duration::from_millis(2);

/// Those of one thread that have stepped aside since the first did.
#[derive(Default)]
struct Group {
    count: usize,
    wakers: Vec<Waker>,
    has_timer: bool,
}

#[derive(Clone)]
struct SharedGroup {
    group: Arc<Mutex<Group>>,
    /// A forked child has neither the parent's timer nor, perhaps, a lock that is free.
    generation: Generation,
}

thread_local! {
    static GROUP: RefCell<Option<SharedGroup>> = const { RefCell::new(None) };
}

/// Dropping it wakes the rest of a group.
pub(super) struct WakeOnDrop {
    shared: SharedGroup,
    is_timer: bool,
}

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        if self.shared.generation.is_inherited() {
            return;
        }
        let mut group = lock(&self.shared.group);
        let wakers = std::mem::take(&mut group.wakers);
        (group.count, group.has_timer) = (0, group.has_timer && !self.is_timer);
        drop(group);
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// Has `waker` woken soon. The future must keep the result until it is polled again.
pub(super) fn step_aside(node: &Node, waker: &Waker) -> Option<Box<WakeOnDrop>> {
    let mut is_woken_later = false;
    let duty = GROUP.try_with(|shared| {
        let shared = &mut *shared.borrow_mut();
        shared.take_if(|it| it.generation.is_inherited());
        let shared = shared.get_or_insert_with(|| SharedGroup {
            group: Arc::default(),
            generation: Generation::current(),
        });
        let mut group = lock(&shared.group);
        group.count += 1;
        is_woken_later = group.count > SELF_WAKING;
        group.wakers.extend(is_woken_later.then(|| waker.clone()));
        let is_timer = is_woken_later && !std::mem::replace(&mut group.has_timer, true);
        (is_timer || group.count == 1).then(|| WakeOnDrop { shared: shared.clone(), is_timer })
    });
    if !is_woken_later {
        waker.wake_by_ref();
    }
    match duty.ok().flatten()? {
        timer if timer.is_timer => {
            // A cluster that ends drops its timers, which does as well.
            node.schedule(Instant::now() + LONGEST_WAIT, |_| drop(timer)).detach();
            None
        }
        first => Some(Box::new(first)),
    }
}
