//! Starts a worker on each host, hands out the benchmarks, and shows the progress.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ringleader::launcher::Ssh;
use ringleader::{Cluster, Host, Key, WaitPolicy};

use super::process::Executable;
use super::report::{Row, interval};
use super::runner::{Benchmark, Runner};
use super::statistics::Estimate;
use crate::hosts;
use crate::output::Result;
use crate::text::plain;

/// A benchmark whose host is lost begins again in the next round.
const ROUNDS: usize = 2;

#[derive(clap::Args)]
#[command(next_help_heading = "Other hosts, each of which measures one benchmark at a time")]
#[command(mut_arg("format", |it| it.long("machine-format")))]
pub struct Hosts {
    /// The hosts of this file, through ssh [env: RINGLEADER_MACHINE_FILE]
    #[arg(long, value_name = "FILE")]
    machine_file: Option<PathBuf>,
    #[command(flatten)]
    format: hosts::Format,
    /// A bridge that has --accept-programs; give it once for each
    #[arg(long, value_name = "ADDRESS", requires = "key_file")]
    bridge: Vec<String>,
    /// The key that the bridges have
    #[arg(long, value_name = "FILE", env = "RINGLEADER_KEY_FILE")]
    key_file: Option<PathBuf>,
    /// For bridges that leave their traffic unencrypted
    #[arg(long, requires = "bridge")]
    plain: bool,
}

impl Hosts {
    pub fn find(self) -> Result<Vec<Host>> {
        let variable = std::env::var_os("RINGLEADER_MACHINE_FILE").filter(|it| !it.is_empty());
        let mut hosts = match self.machine_file.or(variable.map(Into::into)) {
            Some(file) => Ssh::new().hosts(&self.format.read(file)?),
            None => Vec::new(),
        };
        if let Some(file) = self.key_file.filter(|_| !self.bridge.is_empty()) {
            let key = Key::read(file)?;
            let bridges = self.bridge.iter().map(|address| Host::bridge(address, &key));
            hosts.extend(bridges.map(|it| if self.plain { it.plain() } else { it }));
        }
        Ok(hosts)
    }
}

/// Benchmarks that shared a host would disturb each other, so each has one worker.
pub fn start<'a>(
    hosts: Vec<Host>,
    executables: impl Iterator<Item = &'a mut Executable>,
) -> Result<Cluster> {
    let is_local = hosts.is_empty();
    let mut builder = Cluster::builder().workers(is_local.into()).wait_policy(WaitPolicy::Sleep);
    for (number, executable) in executables.enumerate().filter(|_| !is_local) {
        builder = builder.artifact(number.to_string(), &executable.path);
        executable.artifact = Some(number.to_string());
    }
    Ok(builder.connect_all(hosts.into_iter().map(|it| it.workers(1))).start()?)
}

pub fn compare_all(runners: &[Runner], benchmarks: &[Benchmark]) -> Result<Vec<Row>> {
    let style = ProgressStyle::with_template("{pos}/{len} {elapsed} {wide_msg}")?;
    let bar = ProgressBar::new(benchmarks.len() as u64).with_style(style);
    bar.enable_steady_tick(Duration::from_secs(1));
    // Each row, and whether it is done.
    let unmeasured = |it: &Benchmark| {
        let outcome = Err("no host was left to measure it".into());
        (Row { name: it.name.clone(), host: None, outcome }, false)
    };
    let mut rows: Vec<_> = benchmarks.iter().map(unmeasured).collect();
    for _ in 0..ROUNDS {
        let waiting = benchmarks.iter().zip(&mut rows).filter(|(_, (_, is_done))| !is_done);
        let queue = Mutex::new(Vec::from_iter(waiting).into_iter());
        let next = || queue.lock().unwrap().next();
        let serve = |runner: &Runner| {
            while queue.lock().unwrap().len() > 0
                && runner.choose_cpus().is_ok()
                && let Some((benchmark, (row, is_done))) = next()
            {
                let name = plain(&benchmark.name);
                bar.set_message(name.clone());
                let show = |it: &Estimate| {
                    bar.set_message(format!("{name}: {} after {} pairs", interval(it), it.pairs));
                };
                let outcome = runner.compare(benchmark, benchmarks.len(), show);
                *is_done = !outcome.as_ref().is_err_and(|it| it.is_host_lost);
                (row.host, row.outcome) =
                    (Some(runner.host.clone()), outcome.map_err(|it| it.cause));
                bar.inc((*is_done).into());
                let news = if *is_done { row.verdict() } else { "its host is lost" };
                let line = format!("{}/{} {name}: {news}", bar.position(), benchmarks.len());
                let _ = bar.suspend(|| writeln!(std::io::stderr(), "{line}"));
            }
        };
        std::thread::scope(|scope| runners.iter().for_each(|it| _ = scope.spawn(|| serve(it))));
    }
    bar.finish_and_clear();
    Ok(rows.into_iter().map(|it| it.0).collect())
}
