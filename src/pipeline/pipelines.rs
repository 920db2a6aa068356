//! The pipelines and graphs of one cluster.

use std::sync::{Arc, Mutex, Weak};

use ringleader_shm::lock;

use super::engine::Engine;
use super::layout::Layout;
use crate::base::figures::PipelineStatus;
use crate::base::{Result, WorkerId};
use crate::supervisor::Supervisor;

#[derive(Default)]
pub(crate) struct Pipelines(Mutex<Vec<Weak<Engine>>>);

impl Pipelines {
    pub(super) fn start(&self, supervisor: Arc<Supervisor>, layout: Layout) -> Result<Arc<Engine>> {
        let engine = Engine::start(supervisor, layout)?;
        let mut engines = lock(&self.0);
        engines.retain(|it| it.strong_count() > 0);
        engines.push(Arc::downgrade(&engine));
        Ok(engine)
    }

    fn all(&self) -> Vec<Arc<Engine>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }

    /// Those that have not ended. `note_depth` is told how many items wait or run at each worker.
    pub fn statuses(&self, mut note_depth: impl FnMut(WorkerId, usize)) -> Vec<PipelineStatus> {
        self.all().iter().filter_map(|it| it.status_unless_ended(&mut note_depth)).collect()
    }

    /// The cluster is shutting down. Returns whether they have finished what they had accepted.
    pub fn wind_down(&self) -> bool {
        let is_busy = |engine: &&Arc<Engine>| {
            engine.stop_sources();
            engine.drain();
            !engine.has_ended()
        };
        self.all().iter().filter(is_busy).count() == 0
    }
}
