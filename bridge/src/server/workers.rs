//! The workers of one session. To each of them, the bridge looks like its leader.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ringleader_shm::crash::Point;
use ringleader_shm::link::{HalfLink, Introduction, RelayEnd};
use ringleader_shm::liveness::{Key, Lease};
use ringleader_shm::sys::{
    EventFlags, Flag, Process, Program, Sentinel, Socket, Spawned, WorkingDir,
    survive_termination_signals,
};
use rustix::io::Errno;

use super::environment::environment;
use super::state::ServerState;
use crate::exit_socket::{End, ExitSocket};
use crate::message::{Control, HUB, SpawnSpec, WorkerEvent, field_of};
use crate::relay::{Relay, Source};
use crate::{Error, Result};

/// The most bytes of one stream that are on their way to the leader, before the worker has to wait.
const OUTPUT_WINDOW: usize = 64 << 10;
/// As much as a pipe can be made to hold without privilege.
const MAX_PIPE: usize = 1 << 20;
const MAX_TABLE: u64 = 64 << 20;
/// A program that has just been stored is still open for writing in any child that another session
/// is starting, until that has executed.
const BUSY_TRIES: u32 = 50;

enum ProcessHandle {
    Own(Process),
    Shared(ExitSocket),
}

impl ProcessHandle {
    fn kill(&self) {
        match self {
            Self::Own(process) => process.kill(),
            Self::Shared(exit_socket) => exit_socket.kill(),
        }
    }

    fn reap(&self) -> End {
        match self {
            Self::Own(process) => End::Exited(process.reap().map(ExitStatusExt::into_raw)),
            Self::Shared(exit_socket) => exit_socket.end().clone(),
        }
    }
}

impl AsFd for ProcessHandle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Own(process) => process.as_fd(),
            Self::Shared(exit_socket) => exit_socket.as_fd(),
        }
    }
}

struct OutputPipe {
    pipe: OwnedFd,
    unprinted: usize,
    is_watched: bool,
}

struct Worker {
    handle: ProcessHandle,
    lease: Lease,
    /// Until it has answered.
    handshake: Option<(Socket, HalfLink, Flag)>,
    outputs: [Option<OutputPipe>; 2],
    sentinel: Option<Sentinel>,
}

pub(super) struct Workers<'a> {
    server_state: &'a ServerState,
    program: PathBuf,
    spawn_spec: SpawnSpec,
    base: WorkingDir,
    by_id: BTreeMap<u32, Worker>,
    /// Those whose end has been told while the kernel was still freeing their memory.
    unreaped: BTreeMap<u32, ProcessHandle>,
}

fn tell(relay: &mut Relay, id: u32, event: WorkerEvent) {
    relay.network.tell(HUB, Control::Worker(id, event));
}

impl<'a> Workers<'a> {
    pub fn new(server_state: &'a ServerState, program: PathBuf, spawn_spec: SpawnSpec) -> Self {
        Self {
            server_state,
            program,
            spawn_spec,
            base: WorkingDir::current(),
            by_id: BTreeMap::new(),
            unreaped: BTreeMap::new(),
        }
    }

    pub fn hear(&mut self, relay: &mut Relay, id: u32, event: WorkerEvent) -> Result<()> {
        match (event, self.by_id.get_mut(&id)) {
            (WorkerEvent::Start(handshake), None) => {
                if let Err(why) = self.start(relay, id, handshake) {
                    tell(relay, id, WorkerEvent::Ended(End::Failed(why)));
                }
            }
            (WorkerEvent::Kill, worker) => {
                worker.into_iter().for_each(|worker| worker.handle.kill())
            }
            (WorkerEvent::Printed(stream @ 0..2, bytes), worker) => {
                if let Some(worker) = worker {
                    worker.outputs[stream]
                        .iter_mut()
                        .for_each(|it| it.unprinted = it.unprinted.saturating_sub(bytes));
                    worker.read_output(relay, id, stream, 0);
                }
            }
            _ => return Err(Error::malformed()),
        }
        Ok(())
    }

