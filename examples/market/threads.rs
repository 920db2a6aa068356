//! The same graph on threads and bounded channels.

use std::path::Path;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::Instant;

use super::model::*;

const BOUND: usize = 1024;

fn record_batches(ticks: &Receiver<Tick>, path: &Path) -> std::io::Result<()> {
    let mut recorder = new_recorder(path);
    while let Ok(first) = ticks.recv() {
        let deadline = Instant::now() + BATCH.1;
        let next = || ticks.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok();
        let batch = [first].into_iter().chain(std::iter::from_fn(next)).take(BATCH.0);
        record(&mut recorder, batch.collect());
    }
    write_record(&recorder)
}

pub fn run(schedule: Schedule, record_path: &Path) -> std::io::Result<Outcome> {
    let (to_recorder, recorded) = sync_channel(BOUND);
    let (to_strategy, tops) = sync_channel(BOUND);
    let (to_main, signals) = sync_channel(BOUND);
    std::thread::scope(|scope| {
        let to_books = [to_strategy.clone(), to_strategy].map(|to_strategy| {
            let (to_book, ticks) = sync_channel(BOUND);
            scope.spawn(move || {
                let mut books = empty_books();
                ticks.iter().all(|tick| to_strategy.send(update(&mut books, tick)).is_ok())
            });
            to_book
        });
        for number in 0..FEEDS {
            let (to_books, to_recorder) = (to_books.clone(), to_recorder.clone());
            let send = move |tick: Tick| {
                to_books[tick.symbol as usize % 2].send(tick).and(to_recorder.send(tick)).is_ok()
            };
            scope.spawn(move || feed(number, schedule).all(send));
        }
        drop((to_books, to_recorder));
        scope.spawn(move || {
            let mut strategy = new_strategy();
            set_threshold(&mut strategy, THRESHOLD);
            tops.iter().all(|top| to_main.send(advise(&mut strategy, top)).is_ok())
        });
        let recorder = scope.spawn(move || record_batches(&recorded, record_path));
        let mut outcome = Outcome::default();
        signals.iter().for_each(|signal| outcome.add(signal));
        recorder.join().expect("the recorder does not panic").map(|()| outcome)
    })
}
