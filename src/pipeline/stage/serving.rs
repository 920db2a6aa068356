//! The one long job that a worker of a graph runs.

use std::sync::atomic::Ordering::Relaxed;

use super::assignment::{Assignment, Mode};
use super::runner::Runner;
use super::source;
use crate::base::{Error, Result};
use crate::client::Context;
use crate::task::current::CurrentJob;

#[crate::task(name = "ringleader::run_stage")]
pub(crate) fn run_stage(assignment: Assignment, context: &Context) -> Result<()> {
    let node = context.node()?;
    let job = node.current_job().ok_or_else(|| Error::invalid("it is not a job of a pipeline"))?;
    // Items and applied jobs have the next two slots, so the jobs that run while it waits go above.
    let slots = [1, 2].map(|nth| usize::from(job.slot) + nth * node.config.threads);
    let slot = slots[1] as u16;
    // It never ends by itself, so every job may run while it waits.
    let job = CurrentJob {
        slot,
        first_slot: slot,
        floor: 0,
        flags: job.flags | CurrentJob::ADMITS_ALL,
        ..job
    };
    let _current = job.enter();
    ringleader_shm::wait::allow_moves_in_chain();
    let outcome = match assignment.incoming.mode {
        Mode::Source => source::run(node, &assignment, slots[0], job),
        _ => Runner::new(node, assignment, slots).and_then(|mut runner| runner.run()),
    };
    // The process may live on for its references, and must not keep items that are sent too late.
    node.local.has_left_stage.store(true, Relaxed);
    node.connections().iter().for_each(|it| it.lock().close_stream());
    outcome
}
