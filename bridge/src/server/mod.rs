//! A standing bridge: it listens, and runs one session for each client.

mod crew;
mod door;
#[cfg(feature = "_fuzzing")]
pub(crate) mod fuzzing;
mod launched;
mod reception;
mod session;
mod standing;

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use door::Door;
pub use launched::serve_launcher;
use ringleader_shm::lock;
use ringleader_shm::sys::wait_readable;
use standing::{Hatch, Standing};

use crate::message::SessionId;
use crate::relay::{Joining, Postbox};
use crate::{Error, Facts, Key, Result, Store};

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

/// What the threads of a bridge share.
struct House {
    is_plain: bool,
    program: Option<PathBuf>,
    store: Option<Store>,
    standing: Option<Standing>,
    /// If it was launched for one leader: told when that has connected, and when it has gone.
    launcher: Option<mpsc::Sender<launched::Event>>,
    began: Instant,
    jobs_served: Arc<AtomicU64>,
    /// For each session, its secret and where its further connections go.
    sessions: Mutex<HashMap<SessionId, (Key, Postbox<Joining>)>>,
}

impl House {
    fn facts(&self) -> Facts {
        Facts {
            uptime: self.began.elapsed(),
            jobs_served: self.jobs_served.load(Relaxed),
            clients: lock(&self.sessions).len(),
            accepts_programs: self.program.is_none() && self.store.is_some(),
            ..Facts::of_this_host()
        }
    }
}

/// A bridge that is ready for clients. It has started no process.
pub struct Server {
    house: Arc<House>,
    listener: Option<(TcpListener, Arc<Door>)>,
    hatch: Option<Hatch>,
}

impl Server {
    /// Opens its sockets.
    pub fn bind(settings: Settings) -> Result<Self> {
        Self::bind_for(settings, None)
    }

    fn bind_for(
        settings: Settings,
        launcher: Option<mpsc::Sender<launched::Event>>,
    ) -> Result<Self> {
        let Settings { listen, is_plain, program, store, shared, socket } = settings;
        let house = Arc::new(House {
            is_plain,
            standing: program.clone().zip(shared).map(|(path, it)| Standing::new(path, it)),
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
            Ok::<_, Error>((listener.map_err(failed)?, Door::new(house.clone(), key)))
        };
        let listener = listen.map(listen_on).transpose()?;
        Ok(Self { listener, hatch: socket.map(Hatch::open).transpose()?, house })
    }

    /// Where it listens.
    pub fn address(&self) -> Option<SocketAddr> {
        self.listener.as_ref()?.0.local_addr().ok()
    }

    /// Serves clients for ever.
    pub fn serve(&self) -> ! {
        let listener = self.listener.iter().map(|it| it.0.as_fd());
        let fds: Vec<_> = listener.chain(self.hatch.iter().map(AsFd::as_fd)).collect();
        loop {
            wait_readable(&fds, None);
            if let Some((listener, door)) = &self.listener {
                accepted(listener.accept())
                    .into_iter()
                    .for_each(|(stream, from)| door.admit(stream, from));
            }
            if let Some((hatch, standing)) = self.hatch.as_ref().zip(self.house.standing.as_ref()) {
                accepted::<OwnedFd>(hatch.accept())
                    .into_iter()
                    .for_each(|it| standing.lodge_visitor(it.into()));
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
