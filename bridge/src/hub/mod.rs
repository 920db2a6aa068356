//! The leader's own bridge. It connects the hosts, tells each how to reach the others, and passes
//! on what two of them cannot send each other themselves.

mod calling;
mod client;
#[cfg(feature = "_fuzzing")]
pub(crate) mod fuzzing;
mod holder_table;
mod proxy;
mod requests;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

pub use calling::ping;
use calling::{Begun, Entrance};
pub use client::{Attachment, Hub};
use holder_table::HolderTable;
use proxy::Proxy;
use requests::Request;
pub use requests::{Access, Attach, Attached};
use ringleader_shm::crash::Point;
use ringleader_shm::heap::Heap;
use ringleader_shm::liveness::Key;
use ringleader_shm::sys::{Message, Socket, spawn_thread, survive_termination_signals};

use crate::exit_socket::End;
use crate::message::{Contact, Control, HUB, HostEvent, HostId, field_of};
use crate::relay::{EventQueue, Joining, Relay, Role, Source};
use crate::{ArtifactCache, Error, Result, handshake};

/// How the first packet of a process that is to be a hub begins.
pub const OPENING: &[u8] = b"ringleader hub";

/// Runs a hub, until the leader closes `requests`.
pub fn serve(requests: Socket, mut opening: Message) -> Result<()> {
    if field_of(&opening.bytes, "leave_signals") == Some(true) {
        survive_termination_signals()?;
    }
    let key = field_of(&opening.bytes, "key").map(Key);
    let (key, liveness) = key.zip(opening.descriptors.pop()).ok_or_else(Error::malformed)?;
    let mut relay = Relay::new(HUB, Heap::join(liveness, key)?, handshake::TIMEOUT)?;
    let mut hub = HubState::new(requests)?;
    relay.poller.watch(&hub.requests, Source::Requests, 0_u64)?;
    relay.poller.watch(&hub.attachments, Source::Attachments, 0_u64)?;
    ringleader_shm::wait::allow_moves();
    relay.run(&mut hub, field_of(&opening.bytes, "may_spin") == Some(true));
    Ok(())
}

struct Host {
    entrance: Entrance,
    /// Closing it tells the leader that the host is lost, and the other way round.
    attachment: Socket,
}

/// A request to flush the output.
struct Flush {
    _answer: Socket,
    /// The hosts that have not sent theirs yet.
    awaited: BTreeSet<HostId>,
    /// How much of each worker's must be written.
    marks: Vec<(u32, [u64; 2])>,
}

struct HubState {
    requests: Socket,
    is_wanted: bool,
    artifact_cache: Arc<ArtifactCache>,
    attachments: EventQueue<(HostId, Socket, Result<Begun>)>,
    hosts: BTreeMap<HostId, Host>,
    /// Requests to spawn. To block until their greetings come would stall every tunnel.
    awaiting_handshake: BTreeMap<u32, (HostId, Socket, Vec<OwnedFd>)>,
    proxies: BTreeMap<u32, Proxy>,
    /// Those that have their end.
    ending: BTreeSet<u32>,
    holder_table: HolderTable,
    flushes: BTreeMap<u64, Flush>,
    rounds: u64,
}

impl HubState {
    fn new(requests: Socket) -> Result<Self> {
        Ok(Self {
            requests,
            is_wanted: true,
            artifact_cache: Arc::default(),
            attachments: EventQueue::new()?,
            hosts: BTreeMap::new(),
            awaiting_handshake: BTreeMap::new(),
            proxies: BTreeMap::new(),
            ending: BTreeSet::new(),
            holder_table: HolderTable::default(),
            flushes: BTreeMap::new(),
            rounds: 0,
        })
    }

