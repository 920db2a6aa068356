//! Drops the actors whose last handle has gone.

use std::sync::atomic::AtomicU64;

use rkyv::with::Identity;

use super::node::{Node, calling_peer};
use crate::codec::parameters::Owned;
use crate::codec::{self, decode_owned};
use crate::executor::catch;
use crate::executor::reactor::drop_on_runtime;
use crate::protocol::call::Route;
use crate::task::actors::{self, LifeKey};
use crate::task::glue::pinned_task;
use crate::task::{EncodedJob, Task};

static ID: AtomicU64 = AtomicU64::new(0);

static DROP: Task = pinned_task(
    &ID,
    || "ringleader::drop_actor",
    |arguments, _| {
        let life = decode_owned::<LifeKey, Identity>(arguments)?;
        calling_peer().inspect(|it| it.node.drop_actor(life));
        Ok(None)
    },
)
.method();
crate::__link!(TASKS, &DROP);

impl Node {
    /// Has the actor dropped in a job, because only a job's waits let its thread run the methods that
    /// a destructor may call. A job of `depth` can start where this thread is.
    pub(super) fn release_actor(&self, life: LifeKey, depth: u8) {
        let route = Route { depth, ..Route::default() };
        let (to, mut job) = (self.own_connection(), EncodedJob::blank(&DROP));
        let encoded = codec::encode::<Owned<LifeKey, Identity>>(&life, &mut job.payload);
        match encoded.and_then(|_none_attached| Ok(self.submit(&to, &mut job, &route, None)?)) {
            Ok(call) => to.lock().leave_unattended(call),
            Err(_) => self.drop_actor(life),
        }
    }

    fn drop_actor(&self, life: LifeKey) {
        let dropped = catch(|| {
            drop_on_runtime(actors::remove(life));
            Ok(())
        });
        dropped.unwrap_or_else(|error| self.warn(error.during("cannot drop an actor")));
    }

    /// For the first executor thread, when it serves this node no longer.
    pub fn drop_actors(&self) {
        actors::keys_of(self.address()).into_iter().for_each(|life| self.drop_actor(life));
    }
}
