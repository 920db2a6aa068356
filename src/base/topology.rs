//! Which workers may talk to each other.

use std::fmt::Write;

use crate::base::{Error, ErrorKind, Result, WorkerId};

/// Which workers may call each other, and use each other's references and channels.
///
/// Every worker can always reach the leader and itself, and a pipeline links its own stages.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Topology {
    /// Any two. Their link is made when it is first used.
    #[default]
    AllToAll,
    /// Any two. A worker is linked to all others before it takes jobs.
    AllToAllEager,
    /// No two.
    LeaderOnly,
    /// These pairs, in both directions. The first workers have the ids 2, 3 and so on, and a
    /// replacement has the links of the worker that it replaces. One worker can be in 1,000 pairs.
    Pairs(Vec<(WorkerId, WorkerId)>),
}

/// So many fit in a handshake.
const MAX_PAIRS_PER_WORKER: usize = 1000;

impl Topology {
    /// [`Pairs`](Self::Pairs) of ids or plain numbers.
    pub fn pairs<W: Into<WorkerId>>(pairs: impl IntoIterator<Item = (W, W)>) -> Self {
        Self::Pairs(pairs.into_iter().map(|(a, b)| (a.into(), b.into())).collect())
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Self::Pairs(pairs) = self else { return Ok(()) };
        let mut ids: Vec<_> = pairs.iter().flat_map(|&(a, b)| [a, b]).collect();
        ids.sort_unstable();
        if ids.first().is_some_and(|&first| first < WorkerId::LEADER) {
            return Err(Error::invalid("the topology names worker 0, but the first worker is 2"));
        }
        match ids.chunk_by(PartialEq::eq).find(|run| run.len() > MAX_PAIRS_PER_WORKER) {
            None => Ok(()),
            Some(run) => {
                let why = format!("the topology has it in more than {MAX_PAIRS_PER_WORKER} pairs");
                Err(Error::new(ErrorKind::TooLarge, why).on_worker(run[0]))
            }
        }
    }

    /// The topology's name, if it keeps apart the workers that first had these ids.
    pub(crate) fn separates(&self, a: WorkerId, b: WorkerId) -> Option<&'static str> {
        match self {
            _ if a == b || a.min(b) == WorkerId::LEADER => None,
            Self::AllToAll | Self::AllToAllEager => None,
            Self::LeaderOnly => Some("LeaderOnly"),
            Self::Pairs(pairs) if pairs.contains(&(a, b)) || pairs.contains(&(b, a)) => None,
            Self::Pairs(_) => Some("Pairs"),
        }
    }

    /// What `worker` needs to know of it, for a handshake.
    pub(crate) fn describe_for(&self, worker: WorkerId) -> String {
        let Self::Pairs(pairs) = self else { return format!("{self:?}") };
        let mut text = "Pairs".to_owned();
        for (_, other) in
            pairs.iter().flat_map(|&(a, b)| [(a, b), (b, a)]).filter(|it| it.0 == worker)
        {
            let _ = write!(text, " {other}");
        }
        text
    }

    pub(crate) fn parse_for(worker: WorkerId, text: &str) -> Self {
        let plain = [Self::AllToAll, Self::AllToAllEager, Self::LeaderOnly];
        plain.into_iter().find(|it| it.describe_for(worker) == text).unwrap_or_else(|| {
            Self::pairs(text.split(' ').filter_map(|it| Some((worker.get(), it.parse().ok()?))))
        })
    }
}
