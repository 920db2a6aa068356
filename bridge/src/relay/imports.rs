//! The large blocks that come from one host. A block's chunks and the frame that announces it take
//! different connections, so either may be first.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use ringleader_shm::crash::Point;
use ringleader_shm::heap::{Bytes, BytesMut, Heap};

use crate::{Error, Result};

/// What a chunk begins with.
#[derive(Clone, Copy)]
pub struct ChunkHead {
    pub id: u64,
    /// That of the whole block.
    pub len: usize,
    pub offset: usize,
    pub wants_receipt: bool,
}

impl ChunkHead {
    pub const LEN: usize = 32;

    pub fn to_bytes(self) -> Vec<u8> {
        let words = [self.id, self.len as u64, self.offset as u64, self.wants_receipt.into()];
        words.map(u64::to_le_bytes).concat()
    }

    /// Also returns the bytes after it.
    pub fn read(chunk: &[u8]) -> Result<(Self, &[u8])> {
        let (head, bytes) =
            chunk.split_first_chunk::<{ Self::LEN }>().ok_or_else(Error::malformed)?;
        let word = |at: usize| u64::from_le_bytes(head.as_chunks().0[at]);
        let (len, offset) = (word(1) as usize, word(2) as usize);
        Ok((Self { id: word(0), len, offset, wants_receipt: word(3) != 0 }, bytes))
    }
}

enum Contents {
    Open(BytesMut),
    Frozen(Bytes),
    /// There was no room for it, or it has been given away.
    Missing(ringleader_shm::Error),
}

struct State {
    contents: Contents,
    len: usize,
    /// The bytes that have not come.
    missing: usize,
}

/// A block that is here, or on its way.
#[derive(Clone)]
pub struct Incoming(Rc<RefCell<State>>);

fn taken() -> ringleader_shm::Error {
    ringleader_shm::Error::Malformed("a frame names a block that is not there".into())
}

impl Incoming {
    pub fn is_whole(&self) -> bool {
        self.0.borrow().missing == 0
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.0.borrow().contents, Contents::Missing(_))
    }

    pub fn take(&self) -> ringleader_shm::Result<BytesMut> {
        let contents = &mut self.0.borrow_mut().contents;
        match std::mem::replace(contents, Contents::Missing(taken())) {
            Contents::Open(bytes) => Ok(bytes),
            Contents::Frozen(_) => Err(taken()),
            Contents::Missing(error) => Err(error),
        }
    }

    pub fn share(&self, offset: usize, len: usize) -> ringleader_shm::Result<Bytes> {
        let contents = &mut self.0.borrow_mut().contents;
        let whole = match std::mem::replace(contents, Contents::Missing(taken())) {
            Contents::Open(bytes) => Ok(bytes.freeze()),
            Contents::Frozen(bytes) => Ok(bytes),
            Contents::Missing(error) => Err(error),
        };
        *contents = whole.clone().map_or_else(Contents::Missing, Contents::Frozen);
        let whole = whole?;
        let end = offset.checked_add(len).filter(|&end| end <= whole.len()).ok_or_else(taken)?;
        Ok(whole.slice(offset..end))
    }
}

#[derive(Default)]
pub struct Imports {
    /// Those that only a frame, or only a chunk, has told of.
    half_known: BTreeMap<u64, Incoming>,
    filling: BTreeMap<u64, Incoming>,
    kept: BTreeMap<u64, Incoming>,
}

impl Imports {
    fn meet(&mut self, id: u64, len: usize, heap: &Arc<Heap>) -> Incoming {
        self.half_known.remove(&id).unwrap_or_else(|| {
            let contents = heap.allocate(len).map_or_else(Contents::Missing, Contents::Open);
            let new = Incoming(Rc::new(RefCell::new(State { contents, len, missing: len })));
            self.half_known.insert(id, new.clone());
            new
        })
    }

    /// A frame names a new block.
    pub fn announce(&mut self, id: u64, len: usize, is_kept: bool, heap: &Arc<Heap>) -> Incoming {
        let block = self.meet(id, len, heap);
        Point::BlockAnnounced.pass();
        self.kept.extend(is_kept.then(|| (id, block.clone())));
        block
    }

    pub fn find(&self, id: u64) -> Result<Incoming> {
        self.kept.get(&id).cloned().ok_or_else(Error::malformed)
    }

    pub fn forget(&mut self, id: u64) {
        self.kept.remove(&id);
    }

    /// Returns whether the chunk has completed its block.
    pub fn fill(&mut self, head: ChunkHead, bytes: &[u8], heap: &Arc<Heap>) -> Result<bool> {
        let block =
            self.filling.remove(&head.id).unwrap_or_else(|| self.meet(head.id, head.len, heap));
        let mut state = block.0.borrow_mut();
        let end = head.offset.checked_add(bytes.len()).filter(|&end| end <= state.len);
        let (Some(end), Some(missing)) = (end, state.missing.checked_sub(bytes.len())) else {
            return Err(Error::malformed());
        };
        if let Contents::Open(target) = &mut state.contents {
            target[head.offset..end].copy_from_slice(bytes);
        }
        state.missing = missing;
        Point::ChunkStored.pass();
        self.filling.extend((missing > 0).then(|| (head.id, block.clone())));
        Ok(missing == 0)
    }
}
