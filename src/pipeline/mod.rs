//! Chains of stages, as their leader runs them. The `stage` module tells how items travel.

pub(crate) mod stage;

mod layout;
mod sink;

mod journal;

mod workers;

mod coordinator;

mod engine;

mod handle;

mod builder;
mod outputs;

pub use builder::PipelineBuilder;
pub(crate) use engine::Pipelines;
pub use handle::Pipeline;
pub use outputs::Outputs;
