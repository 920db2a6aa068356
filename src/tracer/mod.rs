//! What the leader does with its workers' signals: events go to its subscriber, and moments to the
//! timeline.

mod replay;
mod timeline;

use std::path::Path;
use std::sync::Arc;

pub(crate) use timeline::Timeline;
use tracing::Dispatch;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::NoSubscriber;

use crate::Result;
use crate::node::Signal;
use crate::supervision::Supervisor;

/// The calling thread's subscriber, and the events that it may want.
pub(crate) fn subscriber() -> (Dispatch, LevelFilter) {
    let dispatch = tracing::dispatcher::get_default(Dispatch::clone);
    let level =
        if dispatch.is::<NoSubscriber>() { LevelFilter::OFF } else { LevelFilter::current() };
    (dispatch, level)
}

/// Call before any worker starts. The timeline must be [finished](Timeline::finish).
pub(crate) fn listen(
    supervisor: &Supervisor,
    dispatch: Dispatch,
    file: Option<&Path>,
) -> Result<Option<Arc<Timeline>>> {
    let timeline = file.map(|path| Timeline::start(path, supervisor)).transpose()?;
    let (run_soon, recorder) = (supervisor.chores(), timeline.clone());
    let listener = move |signal| match signal {
        Signal::Moment(card, moment) => recorder.iter().for_each(|it| it.record(card, moment)),
        Signal::Log(worker, payload, span) => {
            let dispatch = dispatch.clone();
            run_soon(Box::new(move || replay::replay(&dispatch, worker, payload, span)));
        }
    };
    supervisor.node.telemetry.listener.get_or_init(|| Box::new(listener));
    Ok(timeline)
}
