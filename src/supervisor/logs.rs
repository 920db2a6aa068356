//! Gives a worker's event to the leader's subscriber, as if it had happened here.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, OnceLock};

use ringleader_shm::frame::Payload;
use ringleader_shm::lock;
use tracing::callsite::{Callsite, Identifier};
use tracing::field::{FieldSet, Value, display};
use tracing::level_filters::LevelFilter;
use tracing::metadata::Kind;
use tracing::subscriber::{Interest, NoSubscriber};
use tracing::{Dispatch, Event, Level, Metadata, Span};

use crate::base::WorkerId;
use crate::codec;
use crate::worker::forwarding::{self, Datum, Entry};

/// `tracing` needs each site to last for ever. Events from further ones are dropped.
const MAX_SITES: usize = 1 << 16;
/// With the worker's id. Further fields are dropped.
const MAX_FIELDS: usize = 64;

/// The calling thread's subscriber, and the events that it may want.
pub(crate) fn subscriber() -> (Dispatch, LevelFilter) {
    let dispatch = tracing::dispatcher::get_default(Dispatch::clone);
    let level =
        if dispatch.is::<NoSubscriber>() { LevelFilter::OFF } else { LevelFilter::current() };
    (dispatch, level)
}

struct Replica(OnceLock<Metadata<'static>>);

impl Callsite for Replica {
    fn set_interest(&self, _: Interest) {}

    fn metadata(&self) -> &Metadata<'_> {
        self.0.get().expect("it is set before it is registered")
    }
}

fn replica_of(site: forwarding::Callsite) -> Option<&'static Metadata<'static>> {
    static REPLICAS: LazyLock<Mutex<HashMap<forwarding::Callsite, &'static Replica>>> =
        LazyLock::new(Mutex::default);
    let mut replicas = lock(&REPLICAS);
    if let Some(replica) = replicas.get(&site) {
        return replica.0.get();
    }
    (replicas.len() < MAX_SITES).then_some(())?;
    let replica: &'static Replica = Box::leak(Box::new(Replica(OnceLock::new())));
    replicas.insert(site.clone(), replica);
    let forwarding::Callsite { name, target, level, file, line, module, fields } =
        Box::leak(Box::new(site));
    let names: Vec<_> =
        fields.iter().take(MAX_FIELDS - 1).map(String::as_str).chain(["worker"]).collect();
    let (level, fields) =
        (level.parse().unwrap_or(Level::INFO), FieldSet::new(names.leak(), Identifier(replica)));
    replica.0.get_or_init(|| {
        Metadata::new(
            name,
            target,
            level,
            file.as_deref(),
            *line,
            module.as_deref(),
            fields,
            Kind::EVENT,
        )
    });
    drop(replicas);
    tracing::callsite::register(replica);
    replica.0.get()
}

pub(super) fn replay(
    dispatch: &Dispatch,
    worker: WorkerId,
    mut payload: Payload,
    span: Option<Span>,
) {
    let Ok(Entry { site, mut data }) = codec::decode_owned::<_, rkyv::with::Identity>(&mut payload)
    else {
        return;
    };
    let Some(about) = replica_of(site) else { return };
    data.truncate(about.fields().len() - 1);
    let values =
        data.into_iter().chain([Datum::Unsigned(worker.get())]).map(|datum| -> Box<dyn Value> {
            match datum {
                Datum::Signed(it) => Box::new(it),
                Datum::Unsigned(it) => Box::new(it),
                Datum::Float(it) => Box::new(it),
                Datum::Bool(it) => Box::new(it),
                Datum::Text(it) => Box::new(it),
                Datum::Written(it) => Box::new(display(it)),
            }
        });
    let pairs: Vec<_> = about.fields().iter().zip(values).collect();
    let padded: [_; MAX_FIELDS] = std::array::from_fn(|at| {
        pairs.get(at).map_or((&pairs[0].0, None), |it| (&it.0, Some(&*it.1)))
    });
    // The span is closed under its own subscriber too.
    tracing::dispatcher::with_default(dispatch, move || {
        let _entered = span.map(Span::entered);
        if dispatch.enabled(about) {
            dispatch.event(&Event::new(about, &about.fields().value_set(&padded)));
        }
    });
}
