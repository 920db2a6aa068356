//! Criterion benchmarks that do what the variable `BENCHMARKS` says: a JSON list of names, each with
//! its behaviour. They report the times that they are told to, so no test depends on the clock.

use std::io::Write;
use std::process::Command;
use std::time::Duration;

use criterion::{Bencher, Criterion};

/// Appends a line to the file that the variable `LOG` names.
fn log(line: String) {
    let file = std::fs::File::options().create(true).append(true).open(variable("LOG"));
    file.unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
}

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn behave(bencher: &mut Bencher, behaviour: &str) {
    let nanoseconds = match behaviour {
        "panic" => panic!("out of \x1b[31mcheese"),
        "abort" => std::process::abort(),
        "hang" => {
            let mut child = Command::new("sleep").arg("600").spawn().unwrap();
            log(format!("sleep {}", child.id()));
            child.wait().unwrap();
            unreachable!()
        }
        "own times" => 100,
        number => number.parse().unwrap(),
    };
    bencher.iter_custom(|iterations| {
        // Criterion chooses the number of iterations by the real time.
        std::thread::sleep(Duration::from_micros(50 * iterations));
        Duration::from_nanos(nanoseconds * iterations)
    });
}

fn main() {
    let benchmarks: Vec<(String, String)> = serde_json::from_str(&variable("BENCHMARKS")).unwrap();
    let mut criterion = Criterion::default().configure_from_args();
    let cpus = rustix::thread::sched_getaffinity(None).unwrap();
    log(format!("{} {} {cpus:?}", variable("SIDE"), cpus.count()));
    for (name, behaviour) in benchmarks {
        println!("Setting up.");
        let (group, function) = name.split_once('/').unwrap();
        let mut group = criterion.benchmark_group(group);
        if behaviour == "own times" {
            group.warm_up_time(Duration::from_secs(600)).measurement_time(Duration::from_secs(600));
        }
        group.bench_function(function, |it| behave(it, &behaviour));
    }
}
