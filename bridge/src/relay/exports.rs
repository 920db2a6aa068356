//! The large blocks that go to one host. Each is sent once, in chunks, and is named after that.

use std::collections::{BTreeMap, VecDeque};

use ringleader_shm::crash::Point;
use ringleader_shm::heap::{BlockName, Bytes, Fingerprint, Heap};

use super::imports::ChunkHead;
use super::network::Network;
use crate::message::{self, BlockEvent, Control, HostId, TunnelId};
use crate::wire::RECORD;

/// Whole Noise records, and few enough that a small frame does not wait long for them.
const CHUNK: usize = 4 * RECORD;
/// The most blocks that the other host is asked to keep.
const MAX_KEPT: usize = 4096;
/// How many of those are looked at before each new one, so that their memory is reused warm.
const SWEEP_STEP: usize = 8;

struct Transfer {
    id: u64,
    bytes: Bytes,
    sent: usize,
}

#[derive(Default)]
pub struct Exports {
    serial: u64,
    /// By id, which is also by age.
    kept: BTreeMap<u64, Fingerprint>,
    by_block: BTreeMap<BlockName, Vec<u64>>,
    kept_bytes: usize,
    swept_to: u64,
    /// The tunnels take turns.
    transfers: VecDeque<(TunnelId, VecDeque<Transfer>)>,
}

impl Exports {
    /// The id of a block that the other host has these bytes in, and their offset there.
    pub fn find(&self, bytes: &Fingerprint) -> Option<(u64, usize)> {
        self.by_block.get(&bytes.block)?.iter().find_map(|id| {
            let kept = &self.kept[id].range;
            (kept.start <= bytes.range.start && bytes.range.end <= kept.end)
                .then(|| (*id, bytes.range.start - kept.start))
        })
    }

    /// Queues a block, which the other host will keep if it has a fingerprint. Returns its id.
    pub fn add(&mut self, tunnel: TunnelId, bytes: Bytes, fingerprint: Option<Fingerprint>) -> u64 {
        self.serial += 1;
        if let Some(fingerprint) = fingerprint {
            self.kept_bytes += bytes.len();
            self.by_block.entry(fingerprint.block).or_default().push(self.serial);
            self.kept.insert(self.serial, fingerprint);
        }
        let transfer = Transfer { id: self.serial, bytes, sent: 0 };
        match self.transfers.iter_mut().find(|it| it.0 == tunnel) {
            Some((_, queue)) => queue.push_back(transfer),
            None => self.transfers.push_back((tunnel, [transfer].into())),
        }
        self.serial
    }

    pub fn keeps_any(&self) -> bool {
        !self.kept.is_empty()
    }

    pub fn forget(&mut self, id: u64, host: HostId, network: &mut Network) {
        let Some(fingerprint) = self.kept.remove(&id) else { return };
        self.kept_bytes -= fingerprint.range.len();
        if let Some(ids) = self.by_block.get_mut(&fingerprint.block) {
            ids.retain(|&other| other != id);
            if ids.is_empty() {
                self.by_block.remove(&fingerprint.block);
            }
        }
        network.tell(host, Control::Block(BlockEvent::Forget(id)));
    }

    /// Forgets the blocks that no process of this host has any more: among a few, or among all.
    pub fn sweep(&mut self, is_thorough: bool, heap: &Heap, host: HostId, network: &mut Network) {
        let count = if is_thorough { usize::MAX } else { SWEEP_STEP };
        let next = self.kept.range(self.swept_to..).chain(self.kept.range(..self.swept_to));
        let mut stale = Vec::new();
        for (&id, fingerprint) in next.take(count) {
            self.swept_to = id + 1;
            stale.extend((!fingerprint.is_current(heap)).then_some(id));
        }
        stale.into_iter().for_each(|id| self.forget(id, host, network));
    }

    /// Forgets the oldest blocks, but never the last one, until the rest are within the limits.
    pub fn trim(&mut self, most_bytes: usize, host: HostId, network: &mut Network) {
        while (self.kept.len() > MAX_KEPT || self.kept.len() > 1 && self.kept_bytes > most_bytes)
            && let Some(&oldest) = self.kept.keys().next()
        {
            self.forget(oldest, host, network);
        }
    }

    /// Sends a chunk's worth of bytes, if there is room. Returns whether there was anything to do.
    pub fn send_some(&mut self, host: HostId, network: &mut Network) -> bool {
        let mut sent = 0;
        while sent < CHUNK
            && let Some((_, queue)) = self.transfers.front_mut()
            && let Some(Transfer { id, bytes, sent: offset }) = queue.front_mut()
            && let Some(wants_receipt) = network.room_for_chunk(host)
        {
            let chunk = &bytes[*offset..bytes.len().min(*offset + CHUNK)];
            let head = ChunkHead { id: *id, len: bytes.len(), offset: *offset, wants_receipt };
            let head = [&message::chunk_prefix(ChunkHead::LEN + chunk.len())[..], &head.to_bytes()];
            network.send_chunk(host, [&head.concat(), chunk]);
            Point::ChunkSent.pass();
            (*offset, sent) = (*offset + chunk.len(), sent + chunk.len());
            if *offset == bytes.len() {
                queue.pop_front();
            }
            let turn = self.transfers.pop_front();
            self.transfers.extend(turn.filter(|it| !it.1.is_empty()));
        }
        sent > 0
    }
}
