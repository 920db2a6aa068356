//! Uses every feature at once, here and through two bridges, while it kills, stops and resumes its
//! own workers and bridges. It exits with 1 if anything hangs, leaks, runs twice or is wrong.
//!
//! `cargo run --release --example storm -- [--seconds N] [--seed S]`
//!
//! The seed fixes the choices, but not how they interleave.

mod actors;
mod bridges;
mod chaos;
mod levels;
mod loads;
mod processes;
mod stopping;
mod streams;
mod tally;
mod tasks;
mod watchdog;
mod yielding;

use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bridges::Bridges;
use fastrand::Rng;
use levels::Levels;
use ringleader::{BufferMut, Cluster};
use tally::TALLY;

const USAGE: &str = "usage: storm [--seconds N] [--seed S]";

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn start(bridges: &Bridges) -> Result<Cluster> {
    let builder = Cluster::builder().workers(3).standby(1).cancel_grace(stopping::GRACE);
    Ok(builder.connect_all(bridges.hosts()).start()?)
}

fn storm(length: Duration, mut random: Rng) -> Result {
    let mut bridges = Bridges::start()?;
    // What a process makes once and keeps: a heap that is large enough, its open executable, and tokio.
    drop(BufferMut::<u8>::zeroed(256 << 20)?);
    start(&bridges)?.leader().call(yielding::mix_later::job(tasks::numbers(1), 0, 0))?;
    let before = Levels::settled()?;

    let cluster = Arc::new(start(&bridges)?);
    watchdog::start(Arc::downgrade(&cluster));
    let (changes, first) = (cluster.subscribe(), cluster.workers());
    let end = Instant::now() + length;
    std::thread::scope(|scope| {
        for (name, load) in loads::ALL {
            let (cluster, mut random) = (&*cluster, random.fork());
            scope.spawn(move || {
                let mut rounds = 0;
                while Instant::now() < end {
                    rounds += watchdog::watch(name, || load(cluster, &mut random)).iter().count();
                }
                println!("{name}: {rounds} rounds");
            });
        }
        chaos::Chaos::new(&mut bridges, first, &changes, random.fork()).rage(end)
    })?;
    watchdog::watch("the release of shared memory", || levels::wait_for_empty_heaps(&cluster));
    watchdog::watch("the shutdown", || cluster.shutdown())?;
    changes.try_iter().for_each(|change| TALLY.note(&change));
    drop((cluster, changes));
    before.wait_for_return()?;
    TALLY.check_blame();
    tasks::check_ends();
    tasks::check_runs();
    Ok(())
}

fn options(arguments: &[String]) -> Option<(u64, u64)> {
    let (mut seconds, mut seed) = (10, 1);
    for pair in arguments.chunks(2) {
        match pair {
            [flag, value] if flag == "--seconds" => seconds = value.parse::<u32>().ok()?.into(),
            [flag, value] if flag == "--seed" => seed = value.parse().ok()?,
            _ => return None,
        }
    }
    Some((seconds, seed))
}

fn run(arguments: &[String]) -> Result<ExitCode> {
    if let [flag, address] = arguments
        && flag == bridges::FLAG
    {
        bridges::stand(address)?;
    }
    let Some((seconds, seed)) = options(arguments) else {
        eprintln!("{USAGE}");
        return Ok(ExitCode::from(2));
    };
    if !processes::is_marked() {
        let folder = tempfile::Builder::new().prefix(&processes::prefix()).tempdir()?;
        let mut again = Command::new(std::env::current_exe()?);
        return Err(again.args(arguments).env(processes::FOLDER, folder.path()).exec().into());
    }
    if let Err(cause) = storm(Duration::from_secs(seconds), Rng::with_seed(seed)) {
        TALLY.violation(format_args!("the storm could not go on: {cause}"));
    }
    TALLY.conclude()
}

#[ringleader::main]
fn main() -> ExitCode {
    run(&std::env::args().skip(1).collect::<Vec<_>>()).unwrap_or_else(|cause| {
        eprintln!("storm: {cause}");
        ExitCode::FAILURE
    })
}