    fn start(&mut self, relay: &mut Relay, id: u32, mut handshake: Vec<u8>) -> Result<()> {
        relay.allow_for_tunnel(self.by_id.len());
        // A standing bridge has other clients, and ends when its owner says so.
        if self.server_state.launcher.is_some()
            && field_of(&handshake, "leave_signals") == Some(true)
        {
            survive_termination_signals()?;
        }
        let shared_worker =
            self.server_state.shared_worker.as_ref().filter(|_| self.spawn_spec.is_shared);
        let heap = relay.endpoint.heap();
        // A shared worker may keep what it has been sent for longer than the session lasts.
        let lease = heap.liveness().admit(shared_worker.is_none().then(|| heap.key()))?;
        let ((half, rings), (socket, theirs), notify_flag) =
            (relay.endpoint.offer()?, Socket::pair()?, Flag::new()?);
        let keys =
            format!("key={}\ninbox={}\nyour_key={}\n", heap.key().0, half.inbox().0, lease.key().0);
        handshake.extend_from_slice(keys.as_bytes());
        let (handle, pipes) = match shared_worker {
            Some(shared_worker) => {
                (ProcessHandle::Shared(shared_worker.connect_session(&theirs)?), [None, None])
            }
            None => self
                .spawn(&theirs)
                .map(|it| (ProcessHandle::Own(it.process), it.output.map(Some)))?,
        };
        let outputs =
            pipes.map(|pipe| Some(OutputPipe { pipe: pipe?, unprinted: 0, is_watched: false }));
        let handshake_sent = (socket
            .send(&handshake, &[rings.as_fd(), notify_flag.as_fd(), heap.liveness_file()]))
        .and_then(|()| relay.poller.watch(&handle, Source::Exit, id))
        .and_then(|()| relay.poller.watch(&socket, Source::Handshake, id));
        let mut worker = Worker {
            handle,
            lease,
            handshake: Some((socket, half, notify_flag)),
            outputs,
            sentinel: None,
        };
        if let Err(cause) = handshake_sent {
            worker.unwatch(relay);
            // A shared worker waits for the greeting until the socket is closed.
            worker.handshake = None;
            worker.finish();
            return Err(cause.into());
        }
        Point::HandshakeSent.pass();
        (0..2).for_each(|stream| worker.read_output(relay, id, stream, 0));
        self.by_id.insert(id, worker);
        Ok(())
    }

    fn spawn(&self, socket: &Socket) -> Result<Spawned> {
        let SpawnSpec { arguments, environment: changes, folder, .. } = &self.spawn_spec;
        let (environment, folder) = (&environment(changes), folder.as_ref().map(Path::new));
        let program = Program {
            path: self.program.as_os_str(),
            arguments,
            environment,
            base: &self.base,
            folder,
            socket,
        };
        let mut spawned = program.spawn();
        for _ in 0..BUSY_TRIES {
            if spawned.as_ref().is_err_and(|it| it.kind() == ErrorKind::ExecutableFileBusy) {
                std::thread::sleep(Duration::from_millis(2));
                spawned = program.spawn();
            }
        }
        spawned.map_err(|cause| match folder {
            Some(folder) if !folder.is_dir() => {
                Error::broken(format!("its working folder {folder:?} is not a folder"))
            }
            _ => Error::from(cause).during(format_args!("cannot start {:?}", self.program)),
        })
    }

    pub fn ready(&mut self, relay: &mut Relay, source: Source, id: u32) {
        if source == Source::Exit
            && let Some(handle) = self.unreaped.remove(&id)
        {
            relay.poller.remove(&handle);
            handle.reap();
        }
        let Some(worker) = self.by_id.get_mut(&id) else { return };
        match source {
            Source::Stdout => worker.read_output(relay, id, 0, 0),
            Source::Stderr => worker.read_output(relay, id, 1, 0),
            Source::Handshake => worker.hear_handshake(relay, id),
            Source::Hangup | Source::Sentinel => {
                if let Some(end) = worker.early_end() {
                    self.handle_exit(relay, id, Some(end));
                }
            }
            _ => self.handle_exit(relay, id, None),
        }
    }

    pub fn read_all_output(&mut self, relay: &mut Relay) {
        self.by_id.iter_mut().for_each(|(&id, worker)| worker.read_all_output(relay, id));
    }

    fn handle_exit(&mut self, relay: &mut Relay, id: u32, early_end: Option<End>) {
        let Some(mut worker) = self.by_id.remove(&id) else { return };
        worker.hear_handshake(relay, id);
        relay.close_tunnel(id.into());
        worker.read_all_output(relay, id);
        worker.unwatch(relay);
        let end = match early_end {
            Some(end) => {
                worker.handle.kill();
                drop(worker.lease);
                // If this fails, it is reaped when the session ends.
                let _ = relay.poller.watch(&worker.handle, Source::Exit, id);
                self.unreaped.insert(id, worker.handle);
                end
            }
            None => worker.finish(),
        };
        tell(relay, id, WorkerEvent::Ended(end));
        relay.review_soon();
    }
}

