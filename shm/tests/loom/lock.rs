//! The lock of a connection.

use std::sync::Arc;

use loom::cell::Cell;
use loom::thread;
use ringleader_shm::Lock;

use crate::model;

#[test]
fn three_threads_each_get_the_lock_alone_and_see_what_the_last_did() {
    model(3, || {
        let count = Arc::new(Lock::new(Cell::new(0)));
        let add = |count: &Lock<Cell<u32>>| {
            let count = count.lock();
            count.set(count.get() + 1);
        };
        let others = [count.clone(), count.clone()].map(|count| thread::spawn(move || add(&count)));
        add(&count);
        others.into_iter().for_each(|it| it.join().unwrap());
        assert_eq!(count.lock().get(), 3);
    });
}
