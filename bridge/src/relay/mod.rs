//! The loop that serves one cluster on one host, on one thread.
//!
//! It never stops reading a connection. What bounds its memory is that a process can have only a
//! ring's worth of frames, and a window's worth of blocks, unread on each tunnel.

mod descriptor_budget;
mod exports;
mod frames;
mod imports;
mod network;
mod opening;
mod poller;
mod tokens;
mod tunnel;
mod tunnels;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use frames::{AttachmentTranslator, Blocks};
use imports::ChunkHead;
pub use network::{Joining, Network};
pub use poller::{EventQueue, Poller, QueueSender, Source};
use ringleader_shm::frame::{Frame, Payload};
use ringleader_shm::heap::{Heap, Home};
use ringleader_shm::link::{Endpoint, kind};
use ringleader_shm::wait::{SpinWait, WaitPolicy, offer_cpu};
use tokens::Tokens;
use tunnel::Tunnel;

use crate::message::{
    self, BlockEvent, Control, HUB, HostEvent, HostId, TokenEvent, TunnelId, tag,
};
use crate::{Error, Result};

/// Processes let go of blocks, and the dead of tokens, without a word. So the relay looks after
/// these pauses, and after ever longer ones.
const FIRST_SWEEP: Duration = Duration::from_millis(16);
const FIRST_REVIEW: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// What the hub, or a host's session, adds to the relay.
pub trait Role {
    /// One of its descriptors is ready.
    fn ready(&mut self, relay: &mut Relay, source: Source, number: u64);

    /// A message that is not the relay's own has come.
    fn hear(&mut self, relay: &mut Relay, from: HostId, control: Control) -> Result<()>;

    /// The relay has given `host` up.
    fn lose(&mut self, relay: &mut Relay, host: HostId, why: Error);

    /// Ends each turn. False ends the relay.
    fn go_on(&mut self, relay: &mut Relay) -> bool;
}

/// When to look next, and the pause before that.
#[derive(Default)]
struct Backoff(Option<(Instant, Duration)>);

impl Backoff {
    fn soon(&mut self, pause: Duration) {
        if self.0.is_none_or(|it| it.1 > pause) {
            let time = Instant::now() + pause;
            self.0 = Some((self.0.map_or(time, |it| it.0.min(time)), pause));
        }
    }

    fn is_due(&self, now: Instant) -> bool {
        self.0.is_some_and(|it| it.0 <= now)
    }

    fn again_if(&mut self, is_wanted: bool, now: Instant) {
        let pause = self.0.filter(|_| is_wanted).map(|it| LONGEST_PAUSE.min(it.1 * 4));
        self.0 = pause.map(|pause| (now + pause, pause));
    }
}

pub struct Relay {
    pub endpoint: Endpoint,
    pub poller: Rc<Poller>,
    pub network: Network,
    pub connections: EventQueue<Joining>,
    pub jobs_served: Arc<AtomicU64>,
    descriptor_budget: descriptor_budget::DescriptorBudget,
    jobs: u64,
    has_delivered_job: bool,
    has_moved_chunk: bool,
    tunnels: BTreeMap<TunnelId, Tunnel>,
    tunnel_serial: u32,
    hot: Vec<TunnelId>,
    /// The tunnels that have arrivals.
    waiting: BTreeSet<TunnelId>,
    blocks: BTreeMap<HostId, Blocks>,
    most_kept: usize,
    tokens: Tokens,
    sweep: Backoff,
    review: Backoff,
    scratch: Payload,
    ready: Vec<(Source, u64)>,
}

impl Relay {
    pub fn new(here: HostId, heap: Arc<Heap>, heartbeat_timeout: Duration) -> Result<Self> {
        heap.on_last_handle(tokens::note_lonely);
        let (poller, connections) = (Rc::new(Poller::new()?), EventQueue::new()?);
        poller.watch(&connections, Source::Connections, 0_u64)?;
        Ok(Self {
            endpoint: Endpoint::new(heap)?,
            network: Network::new(here, heartbeat_timeout, poller.clone()),
            poller,
            connections,
            jobs_served: Arc::default(),
            descriptor_budget: Default::default(),
            jobs: 0,
            has_delivered_job: false,
            has_moved_chunk: false,
            tunnels: BTreeMap::new(),
            tunnel_serial: 0,
            hot: Vec::new(),
            waiting: BTreeSet::new(),
            blocks: BTreeMap::new(),
            most_kept: ringleader_shm::sys::memory_limit() / 4,
            tokens: Tokens::default(),
            sweep: Backoff::default(),
            review: Backoff::default(),
            scratch: Payload::default(),
            ready: Vec::new(),
        })
    }

