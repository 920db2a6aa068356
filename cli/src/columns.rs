//! A cluster's status as lines of text, for `ps` and `top`.

use std::time::Duration;

use ringleader::status::{ClusterStatus, PipelineStatus, WorkerState, WorkerStatus};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::units;

/// A page that is older than this is no longer being renewed.
const STALE: Duration = Duration::from_secs(3);
/// Where room is short, a name keeps at least this much.
const SHORTEST_NAME: usize = 14;
const GAP: &str = "  ";

struct Column {
    title: &'static str,
    /// A narrow terminal loses the columns with the highest first.
    rank: u8,
    is_name: bool,
    cell: fn(&WorkerStatus) -> String,
}

fn latency(worker: &WorkerStatus, time: Duration) -> String {
    if worker.calls == 0 { "-".into() } else { units::time(time) }
}

const COLUMNS: [Column; 14] = {
    const fn figure(title: &'static str, rank: u8, cell: fn(&WorkerStatus) -> String) -> Column {
        Column { title, rank, is_name: false, cell }
    }
    [
        figure("ID", 0, |it| it.id.to_string()),
        figure("PID", 12, |it| it.pid.map_or("-".into(), |pid| pid.to_string())),
        Column { is_name: true, ..figure("HOST", 11, |it| plain(&it.host)) },
        Column { is_name: true, ..figure("STATE", 1, |it| it.state.to_string()) },
        Column {
            is_name: true,
            ..figure("TASK", 2, |it| it.task.as_ref().map_or("-".into(), |task| plain(&task.0)))
        },
        figure("FOR", 3, |it| it.task.as_ref().map_or("-".into(), |task| units::time(task.1))),
        figure("QUEUE", 4, |it| it.queued.to_string()),
        figure("CALLS/S", 5, |it| units::count(it.rate)),
        figure("P50", 8, |it| latency(it, it.latency.p50)),
        figure("P99", 9, |it| latency(it, it.latency.p99)),
        figure("CPU", 6, |it| format!("{:.0}%", it.cpu * 100.0)),
        figure("MEMORY", 7, |it| units::size(it.memory)),
        figure("SHARED", 13, |it| units::size(it.shared)),
        figure("RESTARTS", 10, |it| it.restarts.to_string()),
    ]
};

/// Control characters, and those that reorder text, are written out.
pub fn plain(text: &str) -> String {
    let is_hidden = |it: char| {
        it.is_control() || matches!(it, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|it| if is_hidden(it) { it.escape_default().to_string() } else { it.into() })
        .collect()
}

/// A name keeps its end, where a task's own name is.
fn fit(text: &str, width: usize, is_name: bool) -> String {
    let mut room = width.saturating_sub(1);
    let fits = |&(_, it): &(usize, char)| {
        room.checked_sub(it.width().unwrap_or(0)).map(|left| room = left).is_some()
    };
    let start = text.char_indices().rev().take_while(fits).last().map_or(text.len(), |it| it.0);
    let text = if text.width() > width { format!("…{}", &text[start..]) } else { text.into() };
    let padding = " ".repeat(width.saturating_sub(text.width()));
    if is_name { text + &padding } else { padding + &text }
}

pub enum Kind {
    Heading,
    Titles,
    Worker(WorkerState),
    Plain,
}

/// With a `width`, columns are narrowed and left out to fit it, and do not move as figures change.
pub fn lines(cluster: &ClusterStatus, width: Option<usize>) -> Vec<(Kind, String)> {
    let mut columns: Vec<_> = (COLUMNS.iter())
        .map(|column| {
            let cells: Vec<_> = cluster.workers.iter().map(column.cell).collect();
            let steady = match column.title {
                "TASK" => 32,
                "STATE" => 7,
                "FOR" | "P50" | "P99" => 8,
                "MEMORY" | "SHARED" => 9,
                _ => 0,
            };
            let widths = cells.iter().map(|it| it.width()).chain(width.map(|_| steady));
            (column, widths.fold(column.title.len(), usize::max), cells)
        })
        .collect();
    let (width, least) =
        (
            width.unwrap_or(usize::MAX),
            |it: &(&Column, usize, _)| if it.0.is_name { it.1.min(SHORTEST_NAME) } else { it.1 },
        );
    let needed =
        |columns: &[_]| columns.iter().map(|it| least(it) + GAP.len()).sum::<usize>() - GAP.len();
    while columns.len() > 1 && needed(&columns) > width {
        let last = columns.iter().map(|it| it.0.rank).max();
        columns.retain(|it| Some(it.0.rank) != last);
    }
    let mut spare = width.saturating_sub(needed(&columns));
    for column in columns.iter_mut().rev() {
        let more = spare.min(column.1 - least(column));
        (column.1, spare) = (least(column) + more, spare - more);
    }
    let row = |at: Option<usize>| {
        let cells = columns.iter().map(|(column, width, cells)| {
            fit(at.map_or(column.title, |at| &cells[at]), *width, column.is_name)
        });
        cells.collect::<Vec<_>>().join(GAP).trim_end().to_owned()
    };
    let workers =
        cluster.workers.iter().enumerate().map(|(at, it)| (Kind::Worker(it.state), row(Some(at))));
    let pipelines = (1..)
        .zip(&cluster.pipelines)
        .flat_map(|(number, it)| pipeline(number, it))
        .map(|it| (Kind::Plain, it));
    [(Kind::Heading, heading(cluster)), (Kind::Titles, row(None))]
        .into_iter()
        .chain(workers)
        .chain(pipelines)
        .collect()
}

fn heading(cluster: &ClusterStatus) -> String {
    let (name, count) = (plain(cluster.name.as_deref().unwrap_or_default()), cluster.workers.len());
    let stale = (cluster.age > STALE).then(|| format!("silent for {}, ", units::time(cluster.age)));
    let (uptime, plural) = (units::time(cluster.uptime), if count == 1 { "" } else { "s" });
    format!(
        "{name}: {}pid {}, up {uptime}, {count} worker{plural}",
        stale.unwrap_or_default(),
        cluster.pid
    )
}

fn pipeline(number: usize, status: &PipelineStatus) -> impl Iterator<Item = String> {
    let slowest = status.slowest.and_then(|at| status.stages.get(at)).map(|stage| {
        format!(
            "  slowest stage: {}, {} an item, {} queued",
            plain(&stage.task),
            units::time(stage.latency.p50),
            stage.queued
        )
    });
    [format!("pipeline {number}: {} items, {}/s", status.finished, units::count(status.rate))]
        .into_iter()
        .chain(slowest)
}
