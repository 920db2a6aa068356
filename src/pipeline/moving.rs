//! Moves items through the leader's own vertices: in from the user, on through queues, and out.

use ringleader_shm::frame::Payload;

use super::journal::Journal;
use super::layout::Kind;
use super::ports::{Arrival, Keys, Waiting};
use super::stage::envelope::{Content, Envelope};
use super::window::Window;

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

    /// Takes an item into an input, whether or not there is room.
    #[inline(always)]
    pub fn accept(&mut self, input: usize, payload: &mut Payload, keys: Keys) {
        let count = self.port(input).count;
        let stamp = self.window.as_ref().and_then(|it| it.stamp(count));
        let payload = std::mem::take(payload);
        let envelope = Envelope { payload, content: Content::Value, ..Envelope::default() };
        let item = Waiting { envelope, keys, stamp };
        self.port(input).count += 1;
        if self.port(input).waiting.is_empty() && self.may_launch(input) {
            return self.launch(input, item);
        }
        self.port(input).waiting.push_back(item);
        self.activate(input);
    }

    #[inline(always)]
    fn launch(&mut self, instance: usize, Waiting { mut envelope, keys, stamp }: Waiting) {
        if let (0, Some(window)) = (instance, &mut self.window) {
            window.open(stamp);
        }
        let (mut keys, Some(port)) = (keys.iter().copied(), &mut self.ports[instance]) else {
            return;
        };
        port.router.route(&mut envelope, || keys.next(), &mut self.targets);
        for nth in 0..self.targets.len() {
            let target = self.targets[nth];
            let mut copy = match target.is_bypassed {
                true => envelope.elsewhere(),
                false if nth + 1 < self.targets.len() => envelope.share(),
                false => std::mem::take(&mut envelope),
            };
            if let Some(key) = target.key {
                copy.notes.get_or_insert_default().key = key;
            }
            self.push(self.layout.instances[instance].outgoing[target.lane], copy);
        }
    }

    /// The next result of an output.
    #[inline(always)]
    pub fn pop(&mut self, output: usize) -> Option<Arrival> {
        let port = self.ports[output].as_mut()?;
        let arrival = port.pop(self.window.as_mut())?;
        self.report_credits(output);
        if self.window.is_some() && !self.port(0).waiting.is_empty() {
            self.activate(0);
        }
        Some(arrival)
    }

    #[inline(always)]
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
            let Some(item) = self.port(instance).waiting.pop_front() else { break };
            self.launch(instance, item);
        }
        self.port(instance).trim();
        // An item that was filtered out has made room.
        if instance > 0 && self.window.is_some() && !self.port(0).waiting.is_empty() {
            self.activate(0);
        }
    }
}
