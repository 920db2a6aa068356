//! The stand-in for a worker of another host. To the leader it looks like a child: a socket that
//! greets, two pipes, and something that becomes readable at its end.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};

use ringleader_shm::crash::Point;
use ringleader_shm::link::{HalfLink, Introduction, RelayEnd};
use ringleader_shm::liveness::Key;
use ringleader_shm::sys::{EventFlags, Flag, Socket};
use rustix::io::Errno;

use super::requests::file_of;
use crate::exit_socket::End;
use crate::message::{Control, HostId, WorkerEvent, field_of};
use crate::relay::{Relay, Source};
use crate::{Error, Result};

/// As much as a pipe can be made to hold without privilege.
const MAX_PIPE: usize = 1 << 20;

struct OutputPipe {
    pipe: OwnedFd,
    unwritten: VecDeque<u8>,
    written: u64,
}

pub(super) struct Proxy {
    id: u32,
    pub host: HostId,
    exit_socket: Socket,
    /// Until the worker has answered.
    handshake: Option<(Socket, HalfLink, Introduction)>,
    outputs: [OutputPipe; 2],
    /// It is told once the worker's tunnel has been read to its end.
    pub end: Option<End>,
}

impl Proxy {
    pub fn start(
        relay: &mut Relay,
        (host, id): (HostId, u32),
        exit_socket: Socket,
        fds: Vec<OwnedFd>,
    ) -> Option<Self> {
        let prepare = || {
            let [socket, stdout, stderr] = fds.try_into().map_err(|_| Error::malformed())?;
            let socket = Socket::from(socket);
            let handshake = socket.next()?;
            let key = |name| field_of(&handshake.bytes, name).map(Key).ok_or_else(Error::malformed);
            let [rings, bells, _] =
                handshake.descriptors.try_into().map_err(|_| Error::malformed())?;
            let leader = Introduction { process: key("key")?, inbox: key("inbox")?, bells };
            let half = relay.endpoint.accept(rings)?;
            let pipes = [stdout, stderr];
            for (pipe, source) in pipes.iter().zip(Source::OUTPUT) {
                rustix::io::ioctl_fionbio(pipe, true)?;
                relay.poller.add(pipe, source, id.into(), EventFlags::OUT | EventFlags::ET)?;
            }
            relay.poller.watch(&exit_socket, Source::Exit, id)?;
            Point::HandshakeTaken.pass();
            relay.network.tell(host, Control::Worker(id, WorkerEvent::Start(handshake.bytes)));
            Ok(((socket, half, leader), pipes))
        };
        let (handshake, pipes) =
            prepare().map_err(|why| End::Failed(why).tell(&exit_socket)).ok()?;
        let outputs = pipes.map(|pipe| OutputPipe { pipe, unwritten: VecDeque::new(), written: 0 });
        Some(Self { id, host, exit_socket, handshake: Some(handshake), outputs, end: None })
    }

    fn tell(&self, relay: &mut Relay, event: WorkerEvent) {
        relay.network.tell(self.host, Control::Worker(self.id, event));
    }

    /// The leader has shut its exit socket.
    pub fn kill(&self, relay: &mut Relay) {
        relay.poller.remove(&self.exit_socket);
        self.tell(relay, WorkerEvent::Kill);
    }

    pub fn hear(&mut self, relay: &mut Relay, event: WorkerEvent) -> Result<()> {
        match event {
            WorkerEvent::Answered(answer, table) => {
                if let Err(why) = self.answer(relay, answer, table) {
                    self.kill(relay);
                    self.end = Some(End::Failed(why.during("cannot link to it")));
                }
            }
            WorkerEvent::Output(stream @ 0..2, bytes) => {
                self.outputs[stream].unwritten.extend(bytes);
                self.write_output(relay, stream);
            }
            WorkerEvent::Ended(end) => drop(self.end.get_or_insert(end)),
            _ => return Err(Error::malformed()),
        }
        Ok(())
    }

    fn answer(
        &mut self,
        relay: &mut Relay,
        mut answer: Vec<u8>,
        table: Option<Vec<u8>>,
    ) -> Result<()> {
        let Some((socket, half, leader)) = self.handshake.take().filter(|_| !answer.is_empty())
        else {
            return Ok(());
        };
        if field_of::<u32>(&answer, "inbox").is_none() {
            return Ok(socket.send(&answer, &[])?);
        }
        let keys = format!("inbox={}\nrelay={}\n", half.inbox().0, relay.endpoint.heap().key().0);
        answer.extend_from_slice(keys.as_bytes());
        let (notify_flag, table) = (Flag::new()?, table.as_deref().map(file_of).transpose()?);
        let fds: Vec<_> =
            [notify_flag.as_fd()].into_iter().chain(table.as_ref().map(AsFd::as_fd)).collect();
        socket.send(&answer, &fds)?;
        Point::AnswerPassed.pass();
        relay.add_tunnel(
            self.id.into(),
            self.host,
            RelayEnd::new(half.join(socket, leader)?),
            notify_flag,
        )
    }

    pub fn write_output(&mut self, relay: &mut Relay, stream: usize) {
        let OutputPipe { pipe, unwritten, written } = &mut self.outputs[stream];
        let before = unwritten.len();
        while !unwritten.is_empty() {
            match rustix::io::write(&*pipe, unwritten.as_slices().0) {
                Ok(len) => drop(unwritten.drain(..len)),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Err(_) => unwritten.clear(),
            }
        }
        let count = before - unwritten.len();
        *written += count as u64;
        if count > 0 {
            self.tell(relay, WorkerEvent::Printed(stream, count));
        }
    }

    /// How many bytes of each stream have come.
    pub fn received(&self) -> [u64; 2] {
        self.outputs.each_ref().map(|it| it.written + it.unwritten.len() as u64)
    }

    pub fn has_written(&self, bytes: [u64; 2]) -> bool {
        self.outputs.iter().zip(bytes).all(|(output, bytes)| output.written >= bytes)
    }

    /// A death cannot wait for whoever reads the output, so the pipes are widened for the rest.
    pub fn finish(mut self, relay: &mut Relay) {
        for stream in 0..2 {
            if !self.outputs[stream].unwritten.is_empty() {
                let _ = ringleader_shm::sys::grow_pipe(&self.outputs[stream].pipe, MAX_PIPE);
                self.write_output(relay, stream);
            }
            relay.poller.remove(&self.outputs[stream].pipe);
        }
        relay.poller.remove(&self.exit_socket);
        self.end.iter().for_each(|end| end.tell(&self.exit_socket));
    }
}
