//! Runs tests in worker processes, so that one which panics, hangs or segfaults fails alone.
//!
//! `cargo run --example test_runner -- [FILTER...]`
//!
//! It runs the tests whose names contain a filter, or all. Three of them fail on purpose. The exit
//! code is 0 if all passed, 1 if any failed, and 2 if none matched.

use std::collections::HashMap;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use indicatif::ProgressBar;
use ringleader::{Cluster, Event, Events, OutputLine, OutputStream, WorkerId, task};

const TIMEOUT: Duration = Duration::from_secs(2);
/// Begins the line that says whose output follows.
const MARKER: &str = "\u{1e}";

const TESTS: [(&str, fn()); 6] = [
    ("passing::sums", || assert_eq!((1..=100).sum::<u32>(), 5050)),
    ("failing::panics", || {
        println!("about to compare");
        assert_eq!("ring".len(), 5, "miscounted");
    }),
    ("failing::hangs", || {
        eprintln!("waiting for a reply that never comes");
        std::thread::sleep(Duration::MAX);
    }),
    ("passing::prints", || println!("the output of a test that passes is not shown")),
    ("failing::segfaults", || {
        println!("calling into a C library");
        // SAFETY: none; the crash is the point.
        unsafe { std::ptr::without_provenance_mut::<u8>(8).write_volatile(1) };
    }),
    ("passing::sorts", || assert!([1, 2, 3].is_sorted())),
];

#[task]
fn run_test(index: usize) {
    // Output does not travel with results, so each stream is told whose lines these are.
    println!("{MARKER}{index}");
    eprintln!("{MARKER}{index}");
    TESTS[index].1();
}

/// What each test has printed.
#[derive(Default)]
struct Captured {
    current: HashMap<(WorkerId, OutputStream), usize>,
    by_test: HashMap<usize, String>,
}

impl Captured {
    fn add(&mut self, line: OutputLine<'_>) {
        let (source, text) = ((line.worker, line.stream), line.text());
        // The last test may have left half a line before the marker.
        let (printed, next) =
            text.split_once(MARKER).map_or((&*text, None), |it| (it.0, it.1.parse().ok()));
        if let Some(&test) =
            self.current.get(&source).filter(|_| next.is_none() || !printed.is_empty())
        {
            self.by_test.entry(test).or_default().extend(["    ", printed, "\n"]);
        }
        self.current.extend(next.map(|test| (source, test)));
    }
}

#[ringleader::main]
fn main() -> ringleader::Result<ExitCode> {
    let filters: Vec<_> =
        std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned()).collect();
    let is_chosen =
        |&at: &usize| filters.is_empty() || filters.iter().any(|it| TESTS[at].0.contains(it));
    let chosen: Vec<_> = (0..TESTS.len()).filter(is_chosen).collect();
    if chosen.is_empty() {
        eprintln!("no test matches {filters:?}");
        return Ok(ExitCode::from(2));
    }

    let captured = Arc::new(Mutex::new(Captured::default()));
    let sink = captured.clone();
    let cluster =
        Cluster::builder().on_output(move |line| sink.lock().unwrap().add(line)).start()?;

    let bar = ProgressBar::new(0);
    let (sender, starts) = Events::<()>::channel();
    let jobs = chosen
        .iter()
        .map(move |&at| run_test::job(at).timeout(TIMEOUT).report_to(&sender, at as u64));
    let mut failures = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for event in starts {
                if let Ok(Event::Started { job, worker, .. }) = event {
                    bar.suspend(|| eprintln!("start {} on worker {worker}", TESTS[job as usize].0));
                }
            }
        });
        for (nth, result) in cluster.pool().map_unordered(jobs).progress(bar.clone()) {
            let verdict = result
                .as_ref()
                .map_or_else(|it| format!("FAILED ({:?})", it.kind()), |()| "ok".into());
            bar.suspend(|| println!("test {} ... {verdict}", TESTS[chosen[nth]].0));
            failures.extend(result.err().map(|error| (chosen[nth], error)));
        }
    });

    cluster.flush_output();
    failures.sort_by_key(|failure| failure.0);
    for (test, error) in &failures {
        let output = captured.lock().unwrap().by_test.remove(test).unwrap_or_default();
        // The tail of stderr in the error would repeat the output.
        let text = error.to_string();
        println!(
            "\n{}: {}\n{output}",
            TESTS[*test].0,
            text.split("\nits stderr").next().unwrap_or(&text)
        );
    }
    println!("{} passed, {} failed", chosen.len() - failures.len(), failures.len());
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
