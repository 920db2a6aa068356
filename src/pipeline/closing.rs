//! How the end of the items passes through a graph. A vertex is done when all before it are, it has
//! finished what they have sent, and its `finish` jobs have run.

use super::journal::Journal;
use super::layout::Kind;
use super::stage::assignment::Mode;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    Open,
    /// It has all its items, and may not have finished them. A source has been told to stop.
    Draining,
    /// Its `finish` jobs have been sent.
    Finishing,
    Done,
}

/// The phase that a vertex may go on to.
pub(super) fn next_phase(journal: &Journal, phases: &[Phase], at: usize) -> Option<Phase> {
    let vertex = &journal.layout.vertices[at];
    let port = journal.ports[vertex.instances.start].as_ref();
    let has_all = || vertex.senders.iter().all(|&it| phases[it] == Phase::Done);
    let has_no_jobs =
        || vertex.instances.clone().all(|it| journal.recoveries[it].orders.is_empty());
    let is_drained = || {
        let mut lanes =
            vertex.instances.clone().flat_map(|it| &journal.layout.instances[it].incoming);
        lanes.all(|&at| journal.lanes[at].len() == 0)
    };
    let is_empty = || port.is_some_and(|it| it.waiting.is_empty());
    match (&vertex.kind, phases[at]) {
        (_, Phase::Done) => None,
        (Kind::Input { .. }, _) => (port?.is_closed && is_empty()).then_some(Phase::Done),
        (Kind::Queue { .. } | Kind::Output { .. }, _) => {
            (has_all() && is_empty()).then_some(Phase::Done)
        }
        // It says itself when it is.
        _ if vertex.mode() == Mode::Source => None,
        (_, Phase::Open) => has_all().then_some(Phase::Draining),
        (_, Phase::Draining) => is_drained().then_some(Phase::Finishing),
        (_, Phase::Finishing) => has_no_jobs().then_some(Phase::Done),
    }
}
