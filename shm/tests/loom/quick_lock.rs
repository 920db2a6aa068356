//! The peers' lock. It may miss a wake-up by design, so its sleeps time out.

use std::rc::Rc;

use loom::cell::UnsafeCell;
use loom::thread;
use ringleader_shm::QuickLock;

use crate::model;

#[test]
fn each_holder_sees_what_the_last_one_wrote() {
    model(3, || {
        let lock = Rc::new(QuickLock::new(UnsafeCell::new(0)));
        let count = move || {
            // SAFETY: loom fails the model if this races with the other thread's.
            lock.lock().with_mut(|it| unsafe { std::ptr::replace(it, *it + 1) })
        };
        let other = thread::spawn(count.clone());
        assert_eq!(count() + other.join().unwrap(), 1);
    });
}