    fn obey(&mut self, relay: &mut Relay) -> Result<()> {
        relay.allow_for_tunnel(
            self.awaiting_handshake.len() + self.proxies.len() + self.hosts.len(),
        );
        let Some(packet) = self.requests.receive()? else { return Ok(()) };
        let (request, mut fds) = requests::read(packet)?;
        let answer =
            Socket::from((!fds.is_empty()).then(|| fds.remove(0)).ok_or_else(Error::malformed)?);
        match request {
            Request::Attach(attach) => {
                let (sender, artifact_cache) =
                    (self.attachments.sender(), self.artifact_cache.clone());
                // The thread gets the socket once it runs. Until then a failure is told from here.
                let (give, take) = mpsc::channel();
                let begin = move || {
                    let Ok(answer) = take.recv() else { return };
                    sender.post((
                        attach.host,
                        answer,
                        calling::begin(*attach, fds.pop(), &artifact_cache),
                    ))
                };
                match spawn_thread("rl-attach", begin) {
                    Ok(_) => drop(give.send(answer)),
                    Err(cause) => {
                        let why = Error::from(cause).during("cannot start a thread");
                        let _ = requests::send(&answer, &Err::<Attached, _>(why), &[]);
                    }
                }
            }
            Request::Spawn { host, id } => {
                let socket = fds.first().ok_or_else(Error::malformed)?;
                match relay.poller.watch(socket, Source::Handshake, id) {
                    Ok(()) => _ = self.awaiting_handshake.insert(id, (host, answer, fds)),
                    Err(cause) => End::Failed(cause.into()).tell(&answer),
                }
            }
            Request::Flush => {
                self.rounds += 1;
                self.hosts
                    .keys()
                    .for_each(|&host| relay.network.tell(host, Control::Flush(self.rounds)));
                let awaited = self.hosts.keys().copied().collect();
                self.flushes
                    .insert(self.rounds, Flush { _answer: answer, awaited, marks: Vec::new() });
            }
        }
        Ok(())
    }

    /// The leader has greeted a worker that it has asked for, or has given up.
    fn spawn(&mut self, relay: &mut Relay, id: u32) {
        let Some((host, exit_socket, fds)) = self.awaiting_handshake.remove(&id) else { return };
        relay.poller.remove(&fds[0]);
        if self.hosts.contains_key(&host) {
            self.proxies
                .extend(Proxy::start(relay, (host, id), exit_socket, fds).map(|it| (id, it)));
        } else {
            End::Lost("its host has just been lost".into()).tell(&exit_socket);
        }
    }

    fn attach(
        &mut self,
        relay: &mut Relay,
        host: HostId,
        attachment: Socket,
        begun: Result<Begun>,
    ) {
        let answer = begun.as_ref().map(|it| &it.attached);
        let (Ok(()), Ok(begun)) = (requests::send(&attachment, &answer, &[]), begun) else {
            return;
        };
        Point::HostAttached.pass();
        if relay.poller.watch(&attachment, Source::Attachment, host).is_ok() {
            self.hosts.insert(host, Host { entrance: begun.entrance, attachment });
            for (wire, is_bulk) in [(Some(begun.wire), false), (begun.bulk, true)] {
                if wire.is_some() {
                    relay.join(
                        self,
                        Joining { host, wire, is_bulk },
                        Some(begun.heartbeat_timeout),
                    );
                }
            }
        }
    }

    /// How `from` reaches `to` by itself, if it should try.
    fn contact(from: HostId, theirs: &Entrance, ours: &Entrance) -> Option<Contact> {
        let &Entrance { session, ref secret, is_plain, .. } = theirs;
        let (address, own) = theirs.address.zip(ours.address)?;
        // A key that has crossed plain TCP must not open an encrypted session.
        let is_safe = is_plain == ours.is_plain;
        let is_same_address = !address.ip().is_loopback() || own.ip().is_loopback();
        (is_safe && is_same_address).then(|| Contact {
            address,
            session,
            key: secret.for_host(from),
            is_plain,
        })
    }
}

