//! A standing bridge: it listens, and runs one session for each client.

mod acceptor;
mod environment;
#[cfg(feature = "_fuzzing")]
pub(crate) mod fuzzing;
mod launched;
mod negotiation;
mod session;
mod shared_worker;
mod state;
mod workers;

use std::ffi::OsString;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use acceptor::Acceptor;
pub use launched::serve_launcher;
use ringleader_shm::sys::wait_readable;
use shared_worker::{SharedWorker, UnixPacketListener};
use state::{Event, ServerState};

use crate::{Error, Key, Result, Store};

/// What a bridge offers, and to whom.
#[derive(Debug, Default)]
pub struct Settings {
    /// Where it listens, and the key that its clients must have.
    pub listen: Option<(String, Key)>,
    /// Whether the traffic after the handshake is left unencrypted.
    pub is_plain: bool,
    /// The program that it runs. Without one it runs those that its clients send.
    pub program: Option<PathBuf>,
    /// Where it keeps what they send.
    pub store: Option<Store>,
    /// If it has a shared worker: that one's arguments, starting with its name.
    pub shared: Option<Vec<OsString>>,
    /// A Unix socket that leads to the shared worker.
    pub socket: Option<PathBuf>,
}

/// A bridge that is ready for clients. It has started no process.
pub struct Server {
    server_state: Arc<ServerState>,
    listener: Option<(TcpListener, Arc<Acceptor>)>,
    unix_listener: Option<UnixPacketListener>,
}

impl Server {
    /// Opens its sockets.
    pub fn bind(settings: Settings) -> Result<Self> {
        Self::bind_for(settings, None)
    }

    fn bind_for(settings: Settings, launcher: Option<mpsc::Sender<Event>>) -> Result<Self> {
        let Settings { listen, is_plain, program, store, shared, socket } = settings;
        let server_state = Arc::new(ServerState {
            is_plain,
            shared_worker: program
                .clone()
                .zip(shared)
                .map(|(path, it)| SharedWorker::new(path, it)),
            program,
            store,
            launcher,
            began: Instant::now(),
            jobs_served: Arc::default(),
            sessions: Mutex::default(),
        });
        let listen_on = |(address, key): (String, Key)| {
            let listener =
                TcpListener::bind(&address).and_then(|it| it.set_nonblocking(true).map(|()| it));
            let failed =
                |cause| Error::from(cause).during(format_args!("cannot listen on {address:?}"));
            Ok::<_, Error>((listener.map_err(failed)?, Acceptor::new(server_state.clone(), key)))
        };
        let listener = listen.map(listen_on).transpose()?;
        Ok(Self {
            listener,
            unix_listener: socket.map(UnixPacketListener::open).transpose()?,
            server_state,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> Option<SocketAddr> {
        self.listener.as_ref()?.0.local_addr().ok()
    }

    /// Serves clients for ever.
    pub fn serve(&self) -> ! {
        let listener = self.listener.iter().map(|it| it.0.as_fd());
        let fds: Vec<_> = listener.chain(self.unix_listener.iter().map(AsFd::as_fd)).collect();
        loop {
            wait_readable(&fds, None);
            if let Some((listener, acceptor)) = &self.listener {
                accepted(listener.accept())
                    .into_iter()
                    .for_each(|(stream, from)| acceptor.admit(stream, from));
            }
            if let Some((unix_listener, shared_worker)) =
                self.unix_listener.as_ref().zip(self.server_state.shared_worker.as_ref())
            {
                accepted::<OwnedFd>(unix_listener.accept())
                    .into_iter()
                    .for_each(|it| shared_worker.connect_local(it.into()));
            }
        }
    }
}

/// With no descriptor to spare, a listener stays readable, so there is a pause before the next try.
fn accepted<T>(outcome: std::io::Result<T>) -> Option<T> {
    if outcome.as_ref().is_err_and(|cause| cause.kind() != std::io::ErrorKind::WouldBlock) {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    outcome.ok()
}
