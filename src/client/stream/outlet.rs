//! Sends what a streaming task yields, to its reader or into a graph.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_core::Stream;
use ringleader_shm::frame::{Attachment, Payload};

use crate::base::{Error, Result};
use crate::codec::parameters::Travels;
use crate::runtime::{Peer, calling_peer};
use crate::task::current::CurrentJob;
use crate::task::results::{ItemSink, Results};

/// How long a stream whose reader keeps up has the thread, before other jobs get their turn.
const TIME_SLICE: Duration = Duration::from_micros(200);

/// Where the items go.
pub struct Outlet<'a>(Destination<'a>);

enum Destination<'a> {
    Graph(&'a mut dyn ItemSink),
    Reader(Reader),
}

struct Reader {
    caller: Arc<Peer>,
    call: u64,
    skipped: usize,
    results: Results,
    slice_began: Instant,
}

impl<'a> Outlet<'a> {
    /// That of a source.
    pub fn to_graph(sink: &'a mut dyn ItemSink) -> Self {
        Self(Destination::Graph(sink))
    }

    /// That of the running job, whose last attachment says how many items to skip.
    pub fn to_reader(arguments: &mut Payload) -> Result<Self> {
        arguments.check()?;
        let (Some(caller), Some(job), Some(Attachment::Tag([skipped, ..]))) =
            (calling_peer(), CurrentJob::get(), arguments.pop())
        else {
            return Err(Error::invalid("it yields items, so it must be streamed"));
        };
        let (call, skipped, results) = (job.call, skipped as usize, Results::default());
        Ok(Self(Destination::Reader(Reader {
            caller,
            call,
            skipped,
            results,
            slice_began: Instant::now(),
        })))
    }

    fn skipped(&self) -> usize {
        match &self.0 {
            Destination::Graph(sink) => sink.skipped(),
            Destination::Reader(reader) => reader.skipped,
        }
    }

    /// Returns whether another is wanted.
    #[inline(always)]
    async fn send<T: Travels<W>, W: 'static>(&mut self, item: Result<T>) -> bool {
        match &mut self.0 {
            Destination::Graph(sink) => {
                let outcome = item.and_then(|value| sink.results().push::<T, W>(value));
                sink.send(outcome)
            }
            Destination::Reader(reader) => {
                let outcome = item.and_then(|value| reader.results.push::<T, W>(value));
                reader.send(outcome).await;
                true
            }
        }
    }

    /// Sends what an iterator yields. `split` parts an item's value from its error.
    #[inline]
    pub async fn send_iterator<S: Iterator, T: Travels<W>, W: 'static>(
        &mut self,
        items: S,
        split: impl Fn(S::Item) -> Result<T>,
    ) {
        for item in items.skip(self.skipped()) {
            if !self.send::<T, W>(split(item)).await {
                break;
            }
        }
    }

    /// The same for a stream.
    pub async fn send_stream<S: Stream, T: Travels<W>, W: 'static>(
        &mut self,
        items: S,
        split: impl Fn(S::Item) -> Result<T>,
    ) {
        let (mut items, mut unwanted) = (pin!(items), self.skipped());
        while let Some(item) = std::future::poll_fn(|it| items.as_mut().poll_next(it)).await {
            if unwanted > 0 {
                unwanted -= 1;
            } else if !self.send::<T, W>(split(item)).await {
                break;
            }
        }
    }
}

impl Reader {
    /// A reader that is gone has the job stopped, which drops this future while it waits.
    async fn send(&mut self, outcome: Result<()>) {
        let connection = &self.caller.connection;
        let item = outcome.map(|()| &self.results.values[0]);
        let has_room = connection.lock().yield_item(self.call, item);
        self.results.clear();
        if has_room && self.slice_began.elapsed() < TIME_SLICE {
            return;
        }
        let mut has_given_way = !has_room;
        std::future::poll_fn(|context| {
            if !std::mem::replace(&mut has_given_way, true) {
                context.waker().wake_by_ref();
            } else if connection.lock().may_yield(self.call, context.waker()) {
                return Poll::Ready(());
            }
            Poll::Pending
        })
        .await;
        self.slice_began = Instant::now();
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        if !self.caller.node.is_inherited() {
            self.caller.connection.lock().end_stream(self.call);
        }
    }
}
