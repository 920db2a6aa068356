//! Runs functions in other processes as cheaply as in other threads.
//!
//! ```
//! use ringleader::{Cluster, task};
//!
//! #[task]
//! fn add(a: u64, b: u64) -> u64 {
//!     a + b
//! }
//!
//! #[task]
//! fn count_lines(path: &str) -> std::io::Result<usize> {
//!     Ok(std::fs::read_to_string(path)?.lines().count())
//! }
//!
//! fn main() -> ringleader::Result<()> {
//!     ringleader::init(); // in a worker process this serves, and never returns
//!     let cluster = Cluster::builder().workers(2).start()?;
//!
//!     let worker = cluster.workers()[0].clone();
//!     assert_eq!(worker.call(add::job(1, 2))?, 3);
//!
//!     for lines in cluster.pool().map(["Cargo.toml", "Cargo.lock"].map(count_lines::job)) {
//!         println!("{}", lines?);
//!     }
//!     Ok(())
//! }
//! ```
//!
//! - [`task`](macro@task) makes a function callable, and [`data`] makes a type sendable.
//! - [`job`] runs a closure, and [`actor`] keeps a value on a worker and calls its methods.
//! - A [`Cluster`] owns the processes. A [`Worker`] or a [`Pool`] takes [`Job`]s.
//! - [`Buffer`], [`BufferMut`], [`Shared`] and [`View`] share large data without copying it.
//! - Tasks can call each other, leave results in [`Remote`]s, and stream through
//!   [channels](Worker::channel) and [`Pipeline`]s, or through [graphs](graph) whose state outlasts a crash.
//! - A task that fails, panics, crashes or hangs costs its caller one [`Error`].
//!
//! # Cargo features
//!
//! | Feature | Default | Effect |
//! |---|---|---|
//! | `bridge` | on | Workers on other hosts: `Host`, `Bridge`, `Key` and `launcher`. It needs a C compiler, for encryption and hashing. |
//! | `pointer_width_64` | on | Turns on rkyv's feature of that name, which changes rkyv's format for the whole program. Without it `usize` is cut to 32 bits and a payload is limited to 2 GiB. |
//! | `status` | on | A named cluster publishes the page that `ringleader top` reads. The [`status`] types get serde's traits. |
//! | `metrics` | off | A named cluster reports its figures through the `metrics` facade. |
//! | `serde` | off | `Serde<T>`, for values that have only serde's traits, and Python functions as stages and jobs. |
//! | `tokio` | off | Async tasks and methods can use tokio's timers, sockets and `spawn`. |
//! | `indicatif` | off | `Map::progress`, which drives a progress bar. |

// Lets `#[task]` be used here too.
extern crate self as ringleader;

// Each module uses only those before it.
mod base;

mod codec;

mod task;

mod protocol;

mod connection;
mod executor;

mod runtime;

mod client;

mod worker;

mod supervisor;

#[cfg(feature = "bridge")]
mod hosts;
mod pipeline;

mod observe;

mod cluster;

mod entry;

#[cfg(feature = "_fuzzing")]
#[doc(hidden)]
pub mod fuzzing;

pub use base::artifact::Artifact;
pub use base::cpu::pin_current_thread;
pub use base::heap::{heap_usage, set_heap_limit};
pub use base::latency::Latency;
pub use base::topology::Topology;
pub use base::{Error, ErrorKind, Result, WorkerId};
pub use client::actor::{Actor, MethodCall, NewActor};
pub use client::channel::{Items, Receiver, SendError, Sender, Subscription, Topic};
pub use client::pool::{
    IntoJob, Map, MapRange, MapStream, MapUnordered, MapUnorderedStream, RangeIndex,
};
pub use client::stream::Streamed;
pub use client::{
    ArchivedHandle, Context, Full, Pending, Pool, Remote, Select, Selectable, View, Worker,
};
pub use cluster::{Cluster, ClusterBuilder, Removal, replay};
pub use codec::buffer::{ArchivedBuffer, ArchivedBufferMut, Buffer, BufferMut};
pub use codec::foreign::{Codec, Coded};
#[cfg(feature = "serde")]
pub use codec::foreign::{MessagePack, Serde};
pub use codec::parameters::{Borrowable, Travels};
pub use codec::path::{ArchivedPath, AsPath};
pub use codec::shared::{ArchivedShared, Shared};
pub use codec::time::{ArchivedSystemTime, AsSystemTime};
pub use entry::init;
#[cfg(feature = "bridge")]
pub use hosts::{Bridge, BridgeBuilder, Host, HostInfo, Key, launchers as launcher};
pub use observe::status;
pub use pipeline::{Outputs, Pipeline, PipelineBuilder, Stage, StageHandle, stage, try_stage};
pub use ringleader_macros::{actor, data, main, task};
pub use ringleader_shm::heap::HeapUsage;
pub use ringleader_shm::wait::WaitPolicy;
pub use rkyv::{self, Archived};
pub use supervisor::{Membership, OutputLine, OutputStream};
pub use task::closure::{job, try_job};
pub use task::events::{Event, EventSender, Events};
pub use task::{Job, StreamingJob};

