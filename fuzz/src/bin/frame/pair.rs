//! A link between two heaps, with its memory and its socket laid open.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use ringleader_shm::Atomics;
use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Header, Payload};
use ringleader_shm::heap::Heap;
use ringleader_shm::link::{Endpoint, Introduction, Lane, Link, RelayEnd};
use ringleader_shm::liveness::Lease;
use ringleader_shm::ring::LINE;
use ringleader_shm::sys::{Flag, MemoryFile, Socket};

// As in `docs/protocol.md`.
const RINGS_AT: usize = 20992;
const LINES: usize = 2048;

pub enum Reader {
    Process(Box<Link>),
    Bridge(Box<RelayEnd>),
}

pub struct Pair {
    pub sender: Link,
    pub reader: Reader,
    socket: Socket,
    words: Atomics<AtomicU64>,
    /// For each lane, the line from which places are counted.
    origins: [usize; 2],
    _seat: Lease,
}

fn copy(fd: BorrowedFd<'_>) -> OwnedFd {
    fd.try_clone_to_owned().unwrap()
}

impl Pair {
    pub fn new(heap: &Arc<Heap>, options: u8) -> Self {
        let seat = heap.admit().unwrap();
        let heaps = [heap.clone(), Heap::join(copy(heap.liveness_file()), seat.key()).unwrap()];
        let ends = heaps.map(|heap| Endpoint::new(heap).unwrap());
        let (first, file) = ends[0].offer().unwrap();
        let second = ends[1].accept(copy(file.as_fd())).unwrap();
        let [of_first, of_second] =
            [(&ends[0], &first), (&ends[1], &second)].map(|(end, half)| Introduction {
                process: end.heap().key(),
                inbox: half.inbox(),
                bells: copy(end.bell_file()),
            });
        let (ours, theirs) = Socket::pair().unwrap();
        let (socket, far) = (copy(ours.as_fd()).into(), second.join(theirs, of_first).unwrap());
        let (mut sender, port) = first.join(ours, of_second).unwrap();
        let reader = if options & 1 == 0 {
            Reader::Process(Box::new(far.0))
        } else {
            sender.lead_to(1, &port);
            Reader::Bridge(Box::new(RelayEnd::new(far)))
        };
        let words = Atomics::over(file.map_all().unwrap());
        Self { sender, reader, socket, words, origins: [0; 2], _seat: seat }
    }

    fn word(&self, lane: Lane, place: usize) -> &AtomicU64 {
        let within = (self.origins[lane as usize] * LINE + place) % (LINES * LINE);
        &self.words[RINGS_AT + lane as usize * LINES * LINE + within]
    }

    pub fn flip(&self, lane: Lane, place: usize, bits: u64) {
        self.word(lane, place).fetch_xor(bits, Relaxed);
    }

    /// Publishes any words as the record after those that are there.
    pub fn forge(&self, lane: Lane, record: &[u8]) {
        let (words, _) = record.as_chunks();
        let is_free = |line: &usize| self.word(lane, line * LINE).load(Relaxed) == 0;
        let Some(line) = (0..64).find(is_free) else { return };
        for (at, &word) in (line * LINE + 1..).zip(words) {
            self.word(lane, at).store(u64::from_le_bytes(word), Relaxed);
        }
        let position = (self.origins[lane as usize] + line) as u64;
        self.word(lane, line * LINE).store(1 << 63 | position << 32 | words.len() as u64, Relaxed);
    }

    /// With no descriptor, one of another kind, or memory that is large enough for a segment.
    pub fn send_packet(&self, kind: u8, bytes: &[u8]) {
        let file = match kind % 3 {
            0 => None,
            1 => Some(copy(Flag::new().unwrap().as_fd())),
            _ => Some(copy(MemoryFile::create("forged", 256 << 10).unwrap().as_fd())),
        };
        let _ = self.socket.send(bytes, file.as_ref().map(AsFd::as_fd).as_slice());
    }

    /// Moves both ends of an unused ring to a few lines before its end.
    pub fn wind(&mut self, lane: Lane, lines_left: usize) {
        let is_unused = self.origins[lane as usize] == 0 && self.word(lane, 0).load(Relaxed) == 0;
        let (Reader::Process(reader), true) = (&mut self.reader, is_unused) else { return };
        let (target, mut payload) = (LINES - 1 - lines_left % 32, Payload::default());
        let origin = &mut self.origins[lane as usize];
        while *origin < target {
            let lines = (target - *origin).min(32);
            // The stamp and the header take four words.
            payload.set_body(&[0; 2048][..(lines * LINE - 4) * 8]);
            let _ = self.sender.send(lane, &Header::default(), &payload, Urgency::Prompt);
            let _ = reader.receive(lane, &mut payload);
            *origin += lines;
        }
    }
}
