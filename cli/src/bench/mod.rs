//! `ringleader bench`: what the measurements say, and what follows from them.

mod measure;

use measure::{Figures, Percentiles};
use serde_json::{Value, json};

use crate::output::{Result, print};
use crate::units;

/// Smaller differences are within the noise of one run.
const WORTHWHILE: f64 = 1.3;

pub fn run(as_json: bool) -> Result {
    if !as_json {
        eprintln!("Measuring for about eight seconds; other work on this machine will show.");
    }
    let figures = measure::all()?;
    print(&if as_json { format!("{:#}\n", to_json(&figures)) } else { to_text(&figures) })
}

fn advice(figures: &Figures) -> Vec<String> {
    let Figures { adaptive, sleeping, pinned, after_pause, .. } = figures;
    let (usual, woken) = (units::time(adaptive.p50), units::time(after_pause.p50));
    let mut advice = vec![match sleeping.p50.div_duration_f64(adaptive.p50) {
        ratio if ratio < WORTHWHILE => {
            "Spinning gains little here. WaitPolicy::Sleep is as quick, and uses less CPU.".into()
        }
        ratio => format!(
            "Keep the default wait policy: WaitPolicy::Sleep uses less CPU, but makes a call {ratio:.0} times as slow."
        ),
    }];
    let Some(pinned) = pinned else {
        advice.push("With one CPU, do not pin and do not use WaitPolicy::Spin: both sides would wait for each other's turn.".into());
        return advice;
    };
    advice.push(match adaptive.p99.div_duration_f64(pinned.p99) {
        ratio if ratio < WORTHWHILE => "For calls in a row, pinning gains nothing here.".into(),
        _ => format!(
            "For calls in a row, pin_workers with WaitPolicy::Spin cuts p99 from {} to {}.",
            units::time(adaptive.p99),
            units::time(pinned.p99)
        ),
    });
    if after_pause.p50 > 5 * pinned.p50 {
        advice.push(format!(
            "A call after a pause takes {woken} instead of {usual}. If rare calls must be quick, use WaitPolicy::Spin, \
             and give the caller and each worker a CPU of its own."
        ));
    }
    advice
}

/// With their names in JSON and in text.
fn latencies(
    figures: &Figures,
) -> impl Iterator<Item = (&'static str, &'static str, &Percentiles)> {
    let all = [
        ("floor", "floor: one cache line", Some(&figures.floor)),
        ("call", "call", Some(&figures.adaptive)),
        ("call_pinned", "call, pinned and spinning", figures.pinned.as_ref()),
        ("call_sleeping", "call, sleeping", Some(&figures.sleeping)),
        ("call_after_pause", "call after a pause", Some(&figures.after_pause)),
    ];
    all.into_iter().filter_map(|(key, name, times)| Some((key, name, times?)))
}

fn to_text(figures: &Figures) -> String {
    let mut lines =
        vec![format!("{:<26}{:>10}{:>10}{:>10}{:>10}", "Round trip", "p50", "p90", "p99", "p99.9")];
    for (_, name, it) in latencies(figures) {
        let times =
            [it.p50, it.p90, it.p99, it.p999].map(|time| format!("{:>10}", units::time(time)));
        lines.push(format!("{name:<26}{}", times.concat()));
    }
    lines.push(format!("\n{:<26}{:>10}", "Throughput", "calls/s"));
    lines.push(format!("{:<26}{:>10}", "256 in flight, 1 worker", units::count(figures.in_flight)));
    lines.push(format!(
        "{:<26}{:>10}",
        format!("map, {} CPUs", figures.cpus),
        units::count(figures.map)
    ));
    lines.push(format!("\n{:<26}{:>14}{:>14}", "Payload, read in full", "copied slice", "Buffer"));
    for it in &figures.bandwidths {
        let [slice, buffer] =
            [it.slice, it.buffer].map(|rate| format!("{}/s", units::size(rate as u64)));
        lines.push(format!("{:<26}{slice:>14}{buffer:>14}", units::size(it.bytes as u64)));
    }
    lines.push("\nAdvice".into());
    lines.extend(advice(figures).iter().map(|it| format!("- {it}")));
    lines.join("\n") + "\n"
}

fn to_json(figures: &Figures) -> Value {
    let latency = latencies(figures).map(|(key, _, it)| {
        let [p50, p90, p99, p999] =
            [it.p50, it.p90, it.p99, it.p999].map(|time| time.as_secs_f64());
        (key, json!({ "p50": p50, "p90": p90, "p99": p99, "p99.9": p999 }))
    });
    let bandwidth = figures
        .bandwidths
        .iter()
        .map(|it| json!({ "bytes": it.bytes, "slice": it.slice, "buffer": it.buffer }));
    json!({
        "cpus": figures.cpus,
        "latency": Value::from_iter(latency),
        "throughput": { "in_flight": figures.in_flight, "map": figures.map },
        "bandwidth": Value::from_iter(bandwidth),
        "advice": advice(figures),
    })
}