pub mod graph {
    //! Stages in any shape that has no cycle: with several inputs, sources, branches and outputs.
    //!
    //! ```
    //! use ringleader::task;
    //!
    //! #[task]
    //! fn numbers(up_to: u64) -> impl Iterator<Item = u64> {
    //!     1..=up_to
    //! }
    //!
    //! #[task]
    //! fn square(n: u64) -> u64 {
    //!     n * n
    //! }
    //! # fn main() -> ringleader::Result<()> {
    //! # ringleader::init();
    //!
    //! let cluster = ringleader::Cluster::builder().workers(0).start()?;
    //! let graph = cluster.graph();
    //! let (input, sent) = graph.input::<u64>();
    //! let squares = graph.source(numbers::job(3)).merge(sent).then(square::stage()).output();
    //! let running = graph.start()?;
    //! input.send(10)?;
    //! running.finish()?;
    //! assert_eq!(squares.iter().sum::<ringleader::Result<u64>>()?, 114);
    //! # Ok(()) }
    //! ```
    //!
    //! A stage is made of the flow that it takes, so a cycle cannot be written.

    pub use crate::pipeline::{Batches, Flow, Graph, Input, Output, RunningGraph, Source};
}

#[cfg(feature = "serde")]
pub mod python {
    //! Python functions as jobs; [`Stage::python`](crate::Stage::python) makes stages of them.
    //!
    //! ```no_run
    //! use ringleader::{Buffer, Cluster, Serde, python};
    //!
    //! let cluster = Cluster::builder().python().start()?;
    //! let samples = Buffer::from_slice(&[1.0_f32, 2.0, 6.0])?;
    //! let mean: Serde<f64> = cluster.pool().call(python::job("numpy:mean", samples))?;
    //! assert_eq!(*mean, 3.0);
    //! # Ok::<(), ringleader::Error>(())
    //! ```

    pub use crate::pipeline::python::{Value, job};
}

/// What the macros' output and the Python package refer to. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use ringleader_macros::restore_types;
    pub use ringleader_shm::frame::Payload;

    pub use crate::client::actor::{ActorHandle, method_call, new_actor};
    pub use crate::client::pool::Jobs;
    pub use crate::client::stream::outlet::Outlet;
    pub use crate::client::stream::stream_method;
    pub use crate::codec::adapters::{Each, Recursive};
    pub use crate::codec::buffer::{Element, address_for_writing};
    pub use crate::codec::parameters::{Borrowable, Borrowed, Flat, InPlace, Owned};
    pub use crate::codec::time::TimeWrapper;
    pub use crate::codec::{decode_owned, encode};
    pub use crate::entry::{serve_if_test_worker, serve_interpreter};
    pub use crate::executor::metrics::RUNNING_NAME;
    pub use crate::executor::reactor::on_runtime;
    pub use crate::pipeline::glue::*;
    #[cfg(feature = "serde")]
    pub use crate::pipeline::python::{INTERPRETER, Interpreter};
    pub use crate::runtime::blocking::block_on;
    pub use crate::task::actors::{ActorLoan, start_async_method, start_method};
    pub use crate::task::checks::*;
    pub use crate::task::glue::*;
    pub use crate::task::registry::{Instance, LAYOUTS, TASKS, Task, TaskId, listed};
    pub use crate::task::results::{ItemSink, Results};
    pub use crate::task::state::{Loan, keep, keep_checkpointed, share};
    pub use crate::worker::readiness::WORKER_TESTS;
}

/// Runs the code in the manual.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/tasks.md"))]
#[doc = concat!(include_str!("../docs/pools.md"), include_str!("../docs/failures.md"))]
#[doc = concat!(include_str!("../docs/peers.md"), include_str!("../docs/pipelines.md"))]
#[doc = concat!(include_str!("../docs/graphs.md"), include_str!("../docs/actors.md"))]
#[doc = concat!(include_str!("../docs/clusters.md"), include_str!("../docs/tuning.md"))]
#[doc = include_str!("../docs/migrating.md")]
#[cfg_attr(feature = "status", doc = include_str!("../docs/observing.md"))]
#[cfg_attr(feature = "tokio", doc = include_str!("../docs/async.md"))]
#[cfg_attr(feature = "serde", doc = include_str!("../docs/python.md"))]
#[cfg_attr(feature = "bridge", doc = include_str!("../docs/bridge.md"))]
#[cfg_attr(feature = "bridge", doc = include_str!("../docs/launching.md"))]
struct Manual;

/// Property tests give the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    #[path = "../tests/support/watchdog.rs"]
    mod watchdog;
    watchdog::watchdog();
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
