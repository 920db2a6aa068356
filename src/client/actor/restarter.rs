//! Gives an actor a new life when its worker has died, so that all its handles find the same one.
//!
//! The restarter is an actor itself. It lives in the leader, which outlasts every worker.

use std::pin::Pin;
use std::time::Duration;

use ringleader_shm::frame::{Attachment, Payload};

use super::life::{Life, Placement};
use crate::base::{Error, Result, heap};
use crate::client::archived::{Handle, Words, archive_handle, malformed};
use crate::client::context::Context;
use crate::client::remote::Remote;
use crate::client::waiting::Waiting;
use crate::client::worker::Worker;
use crate::codec::attachments::{Outgoing, attach};
use crate::task::{EncodedJob, registry};

/// The encoded arguments of a job, inside those of another.
pub(super) struct Arguments(pub Payload);

impl Handle for Arguments {
    fn to_words(&self) -> Result<Vec<u64>> {
        let copy = || Result::<_>::Ok(heap::get()?.copy(self.0.body())?.freeze());
        let body = Attachment::Shared(self.0.block().cloned().map_or_else(copy, Ok)?);
        let index_of = |attachment: &Attachment| match attachment {
            Attachment::Shared(bytes) => attach(|| Outgoing::Shared(bytes.clone())),
            Attachment::Token(token) => attach(|| Outgoing::Token(token.clone())),
            _ => None,
        };
        let all = [&body].into_iter().chain(self.0.attachments());
        all.map(|it| index_of(it).map(u64::from).ok_or_else(malformed)).collect()
    }

    fn from_words(words: Words) -> Result<Self> {
        let Attachment::Shared(body) = words.attachment(0)? else { return Err(malformed()) };
        let mut payload = Payload::default();
        payload.set_block(body);
        for place in 1..words.numbers.len() {
            payload.push(words.attachment(place)?);
        }
        Ok(Self(payload))
    }
}

archive_handle!(Arguments);

/// All that a new life needs.
#[crate::data]
pub(super) struct Blueprint {
    pub key: u64,
    /// The id of the constructor's task.
    pub task: u64,
    pub arguments: Arguments,
    pub timeout: Option<Duration>,
    pub placement: Placement,
    pub restarts_left: u32,
}

impl Blueprint {
    fn begin(&self, leader: Worker) -> Result<impl Future<Output = Result<Life>> + use<>> {
        let mut constructor = EncodedJob::blank(registry::find(self.task)?);
        constructor.payload = self.arguments.0.share();
        constructor.options.timeout = self.timeout;
        let (key, at) = (self.key, self.placement.clone());
        Ok(
            async move { Life::begin((key, &mut constructor), (&at, &leader), Waiting::Async).await },
        )
    }
}

struct Restarter {
    blueprint: Blueprint,
    latest: Life,
    /// It outlasts a caller that gives up, and the next one waits for the same.
    next: Option<Pin<Box<dyn Future<Output = Result<Life>>>>>,
}

#[crate::actor]
impl Restarter {
    pub(super) fn new(blueprint: Blueprint, first: Remote<()>) -> Self {
        Self { blueprint, latest: Life::new(first, 0), next: None }
    }

    /// The reference of the latest life, and how many came before it. If that one has ended and no
    /// restart is left, its calls tell why.
    pub(super) async fn latest(&mut self, context: &Context) -> Result<(Remote<()>, u32)> {
        let Self { blueprint, latest, next } = self;
        while !latest.worker.is_alive() && blueprint.restarts_left > 0 {
            let begun = match next {
                Some(life) => life.await,
                None => next.insert(Box::pin(blueprint.begin(context.leader()?)?)).await,
            };
            (*next, blueprint.restarts_left) = (None, blueprint.restarts_left - 1);
            let restarts = latest.restarts + 1;
            *latest = begun.map_err(|error: Error| error.during("cannot restart the actor"))?;
            latest.restarts = restarts;
        }
        Ok((latest.reference.clone(), latest.restarts))
    }
}
