//! A pipeline or a graph as lines of text, for `ps` and `top`.

use ringleader::status::{EdgeEnd, PipelineStatus};
use unicode_width::UnicodeWidthStr;

use crate::text::{fit, plain};
use crate::{drawing, units};

/// A terminal that is too narrow loses the last ones.
const TITLES: [&str; 9] =
    ["BUSY", "ITEMS/S", "QUEUE", "P50", "P99", "DROPPED", "FAILED", "WORKERS", "DEATHS"];
/// Wide enough for any figure, so that the columns do not move.
const FIGURE_WIDTH: usize = 9;
const LONGEST_NAME: usize = 24;

/// Its name, and its figures under the [`TITLES`].
fn cells(status: &PipelineStatus, vertex: EdgeEnd) -> (String, [String; TITLES.len()]) {
    let incoming = || status.edges.iter().filter(|it| it.to == vertex);
    // Another process has written these figures.
    let queued =
        incoming().map(|it| it.queued).reduce(usize::saturating_add).map(|it| it.to_string());
    let dropped = incoming()
        .filter_map(|it| it.dropped)
        .reduce(u64::saturating_add)
        .map(|it| units::count(it as f64));
    let mut figures: [String; TITLES.len()] = Default::default();
    let name = match vertex {
        EdgeEnd::Input(nth) => format!("input {}", nth.saturating_add(1)),
        EdgeEnd::Output(nth) => format!("output {}", nth.saturating_add(1)),
        EdgeEnd::Stage(at) if at < status.stages.len() => {
            let (stage, is_source) = (&status.stages[at], queued.is_none());
            let time = |time| {
                if stage.recent.rate > 0.0 && !is_source { units::time(time) } else { "-".into() }
            };
            figures = [
                if is_source { "-".into() } else { format!("{:.0}%", stage.recent.busy * 100.0) },
                units::count(stage.recent.rate),
                String::new(),
                time(stage.recent.latency.p50),
                time(stage.recent.latency.p99),
                String::new(),
                units::count(stage.failed as f64),
                stage.workers.len().to_string(),
                stage.deaths.to_string(),
            ];
            plain(&stage.name)
        }
        _ => "?".into(),
    };
    (figures[2], figures[5]) = (queued.unwrap_or_default(), dropped.unwrap_or_default());
    (name, figures)
}

pub fn lines(number: usize, status: &PipelineStatus, width: usize) -> Vec<String> {
    let drawn =
        drawing::rows(&status.edges).into_iter().map(|(vertex, art)| (art, cells(status, vertex)));
    let titles = (String::new(), ("STAGE".to_owned(), TITLES.map(String::from)));
    let rows: Vec<_> = [titles].into_iter().chain(drawn).collect();
    let art_width = rows.iter().map(|it| it.0.width()).max().unwrap_or(0);
    let name_width = rows.iter().map(|it| it.1.0.width()).max().unwrap_or(0).min(LONGEST_NAME);
    let shown = width.saturating_sub(art_width + name_width + 3) / FIGURE_WIDTH;
    let row = |(art, (name, figures)): &(String, (String, [String; TITLES.len()]))| {
        let figures: String =
            figures.iter().take(shown).map(|it| fit(it, FIGURE_WIDTH, false)).collect();
        format!("  {} {}{figures}", fit(art, art_width, true), fit(name, name_width, true))
            .trim_end()
            .to_owned()
    };
    let slowest = status.slowest.and_then(|at| status.stages.get(at)).map(|stage| {
        let latency = if stage.recent.rate > 0.0 { stage.recent.latency } else { stage.latency };
        let (name, time) = (plain(&stage.name), units::time(latency.p50));
        format!("  slowest stage: {name}, {time} an item, {} queued", stage.queued)
    });
    let heading =
        format!("pipeline {number}: {} items, {}/s", status.finished, units::count(status.rate));
    [heading].into_iter().chain(rows.iter().map(row)).chain(slowest).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    #[test]
    fn the_largest_figures_are_shown() {
        let (most, time) = (u64::MAX, Duration::ZERO);
        let edge = |input| json!({"from": {"Input": input}, "to": {"Output": most}, "queued": most, "dropped": most});
        let status = json!({
            "stages": [], "sent": 0, "dropped": 0, "finished": 0, "rate": 0.0,
            "latency": {"p50": time, "p90": time, "p99": time, "max": time},
            "edges": [edge(0), edge(most)],
        });
        let text = super::lines(1, &serde_json::from_value(status).unwrap(), 200).concat();
        assert_eq!(text.matches(&most.to_string()).count(), 2, "{text}");
        assert!(text.contains("18.45 E"), "{text}");
    }
}
