//! Uses every feature at once, here and through two bridges, while it kills, stops and resumes its
//! own workers and bridges. It exits with 1 if anything hangs, leaks, runs twice or is wrong.
//!
//! `cargo run --release --example storm -- [--seconds N] [--seed S] [--only LOAD]`
//!
//! The seed fixes the choices, but not how they interleave. With `--only`, four threads run that load.

mod actors;
mod apart;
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

const USAGE: &str = "usage: storm [--seconds N] [--seed S] [--only LOAD]";

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn start(bridges: &Bridges) -> Result<Cluster> {
    let builder = Cluster::builder().workers(3).standby(1).cancel_grace(stopping::GRACE);
    Ok(builder.connect_all(bridges.hosts()).start()?)
}

struct Options {
    seconds: u32,
    seed: u64,
    loads: Vec<(&'static str, loads::Load)>,
}

fn storm(Options { seconds, seed, loads }: Options) -> Result {
    let mut random = Rng::with_seed(seed);
    let mut bridges = Bridges::start()?;
    // What a process makes once and keeps: a heap that is large enough, its open executable, and tokio.
    drop(BufferMut::<u8>::zeroed(256 << 20)?);
    start(&bridges)?.leader().call(yielding::mix_later::job(tasks::numbers(1), 0, 0))?;
    let before = Levels::settled()?;

    let cluster = Arc::new(start(&bridges)?);
    watchdog::start(Arc::downgrade(&cluster));
    let (changes, first) = (cluster.subscribe(), cluster.workers());
    let end = Instant::now() + Duration::from_secs(seconds.into());
    std::thread::scope(|scope| {
        for (name, load) in loads {
            let (cluster, mut random) = (&*cluster, random.fork());
            scope.spawn(move || {
                let (mut rounds, mut longest) = (0, Duration::ZERO);
                while let began = Instant::now()
                    && began < end
                {
                    rounds += watchdog::watch(name, || load(cluster, &mut random)).iter().count();
                    longest = longest.max(began.elapsed());
                }
                println!("{name}: {rounds} rounds, the longest of {longest:.1?}");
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

fn options(arguments: &[String]) -> Option<Options> {
    let mut options = Options { seconds: 10, seed: 1, loads: loads::ALL.into() };
    for pair in arguments.chunks(2) {
        match pair {
            [flag, value] if flag == "--seconds" => options.seconds = value.parse().ok()?,
            [flag, value] if flag == "--seed" => options.seed = value.parse().ok()?,
            [flag, name] if flag == "--only" => {
                options.loads = vec![loads::ALL.into_iter().find(|it| it.0 == name)?; 4];
            }
            _ => return None,
        }
    }
    Some(options)
}

fn run(arguments: &[String]) -> Result<ExitCode> {
    if let [flag, address] = arguments
        && flag == bridges::FLAG
    {
        bridges::stand(address)?;
    }
    if arguments == [chaos::STOP_LEADER] {
        return chaos::stop_parent().map(|()| ExitCode::SUCCESS);
    }
    let Some(options) = options(arguments) else {
        eprintln!("{USAGE}");
        return Ok(ExitCode::from(2));
    };
    if !processes::is_marked() {
        let folder = tempfile::Builder::new().prefix(&processes::prefix()).tempdir()?;
        let mut again = Command::new(std::env::current_exe()?);
        return Err(again.args(arguments).env(processes::FOLDER, folder.path()).exec().into());
    }
    if let Err(cause) = storm(options) {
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
