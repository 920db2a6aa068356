//! The graph, with a process for each feed, book, strategy and recorder.

use std::path::Path;

use ringleader::graph::{Output, RunningGraph, Source};
use ringleader::{Cluster, Result};

use super::model::*;

/// The feeds must not begin before this has returned.
pub fn start(
    cluster: &Cluster,
    schedule: Schedule,
    record_path: &Path,
) -> Result<(RunningGraph, Output<Signal>)> {
    let graph = cluster.graph();
    let [first, second] = [0, 1].map(|number| {
        let source = Source::new(feed::job(number, schedule));
        graph.source(source.name(format!("feed {}", number + 1)).resumable())
    });
    let ticks = first.merge(second);

    let recorder = record::stage().init(new_recorder::job(record_path)).finish(write_record::job());
    ticks.clone().batch(BATCH.0, BATCH.1).sink(recorder.name("recorder").checkpoint_every(10_000));

    let books =
        update::stage().workers(2).init(empty_books::job()).route_by(|tick: &Tick| tick.symbol);
    let strategy = advise::stage().init(new_strategy::job());
    let signals = ticks
        .then(books.name("books").checkpoint_every(10_000))
        .then(strategy.name("strategy").checkpoint_every(10_000))
        .output();

    let running = graph.start()?;
    running.stage("strategy")?.apply(set_threshold::job(THRESHOLD))?;
    Ok((running, signals))
}
