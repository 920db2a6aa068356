//! Runs each row's contenders in turn, and prints a Markdown table.
//!
//! A virtual machine can change speed every few seconds, so a ratio is taken within each round, and
//! the median over the rounds is printed.

use std::time::Duration;

use crate::measure::Sample;
use crate::ours;
use crate::scripted::Executor;

const ROUNDS: usize = 11;
/// A bare round trip of a cache line takes less than this while the machine is in its quick state.
const QUICK: f64 = 300.0;
const IDLE: Duration = Duration::from_secs(2);
const LONG_MAP: u64 = 100_000_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Figure {
    P50,
    P99,
    Rate,
    Cpu,
}

impl Figure {
    const ALL: [Self; 4] = [Self::P50, Self::P99, Self::Rate, Self::Cpu];

    fn of(self, sample: &Sample) -> f64 {
        [sample.p50, sample.p99, sample.rate, sample.cpu][self as usize]
    }

    pub fn show(self, value: f64) -> String {
        let scaled = |units: [&str; 3]| {
            let step = (value.log10() / 3.0).clamp(0.0, 2.0) as usize;
            let value = value / 1000_f64.powi(step as i32);
            format!(
                "{value:.0$} {1}",
                (2.999 - value.log10()).clamp(0.0, 2.0) as usize,
                units[step]
            )
        };
        match self {
            _ if value.is_nan() => String::new(),
            Self::P50 | Self::P99 if value >= 1e9 => format!("{:.2} s", value / 1e9),
            Self::P50 | Self::P99 => scaled(["ns", "µs", "ms"]),
            Self::Rate => scaled(["/s", "k/s", "M/s"]),
            Self::Cpu => format!("{:.1} %", value * 100.0),
        }
    }
}

struct Contender {
    name: &'static str,
    sample: Box<dyn Fn() -> Sample>,
    /// Bounds on ringleader's figure over this one's: at least for a rate, else at most.
    goals: Vec<(Figure, f64)>,
}

/// A contender's medians over the rounds.
pub struct Latency {
    pub name: &'static str,
    pub p50: f64,
    pub p99: f64,
}

pub struct Row {
    name: String,
    /// Ringleader, then its references.
    contenders: Vec<Contender>,
    is_by_state: bool,
}

impl Row {
    pub fn new(name: impl Into<String>, ours: impl Fn() -> Sample + 'static) -> Self {
        Self { name: name.into(), contenders: Vec::new(), is_by_state: false }.against(
            "ringleader",
            ours,
            &[],
        )
    }

    pub fn against(
        mut self,
        name: &'static str,
        sample: impl Fn() -> Sample + 'static,
        goals: &[(Figure, f64)],
    ) -> Self {
        self.contenders.push(Contender { name, sample: Box::new(sample), goals: goals.to_vec() });
        self
    }

    /// Adds those of `executors` that are installed.
    pub fn beside(self, executors: &[Executor], request: &str) -> Self {
        let installed = executors.iter().filter(|it| it.is_installed());
        installed.fold(self, |row, it| row.against(it.name, it.sampler(request.into()), &[]))
    }

    /// Reports the machine's quick and slow states apart. Its first reference must be the floor.
    pub fn by_state(self) -> Self {
        Self { is_by_state: true, ..self }
    }

    fn print(self) -> Vec<Latency> {
        let round = |_| self.contenders.iter().map(|it| (it.sample)()).collect::<Vec<_>>();
        if !self.is_by_state {
            return self.print_rounds(&self.name, &(0..ROUNDS).map(round).collect::<Vec<_>>());
        }
        let (rounds, mut states): (Vec<_>, [Vec<_>; 2]) =
            ((0..8 * ROUNDS).map(round).collect(), <_>::default());
        // A round counts if the floor was in the same state just before ringleader's turn, and after.
        for pair in
            rounds.windows(2).filter(|pair| (pair[0][1].p50 < QUICK) == (pair[1][1].p50 < QUICK))
        {
            states[usize::from(pair[1][1].p50 >= QUICK)].push(pair[1].clone());
        }
        let seen = ["quick", "slow"].into_iter().zip(states).filter(|it| !it.1.is_empty());
        let print = |(state, rounds): (_, Vec<_>)| {
            self.print_rounds(&format!("{}: {state}, {} rounds", self.name, rounds.len()), &rounds)
        };
        seen.flat_map(print).collect()
    }

    fn print_rounds(&self, title: &str, rounds: &[Vec<Sample>]) -> Vec<Latency> {
        let typical =
            |figure: Figure, at: usize| median(rounds.iter().map(|it| figure.of(&it[at])));
        for (at, contender) in self.contenders.iter().enumerate() {
            let figures = Figure::ALL.map(|it| it.show(typical(it, at)));
            let verdicts = contender.goals.iter().map(|&(figure, bound)| {
                let ratio = median(rounds.iter().map(|it| figure.of(&it[0]) / figure.of(&it[at])));
                let (sign, is_met) = if figure == Figure::Rate {
                    ('≥', ratio >= bound)
                } else {
                    ('≤', ratio <= bound)
                };
                let name = format!("{figure:?}").to_lowercase();
                format!("{name} × {ratio:.2} ({sign} {bound:.2}: {})", verdict(is_met))
            });
            let work = if at == 0 { title } else { "" };
            let verdicts = verdicts.collect::<Vec<_>>().join(", ");
            println!("| {work} | {} | {} | {verdicts} |", contender.name, figures.join(" | "));
        }
        let names = self.contenders.iter().map(|it| it.name).enumerate();
        names
            .map(|(at, name)| Latency {
                name,
                p50: typical(Figure::P50, at),
                p99: typical(Figure::P99, at),
            })
            .collect()
    }
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "missed" }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Returns the latencies of the first row that it has run.
pub fn print(rows: Vec<Row>, filters: &[&str]) -> Option<Vec<Latency>> {
    let is_wanted = |name: &str| filters.is_empty() || filters.iter().any(|it| name.contains(it));
    // First, because the allocator keeps memory that other rows have used.
    let map_memory = is_wanted("memory of a long map").then(|| ours::map_memory(LONG_MAP));
    println!("| Work | Contender | p50 | p99 | Rate | CPU | Ringleader over it (goal) |");
    println!("|---|---|--:|--:|--:|--:|---|");
    let latencies: Vec<_> =
        rows.into_iter().filter(|row| is_wanted(&row.name)).map(Row::print).collect();
    let megabytes = |bytes: u64| bytes as f64 / 1e6;
    if is_wanted("idle cluster") {
        let (memory, wakeups) = (megabytes(ours::idle_memory()), ours::idle_wakeups(IDLE));
        println!(
            "\nAn idle worker has {memory:.2} MB of private memory (≤ 5: {}).",
            verdict(memory <= 5.0)
        );
        println!(
            "An idle cluster wakes {wakeups} times in {IDLE:?} (0: {}).",
            verdict(wakeups == 0.0)
        );
    }
    if let Some([early, late]) = map_memory.map(|it| it.map(megabytes)) {
        println!(
            "In a map of {LONG_MAP} jobs the leader peaks at {early:.1} MB by the millionth, and at {late:.1} MB by the last."
        );
    }
    latencies.into_iter().next()
}