    pub fn run(&mut self, role: &mut impl Role, may_spin: bool) {
        let policy = if may_spin { WaitPolicy::Adaptive } else { WaitPolicy::Sleep };
        let (mut spin_wait, mut may_sleep) = (SpinWait::new(policy).relayed(true), false);
        loop {
            let has_worked = self.turn(role, may_sleep);
            if !role.go_on(self) {
                return;
            }
            self.network.flush();
            if std::mem::take(&mut self.has_moved_chunk) {
                // A process that it has woken on this CPU would wait for the end of the time slice.
                offer_cpu();
            }
            if has_worked {
                spin_wait.finish();
                if std::mem::take(&mut self.has_delivered_job) {
                    self.watch_for_reply(SpinWait::new(policy));
                }
            }
            may_sleep = !has_worked
                && self.network.own_messages.is_empty()
                && self.network.failures.is_empty()
                && !spin_wait.stay_awake(self.shares_cpu());
        }
    }

    /// Returns whether it has done anything.
    pub fn turn(&mut self, role: &mut impl Role, may_sleep: bool) -> bool {
        let mut has_worked = may_sleep && self.poll_tunnels(true);
        let timeout = match may_sleep && !has_worked {
            true => self.next_time().map(|time| time.saturating_duration_since(Instant::now())),
            false => Some(Duration::ZERO),
        };
        let mut ready = std::mem::take(&mut self.ready);
        self.poller.wait(timeout, &mut ready);
        for (source, number) in ready.drain(..) {
            has_worked = true;
            match source {
                Source::Connection => self.read(role, number),
                Source::Notify => self.notified(number),
                Source::Hangup => {
                    self.close_tunnel(number);
                    role.ready(self, source, number);
                }
                Source::Connections => {
                    self.connections.take().into_iter().for_each(|it| self.join(role, it, None));
                }
                _ => role.ready(self, source, number),
            }
        }
        self.ready = ready;
        has_worked |= self.poll_tunnels(false);
        self.network.flush();
        for (&host, blocks) in &mut self.blocks {
            if blocks.exports.send_some(host, &mut self.network) {
                Self::count_transfer(&self.tunnels, host);
                (has_worked, self.has_moved_chunk) = (true, true);
            }
        }
        self.check_times() | self.run_deferred(role) | has_worked
    }

    pub fn join(&mut self, role: &mut impl Role, joining: Joining, timeout: Option<Duration>) {
        self.network.join(joining, timeout).into_iter().for_each(|number| self.read(role, number));
    }

    fn next_time(&self) -> Option<Instant> {
        let backoffs = [&self.sweep, &self.review].into_iter().filter_map(|it| it.0);
        backoffs.map(|it| it.0).chain(self.network.next_check).min()
    }

    /// A process of this host has ended.
    pub fn review_soon(&mut self) {
        self.endpoint.heap().tidy();
        self.review.soon(FIRST_REVIEW);
    }

