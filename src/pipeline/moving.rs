//! Moves items through the leader's own vertices: in from the user, on through queues, and out.

use ringleader_shm::frame::Payload;

use super::journal::Journal;
use super::layout::Kind;
use super::ports::{Arrival, Waiting};
use super::stage::envelope::{Content, Envelope};
use super::stage::router::Target;
use super::window::{Stamp, Window};

impl Journal {
    /// Whether an input can take an item without making it wait. A pipeline's also takes one that must
    /// wait for its first stage, if its window has room.
    #[inline(always)]
    pub fn has_room(&mut self, input: usize) -> bool {
        let has_room = self.window.as_ref().map(Window::has_room);
        has_room.unwrap_or_else(|| self.may_launch(input)) && self.port(input).waiting.is_empty()
    }

    #[inline(always)]
    fn may_launch(&mut self, instance: usize) -> bool {
        let vertex = self.layout.instances[instance].vertex;
        // A pipeline's input is its first vertex.
        let is_full = vertex == 0 && self.window.as_ref().is_some_and(|it| !it.has_room());
        !is_full && !self.paused[vertex] && self.port(instance).router.has_room()
    }

    /// Whether an item waits in an input for credit that nobody may be reading.
    #[inline]
    pub fn is_held_up(&self) -> bool {
        let is_waiting =
            |&input: &usize| self.ports[input].as_ref().is_some_and(|it| !it.waiting.is_empty());
        self.unfinished > 0 && self.inputs.iter().any(is_waiting)
    }

    /// Like [`Self::accept`] for a small item, if it can go into an input's only lane at once. Returns
    /// its envelope, which the caller must send, and the instance that it is for.
    #[inline(always)]
    pub fn launch_plainly(
        &mut self,
        input: usize,
        item: &mut Payload,
    ) -> Option<(&mut Envelope, usize)> {
        let (port, place) = (self.ports[input].as_mut()?, &self.layout.instances[input]);
        let &[at] = &place.outgoing[..] else { return None };
        let (lane, plan) = (&mut self.lanes[at], &self.layout.lanes[at]);
        let has_room =
            port.router.plain_room() > 0 && self.window.as_ref().is_none_or(Window::has_room);
        let is_next = port.waiting.is_empty() && lane.is_all_delivered();
        if !(has_room && is_next && item.is_plain()) || self.paused[place.vertex] {
            return None;
        }
        if let Some(window) = &mut self.window {
            window.open(window.stamp(port.count));
        }
        let (place, id) = port.router.route_plainly((0, 0));
        (port.count, self.unfinished) = (port.count + 1, self.unfinished + 1);
        let envelope = lane.push_delivered();
        envelope.payload.take_from(item);
        (envelope.sequence, envelope.position.item) = place;
        (envelope.content, envelope.id) = (Content::Value, id);
        Some((envelope, plan.receiver))
    }

    /// Whether the latest change has left anything to do.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        !(self.active_ports.is_empty() && self.to_credit.is_empty())
    }

    /// Takes an item into an input, whether or not there is room.
    #[inline(never)]
    pub fn accept(&mut self, input: usize, payload: &mut Payload, keys: &[u64]) {
        let count = self.port(input).count;
        let stamp = self.window.as_ref().map(|it| it.stamp(count)).unwrap_or_default();
        self.port(input).count += 1;
        if self.port(input).waiting.is_empty() && self.may_launch(input) {
            return self.launch(input, (payload, Content::Value), keys, stamp);
        }
        let item = Waiting {
            payload: std::mem::take(payload),
            content: Content::Value,
            keys: keys.into(),
            stamp,
        };
        self.port(input).waiting.push_back(item);
        self.activate(input);
    }

    #[inline(always)]
    fn launch(
        &mut self,
        instance: usize,
        (payload, content): (&mut Payload, Content),
        keys: &[u64],
        stamp: Stamp,
    ) {
        if let (0, Some(window)) = (instance, &mut self.window) {
            window.open(stamp);
        }
        let (mut envelope, mut keys) = (Envelope::new(payload, content), keys.iter().copied());
        let Some(port) = &mut self.ports[instance] else { return };
        port.router.route(&mut envelope, || keys.next(), &mut self.targets);
        for nth in 0..self.targets.len() {
            let Target { lane, is_bypassed, key, .. } = self.targets[nth];
            let is_last = nth + 1 == self.targets.len();
            // What is sent from here is in order, so no worker is told of another's items.
            debug_assert!(!is_bypassed);
            let _filled = self.push(
                self.layout.instances[instance].outgoing[lane],
                #[inline(always)]
                |blank| {
                    blank.copy(&mut envelope, is_last);
                    key.inspect(|&key| blank.notes.get_or_insert_default().key = key);
                    Ok(())
                },
            );
        }
    }

    /// Moves the next result of an output to `into`, if there is one.
    #[inline(always)]
    pub fn pop(&mut self, output: usize, into: &mut Arrival) -> bool {
        let Some(port) = &mut self.ports[output] else { return false };
        if !port.pop(self.window.as_mut(), into) {
            return false;
        } else if port.intake.has_reports() {
            self.report_credits(output);
        }
        if self.window.is_some() && !self.port(0).waiting.is_empty() && self.may_launch(0) {
            self.activate(0);
        }
        true
    }

    #[inline(never)]
    fn report_credits(&mut self, instance: usize) {
        while let Some((at, _, credits)) = self.port(instance).intake.next_report() {
            self.credit(self.layout.instances[instance].incoming[at], credits);
        }
    }

    /// Moves envelopes through the ports, as far as there is room.
    #[inline(always)]
    pub fn run_ports(&mut self) {
        while let Some(instance) = self.active_ports.pop() {
            self.run_port(instance);
        }
    }

    #[inline(never)]
    fn run_port(&mut self, instance: usize) {
        let Some(port) = &mut self.ports[instance] else { return };
        port.is_listed = false;
        match self.layout.vertex_of(instance).kind {
            Kind::Output { .. } => port.collect_results(self.window.as_mut()),
            _ => port.queue_envelopes(),
        }
        if port.intake.is_congested(port.is_congested) != port.is_congested {
            (port.is_congested, self.is_congestion_changed) = (!port.is_congested, true);
        }
        self.report_credits(instance);
        while !self.port(instance).waiting.is_empty() && self.may_launch(instance) {
            let Some(mut item) = self.port(instance).waiting.pop_front() else { break };
            self.launch(instance, (&mut item.payload, item.content), &item.keys, item.stamp);
        }
        self.port(instance).trim();
        // An item that was filtered out has made room.
        if instance > 0 && self.window.is_some() && !self.port(0).waiting.is_empty() {
            self.activate(0);
        }
    }
}
