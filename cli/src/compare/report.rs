//! The outcome of a comparison as a table, as Markdown and as JSON.

use human_repr::HumanDuration;
use serde_json::{Value, json};
use unicode_width::UnicodeWidthStr;

use super::runner::SIDES;
use super::statistics::{Estimate, Verdict};
use crate::text::{fit, plain};

/// A drawing has this many columns for each threshold, and spans four thresholds each way.
const STEP: i32 = 3;
const REACH: i32 = 4 * STEP;

pub struct Row {
    pub name: String,
    pub host: Option<String>,
    /// An error is the cause of its failure.
    pub outcome: Result<Estimate, String>,
}

impl Row {
    pub fn verdict(&self) -> &'static str {
        self.outcome.as_ref().map_or("failed", |it| match it.verdict {
            Verdict::Slower => "slower",
            Verdict::Faster => "faster",
            Verdict::Same => "same",
            Verdict::Unsure => "unsure",
        })
    }

    /// The old time, the ratio, its interval and the number of pairs.
    fn figures(&self) -> [String; 4] {
        let Ok(it) = &self.outcome else { return Default::default() };
        let time = (it.old_time / 1e9).human_duration().to_string();
        [time, format!("{:.3}", it.ratio), interval(it), it.pairs.to_string()]
    }
}

pub fn interval(estimate: &Estimate) -> String {
    let bounds = estimate.interval.map(|(low, high)| format!("{low:.3} to {high:.3}"));
    bounds.unwrap_or("too few pairs".into())
}

#[derive(Default)]
pub struct Report {
    pub rows: Vec<Row>,
    /// The names that only the old side has, and only the new.
    pub unpaired: [Vec<String>; 2],
    pub threshold: f64,
}

impl Report {
    pub fn to_table(&self) -> String {
        let reach = percent(self.threshold * f64::from(REACH / STEP));
        let scale =
            format!("{:<1$}0{2:>1$}", format!("-{reach}"), REACH as usize, format!("+{reach}"));
        let titles = ["BENCHMARK", "OLD", "NEW/OLD", "INTERVAL", "PAIRS", &scale, "VERDICT"];
        let mut table = vec![titles.map(String::from)];
        for row in &self.rows {
            let [time, ratio, interval, pairs] = row.figures();
            let drawing = row.outcome.as_ref().map_or(String::new(), |it| self.draw(it));
            let (name, verdict) = (plain(&row.name), row.verdict().into());
            table.push([name, time, ratio, interval, pairs, drawing, verdict]);
        }
        for (side, name) in self.unpaired() {
            let mut cells: [String; 7] = Default::default();
            (cells[0], cells[6]) = (plain(name), format!("only in {side}"));
            table.push(cells);
        }
        let widths: [_; 7] =
            std::array::from_fn(|at| table.iter().map(|it| it[at].width()).max().unwrap_or(0));
        let mut text = String::new();
        for row in &table {
            let cells = (0..7).map(|at| fit(&row[at], widths[at], at == 0 || at == 6));
            text += &format!("{}\n", Vec::from_iter(cells).join("  ").trim_end());
        }
        for (name, cause) in self.failures() {
            let lines = Vec::from_iter(cause.lines().map(plain)).join("\n    ");
            text += &format!("\n{}: {lines}\n", plain(name));
        }
        format!("{text}\n{}\n", self.summary())
    }

    /// The interval as a line, on a scale that has the threshold marked on both sides.
    fn draw(&self, estimate: &Estimate) -> String {
        let column = |ratio: f64| ((ratio - 1.0) / self.threshold * f64::from(STEP)).round() as i32;
        let (low, high) = estimate.interval.unwrap_or((f64::NEG_INFINITY, f64::INFINITY));
        let middle = column(estimate.ratio);
        let mark = |at: i32| match at {
            _ if at == middle => '●',
            _ if at == REACH && middle > at => '»',
            _ if at == -REACH && middle < at => '«',
            _ => match ((column(low)..=column(high)).contains(&at), at.abs() == STEP) {
                (true, true) => '┼',
                (true, false) => '─',
                (false, true) => '│',
                (false, false) => ' ',
            },
        };
        (-REACH..=REACH).map(mark).collect()
    }

    pub fn to_markdown(&self) -> String {
        let mut text = "| Benchmark | Old | New/old | Interval | Pairs | Verdict |\n".to_owned();
        text += "|---|--:|--:|--:|--:|---|\n";
        for row in &self.rows {
            let verdict = match row.verdict() {
                bad @ ("slower" | "failed") => format!("**{bad}**"),
                other => other.into(),
            };
            text +=
                &format!("| {} | {} | {verdict} |\n", code(&row.name), row.figures().join(" | "));
        }
        for (side, name) in self.unpaired() {
            text += &format!("| {} | | | | | only in {side} |\n", code(name));
        }
        for (name, cause) in self.failures() {
            let lines = Vec::from_iter(cause.lines().map(code)).join("<br>");
            text += &format!("\n{}: {lines}\n", code(name));
        }
        format!("{text}\n{}\n", self.summary())
    }

    pub fn to_json(&self) -> String {
        let benchmarks = self.rows.iter().map(|row| {
            let estimate = row.outcome.as_ref().ok();
            let (low, high) = estimate.and_then(|it| it.interval).unzip();
            json!({
                "name": row.name,
                "ratio": estimate.map(|it| it.ratio),
                "low": low,
                "high": high,
                "verdict": row.verdict(),
                "pairs": estimate.map(|it| it.pairs),
                "host": row.host,
                "cause": row.outcome.as_ref().err(),
            })
        });
        let (benchmarks, [old, new]) = (Value::from_iter(benchmarks), &self.unpaired);
        format!("{:#}\n", json!({ "benchmarks": benchmarks, "only_old": old, "only_new": new }))
    }

    /// Such as `2 slower, 1 failed`. It is empty if no row has any of the verdicts.
    pub fn tally(&self, verdicts: &[&str]) -> String {
        let counts = verdicts.iter().filter_map(|&verdict| {
            let count = self.rows.iter().filter(|it| it.verdict() == verdict).count();
            (count > 0).then(|| format!("{count} {verdict}"))
        });
        Vec::from_iter(counts).join(", ")
    }

    fn summary(&self) -> String {
        match &*self.tally(&["slower", "failed", "faster", "same", "unsure"]) {
            "" => "The two sides have no benchmark in common.".into(),
            tally => format!("{tally}, with a threshold of {}.", percent(self.threshold)),
        }
    }

    fn unpaired(&self) -> impl Iterator<Item = (&str, &String)> {
        let sides = SIDES.into_iter().zip(&self.unpaired);
        sides.flat_map(|(side, names)| names.iter().map(move |name| (side, name)))
    }

    fn failures(&self) -> impl Iterator<Item = (&String, &String)> {
        self.rows.iter().filter_map(|row| Some((&row.name, row.outcome.as_ref().err()?)))
    }
}

fn percent(fraction: f64) -> String {
    format!("{}%", (fraction * 100.0) as f32)
}

/// Text that Markdown shows as it is. Backticks would not do: parsers differ on a `|` between them.
fn code(text: &str) -> String {
    let escape = |it: char| match it {
        '|' => "&#124;".into(),
        _ if it.is_ascii_punctuation() && !"/,()=".contains(it) => format!("\\{it}"),
        _ => it.to_string(),
    };
    format!("<code>{}</code>", String::from_iter(plain(text).chars().map(escape)))
}
