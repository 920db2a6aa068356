//! A shared worker: a member of the cluster of each of its clients, with a heap for each.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::Thread;
use std::time::{Duration, Instant};

use ringleader_bridge::lifeline::End;
use ringleader_shm::lock;
use ringleader_shm::sys::{Flag, Socket, kill_self, spawn_thread, wait_readable};

use crate::executor::shared::{self, Client, Stay};
use crate::launch::boot::{self, Invitation, Leader};
use crate::node::{Node, cannot};
use crate::protocol::ClusterId;
use crate::{Error, ErrorKind, Result, log};

/// How long a new client has for its greeting.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the job of a client that has gone may keep the others waiting.
const ORPHAN_GRACE: Duration = Duration::from_secs(60);

struct House {
    arrivals: mpsc::Sender<Client>,
    executor: Thread,
    clusters: Mutex<BTreeSet<ClusterId>>,
}

/// Serves the clients that the bridge sends through `socket`.
pub(crate) fn serve_clients(socket: Socket) -> Result<()> {
    boot::set_name("rl-shared");
    let (arrivals, clients) = mpsc::channel();
    let house =
        Arc::new(House { arrivals, executor: std::thread::current(), clusters: Mutex::default() });
    let admit = move || {
        while let Some(lifeline) = socket.next().ok().and_then(|mut it| it.descriptors.pop()) {
            let (house, lifeline) = (house.clone(), Arc::new(Socket::from(lifeline)));
            let client = lifeline.clone();
            if let Err(cause) = spawn_thread("rl-client", move || house.lodge(&client)) {
                let why = cannot("start a thread", cause).to_string();
                End::Failed(ringleader_bridge::Error::refused(why)).tell(&lifeline);
            }
        }
        std::process::exit(0)
    };
    spawn_thread("rl-door", admit).map_err(|cause| cannot("start a thread", cause))?;
    shared::serve(&clients)
}

fn refused(why: &str) -> Error {
    Error::new(ErrorKind::Refused, why)
}

impl House {
    fn lodge(&self, lifeline: &Socket) {
        let host = || {
            let mut invitation = invitation_on(lifeline)?;
            invitation.settings.rules.threads = 1;
            let cluster = invitation.cluster;
            if !lock(&self.clusters).insert(cluster) {
                return Err(refused("this cluster has that shared worker already"));
            }
            let stay = invitation.make_node().and_then(|node| {
                let stay = self.serve(invitation, &node, lifeline);
                let gone = Error::new(ErrorKind::Closed, "the cluster has left this shared worker");
                node.peers().iter().for_each(|peer| drop(peer.close(gone.clone())));
                node.dissolve(&gone);
                stay
            });
            lock(&self.clusters).remove(&cluster);
            stay
        };
        let stay = match host() {
            Ok(stay) => stay,
            Err(why) => {
                return End::Failed(ringleader_bridge::Error::refused(why.to_string()))
                    .tell(lifeline);
            }
        };
        End::Left.tell(lifeline);
        wait_readable(&[stay.is_served.as_fd()], Some(Instant::now() + ORPHAN_GRACE));
        if stay.is_running.load(Relaxed) {
            log::warn(format_args!(
                "a task has gone on for {ORPHAN_GRACE:?} after its client had gone"
            ));
            kill_self();
        }
    }

    /// Returns when the client is done or gone.
    fn serve(
        &self,
        invitation: Invitation,
        node: &Arc<Node>,
        lifeline: &Socket,
    ) -> Result<Arc<Stay>> {
        let flag = || Flag::new().map_err(|cause| cannot("take a client", cause));
        let stay = Arc::new(Stay { is_served: flag()?, is_running: false.into() });
        let (has_failed, init_jobs) = (Arc::new(flag()?), invitation.settings.init_jobs);
        let failure = has_failed.clone();
        invitation.accept(node, Leader(move |_: &Error| failure.raise()))?;
        let _ = self.arrivals.send(Client { node: node.clone(), init_jobs, stay: stay.clone() });
        self.executor.unpark();
        wait_readable(&[stay.is_served.as_fd(), has_failed.as_fd(), lifeline.as_fd()], None);
        // Only a timeout or a cancellation that its task has ignored is worth the others' state.
        if node.peers().iter().any(|peer| peer.has_condemned()) {
            kill_self();
        }
        Ok(stay)
    }
}

fn invitation_on(lifeline: &Socket) -> Result<Invitation> {
    let next = |socket: &Socket| {
        wait_readable(&[socket.as_fd()], Some(Instant::now() + GREETING_TIMEOUT));
        socket.receive().ok().flatten().ok_or_else(|| refused("no greeting has come"))
    };
    let socket = Socket::from(
        next(lifeline)?.descriptors.pop().ok_or_else(|| refused("no greeting has come"))?,
    );
    let greeting = next(&socket)?;
    Invitation::read(socket, greeting)
}
