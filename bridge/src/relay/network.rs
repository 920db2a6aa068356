//! The connections to other hosts, and the route that messages take to each.
//!
//! A route is chosen once, so messages to one host stay in order. It is a connection if either side
//! can make one, and otherwise leads through the hub. The two directions need not agree.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use ringleader_shm::sys::EventFlags;

use super::poller::{Poller, QueueSender, Source};
use crate::handshake::{self, Purpose};
use crate::message::{self, Contact, Control, HUB, HostEvent, HostId, tag};
use crate::wire::{Buffer, Wire};
use crate::{Error, Result};

/// How long another host has to answer, before the way through the hub is taken.
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// The most bytes of chunks that may be ahead of a frame, where the two share a connection.
const SHARED_WINDOW: usize = 1 << 20;

/// A connection that another thread has made or accepted. Without a wire, none could be made.
pub struct Joining {
    pub host: HostId,
    pub wire: Option<Wire>,
    pub is_bulk: bool,
}

struct Connection {
    wire: Wire,
    host: HostId,
    timeout: Duration,
    heard: Instant,
    /// When the next heartbeat is due.
    beat: Instant,
    waits_for_room: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Route {
    #[default]
    Unknown,
    Direct(u64),
    ViaHub,
}

#[derive(Default)]
struct Neighbour {
    route: Route,
    bulk: Option<u64>,
    /// Whole messages that have not been given to a connection.
    outbox: Vec<u8>,
    /// The bytes of chunks whose receipts have not come.
    unreceipted: usize,
}

pub struct Network {
    pub here: HostId,
    /// The timeout of connections that this side has no other for.
    timeout: Duration,
    poller: Rc<Poller>,
    connections: BTreeMap<u64, Connection>,
    serial: u64,
    neighbours: BTreeMap<HostId, Neighbour>,
    /// Those whose outboxes may hold something.
    written_to: Vec<HostId>,
    gone: BTreeSet<HostId>,
    /// What the hub has told itself.
    pub own_messages: Vec<Control>,
    /// Hosts whose connections have failed since the relay last looked.
    pub failures: Vec<(HostId, Error)>,
    pub next_check: Option<Instant>,
}

impl Network {
    pub fn new(here: HostId, timeout: Duration, poller: Rc<Poller>) -> Self {
        Self {
            here,
            timeout,
            poller,
            connections: BTreeMap::new(),
            serial: 0,
            neighbours: BTreeMap::new(),
            written_to: Vec::new(),
            gone: BTreeSet::new(),
            own_messages: Vec::new(),
            failures: Vec::new(),
            next_check: None,
        }
    }

    /// Returns the connection's number. Its wire may have messages already.
    pub fn join(
        &mut self,
        Joining { host, wire, is_bulk }: Joining,
        timeout: Option<Duration>,
    ) -> Option<u64> {
        if self.is_gone(host) {
            return None;
        }
        let neighbour = self.neighbours.entry(host).or_default();
        self.written_to.push(host);
        self.serial += 1;
        if is_bulk {
            neighbour.bulk.get_or_insert(self.serial);
        } else if neighbour.route == Route::Unknown {
            neighbour.route =
                if wire.is_some() { Route::Direct(self.serial) } else { Route::ViaHub };
        }
        let (wire, now, timeout) = (wire?, Instant::now(), timeout.unwrap_or(self.timeout));
        if let Err(cause) = self.poller.watch(&wire, Source::Connection, self.serial) {
            self.failures.push((host, cause.into()));
        }
        let connection =
            Connection { wire, host, timeout, heard: now, beat: now, waits_for_room: false };
        self.connections.insert(self.serial, connection);
        self.next_check = Some(now);
        Some(self.serial)
    }

    /// Connects to `host` on a thread of its own.
    pub fn dial(&mut self, host: HostId, contact: Option<Contact>, sender: QueueSender<Joining>) {
        if self.neighbours.get(&host).is_none_or(|it| it.route != Route::Unknown) {
            return;
        }
        let from = self.here;
        let dial = move |Contact { address, session, key, is_plain }| {
            let call = |is_bulk| {
                let socket = handshake::dial(address, DIAL_TIMEOUT)?;
                handshake::call(
                    socket,
                    (&key, is_plain),
                    Purpose { session, from, is_bulk },
                    handshake::TIMEOUT,
                )
            };
            let wire = call(false).ok();
            let is_reached = wire.is_some();
            sender.post(Joining { host, wire, is_bulk: false });
            if let Some(Ok(wire)) = is_reached.then(|| call(true)) {
                sender.post(Joining { host, wire: Some(wire), is_bulk: true });
            }
        };
        let thread =
            contact.map(|it| ringleader_shm::sys::spawn_thread("rl-dial", move || dial(it)));
        if !matches!(thread, Some(Ok(_))) {
            self.join(Joining { host, wire: None, is_bulk: false }, None);
        }
    }

    pub fn is_gone(&self, host: HostId) -> bool {
        self.gone.contains(&host)
    }

    /// Closes its connections for good.
    pub fn cut(&mut self, host: HostId) {
        self.gone.insert(host);
        self.neighbours.remove(&host);
        self.connections.retain(|_, it| {
            if it.host == host {
                self.poller.remove(&it.wire);
            }
            it.host != host
        });
    }

    /// Where whole messages for `host` are to be appended, unless it is gone.
    #[inline]
    pub fn outbox(&mut self, host: HostId) -> Option<&mut Vec<u8>> {
        if !self.neighbours.contains_key(&host) {
            if self.is_gone(host) || self.here == HUB || host == HUB {
                return None;
            }
            self.neighbours.insert(host, Neighbour::default());
            self.tell(HUB, Control::Host(host, HostEvent::Where));
        }
        let outbox = &mut self.neighbours.get_mut(&host)?.outbox;
        if outbox.is_empty() {
            self.written_to.push(host);
        }
        Some(outbox)
    }