    fn check_times(&mut self) -> bool {
        let now = Instant::now();
        if self.next_time().is_none_or(|time| now < time) {
            return false;
        }
        if self.network.next_check.is_some_and(|time| time <= now) {
            self.network.check(now);
        }
        if self.sweep.is_due(now) {
            for (&host, blocks) in &mut self.blocks {
                blocks.exports.sweep(true, self.endpoint.heap(), host, &mut self.network);
            }
            self.sweep.again_if(self.blocks.values().any(|it| it.exports.keeps_any()), now);
        }
        if self.review.is_due(now) {
            let is_short = self.review.0.is_some_and(|it| it.1 < LONGEST_PAUSE);
            self.review.again_if(is_short || !self.tokens.is_empty(), now);
            let expired = self.tunnels.iter().filter(|(_, tunnel)| !tunnel.end.peer_has_lease());
            expired
                .map(|it| *it.0)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| self.close_tunnel(id));
            self.tokens.review_all(&mut self.network);
        }
        true
    }

    fn run_deferred(&mut self, role: &mut impl Role) -> bool {
        self.count_jobs();
        let (labels, messages) =
            (tokens::take_lonely(), std::mem::take(&mut self.network.own_messages));
        let failures = std::mem::take(&mut self.network.failures);
        let has_any = !(labels.is_empty() && messages.is_empty() && failures.is_empty());
        labels.iter().for_each(|label| self.release(label));
        messages.into_iter().for_each(|control| drop(self.hear(role, HUB, control)));
        for (host, why) in failures {
            if !self.network.is_gone(host) {
                self.cut(host);
                role.lose(self, host, why);
            }
        }
        has_any
    }

    /// The token with this label may have only one reference left on this host.
    fn release(&mut self, label: &[u8]) {
        let Home { host, member } = Home::of(label);
        if host != self.network.here {
            return self.tokens.review(label, &mut self.network);
        }
        let mut frame = Frame::default();
        frame.header.kind = kind::RELEASE;
        frame.payload.set_body(label);
        // The leader passes it on, whichever of its tunnels it comes by.
        let to_leader = self.tunnels.keys().next().copied().filter(|&id| id >> 32 == 0);
        let tunnel = if host == HUB { to_leader } else { Some(member.into()) };
        tunnel.into_iter().for_each(|tunnel| drop(self.tell(tunnel, &frame)));
    }

    fn cut(&mut self, host: HostId) {
        self.network.cut(host);
        self.blocks.remove(&host);
        for (&id, tunnel) in self.tunnels.iter_mut().filter(|it| it.1.host == host) {
            tunnel.cut_short();
            self.waiting.insert(id);
        }
        self.advance_all();
    }

    fn translator(&mut self, host: HostId) -> AttachmentTranslator<'_> {
        AttachmentTranslator {
            host,
            heap: self.endpoint.heap(),
            blocks: self.blocks.entry(host).or_default(),
            tokens: &mut self.tokens,
            network: &mut self.network,
            most_kept: self.most_kept,
        }
    }

    fn read(&mut self, role: &mut impl Role, connection: u64) {
        let Some((host, mut inbox)) = self.network.exchange(connection) else { return };
        let mut rest = inbox.contents();
        let mut read_all = || {
            while let Some(message) = message::first_in(rest)? {
                rest = &rest[4 + message.len()..];
                self.dispatch(role, (host, connection), message)?;
            }
            Ok(())
        };
        if let Err(error) = read_all() {
            self.network.failures.push((host, error));
        }
        inbox.consume(inbox.contents().len() - rest.len());
        self.network.put_back(connection, inbox);
    }

    #[inline]
    fn dispatch(
        &mut self,
        role: &mut impl Role,
        (from, connection): (HostId, u64),
        message: &[u8],
    ) -> Result<()> {
        match message {
            [tag::FRAME, frame @ ..] => self.receive_frame(from, frame),
            [tag::CHUNK, chunk @ ..] => self.receive_chunk(from, chunk),
            [tag::CONTROL, control @ ..] => match message::decode(control)? {
                Control::Beat(timeout) => {
                    self.network.allow(connection, timeout);
                    Ok(())
                }
                control => self.hear(role, from, control),
            },
            &[tag::VIA, a, b, c, d, inner, ..] if inner != tag::VIA => {
                let (other, inner) = (u32::from_le_bytes([a, b, c, d]), &message[5..]);
                if self.network.here == HUB {
                    self.network.pass(other, from, inner);
                } else if from != HUB || other == HUB {
                    return Err(Error::malformed());
                } else if !self.network.is_gone(other) {
                    let outcome = self.dispatch(role, (other, 0), inner);
                    self.network.failures.extend(outcome.err().map(|error| (other, error)));
                }
                Ok(())
            }
            _ => Err(Error::malformed()),
        }
    }

    fn receive_chunk(&mut self, from: HostId, chunk: &[u8]) -> Result<()> {
        let (head, bytes) = ChunkHead::read(chunk)?;
        Self::count_transfer(&self.tunnels, from);
        self.has_moved_chunk = true;
        if head.wants_receipt {
            self.network.tell(from, Control::Block(BlockEvent::Receipt(bytes.len())));
        }
        if self.blocks.entry(from).or_default().imports.fill(head, bytes, self.endpoint.heap())? {
            self.advance_all();
        }
        Ok(())
    }

    fn hear(&mut self, role: &mut impl Role, from: HostId, control: Control) -> Result<()> {
        use TokenEvent::{Counted, Died, Unwanted, Wanted};
        let here = self.network.here;
        match control {
            Control::Tunnel(id, event) => self.hear_of_tunnel(from, id, event),
            Control::Block(event) => {
                let Blocks { exports, imports } = self.blocks.entry(from).or_default();
                match event {
                    BlockEvent::Forget(id) => imports.forget(id),
                    BlockEvent::Unkept(id) => exports.forget(id, from, &mut self.network),
                    BlockEvent::Receipt(bytes) => self.network.receipt(from, bytes),
                }
            }
            Control::Token(label, event @ (Counted(_) | Wanted | Unwanted | Died(_)))
                if from == HUB
                    && (Home::of(&label).host == here || matches!(event, Counted(_))) =>
            {
                self.tokens.hear(&label, &event, &mut self.network);
            }
            Control::Host(host, HostEvent::There(contact)) if from == HUB => {
                self.network.dial(host, contact, self.connections.sender());
            }
            Control::Host(host, HostEvent::Lost) if from == HUB => {
                if !self.network.is_gone(host) {
                    self.cut(host);
                }

                self.network.tell(HUB, Control::Host(host, HostEvent::Forgotten));
            }
            Control::Host(host, HostEvent::Settled) if from == HUB => {
                self.tokens.write_off(host, &mut self.network)
            }
            control => return role.hear(self, from, control),
        }
        Ok(())
    }
}
