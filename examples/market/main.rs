//! Market data as a stateful graph: two feeds, order books routed by symbol, a strategy, and a
//! recorder on the side.
//!
//! `cargo run --release --example market -- [SECONDS]` runs it three times at 20,000 ticks a second:
//! on threads, in processes, and in processes that are being killed. It prints the latencies, and
//! fails unless all three give the same signals and the same record.

mod model;
mod processes;
mod threads;

use std::error::Error;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use model::{Advice, FEEDS, Outcome, Schedule};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use ringleader::Cluster;
use ringleader::graph::RunningGraph;

const TICKS_PER_SECOND: u64 = 20_000;
/// The time that the workers have to start.
const LEAD: Duration = Duration::from_secs(1);
const KILL_EVERY: Duration = Duration::from_millis(100);

fn schedule(seconds: u64) -> Schedule {
    let each = TICKS_PER_SECOND / u64::from(FEEDS);
    Schedule {
        start: model::now() + LEAD.as_nanos() as u64,
        ticks: seconds * each,
        gap: 1_000_000_000 / each,
    }
}

/// Kills each worker of the graph in turn, until `done` is dropped.
fn kill_workers(cluster: &Cluster, graph: &RunningGraph, done: &mpsc::Receiver<()>) {
    let (mut pause, mut turn) = (LEAD, 0);
    while done.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
        let workers: Vec<_> = graph.status().stages.into_iter().flat_map(|it| it.workers).collect();
        if let Some(Ok(worker)) =
            workers.get(turn % workers.len().max(1)).map(|&id| cluster.worker(id))
        {
            let _ = kill(Pid::from_raw(worker.pid() as i32), Signal::SIGKILL);
        }
        (pause, turn) = (KILL_EVERY, turn + 1);
    }
}

/// Also returns how many workers have died.
fn run_in_processes(
    seconds: u64,
    record: &Path,
    kills: bool,
) -> ringleader::Result<(Outcome, u64)> {
    let cluster = Cluster::builder().workers(0).name("market").start()?;
    let (graph, signals) = processes::start(&cluster, schedule(seconds), record)?;
    let (mut outcome, (working, done)) = (Outcome::default(), mpsc::channel());
    std::thread::scope(|scope| {
        let (cluster, graph, _working) = (&cluster, &graph, working);
        kills.then(|| scope.spawn(move || kill_workers(cluster, graph, &done)));
        signals.iter().try_for_each(|signal| signal.map(|it| outcome.add(it)))
    })?;
    graph.finish()?;
    Ok((outcome, graph.status().stages.iter().map(|it| it.deaths).sum()))
}

#[ringleader::main]
fn main() -> Result<(), Box<dyn Error>> {
    let seconds = std::env::args().nth(1).map_or(Ok(3), |text| text.parse::<u16>());
    let seconds =
        seconds.map_err(|_| "the only argument is a number of seconds, up to 65535")?.into();
    let path = std::env::temp_dir().join(format!("ringleader-market-{}.csv", std::process::id()));
    let take_record = || {
        std::fs::read_to_string(&path).and_then(|text| std::fs::remove_file(&path).map(|()| text))
    };
    let print = |name: &str, outcome: &mut Outcome| {
        println!(
            "{name:<24} p50 {:>8.1?}   p99 {:>8.1?}",
            outcome.latency(50),
            outcome.latency(99)
        );
    };

    let mut expected = threads::run(schedule(seconds), &path)?;
    let expected_record = take_record()?;
    print("threads", &mut expected);
    for kills in [false, true] {
        let (mut outcome, deaths) = run_in_processes(seconds, &path, kills)?;
        print(&format!("processes, {deaths} killed"), &mut outcome);
        if take_record()? != expected_record || outcome.signals != expected.signals {
            return Err("the processes have not given what the threads have".into());
        }
    }
    let signals = || expected.signals.values().flatten();
    let trades = signals().filter(|it| it.0 != Advice::Hold).count();
    println!(
        "All three gave the same {} signals, {trades} of them to trade, and the same record.",
        signals().count()
    );
    Ok(())
}
