//! Passes descriptors over a link's socket, however many there are.
//!
//! A socket holds only a few hundred, and the kernel limits how many one user has in flight. So the
//! sender keeps those that do not fit in a queue, and holds back the frames that name them. After
//! each step it changes its `REQUEST` word and wakes the peer's service thread, which empties the
//! socket whatever the peer's tasks are doing. If the sender is blocked, the peer wakes it in turn.
//!
//! A peer that has no free descriptor copies the request to its `REFUSED` word. The sender then drops
//! its queue and sends the frames, which fail where they are read, with that cause.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::doorbell::{Bell, PendingWakes};
use crate::sync::{AtomicU64, Atomics};
use crate::sys::Socket;
use crate::{Error, Result};

/// How many words each side shares. The bell that is rung after a store orders it.
pub const WORDS: usize = 2;
/// Twice a serial number, plus one while descriptors wait in the queue.
const REQUEST: usize = 0;
const REFUSED: usize = 1;

/// What a descriptor is for. It is the content of its packet.
pub type Label = [u64; 2];
pub type SharedFile = Arc<dyn AsFd + Send + Sync>;

pub struct Files {
    socket: Socket,
    ours: Atomics<AtomicU64>,
    theirs: Atomics<AtomicU64>,
    unsent: VecDeque<(Label, SharedFile)>,
    /// How many have left the queue, or never had to wait in it.
    sent: u64,
    request: u64,
    answered: u64,
}

impl Files {
    pub fn new(socket: Socket, ours: Atomics<AtomicU64>, theirs: Atomics<AtomicU64>) -> Self {
        Self { socket, ours, theirs, unsent: VecDeque::new(), sent: 0, request: 0, answered: 0 }
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// What [`Self::sent`] must reach before a frame that is made now can go, or zero.
    #[inline]
    pub fn awaited(&self) -> u64 {
        if self.unsent.is_empty() { 0 } else { self.sent + self.unsent.len() as u64 }
    }

    /// Sends a descriptor, or queues the copy that `keep` makes of it.
    pub fn send(
        &mut self,
        label: Label,
        file: BorrowedFd<'_>,
        keep: impl FnOnce() -> io::Result<SharedFile>,
        wakes: &mut PendingWakes,
    ) -> Result<()> {
        let failed = |cause| Error::denied("pass shared memory to a peer", cause);
        if !(self.unsent.is_empty() && self.try_send(label, file).map_err(failed)?) {
            self.unsent.push_back((label, keep().map_err(failed)?));
        }
        self.ask_peer_to_receive(wakes);
        Ok(())
    }

    /// False if the socket is full.
    fn try_send(&mut self, label: Label, file: BorrowedFd<'_>) -> io::Result<bool> {
        match self.socket.send(bytemuck::cast_slice(&label), &[file]) {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            // A dead peer is its supervisor's to report, with the cause.
            Err(cause) if !matches!(cause.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET)) => {
                return Err(cause);
            }
            _ => self.sent += 1,
        }
        Ok(true)
    }

    fn ask_peer_to_receive(&mut self, wakes: &mut PendingWakes) {
        self.request = (self.request | 1) + 1 + u64::from(!self.unsent.is_empty());
        let _window = self.ours.write_window();
        self.ours[REQUEST].store(self.request, Relaxed);
        wakes.add(Bell::SERVICE);
    }

    /// Sends as many of the queue as fit. `on_lost` is told of those that will never arrive.
    pub fn flush(&mut self, wakes: &mut PendingWakes, mut on_lost: impl FnMut(Label)) {
        let before = self.sent;
        while let Some((label, file)) = self.unsent.front().cloned() {
            let is_refused = self.theirs[REFUSED].load(Relaxed) == self.request;
            match self.try_send(label, file.as_fd()) {
                Ok(true) => {}
                Ok(false) if !is_refused => break,
                _ => {
                    self.sent += 1;
                    on_lost(label);
                }
            }
            self.unsent.pop_front();
        }
        if self.sent != before {
            self.ask_peer_to_receive(wakes);
        }
    }

    /// The peer's request to empty the socket, if it is new. It must be [answered](Self::answer).
    pub fn take_request(&mut self) -> Option<u64> {
        let request = self.theirs[REQUEST].load(Relaxed);
        (std::mem::replace(&mut self.answered, request) != request).then_some(request)
    }

    pub fn answer(&mut self, request: u64, has_emptied: bool, wakes: &mut PendingWakes) {
        if request & 1 != 0 {
            let _window = self.ours.write_window();
            self.ours[REFUSED].store(if has_emptied { 0 } else { request }, Relaxed);
            wakes.add(Bell::SERVICE);
        }
    }

    /// The next descriptor in the socket. If there is no room for it here, it stays there.
    pub fn receive(&self) -> Result<Option<(Label, OwnedFd)>> {
        let failed = |cause| Error::denied("receive shared memory from a peer", cause);
        Ok(self.socket.receive().map_err(failed)?.and_then(|mut message| {
            bytemuck::try_pod_read_unaligned(&message.bytes).ok().zip(message.descriptors.pop())
        }))
    }
}
