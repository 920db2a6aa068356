//! Graphs of stages, and pipelines, which are graphs with one input and one output.
//!
//! `stage/` is the workers' side, and tells how items travel. The rest is the leader's.

pub(crate) mod stage;

// What a graph is made of.
mod settings;

pub mod glue;
mod stage_plan;

mod layout;

// What the leader knows of a running one. These have no I/O.
mod figures;
mod lanes;
mod ports;
mod recovery;
mod window;

mod journal;

mod saving;

mod deaths;
mod moving;

// What moves it on.
mod workers;

mod closing;
mod closure;
#[cfg(feature = "serde")]
pub(crate) mod python;
mod status;

mod coordinator;

mod engine;

mod pipelines;

// What users hold.
mod ends;
mod running;

mod flows;
mod handle;

mod builder;
mod outputs;

#[cfg(any(test, feature = "_fuzzing"))]
#[cfg_attr(test, allow(dead_code, reason = "the fuzz target uses the rest"))]
pub(crate) mod fuzzing;

pub use builder::PipelineBuilder;
pub use closure::{stage, try_stage};
pub use ends::{Input, Output};
pub use flows::{Batches, Flow, Graph};
pub use handle::Pipeline;
pub use outputs::Outputs;
pub(crate) use pipelines::Pipelines;
pub use running::{RunningGraph, StageHandle};
pub use settings::{Source, Stage};
