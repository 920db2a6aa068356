//! A worker's subscriber for `tracing`. It sends each event to whoever called the running task.

use std::cell::Cell;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use ringleader_shm::frame::Header;
use ringleader_shm::sys::monotonic_nanos;
use rkyv::{Archive, Deserialize, Serialize};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Span, Subscriber};

use crate::base::WorkerId;
use crate::client::Context;
use crate::codec;
use crate::protocol::kind;
use crate::runtime::{Node, this_thread};
use crate::task::origin::{CAPTURE, Origin};

/// The place in a program that an event comes from.
#[derive(Clone, PartialEq, Eq, Hash, Archive, Serialize, Deserialize)]
pub(crate) struct Callsite {
    pub name: String,
    pub target: String,
    pub level: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub module: Option<String>,
    pub fields: Vec<String>,
}

#[derive(Archive, Serialize, Deserialize)]
pub(crate) enum Datum {
    Signed(i64),
    Unsigned(u64),
    Float(f64),
    Bool(bool),
    Text(String),
    /// As its `Debug` has written it.
    Written(String),
}

/// The data are in the order of the site's fields.
#[derive(Archive, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub site: Callsite,
    pub data: Vec<Datum>,
}

impl Entry {
    fn add(&mut self, field: &Field, datum: Datum) {
        self.site.fields.push(field.name().into());
        self.data.push(datum);
    }
}

impl Visit for Entry {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field, Datum::Written(format!("{value:?}")));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, Datum::Signed(value));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, Datum::Unsigned(value));
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field, Datum::Float(value));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, Datum::Bool(value));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, Datum::Text(value.into()));
    }
}

static HAS_TIMELINE: AtomicBool = AtomicBool::new(false);

/// From now on, this process's jobs remember where they come from: all if there is a timeline, and
/// otherwise those that a span or another job has led to.
pub(crate) fn capture_origins(has_timeline: bool) {
    HAS_TIMELINE.fetch_or(has_timeline, Relaxed);
    CAPTURE.get_or_init(|| capture);
}

fn capture() -> Option<Origin> {
    let (span, context) = (Span::current(), Context::current());
    let job = context.call().map(|(caller, call)| (Arc::downgrade(&caller.connection) as _, call));
    (job.is_some() || !span.is_none() || HAS_TIMELINE.load(Relaxed)).then(|| Origin {
        time: monotonic_nanos(),
        thread: this_thread(),
        span,
        job,
    })
}

/// Makes it this process's subscriber, for the events up to `level`.
pub(crate) fn install(node: &Arc<Node>, level: LevelFilter) {
    let _ = tracing::subscriber::set_global_default(Forwarder(Arc::downgrade(node), level));
}

struct Forwarder(Weak<Node>, LevelFilter);

impl Forwarder {
    fn forward(&self, event: &Event<'_>) -> Option<()> {
        let (node, about, context) = (self.0.upgrade()?, event.metadata(), Context::current());
        node.check_process().ok()?;
        let site = Callsite {
            name: about.name().into(),
            target: about.target().into(),
            level: about.level().to_string(),
            file: about.file().map(Into::into),
            line: about.line(),
            module: about.module_path().map(Into::into),
            fields: Vec::new(),
        };
        let mut entry = Entry { site, data: Vec::new() };
        event.record(&mut entry);
        let caller = context
            .call()
            .filter(|it| it.0.connection.is_alive() && Arc::ptr_eq(&it.0.node, &node));
        let (to, call) = caller
            .map(|(peer, call)| (peer.connection.clone(), call))
            .or_else(|| Some((node.member(WorkerId::LEADER)?, 0)))?;
        let header = Header { kind: kind::LOG, call, task: node.id.get(), ..Header::default() };
        node.report_to(&to, &header, &codec::to_payload(entry).ok()?).ok()
    }
}

impl Subscriber for Forwarder {
    fn enabled(&self, about: &Metadata<'_>) -> bool {
        !about.is_span() && *about.level() <= self.1
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.1)
    }

    fn event(&self, event: &Event<'_>) {
        // A field's `Debug` may log too.
        thread_local!(static DEPTH: Cell<u8> = const { Cell::new(0) });
        struct Leave(u8);
        impl Drop for Leave {
            fn drop(&mut self) {
                DEPTH.set(self.0);
            }
        }
        let outer = Leave(DEPTH.replace(1));
        (outer.0 == 0).then(|| self.forward(event));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}

    fn record_follows_from(&self, _: &Id, _: &Id) {}

    fn enter(&self, _: &Id) {}

    fn exit(&self, _: &Id) {}
}
