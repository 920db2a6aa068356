//! The thread that reads the rings when nobody else does, and runs the timers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Bell;
use ringleader_shm::lock;
use ringleader_shm::wait::SpinWait;

use super::driver::REQUESTS_HANDLED;
use super::node::{Command, Node};
use crate::base::{Error, Result, cannot};
use crate::connection::Connection;
use crate::protocol::Label;

/// References that are dropped within this time are released together, for one wake-up of each side.
const RELEASE_DELAY: Duration = Duration::from_millis(1);

/// The heap calls it for a token that may now be held by its owner alone. Any lock may be held.
fn on_last_handle(label: &[u8]) {
    let Ok(label) = Label::parse(label) else { return };
    let Ok(node) = Node::of(label.cluster) else { return };
    let mut releases = lock(&node.releases);
    releases.push(label);
    let is_first = releases.len() == 1;
    drop(releases);
    // Others wait for a channel to close.
    if is_first || !label.role.is_reference() {
        let delay = if label.role.is_reference() { RELEASE_DELAY } else { Duration::ZERO };
        node.schedule(Instant::now() + delay, Node::send_releases).detach();
    }
}

impl Node {
    pub fn start_service(self: &Arc<Self>) -> Result<()> {
        self.endpoint.heap().on_last_handle(on_last_handle);
        let node = self.clone();
        let thread = ringleader_shm::sys::spawn_thread("rl-service", move || node.serve());
        *lock(&self.service_thread) = Some(thread.map_err(|it| cannot("start a thread", it))?);
        Ok(())
    }

    /// Ends what is left when the workers are gone: the link to itself, the objects and the thread.
    pub fn dissolve(&self, why: &Error) {
        self.local.stop_executor();
        self.disconnect(self.id, why);
        let _objects = std::mem::take(&mut *lock(&self.objects));
        self.timers.stop();
        self.local.wake_service_thread();
        let thread = lock(&self.service_thread).take();
        if let Some(thread) = thread.filter(|it| it.thread().id() != std::thread::current().id()) {
            let _ = thread.join();
        }
        let mut directory = self.directory();
        directory.members.clear();
        let _routes = std::mem::take(&mut directory.routes);
        drop(directory);
        // This fails the jobs that are still queued.
        self.count_membership_change();
        self.serve_pools(Instant::now());
    }

    fn send_releases(&self) {
        let labels = std::mem::take(&mut *lock(&self.releases));
        let release = |label| self.with_effects(|effects| self.release(label, effects));
        let mut told: Vec<_> = labels.into_iter().filter_map(release).collect();
        told.sort_unstable_by_key(Arc::as_ptr);
        told.dedup_by_key(|it| Arc::as_ptr(it));
        told.iter().for_each(|it| it.lock().notify());
    }

    fn serve(&self) {
        let bells = self.endpoint.bells();
        loop {
            let ticket = bells.ticket(Bell::SERVICE);
            let (connections, requests_before, now) =
                (self.connections(), REQUESTS_HANDLED.get(), Instant::now());
            let next_call =
                connections.iter().filter_map(|it| self.serve_connection(it, now)).min();
            self.handle_control_queue();
            let next_pool = self.serve_pools(Instant::now());
            self.timers.run_due(Instant::now());
            if self.timers.is_finished() {
                return;
            } else if REQUESTS_HANDLED.get() != requests_before && self.expect_more(&connections) {
                continue;
            }
            drop(connections);
            let next = [next_call, next_pool, self.timers.next_time()].into_iter().flatten().min();
            bells.sleep(
                Bell::SERVICE,
                ticket,
                next.map(|it| it.saturating_duration_since(Instant::now())),
            );
        }
    }

    /// Returns when it must be served again.
    fn serve_connection(&self, connection: &Arc<Connection>, now: Instant) -> Option<Instant> {
        connection.lock().begin_service(now);
        let next = loop {
            self.drive(connection);
            let mut locked = connection.lock();
            if !locked.on_timer(now) {
                break locked.next_service();
            }
        };
        if connection.may_have_job(0) {
            self.local.shared_executor.get().into_iter().for_each(std::thread::Thread::unpark);
            if !self.has_executor.load(Relaxed) && self.claim_executor() {
                self.command(Command::StartExecutor);
            }
        }
        next
    }

    /// One request is often followed by another, whose sender then need not wake this thread.
    fn expect_more(&self, connections: &[Arc<Connection>]) -> bool {
        let mut spin = SpinWait::bounded(self.config.wait_policy);
        while !spin.watch(false, || connections.iter().any(|it| it.has_frames())) {
            if !spin.stay_awake(false) {
                return false;
            }
        }
        true
    }
}
