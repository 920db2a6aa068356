//! The tasks that speak to a criterion executable, through flags and files that 0.5 and 0.8 share.
//!
//! A benchmark has an *id*, which filters match, and a *title*, which `--list` prints. The title is
//! the id, cut to 100 bytes and `...`, and with ` #2` and so on if that is taken.

use std::path::Path;

use ringleader::{data, task};
use serde::Deserialize;

use super::process::{Ended, Executable, PANIC, scratch_folder};
use super::statistics::lower_quartile;
use crate::output::Result;

/// Not `base`, which is the user's if a benchmark chooses its own output folder.
const BASELINE: &str = "ringleader";
/// A measurement is short, so that both halves of a pair meet the same machine. Criterion's own
/// analysis is not used.
const FLAGS: &str = "--bench --noplot --nresamples 2 --warm-up-time 0.005 --measurement-time 0.01";

#[data]
pub enum Listing {
    /// The last line of each, since a benchmark may print lines of its own between them.
    Titles(Vec<String>),
    /// With how it has ended.
    NotCriterion(String),
}

#[data]
#[derive(Clone, Copy)]
pub enum Sampling {
    /// Many samples, most of which are too short for other work to interrupt.
    Many,
    /// Two samples. Unlike the time flags, this holds for a group that sets its own times.
    Quick,
}

#[data]
#[derive(Clone)]
pub struct Request {
    pub title: String,
    /// It is known after the first measurement.
    pub id: Option<String>,
    pub sampling: Sampling,
    pub cpus: Vec<usize>,
}

#[data]
pub struct Measurement {
    pub id: String,
    /// Of one iteration, in nanoseconds unless the benchmark measures something else.
    pub time: f64,
}

/// `benchmark.json`.
#[derive(Deserialize)]
struct Names {
    full_id: String,
    title: String,
}

/// `sample.json`.
#[derive(Deserialize)]
struct Samples {
    iters: Vec<f64>,
    times: Vec<f64>,
}

#[task]
pub fn list(executable: Executable, filter: Option<String>) -> Result<Listing> {
    // Criterion 0.5 has no `--help`, but it has words of its own for this mistake. Older versions
    // stop before that, at `--format`.
    let mistake = ["--bench", "--format", "terse", "--profile-time", "0"];
    let probe = Ended::run(executable.command()?.args(mistake), None)?;
    let stderr = probe.stderr.text();
    if !stderr.contains("Profile time must be") {
        return match probe.status.code() {
            Some(_) if !stderr.contains(PANIC) => Ok(Listing::NotCriterion(probe.describe())),
            _ => Err(probe.describe().into()),
        };
    }
    let listing =
        Ended::run(executable.command()?.args(["--bench", "--list", "--"]).args(filter), None)?;
    listing.check()?;
    let text = listing.stdout()?;
    let titles = text.split('\n').filter_map(|it| it.strip_suffix(": benchmark"));
    Ok(Listing::Titles(titles.map(Into::into).collect()))
}

#[task]
pub fn measure(executable: Executable, request: Request) -> Result<Measurement> {
    let home = tempfile::tempdir_in(scratch_folder()?)?;
    let mut command = executable.command()?;
    // One level down, because criterion takes a group called `..` for a path.
    command.env("CRITERION_HOME", home.path().join("criterion")).env_remove("CARGO_CRITERION_PORT");
    command.args(FLAGS.split(' ')).args(["--save-baseline", BASELINE]);
    match request.sampling {
        Sampling::Many => command.args(["--sample-size", "30"]),
        Sampling::Quick => command.args(["--quick", "--significance-level", "0.99"]),
    };
    match &request.id {
        Some(id) => command.args(["--exact", "--", id]),
        None => command.arg(pattern(&request.title)),
    };
    Ended::run(&mut command, Some(&request.cpus))?.check()?;

    let mut saved = read_all(home.path())?;
    if saved.len() > 1 {
        saved.retain(|(names, _)| names.title.rsplit('\n').next() == Some(&request.title));
    }
    match &saved[..] {
        [(names, Samples { iters, times })] => {
            let time = lower_quartile(times.iter().zip(iters).map(|(time, iters)| time / iters));
            let time = time.filter(|&it| it > 0.0).ok_or("measured no time")?;
            Ok(Measurement { id: names.full_id.clone(), time })
        }
        [] => Err("saved no samples in CRITERION_HOME".into()),
        _ => Err("has several benchmarks whose names end with this line".into()),
    }
}

/// A regular expression for the ids that can have this title.
fn pattern(title: &str) -> String {
    let unnumbered = title.rsplit_once(" #").map_or(title, |it| it.0);
    let forms = [title, unnumbered].map(|form| match form.strip_suffix("...") {
        Some(start) => format!("^{}", start.escape_unicode()),
        None => format!("^{}$", form.escape_unicode()),
    });
    format!("(?m){}", forms.join("|"))
}

/// A benchmark's folder is one to three levels down, under a name that cannot be told from its title.
fn read_all(folder: &Path) -> Result<Vec<(Names, Samples)>> {
    let read = |file| std::fs::read(folder.join(BASELINE).join(file));
    let mut saved = Vec::new();
    if let (Ok(names), Ok(samples)) = (read("benchmark.json"), read("sample.json")) {
        saved.push((serde_json::from_slice(&names)?, serde_json::from_slice(&samples)?));
    }
    for entry in std::fs::read_dir(folder).into_iter().flatten() {
        saved.extend(read_all(&entry?.path())?);
    }
    Ok(saved)
}