impl Drop for Workers<'_> {
    fn drop(&mut self) {
        self.by_id.values().for_each(|worker| worker.handle.kill());
        for worker in std::mem::take(&mut self.by_id).into_values() {
            match worker.handle {
                ProcessHandle::Own(_) => drop(worker.finish()),
                ProcessHandle::Shared(_) => worker.lease.hand_over(),
            }
        }
        self.unreaped.values().for_each(|handle| drop(handle.reap()));
    }
}

impl Worker {
    /// After a hang-up: its end, if it can run no more and only has its memory to free.
    fn early_end(&self) -> Option<End> {
        let ProcessHandle::Own(process) = &self.handle else { return None };
        let status = self.sentinel.as_ref()?.early_exit_status(process.pid(), process.as_fd())?;
        Some(End::Exited(Some(status.into_raw())))
    }

    fn hear_handshake(&mut self, relay: &mut Relay, id: u32) {
        let Some(answer) = self.handshake.as_ref().and_then(|it| it.0.receive().transpose()) else {
            return;
        };
        let Some((socket, half, notify_flag)) = self.handshake.take() else { return };
        relay.poller.remove(&socket);
        self.read_all_output(relay, id);
        let join = || {
            let mut answer = answer?;
            let watch = |it: &Sentinel| {
                relay.poller.add(it, Source::Sentinel, id.into(), EventFlags::ONESHOT).is_ok()
            };
            self.sentinel = Sentinel::take_from(&mut answer.descriptors).filter(watch);
            let mut files = answer.descriptors.into_iter();
            // Anything else is for the leader to complain of.
            if let Some((inbox, bells)) =
                field_of(&answer.bytes, "inbox").map(Key).zip(files.next())
            {
                let link =
                    half.join(socket, Introduction { process: self.lease.key(), inbox, bells })?;
                relay.add_tunnel(id.into(), HUB, RelayEnd::new(link), notify_flag)?;
                Point::AnswerTaken.pass();
            }
            Ok::<_, Error>(WorkerEvent::Answered(
                answer.bytes,
                files.next().map(read_table).transpose()?,
            ))
        };
        match join() {
            Ok(event) => tell(relay, id, event),
            Err(why) => {
                self.handle.kill();
                tell(relay, id, WorkerEvent::Ended(End::Failed(why.during("cannot link to it"))));
            }
        }
    }

    fn read_all_output(&mut self, relay: &mut Relay, id: u32) {
        (0..2).for_each(|stream| self.read_output(relay, id, stream, MAX_PIPE));
    }

    /// Sends on what the window allows, or `at_least` so much.
    fn read_output(&mut self, relay: &mut Relay, id: u32, stream: usize, at_least: usize) {
        let Some(output) = &mut self.outputs[stream] else { return };
        let (limit, mut chunk) = (OUTPUT_WINDOW.max(output.unprinted + at_least), [0; 16 << 10]);
        let mut is_over = false;
        while output.unprinted < limit && !is_over {
            match rustix::io::read(&output.pipe, &mut chunk) {
                Ok(len @ 1..) => {
                    output.unprinted += len;
                    tell(relay, id, WorkerEvent::Output(stream, chunk[..len].into()));
                }
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                Ok(0) | Err(_) => is_over = true,
            }
        }
        match (output.is_watched, output.unprinted < OUTPUT_WINDOW && !is_over) {
            (false, true) => {
                output.is_watched =
                    relay.poller.watch(&output.pipe, Source::OUTPUT[stream], id).is_ok()
            }
            (true, false) => {
                relay.poller.remove(&output.pipe);
                output.is_watched = false;
            }
            _ => {}
        }
        self.outputs[stream].take_if(|_| is_over);
    }

    fn unwatch(&self, relay: &Relay) {
        relay.poller.remove(&self.handle);
        self.handshake.iter().for_each(|it| relay.poller.remove(&it.0));
        self.sentinel.iter().for_each(|it| relay.poller.remove(it));
        self.outputs.iter().flatten().for_each(|output| relay.poller.remove(&output.pipe));
    }

    /// Ends its group, waits for it, and only then frees what it held.
    fn finish(self) -> End {
        self.handle.kill();
        let end = self.handle.reap();
        if matches!(end, End::Left) {
            self.lease.hand_over();
        }
        end
    }
}

fn read_table(fd: OwnedFd) -> std::io::Result<Vec<u8>> {
    let file = File::from(fd);
    let mut bytes = vec![0; file.metadata()?.len().min(MAX_TABLE) as usize];
    file.read_exact_at(&mut bytes, 0).map(|()| bytes)
}
