//! The leader's own bridge. It connects the hosts, tells each how to reach the others, and passes
//! on what two of them cannot send each other themselves.

mod calling;
mod census;
mod client;
#[cfg(feature = "_fuzzing")]
pub(crate) mod fuzzing;
mod proxy;
mod requests;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

pub use calling::ping;
use calling::{Begun, Entrance};
use census::Census;
pub use client::{Attachment, Hub};
use proxy::Proxy;
use requests::Request;
pub use requests::{Access, Attach, Attached};
use ringleader_shm::crash::Point;
use ringleader_shm::heap::Heap;
use ringleader_shm::roster::Key;
use ringleader_shm::sys::{Message, Socket, spawn_thread, survive_termination_signals};

use crate::lifeline::End;
use crate::message::{Contact, Control, HUB, HostId, HostNews, field_of};
use crate::relay::{Joining, Mailbox, Relay, Role, Source};
use crate::{Error, Result, Wares, handshake};

/// How the first packet of a process that is to be a hub begins.
pub const OPENING: &[u8] = b"ringleader hub";

/// Runs a hub, until the leader closes `requests`.
pub fn serve(requests: Socket, mut opening: Message) -> Result<()> {
    if field_of(&opening.bytes, "leave_signals") == Some(true) {
        survive_termination_signals()?;
    }
    let key = field_of(&opening.bytes, "key").map(Key);
    let (key, roster) = key.zip(opening.descriptors.pop()).ok_or_else(Error::malformed)?;
    let mut relay = Relay::new(HUB, Heap::join(roster, key)?, handshake::TIMEOUT)?;
    let mut hub = Switchboard::new(requests)?;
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

struct Switchboard {
    requests: Socket,
    is_wanted: bool,
    wares: Arc<Wares>,
    attachments: Mailbox<(HostId, Socket, Result<Begun>)>,
    hosts: BTreeMap<HostId, Host>,
    /// Requests to spawn. To block until their greetings come would stall every line.
    ungreeted: BTreeMap<u32, (HostId, Socket, Vec<OwnedFd>)>,
    proxies: BTreeMap<u32, Proxy>,
    /// Those that have their end.
    ending: BTreeSet<u32>,
    census: Census,
    flushes: BTreeMap<u64, Flush>,
    rounds: u64,
}

impl Switchboard {
    fn new(requests: Socket) -> Result<Self> {
        Ok(Self {
            requests,
            is_wanted: true,
            wares: Arc::default(),
            attachments: Mailbox::new()?,
            hosts: BTreeMap::new(),
            ungreeted: BTreeMap::new(),
            proxies: BTreeMap::new(),
            ending: BTreeSet::new(),
            census: Census::default(),
            flushes: BTreeMap::new(),
            rounds: 0,
        })
    }

    fn obey(&mut self, relay: &mut Relay) -> Result<()> {
        relay.allow_for_line(self.ungreeted.len() + self.proxies.len() + self.hosts.len());
        let Some(packet) = self.requests.receive()? else { return Ok(()) };
        let (request, mut fds) = requests::read(packet)?;
        let answer =
            Socket::from((!fds.is_empty()).then(|| fds.remove(0)).ok_or_else(Error::malformed)?);
        match request {
            Request::Attach(attach) => {
                let (postbox, wares) = (self.attachments.postbox(), self.wares.clone());
                // The thread gets the socket once it runs. Until then a failure is told from here.
                let (give, take) = mpsc::channel();
                let begin = move || {
                    let Ok(answer) = take.recv() else { return };
                    postbox.post((attach.host, answer, calling::begin(*attach, fds.pop(), &wares)))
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
                match relay.poller.watch(socket, Source::Greeting, id) {
                    Ok(()) => _ = self.ungreeted.insert(id, (host, answer, fds)),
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
        let Some((host, lifeline, fds)) = self.ungreeted.remove(&id) else { return };
        relay.poller.remove(&fds[0]);
        if self.hosts.contains_key(&host) {
            self.proxies.extend(Proxy::start(relay, (host, id), lifeline, fds).map(|it| (id, it)));
        } else {
            End::Lost("its host has just been lost".into()).tell(&lifeline);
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

impl Role for Switchboard {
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
            (Source::Greeting, _) => self.spawn(relay, number as u32),
            (Source::Life, Some(proxy)) => proxy.kill(relay),
            (Source::Stdout, Some(proxy)) => proxy.write_output(relay, 0),
            (Source::Stderr, Some(proxy)) => proxy.write_output(relay, 1),
            _ => {}
        }
    }

    fn hear(&mut self, relay: &mut Relay, from: HostId, control: Control) -> Result<()> {
        let network = &mut relay.network;
        match control {
            Control::Token(label, news) => self.census.hear(from, label, news, network),
            Control::Host(host, HostNews::Forgotten) => self.census.forgotten(host, from, network),
            Control::Host(host, HostNews::Where) => {
                match self.hosts.get(&host).zip(self.hosts.get(&from)) {
                    Some((theirs, ours)) => {
                        let contact = Self::contact(from, &theirs.entrance, &ours.entrance);
                        network.tell(from, Control::Host(host, HostNews::There(contact)));
                    }
                    None => self.census.tell_of_loss(host, from, network),
                }
            }
            // If the two cannot reach each other, both say so, and one of them stays.
            Control::Host(host, HostNews::Unreachable(why)) => {
                if network.failures.iter().all(|it| it.0 != from) && self.hosts.contains_key(&host)
                {
                    network
                        .failures
                        .push((host, Error::broken(why).during("another host has lost it")));
                }
            }
            Control::Worker(id, news) => {
                if let Some(proxy) = self.proxies.get_mut(&id).filter(|it| it.host == from) {
                    proxy.hear(relay, news)?;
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
        self.census.lose(host, others, &mut relay.network);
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
            relay.has_line(id.into()) || {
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
