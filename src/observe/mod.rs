//! Shows what a cluster is doing: its status, its metrics and its timeline.

pub mod status;
mod timeline;

pub(crate) use timeline::Timeline;
