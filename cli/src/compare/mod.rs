//! `ringleader compare`: finds the benchmarks that two builds share, and has them measured in pairs.

mod building;
mod criterion;
mod process;
mod report;
mod runner;
mod spreading;
mod statistics;

use std::collections::HashSet;
use std::ffi::OsString;
use std::io::Write;

use building::Targets;
use criterion::Listing;
use process::Executable;
use report::{Report, Row};
use runner::{Benchmark, Runner, SIDES, Settings};

use crate::output::{Result, print};
use crate::text::plain;

pub const USAGE: &str = "ringleader compare [OPTIONS] --base REV [FILTER] [-- CARGO_ARGUMENTS...]
       ringleader compare [OPTIONS] OLD NEW [FILTER]";
const NOT_CRITERION: &str = "is not a benchmark of criterion 0.5 or later";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// Two executables, unless --base is given; then a regular expression for the benchmarks' names
    #[arg(value_name = "OLD NEW FILTER", value_hint = clap::ValueHint::FilePath)]
    operands: Vec<OsString>,
    /// Build this git revision and the working tree with `cargo bench`, and compare them
    #[arg(long, value_name = "REV")]
    base: Option<String>,
    /// For `cargo bench`, such as `--bench parsing --features simd`
    #[arg(last = true, requires = "base")]
    cargo_arguments: Vec<OsString>,
    #[command(flatten)]
    settings: Settings,
    /// Print Markdown, for a pull request
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hosts: spreading::Hosts,
}

pub fn run(options: Options) -> Result {
    let is_built = options.base.is_some();
    let (paths, filter) = match options.operands.split_at_checked(if is_built { 0 } else { 2 }) {
        Some((paths, [])) => (paths, None),
        Some((paths, [filter])) => (paths, Some(filter.to_string_lossy())),
        _ => {
            let why = format!("expected OLD and NEW, or else --base\n\nUsage: {USAGE}\n");
            clap::Error::raw(clap::error::ErrorKind::WrongNumberOfValues, why).exit()
        }
    };
    let hosts = options.hosts.find()?;
    let (mut targets, _lock) = match &options.base {
        Some(revision) => building::build(revision, &options.cargo_arguments)
            .map(|(targets, lock)| (targets, Some(lock)))?,
        None => {
            ([(String::new(), [Some(given(&paths[0])?), Some(given(&paths[1])?)])].into(), None)
        }
    };
    let cluster = spreading::start(hosts, targets.values_mut().flatten().flatten())?;
    let mut runners = Vec::new();
    for worker in cluster.workers() {
        let (host, pool) = (cluster.host_of(&worker)?, cluster.pool_of([worker])?);
        let runner = Runner { host, pool, settings: &options.settings };
        runner.choose_cpus().map_err(|it| it.cause)?;
        runners.push(runner);
    }

    let mut report = Report { threshold: options.settings.threshold, ..Report::default() };
    let runner = runners.first().ok_or("no host has a worker")?;
    let benchmarks = pair_up(runner, &targets, filter.as_deref(), is_built, &mut report)?;
    report.rows.extend(spreading::compare_all(&runners, &benchmarks)?);
    if report.rows.is_empty() && report.unpaired.iter().all(Vec::is_empty) {
        let matching = filter.map_or(String::new(), |it| format!(" that matches {it:?}"));
        return Err(format!("there is no criterion benchmark{matching}").into());
    }
    print(&match (options.json, options.markdown) {
        (true, _) => report.to_json(),
        (_, true) => report.to_markdown(),
        _ => report.to_table(),
    })?;
    let bad = report.tally(&["slower", "failed"]);
    if bad.is_empty() { Ok(()) } else { Err(bad.into()) }
}

fn given(path: &OsString) -> Result<Executable> {
    // With a bare name, `Command` would look in `PATH`.
    let whole = std::fs::metadata(path).and_then(|_| std::path::absolute(path));
    let path = whole.map_err(|cause| format!("cannot use {path:?}: {cause}"))?;
    Ok(Executable { path, artifact: None, package: None })
}

/// Returns the benchmarks that both sides have, and puts the rest in the report. An executable that
/// cannot be listed ends the comparison only if the user has named it.
fn pair_up(
    runner: &Runner,
    targets: &Targets,
    filter: Option<&str>,
    is_built: bool,
    report: &mut Report,
) -> Result<Vec<Benchmark>> {
    let mut listed = Vec::new();
    for (target, executables) in targets {
        match list(runner, executables, filter, is_built) {
            Ok(Some(titles)) => listed.push((target, executables, titles)),
            Ok(None) => {
                _ = writeln!(std::io::stderr(), "Skipping {target:?}, which {NOT_CRITERION}.")
            }
            Err(cause) if is_built => {
                report.rows.push(Row { name: target.clone(), host: None, outcome: Err(cause) });
            }
            Err(cause) => return Err(Vec::from_iter(cause.lines().map(plain)).join("\n").into()),
        }
    }

    let sets: Vec<[HashSet<_>; 2]> =
        listed.iter().map(|it| it.2.each_ref().map(HashSet::from_iter)).collect();
    let mut benchmarks = Vec::new();
    for ((target, executables, titles), own) in listed.iter().zip(&sets) {
        let name = |title: &String| {
            let owners = sets.iter().filter(|it| it.iter().any(|set| set.contains(title)));
            if owners.count() > 1 { format!("{target}: {title}") } else { title.clone() }
        };
        for side in [0, 1] {
            let unpaired = titles[side].iter().filter(|it| !own[1 - side].contains(it));
            report.unpaired[side].extend(unpaired.map(name));
        }
        let [Some(old), Some(new)] = executables else { continue };
        for title in titles[1].iter().filter(|it| own[0].contains(it)) {
            let executables = [old.clone(), new.clone()];
            benchmarks.push(Benchmark { name: name(title), title: title.clone(), executables });
        }
    }
    Ok(benchmarks)
}

/// The titles of both sides. `None` if neither is criterion's, and they `may_be_skipped`.
fn list(
    runner: &Runner,
    executables: &[Option<Executable>; 2],
    filter: Option<&str>,
    may_be_skipped: bool,
) -> std::result::Result<Option<[Vec<String>; 2]>, String> {
    let (mut titles, mut complaints) = ([vec![], vec![]], Vec::new());
    for (side, executable) in executables.iter().enumerate() {
        let Some(executable) = executable else { continue };
        let subject = format!("{} {:?}", SIDES[side], executable.path);
        match runner.list(&subject, executable, filter).map_err(|it| it.cause)? {
            Listing::Titles(found) => titles[side] = found,
            Listing::NotCriterion(end) => {
                complaints
                    .push(format!("{subject} {NOT_CRITERION}: with criterion's flags it {end}"));
            }
        }
    }
    match complaints.len() {
        0 => Ok(Some(titles)),
        all if may_be_skipped && all == executables.iter().flatten().count() => Ok(None),
        _ => Err(complaints.remove(0)),
    }
}