impl Role for HubState {
    fn ready(&mut self, relay: &mut Relay, source: Source, number: u64) {
        match (source, self.proxies.get_mut(&(number as u32))) {
            (Source::Requests, _) => self.is_wanted = self.obey(relay).is_ok(),
            (Source::Attachments, _) => {
                for (host, attachment, begun) in self.attachments.take() {
                    self.attach(relay, host, attachment, begun);
                }
            }
            (Source::Attachment, _) => {
                relay
                    .network
                    .failures
                    .push((number as HostId, Error::broken("the leader has let it go")));
            }
            (Source::Handshake, _) => self.spawn(relay, number as u32),
            (Source::Exit, Some(proxy)) => proxy.kill(relay),
            (Source::Stdout, Some(proxy)) => proxy.write_output(relay, 0),
            (Source::Stderr, Some(proxy)) => proxy.write_output(relay, 1),
            _ => {}
        }
    }

    fn hear(&mut self, relay: &mut Relay, from: HostId, control: Control) -> Result<()> {
        let network = &mut relay.network;
        match control {
            Control::Token(label, event) => self.holder_table.hear(from, label, event, network),
            Control::Host(host, HostEvent::Forgotten) => {
                self.holder_table.forgotten(host, from, network)
            }
            Control::Host(host, HostEvent::Where) => {
                match self.hosts.get(&host).zip(self.hosts.get(&from)) {
                    Some((theirs, ours)) => {
                        let contact = Self::contact(from, &theirs.entrance, &ours.entrance);
                        network.tell(from, Control::Host(host, HostEvent::There(contact)));
                    }
                    None => self.holder_table.tell_of_loss(host, from, network),
                }
            }
            // If the two cannot reach each other, both say so, and one of them stays.
            Control::Host(host, HostEvent::Unreachable(why)) => {
                if network.failures.iter().all(|it| it.0 != from) && self.hosts.contains_key(&host)
                {
                    network
                        .failures
                        .push((host, Error::broken(why).during("another host has lost it")));
                }
            }
            Control::Worker(id, event) => {
                if let Some(proxy) = self.proxies.get_mut(&id).filter(|it| it.host == from) {
                    proxy.hear(relay, event)?;
                    self.ending.extend(proxy.end.is_some().then_some(id));
                }
            }
            Control::Flush(round) => {
                if let Some(flush) = self.flushes.get_mut(&round) {
                    flush.awaited.remove(&from);
                    let theirs = self.proxies.iter().filter(|it| it.1.host == from);
                    flush.marks.extend(theirs.map(|(&id, proxy)| (id, proxy.received())));
                }
            }
            _ => return Err(Error::malformed()),
        }
        Ok(())
    }

    fn lose(&mut self, relay: &mut Relay, host: HostId, why: Error) {
        self.hosts.remove(&host).into_iter().for_each(|it| relay.poller.remove(&it.attachment));
        // Before the leader hears of it, so that no bridge relays to a worker that is known to be lost.
        let others: BTreeSet<_> = self.hosts.keys().copied().chain([HUB]).collect();
        self.holder_table.lose(host, others, &mut relay.network);
        for flush in self.flushes.values_mut() {
            flush.awaited.remove(&host);
        }
        for (&id, proxy) in self.proxies.iter_mut().filter(|it| it.1.host == host) {
            proxy.end.get_or_insert_with(|| End::Lost(why.to_string()));
            self.ending.insert(id);
        }
    }

    fn go_on(&mut self, relay: &mut Relay) -> bool {
        self.ending.retain(|&id| {
            relay.has_tunnel(id.into()) || {
                self.proxies.remove(&id).into_iter().for_each(|proxy| proxy.finish(relay));
                false
            }
        });
        let is_behind =
            |(id, bytes): &(u32, _)| self.proxies.get(id).is_some_and(|it| !it.has_written(*bytes));
        self.flushes
            .retain(|_, flush| !flush.awaited.is_empty() || flush.marks.iter().any(is_behind));
        self.is_wanted
    }
}
