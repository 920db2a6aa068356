//! A cluster's status as lines of text, for `ps` and `top`.

use std::time::Duration;

use ringleader::WorkerId;
use ringleader::status::{ChannelStatus, ClusterStatus, WorkerState, WorkerStatus};
use unicode_width::UnicodeWidthStr;

use crate::text::{fit, plain};
use crate::{pipelines, units};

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

fn state(process: &WorkerStatus) -> String {
    let is_idle_leader = process.id == WorkerId::LEADER && process.state == WorkerState::Idle;
    // The leader's own work is no job, so to call it idle would mislead.
    if is_idle_leader { "leader".into() } else { process.state.to_string() }
}

const COLUMNS: [Column; 14] = {
    const fn figure(title: &'static str, rank: u8, cell: fn(&WorkerStatus) -> String) -> Column {
        Column { title, rank, is_name: false, cell }
    }
    [
        figure("ID", 0, |it| it.id.to_string()),
        figure("PID", 12, |it| it.pid.map_or("-".into(), |pid| pid.to_string())),
        Column { is_name: true, ..figure("HOST", 11, |it| plain(&it.host)) },
        Column { is_name: true, ..figure("STATE", 1, state) },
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

pub enum Kind {
    Heading,
    Titles,
    Worker(WorkerState),
    Plain,
}

/// With a `width`, columns are narrowed and left out to fit it, and do not move as figures change.
pub fn lines(cluster: &ClusterStatus, width: Option<usize>) -> Vec<(Kind, String)> {
    let processes: Vec<_> = cluster.leader.iter().chain(&cluster.workers).collect();
    let mut columns: Vec<_> = (COLUMNS.iter())
        .map(|column| {
            let cells: Vec<_> = processes.iter().copied().map(column.cell).collect();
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
        processes.iter().enumerate().map(|(at, it)| (Kind::Worker(it.state), row(Some(at))));
    let pipelines = (1..)
        .zip(&cluster.pipelines)
        .flat_map(|(number, it)| pipelines::lines(number, it, width))
        .chain(cluster.channels.iter().map(channel))
        .map(|it| (Kind::Plain, it));
    [(Kind::Heading, heading(cluster)), (Kind::Titles, row(None))]
        .into_iter()
        .chain(workers)
        .chain(pipelines)
        .collect()
}

fn heading(cluster: &ClusterStatus) -> String {
    let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let standbys = cluster.workers.iter().filter(|it| it.state == WorkerState::Standby).count();
    let stale = (cluster.age > STALE).then(|| format!("silent for {}, ", units::time(cluster.age)));
    format!(
        "{}: {}pid {}, up {}, {}{}",
        plain(cluster.name.as_deref().unwrap_or_default()),
        stale.unwrap_or_default(),
        cluster.pid,
        units::time(cluster.uptime),
        counted(cluster.workers.len() - standbys, "worker"),
        if standbys > 0 { format!(", {}", counted(standbys, "standby")) } else { String::new() }
    )
}

fn channel(ChannelStatus { owner, len, capacity, subscribers, .. }: &ChannelStatus) -> String {
    let owner =
        if *owner == WorkerId::LEADER { "the leader".into() } else { format!("worker {owner}") };
    match subscribers {
        None => format!("channel of {owner}: {len} of {capacity} items"),
        Some(count) => {
            format!("topic of {owner}: {len} of {capacity} items unread, {count} subscribed")
        }
    }
}
