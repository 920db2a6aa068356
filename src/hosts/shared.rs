//! A shared worker: a member of the cluster of each of its clients, with a heap for each.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::Thread;
use std::time::{Duration, Instant};

use ringleader_bridge::exit_socket::End;
use ringleader_shm::link::Port;
use ringleader_shm::lock;
use ringleader_shm::sys::{Flag, Socket, kill_self, spawn_thread, wait_readable};

use crate::base::{Error, ErrorKind, Result, cannot, log};
use crate::protocol::ClusterId;
use crate::runtime::{Node, Role};
use crate::worker::boot::{self, Bootstrap};
use crate::worker::shared::{self, Client, Progress};

/// How long a new client has for its handshake.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the job of a client that has gone may keep the others waiting.
const ORPHAN_GRACE: Duration = Duration::from_secs(60);

struct Server {
    arrivals: mpsc::Sender<Client>,
    executor: Thread,
    clusters: Mutex<BTreeSet<ClusterId>>,
}

/// Serves the clients that the bridge sends through `socket`.
pub(crate) fn serve_clients(socket: Socket) -> Result<()> {
    boot::set_name("rl-shared");
    let (arrivals, clients) = mpsc::channel();
    let server =
        Arc::new(Server { arrivals, executor: std::thread::current(), clusters: Mutex::default() });
    let admit = move || {
        while let Some(exit_socket) = socket.next().ok().and_then(|mut it| it.descriptors.pop()) {
            let (server, exit_socket) = (server.clone(), Arc::new(Socket::from(exit_socket)));
            let client = exit_socket.clone();
            if let Err(cause) = spawn_thread("rl-client", move || server.serve_client(&client)) {
                let why = cannot("start a thread", cause).to_string();
                End::Failed(ringleader_bridge::Error::refused(why)).tell(&exit_socket);
            }
        }
        std::process::exit(0)
    };
    spawn_thread("rl-acceptor", admit).map_err(|cause| cannot("start a thread", cause))?;
    shared::serve(&clients)
}

fn refused(why: &str) -> Error {
    Error::new(ErrorKind::Refused, why)
}

impl Server {
    fn serve_client(&self, exit_socket: &Socket) {
        let host = || {
            let mut bootstrap = bootstrap_on(exit_socket)?;
            bootstrap.settings.config.threads = 1;
            let cluster = bootstrap.cluster;
            if !lock(&self.clusters).insert(cluster) {
                return Err(refused("this cluster has that shared worker already"));
            }
            let progress = bootstrap.make_node(Role::SharedWorker).and_then(|node| {
                let progress = self.serve(bootstrap, &node, exit_socket);
                let gone = Error::new(ErrorKind::Closed, "the cluster has left this shared worker");
                node.connections()
                    .iter()
                    .for_each(|it| drop(node.close_connection(it, gone.clone())));
                node.dissolve(&gone);
                progress
            });
            lock(&self.clusters).remove(&cluster);
            progress
        };
        let progress = match host() {
            Ok(progress) => progress,
            Err(why) => {
                return End::Failed(ringleader_bridge::Error::refused(why.to_string()))
                    .tell(exit_socket);
            }
        };
        End::Left.tell(exit_socket);
        wait_readable(&[progress.is_served.as_fd()], Some(Instant::now() + ORPHAN_GRACE));
        if progress.is_running.load(Relaxed) {
            log::warn(format_args!(
                "a task has gone on for {ORPHAN_GRACE:?} after its client had gone"
            ));
            kill_self();
        }
    }

    /// Returns when the client is done or gone.
    fn serve(
        &self,
        bootstrap: Bootstrap,
        node: &Arc<Node>,
        exit_socket: &Socket,
    ) -> Result<Arc<Progress>> {
        let is_served = Flag::new().map_err(|cause| cannot("take a client", cause))?;
        let progress = Arc::new(Progress { is_served, is_running: false.into() });
        let init_jobs = bootstrap.settings.init_jobs;
        bootstrap.accept(node, None)?;
        let _ = self.arrivals.send(Client {
            node: node.clone(),
            init_jobs,
            progress: progress.clone(),
        });
        self.executor.unpark();
        wait_readable(&[progress.is_served.as_fd(), exit_socket.as_fd()], None);
        // Only a timeout or a cancellation that its task has ignored is worth the others' state.
        if node.connections().iter().filter_map(|it| it.port()).any(Port::has_kill_order) {
            kill_self();
        }
        Ok(progress)
    }
}

fn bootstrap_on(exit_socket: &Socket) -> Result<Bootstrap> {
    let next = |socket: &Socket| {
        wait_readable(&[socket.as_fd()], Some(Instant::now() + GREETING_TIMEOUT));
        socket.receive().ok().flatten().ok_or_else(|| refused("no greeting has come"))
    };
    let socket = Socket::from(
        next(exit_socket)?.descriptors.pop().ok_or_else(|| refused("no greeting has come"))?,
    );
    let handshake = next(&socket)?;
    Bootstrap::read(socket, handshake)
}
