//! Names, logs and timelines.

use std::fs::File;
use std::io::Read;

use ringleader::status::named_clusters;

use crate::common::*;

#[test]
fn a_name_has_256_bytes() {
    capped(|| {
        let name = format!("{:0256}", std::process::id());
        fails(local(0).name(format!("{name}0")).start(), ErrorKind::Invalid, &["256 bytes"]);
        let _cluster = local(0).name(&name).start().unwrap();
        assert!(named_clusters().unwrap().iter().any(|it| it.name.as_ref() == Some(&name)));
    });
}

#[test]
fn an_event_keeps_63_fields() {
    #[task]
    fn speak() {
        macro_rules! with_seven_each {
            ($($group:ident)*; $($more:tt)*) => {
                tracing::info!($(
                    $group.a = 1, $group.b = 1, $group.c = 1, $group.d = 1, $group.e = 1,
                    $group.f = 1, $group.g = 1,
                )* $($more)*)
            };
        }
        with_seven_each!(a b c d e f g h i;);
        with_seven_each!(a b c d e f g h i; further = 1);
    }
    capped(|| {
        let log = Transcript::of_tracing();
        let (cluster, worker) = one_worker();
        worker.call(speak::job()).unwrap();
        cluster.flush_output();
        let text = log.text();
        assert_eq!(text.lines().map(|it| it.matches("=1").count()).collect::<Vec<_>>(), [63; 2]);
        assert_eq!(text.matches("i.g=1 worker=2\n").count(), 2, "{text}");
    });
}

/// Runs `flood` while the thread that logs is held up, and returns what is logged afterwards.
fn logged_after(flood: impl FnOnce(&Worker)) -> String {
    #[task]
    fn print() {
        println!();
    }
    let (log, gate) = (Transcript::of_tracing(), Gate::new());
    let path = gate.path();
    let (cluster, worker) = with_worker(local(1).on_output(move |_| _ = pass(&path)));
    worker.call(print::job()).unwrap();
    let held = gate.arrival();
    flood(&worker);
    drop(held);
    cluster.flush_output();
    log.text()
}

#[test]
#[ignore = "it takes seconds of CPU"]
fn of_failed_casts_65_536_wait_for_the_log() {
    #[task]
    fn fail(number: u32) -> Result<(), String> {
        Err(format!("<{number}>"))
    }
    capped(|| {
        let text = logged_after(|worker| {
            (1..=65_537).for_each(|n| worker.cast(fail::job(n)).unwrap());
            worker.call(pid::job()).unwrap();
        });
        assert_eq!(text.lines().count(), 65_536);
        assert_mentions(text.lines().last().unwrap(), &["<65536>"]);
    });
}

#[test]
#[ignore = "it takes seconds of CPU"]
fn of_events_65_536_wait_for_the_subscriber() {
    #[task]
    fn speak() {
        (1..=65_537).for_each(|number| tracing::info!(number));
    }
    capped(|| {
        let text = logged_after(|worker| worker.call(speak::job()).unwrap());
        assert_eq!(text.lines().count(), 65_536);
        assert_mentions(text.lines().last().unwrap(), &["number=65536"]);
    });
}

#[test]
#[ignore = "it takes seconds of CPU"]
fn events_come_from_65_536_places() {
    /// Each set of fields counts as a place.
    #[task]
    fn speak(from: u32, to: u32) {
        for number in from..to {
            macro_rules! with_some_of {
                ($($field:ident)*) => {{
                    let [$($field),*] = std::array::from_fn(|at| (number >> at & 1 == 1).then_some(1));
                    tracing::info!(number, $($field),*)
                }};
            }
            with_some_of!(a b c d e f g h i j k l m n o p q);
        }
    }
    capped_at(256, || {
        let log = Transcript::of_tracing();
        let (cluster, worker) = one_worker();
        for (from, to) in [(0, 32_768), (32_768, 65_537), (0, 1)] {
            worker.call(speak::job(from, to)).unwrap();
            cluster.flush_output();
        }
        let text = log.text();
        let last: Vec<_> = text.lines().skip(65_535).collect();
        assert!(
            last.len() == 2 && last[0].contains("=65535") && last[1].contains("=0"),
            "{last:?}"
        );
    });
}

#[test]
#[ignore = "it takes half a minute of CPU"]
fn a_timeline_that_falls_2_to_the_20_moments_behind_says_so() {
    capped_at(256, || {
        let log = Transcript::of_tracing();
        // A job has three moments, and a few thousand fit in the pipe.
        for (jobs, warnings) in [(349_000, 0), (352_000, 1)] {
            let gate = Gate::new();
            let path = gate.path();
            let opening = std::thread::spawn(|| File::open(path).unwrap());
            let (cluster, worker) = with_worker(local(1).trace_to(gate.path()));
            let mut pipe = opening.join().unwrap();
            (0..jobs).for_each(|_| worker.cast(pid::job()).unwrap());
            worker.call(pid::job()).unwrap();
            let reading = std::thread::spawn(move || {
                std::io::copy(pipe.by_ref(), &mut std::io::sink()).unwrap()
            });
            drop(cluster);
            assert!(reading.join().unwrap() > 0);
            assert_eq!(
                log.text().matches("the timeline lacks").count(),
                warnings,
                "{}",
                log.text()
            );
        }
    });
}
