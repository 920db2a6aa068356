//! Describes a graph to those who watch it.

use std::time::{Duration, Instant};

use super::journal::Journal;
use super::layout::Kind;
use super::stage::assignment::Mode;
use super::stage_plan::{Purpose, StagePlan};
use super::workers::StageWorkers;
use crate::base::figures::{EdgeEnd, EdgeStatus, PipelineStatus, StageStatus};

/// Each edge between vertices that users know, with the vertices that it passes: its two ends, and
/// between them the queue of one that drops.
pub(super) fn edges<'a, S: 'a>(
    vertices: impl Iterator<Item = (&'a Kind<S>, &'a [usize])>,
) -> Vec<(EdgeStatus, [usize; 3])> {
    let (vertices, mut counts): (Vec<_>, _) = (vertices.collect(), [0; 3]);
    let mut next = |kind: usize| {
        counts[kind] += 1;
        counts[kind] - 1
    };
    let end_of = |vertex: &(&Kind<S>, _)| match vertex.0 {
        Kind::Input { .. } => Some(EdgeEnd::Input(next(0))),
        Kind::Stage(_) => Some(EdgeEnd::Stage(next(1))),
        Kind::Output { .. } => Some(EdgeEnd::Output(next(2))),
        Kind::Queue { .. } => None,
    };
    let (ends, mut edges): (Vec<_>, _) = (vertices.iter().map(end_of).collect(), Vec::new());
    for (receiver, to) in ends.iter().enumerate().filter_map(|(at, end)| Some((at, (*end)?))) {
        for &via in vertices[receiver].1 {
            let senders = if ends[via].is_some() { &[via] } else { vertices[via].1 };
            for (sender, from) in senders.iter().filter_map(|&at| Some((at, ends[at]?))) {
                let drops = [via, receiver].iter().any(|&it| vertices[it].0.keep().is_some());
                let edge = EdgeStatus { from, to, queued: 0, dropped: drops.then_some(0) };
                edges.push((edge, [sender, via, receiver]));
            }
        }
    }
    edges
}

/// The times of a graph.
#[derive(Clone, Copy)]
pub(super) struct Times {
    pub started: Instant,
    /// That of its first item.
    pub began: Option<Instant>,
    pub ended: Option<Instant>,
}

/// How many items wait or run at one worker.
pub(super) fn depth_at(journal: &Journal, instance: usize) -> usize {
    journal.layout.instances[instance].incoming.iter().map(|&at| journal.lanes[at].depth()).sum()
}

fn edge_statuses(journal: &Journal) -> Vec<EdgeStatus> {
    let layout = &journal.layout;
    let port = |vertex: usize| journal.ports[layout.vertices[vertex].instances.start].as_ref();
    let mut counted = vec![false; layout.vertices.len()];
    let describe = |(mut edge, [_, via, receiver]): (EdgeStatus, [usize; 3])| {
        let instances = layout.vertices[receiver].instances.clone();
        let lanes = instances.flat_map(|it| &layout.instances[it].incoming);
        let lanes = lanes.filter(|&&at| layout.instances[layout.lanes[at].sender].vertex == via);
        edge.queued = lanes.map(|&at| journal.lanes[at].depth()).sum();
        // What edges share is counted for the first of them.
        for vertex in [via, receiver] {
            if let Some(port) =
                port(vertex).filter(|_| !std::mem::replace(&mut counted[vertex], true))
            {
                edge.queued += port.depth();
                edge.dropped = edge.dropped.map(|it| it + port.dropped);
            }
        }
        edge
    };
    edges(layout.vertices.iter().map(|it| (&it.kind, &it.senders[..])))
        .into_iter()
        .map(describe)
        .collect()
}

pub(super) fn describe(journal: &Journal, workers: &StageWorkers, times: Times) -> PipelineStatus {
    let (layout, now) = (&journal.layout, times.ended.unwrap_or_else(Instant::now));
    let time = times.began.map(|began| now - began).filter(|it| !it.is_zero());
    let rate = |count: u64| time.map_or(0.0, |it| count as f64 / it.as_secs_f64());
    let describe_stage = |(at, stage): (usize, &StagePlan)| {
        let (figures, instances) = (&journal.figures[at], layout.vertices[at].instances.clone());
        let living = |it: usize| workers.assigned[it].as_ref().filter(|it| it.peer.is_alive());
        let running = |it| {
            living(it)
                .filter(|_| times.ended.is_none())
                .map_or(Duration::ZERO, |it| it.time_in_call(now))
        };
        let mut recent = figures
            .recent(now - times.started, &instances.clone().map(running).collect::<Vec<_>>());
        let mut busy = figures.busy / instances.len() as u32;
        if stage.mode == Mode::Source {
            (recent.busy, busy) = (0.0, Duration::ZERO);
        }
        let status = StageStatus {
            task: stage.task.name().into(),
            name: stage.name.clone(),
            workers: instances.clone().filter_map(living).map(|it| it.peer.id).collect(),
            deaths: figures.deaths,
            queued: instances.map(|it| depth_at(journal, it)).sum(),
            finished: figures.finished,
            failed: figures.failed,
            rate: rate(figures.finished),
            latency: figures.timings.latency(),
            recent,
        };
        (status, busy)
    };
    let (stages, busy): (Vec<StageStatus>, Vec<Duration>) =
        layout.stages().map(describe_stage).unzip();
    let load = |&at: &usize| (stages[at].recent.busy.to_bits(), busy[at]);
    let slowest = (0..stages.len()).filter(|at| load(at) != (0, Duration::ZERO)).max_by_key(load);

    let (mut sent, mut finished, mut dropped) = (0, 0, 0);
    for (vertex, figures) in layout.vertices.iter().zip(&journal.figures) {
        let port = journal.ports[vertex.instances.start].as_ref();
        dropped += port.map_or(0, |it| it.dropped);
        match &vertex.kind {
            Kind::Input { .. } => sent += port.map_or(0, |it| it.count),
            Kind::Output { .. } => finished += port.map_or(0, |it| it.count),
            Kind::Stage(stage) if stage.mode == Mode::Source => sent += figures.finished,
            Kind::Stage(stage) if stage.purpose == Purpose::Sink => finished += figures.finished,
            Kind::Stage(_) | Kind::Queue { .. } => {}
        }
    }
    let finished = journal.window.as_ref().map_or(finished, |it| it.finished);
    PipelineStatus {
        stages,
        slowest,
        sent,
        dropped,
        finished,
        rate: rate(finished),
        latency: journal.window.as_ref().map(|it| it.timings.latency()).unwrap_or_default(),
        edges: edge_statuses(journal),
    }
}
