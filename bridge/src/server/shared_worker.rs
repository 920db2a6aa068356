//! The bridge's shared worker, which is started for its first client and again after each death.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::{Mutex, mpsc};

use ringleader_shm::lock;
use ringleader_shm::sys::{
    Program, Socket, Spawned, WorkingDir, is_same_user, spawn_thread, wait_readable,
};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix, SocketFlags};

use super::environment::environment;
use crate::exit_socket::{End, ExitSocket, SHARED_WORKER, packet_socket};
use crate::{Error, Result, log};

pub(super) struct SharedWorker {
    program: PathBuf,
    arguments: Vec<OsString>,
    base: WorkingDir,
    /// Where the worker is sent its clients.
    socket: Mutex<Option<Socket>>,
}

impl SharedWorker {
    pub fn new(program: PathBuf, arguments: Vec<OsString>) -> Self {
        Self { program, arguments, base: WorkingDir::current(), socket: Mutex::new(None) }
    }

    /// For a session of this bridge.
    pub fn connect_session(&self, handshake: &Socket) -> Result<ExitSocket> {
        let (ours, theirs) = Socket::pair()?;
        self.pass_client(&theirs).map(|()| ExitSocket::to_shared_worker(ours, handshake))
    }

    /// For a process that has connected to the Unix socket.
    pub fn connect_local(&self, exit_socket: Socket) {
        let passed = match is_same_user(&exit_socket) {
            true => self.pass_client(&exit_socket),
            false => Err(Error::refused("its shared worker is only for the user that runs it")),
        };
        passed.unwrap_or_else(|why| End::Failed(why).tell(&exit_socket));
    }

    fn pass_client(&self, exit_socket: &Socket) -> Result<()> {
        let send = |socket: &Socket| socket.send(b"client", &[exit_socket.as_fd()]);
        let mut socket = lock(&self.socket);
        match socket.as_ref().map(send) {
            Some(Ok(())) => Ok(()),
            Some(Err(cause)) if cause.kind() == io::ErrorKind::WouldBlock => {
                Err(Error::refused("its shared worker is not taking clients"))
            }
            _ => self.start().and_then(|new| send(socket.insert(new))).map_err(|cause| {
                Error::from(cause).during(format_args!("cannot start {:?}", self.program))
            }),
        }
    }

    fn start(&self) -> io::Result<Socket> {
        let (ours, socket) = Socket::pair()?;
        let (path, arguments) = (self.program.as_os_str(), &self.arguments);
        // The thread comes first, so that no process is left without one to reap it.
        let (started, starting) = mpsc::channel();
        spawn_thread("rl-standing", move || starting.into_iter().for_each(watch))?;
        let (environment, base) = (&environment(&[]), &self.base);
        let program = Program { path, arguments, environment, base, folder: None, socket: &socket };
        let _ = started.send(program.spawn()?);
        ours.send(SHARED_WORKER, &[]).map(|()| ours)
    }
}

/// What it prints may concern any of its clients, so it goes to the bridge's own stderr.
fn watch(Spawned { process, output }: Spawned) {
    let mut pipes: Vec<File> = output.map(File::from).into();
    loop {
        let fds: Vec<_> =
            [process.as_fd()].into_iter().chain(pipes.iter().map(AsFd::as_fd)).collect();
        let has_ended = wait_readable(&fds, None) == Some(0);
        if has_ended {
            process.kill();
        }
        pipes.retain_mut(|pipe| {
            io::copy(pipe, &mut io::stderr())
                .is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock)
        });
        if has_ended {
            let how = process.reap().map_or("status unknown".into(), |status| status.to_string());
            return log::note(format_args!("the shared worker has ended ({how})"));
        }
    }
}

/// The Unix socket that leads to the shared worker.
pub(super) struct UnixPacketListener(OwnedFd);

impl UnixPacketListener {
    /// It replaces the socket of a bridge that has ended, and nothing else.
    pub fn open(path: PathBuf) -> Result<Self> {
        let open = || {
            let (address, socket, probe) =
                (SocketAddrUnix::new(&path)?, packet_socket()?, packet_socket()?);
            [&socket, &probe].into_iter().try_for_each(|it| rustix::io::ioctl_fionbio(it, true))?;
            if fs::symlink_metadata(&path).is_ok_and(|it| it.file_type().is_socket())
                && net::connect(&probe, &address) == Err(Errno::CONNREFUSED)
            {
                fs::remove_file(&path)?;
            }
            net::bind(&socket, &address)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            net::listen(&socket, 128)?;
            Ok::<_, Error>(Self(socket))
        };
        open().map_err(|error| error.during(format_args!("cannot listen on {path:?}")))
    }

    pub fn accept(&self) -> io::Result<OwnedFd> {
        Ok(net::accept_with(&self.0, SocketFlags::CLOEXEC)?)
    }
}

impl AsFd for UnixPacketListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
