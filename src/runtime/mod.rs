//! One process's membership of one cluster: the driver of its connections, its timers and its waits.
//!
//! A thread that waits for a frame reads the rings itself, through [`Node::drive`]. The service
//! thread reads them only for urgent frames, for full rings and for async tasks, and runs the timers.
//!
//! Locks are taken in this order, and wakers are woken once none of the second or third line is held:
//!
//! 1. a pipeline's, the supervisor's, the control plane's
//! 2. one connection's reader, and then the pools' queue or one object
//! 3. new links, the directory, one connection's state, and last the queues of outcomes and events

// The parts of a node.
mod directory;
mod effects;
mod object_table;
mod parkers;
mod scheduler;
mod timers;

mod failed_job;

mod node;

// What a node does. Each uses only those before it.
mod saving;
mod telemetry;

mod linking;

mod submitting;

mod objects;
mod scheduling;

mod driver;

mod balancing;
mod control_plane;
mod wait;

mod job_source;
mod link_wait;

mod batch;
mod futures;

mod running;

mod actor_drop;

mod resuming;

mod task_wait;

mod stepping_aside;

mod async_wait;
pub mod blocking;
mod call_handle;
mod owned_channel;
mod pool_wait;
mod request;
mod service;

mod map_calls;
mod stream_call;
mod stream_wait;
mod topics;

pub(crate) use async_wait::AsyncWait;
pub(crate) use batch::BatchArguments;
pub(crate) use call_handle::{CallHandle, Ended, Reply};
pub(crate) use failed_job::{FailedJob, Unsaved};
pub(crate) use job_source::{JobSource, Work};
pub(crate) use link_wait::LinkWait;
pub(crate) use map_calls::MapCalls;
pub(crate) use node::{
    Command, Identity, Node, Peer, Report, Role, TraceEntry, calling_peer, serve_caller,
};
pub(crate) use object_table::{OwnedChannel, OwnedTopic};
pub(crate) use pool_wait::PoolWait;
pub(crate) use request::Request;
pub(crate) use running::run_job;
pub(crate) use scheduler::PoolMembers;
pub(crate) use stream_call::{Next, StreamCall};
pub(crate) use stream_wait::{Signal, StreamWait};
pub(crate) use task_wait::is_beneath;
pub(crate) use telemetry::this_thread;
pub(crate) use timers::Timer;
pub(crate) use topics::SubscriptionWait;
pub(crate) use wait::Condition;
