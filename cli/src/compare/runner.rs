//! Measures one benchmark after another on one host.

use std::time::{Duration, Instant};

use ringleader::{ErrorKind, Pool};

use super::criterion::{self, Listing, Measurement, Request, Sampling};
use super::process::{Executable, choose_cpus};
use super::statistics::{Estimate, order};
use crate::units;

pub const SIDES: [&str; 2] = ["old", "new"];
/// How much longer than twice a quick measurement one with many samples may take.
const SAMPLING_ALLOWANCE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Settings {
    /// The change that matters
    #[arg(long, value_name = "PERCENT", default_value = "2", value_parser = units::parse_percent)]
    pub threshold: f64,
    /// The time for each benchmark, after which it is `unsure`
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = units::parse_seconds)]
    budget: Duration,
    /// The time after which one process counts as hung
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = units::parse_seconds)]
    timeout: Duration,
    /// How many CPUs each process is pinned to; raise it for benchmarks with threads
    #[arg(long, value_name = "COUNT", default_value = "1")]
    cpus: std::num::NonZeroUsize,
}

pub struct Benchmark {
    /// As it is reported.
    pub name: String,
    pub title: String,
    pub executables: [Executable; 2],
}

#[derive(Clone)]
pub struct Failure {
    pub cause: String,
    /// It was not the benchmark's fault.
    pub is_host_lost: bool,
}

pub struct Runner<'a> {
    pub host: String,
    /// The host's one worker, and its replacements.
    pub pool: Pool,
    pub settings: &'a Settings,
}

impl Runner<'_> {
    pub fn choose_cpus(&self) -> Result<Vec<usize>, Failure> {
        let job = choose_cpus::job(self.settings.cpus.get());
        let cpus = self.pool.call(job.deadline(Instant::now() + self.settings.timeout));
        cpus.map_err(|error| self.lost(&error))
    }

    /// A failure's cause begins with `subject`.
    pub fn list(
        &self,
        subject: &str,
        executable: &Executable,
        filter: Option<&str>,
    ) -> Result<Listing, Failure> {
        let job = criterion::list::job(executable.clone(), filter.map(Into::into));
        self.pool.call(job.timeout(self.settings.timeout)).map_err(|it| self.failure(subject, &it))
    }

    /// `among` is the number of benchmarks in the whole comparison.
    pub fn compare(
        &self,
        benchmark: &Benchmark,
        among: usize,
        show: impl Fn(&Estimate),
    ) -> Result<Estimate, Failure> {
        let end = Instant::now() + self.settings.budget;
        let (mut request, mut pairs) = (self.rehearse(benchmark)?, Vec::new());
        loop {
            let began = Instant::now();
            for _ in 0..2 {
                request.cpus = self.choose_cpus()?;
                let mut pair = [0.0; 2];
                for side in order(pairs.len()) {
                    pair[side] = self.measure(benchmark, side, &request)?.time;
                }
                pairs.push(pair);
            }
            let estimate = Estimate::new(&pairs, self.settings.threshold, among);
            if estimate.is_final() || Instant::now() + began.elapsed() > end {
                return Ok(estimate);
            }
            show(&estimate);
        }
    }

    /// Learns the benchmark's id, and whether both sides can take many samples in a short time.
    fn rehearse(&self, benchmark: &Benchmark) -> Result<Request, Failure> {
        let (title, cpus) = (benchmark.title.clone(), self.choose_cpus()?);
        let mut quick = Request { title, id: None, sampling: Sampling::Quick, cpus };
        let began = Instant::now();
        for side in [0, 1] {
            quick.id = Some(self.measure(benchmark, side, &quick)?.id);
        }
        let limit = began.elapsed() + SAMPLING_ALLOWANCE;
        let many = Request { sampling: Sampling::Many, ..quick.clone() };
        for (side, executable) in SIDES.iter().zip(&benchmark.executables) {
            let job = criterion::measure::job(executable.clone(), many.clone());
            match self.pool.call(job.timeout(limit)) {
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::TimedOut => return Ok(quick),
                Err(error) => return Err(self.failure(side, &error)),
            }
        }
        Ok(many)
    }

    fn measure(
        &self,
        benchmark: &Benchmark,
        side: usize,
        request: &Request,
    ) -> Result<Measurement, Failure> {
        let job = criterion::measure::job(benchmark.executables[side].clone(), request.clone());
        let measurement = self.pool.call(job.timeout(self.settings.timeout));
        measurement.map_err(|error| self.failure(SIDES[side], &error))
    }

    fn failure(&self, subject: &str, error: &ringleader::Error) -> Failure {
        let cause = match error.kind() {
            _ if error.is_outcome_unknown() => return self.lost(error),
            ErrorKind::Launch | ErrorKind::Closed => return self.lost(error),
            ErrorKind::TimedOut => {
                format!("did not end within {} (--timeout)", units::time(self.settings.timeout))
            }
            ErrorKind::Failed => own_words(error),
            _ => format!("could not be measured: {error}"),
        };
        Failure { cause: format!("{subject} {cause}"), is_host_lost: false }
    }

    fn lost(&self, error: &ringleader::Error) -> Failure {
        Failure { cause: format!("host {}: {}", self.host, own_words(error)), is_host_lost: true }
    }
}

/// A task's error, without the names of the task and the worker.
fn own_words(error: &ringleader::Error) -> String {
    let cause = std::error::Error::source(error).filter(|_| error.kind() == ErrorKind::Failed);
    cause.unwrap_or(error).to_string()
}
