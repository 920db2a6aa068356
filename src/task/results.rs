//! Where the task of a stage or a source puts its results.

use std::collections::VecDeque;

use ringleader_shm::frame::Payload;

use super::keys::KeyFunction;
use crate::base::Result;
use crate::base::slot_queue::SlotQueue;
use crate::codec;
use crate::codec::parameters::Travels;

/// Results that have been encoded and not sent.
#[derive(Default)]
pub struct Results {
    /// Each element of an `Option` or a `Vec` is a result of its own.
    pub(crate) splits: bool,
    /// Nobody will read them.
    pub(crate) discards: bool,
    /// Those of the next stages. Keys are taken here, while a result still has its type.
    pub(crate) key_functions: Vec<KeyFunction>,
    pub(crate) values: SlotQueue<Payload>,
    /// For each value, one from each function.
    pub(crate) keys: VecDeque<u64>,
}

impl Results {
    /// Adds one that is written with the rkyv wrapper `W`.
    #[inline(always)]
    pub fn push<T: Travels<W>, W: 'static>(&mut self, value: T) -> Result<()> {
        if self.discards {
            return Ok(());
        }
        self.key_functions.iter().for_each(|key| self.keys.push_back(key(&value)));
        codec::encode_owned::<T, W>(value, self.values.push())
            .map_err(|error| error.during("cannot encode its result"))
    }

    pub(crate) fn clear(&mut self) {
        self.values.clear();
        self.keys.clear();
    }
}

/// Takes the items of a streaming task.
pub trait ItemSink {
    /// How many of the first items are not wanted.
    fn skipped(&self) -> usize;
    /// Where the next item goes.
    fn results(&mut self) -> &mut Results;
    /// Sends that item, or the error in its place. Returns whether another is wanted.
    fn send(&mut self, outcome: Result<()>) -> bool;
}