    pub fn tell(&mut self, host: HostId, control: Control) {
        if host == self.here {
            self.own_messages.push(control);
        } else if let Some(outbox) = self.outbox(host) {
            message::write(outbox, tag::CONTROL, |out| message::encode(&control, out));
        }
    }

    /// Sends `message` to `to`, wrapped with the number of `other`.
    pub fn pass(&mut self, to: HostId, other: HostId, message: &[u8]) {
        if let Some(outbox) = self.outbox(to) {
            message::write(outbox, tag::VIA, |out| {
                out.extend_from_slice(&other.to_le_bytes());
                out.extend_from_slice(message);
            });
        }
    }

    /// Sends what has been written.
    pub fn flush(&mut self) {
        while let Some(host) = self.written_to.pop() {
            let Some(neighbour) = self.neighbours.get_mut(&host) else { continue };
            if neighbour.route == Route::Unknown || neighbour.outbox.is_empty() {
                continue;
            }
            let (route, mut outbox) = (neighbour.route, std::mem::take(&mut neighbour.outbox));
            if let Route::Direct(number) = route {
                self.use_wire(number, |wire| wire.send([&outbox]));
            } else {
                let mut rest = outbox.as_slice();
                while let Ok(Some(message)) = message::first_in(rest) {
                    self.pass(HUB, host, message);
                    rest = &rest[4 + message.len()..];
                }
            }
            outbox.clear();
            outbox.shrink_to(2 * SHARED_WINDOW);
            self.neighbours.entry(host).and_modify(|it| it.outbox = outbox);
        }
    }

    fn use_wire(&mut self, number: u64, action: impl FnOnce(&mut Wire) -> Result<()>) {
        let Some(connection) = self.connections.get_mut(&number) else { return };
        if let Err(error) = action(&mut connection.wire) {
            self.failures.push((connection.host, error));
        }
        if connection.wire.is_congested() != connection.waits_for_room {
            connection.waits_for_room ^= true;
            let room =
                if connection.waits_for_room { EventFlags::OUT } else { EventFlags::empty() };
            self.poller.change(&connection.wire, Source::Connection, number, EventFlags::IN | room);
        }
    }

    /// If a chunk can go to `host` now, whether it wants a receipt.
    pub fn room_for_chunk(&self, host: HostId) -> Option<bool> {
        let neighbour = self.neighbours.get(&host)?;
        match neighbour.bulk.and_then(|number| self.connections.get(&number)) {
            Some(bulk) => (!bulk.wire.is_congested()).then_some(false),
            None => (neighbour.unreceipted < SHARED_WINDOW).then_some(true),
        }
    }

    /// The parts make one message.
    pub fn send_chunk(&mut self, host: HostId, parts: [&[u8]; 2]) {
        let Some(neighbour) = self.neighbours.get_mut(&host) else { return };
        if let Some(number) = neighbour.bulk {
            return self.use_wire(number, |wire| wire.send(parts));
        }
        neighbour.unreceipted += parts[1].len();
        self.outbox(host)
            .into_iter()
            .for_each(|it| parts.iter().for_each(|part| it.extend_from_slice(part)));
    }

    pub fn receipt(&mut self, host: HostId, bytes: usize) {
        self.neighbours
            .entry(host)
            .and_modify(|it| it.unreceipted = it.unreceipted.saturating_sub(bytes));
    }

    /// Writes and reads what a connection allows. Its inbox must be [put back](Self::put_back).
    pub fn exchange(&mut self, number: u64) -> Option<(HostId, Buffer)> {
        self.use_wire(number, Wire::flush);
        let connection = self.connections.get_mut(&number)?;
        match connection.wire.fill() {
            Ok(true) => connection.heard = Instant::now(),
            Ok(false) => {}
            Err(error) => self.failures.push((connection.host, error)),
        }
        Some((connection.host, std::mem::take(&mut connection.wire.inbox)))
    }

    pub fn put_back(&mut self, number: u64, inbox: Buffer) {
        self.connections.entry(number).and_modify(|it| it.wire.inbox = inbox);
    }

    pub fn allow(&mut self, number: u64, timeout: Duration) {
        self.connections.entry(number).and_modify(|it| it.timeout = it.timeout.max(timeout));
    }

    /// Sends heartbeats, and fails the connections that have been silent for too long.
    pub fn check(&mut self, now: Instant) {
        let mut due = Vec::new();
        for (&number, it) in &mut self.connections {
            // This process may have been stopped itself, with signs of life waiting in the socket.
            let is_silent = || rustix::io::ioctl_fionread(&it.wire).unwrap_or(0) == 0;
            if now.saturating_duration_since(it.heard) >= it.timeout && is_silent() {
                let why = format!("no heartbeat has come for {:?}", it.timeout);
                self.failures.push((it.host, Error::broken(why)));
            } else if it.beat <= now {
                it.beat = now + (it.timeout / 8).min(Duration::from_secs(60));
                due.extend((!it.wire.is_congested()).then_some((number, it.timeout)));
            }
        }
        for (number, timeout) in due {
            let mut beat = Vec::new();
            message::write(&mut beat, tag::CONTROL, |out| {
                message::encode(&Control::Beat(timeout), out)
            });
            self.use_wire(number, |wire| wire.send([&beat]));
        }
        self.next_check = self.connections.values().map(|it| it.beat).min();
    }
}
