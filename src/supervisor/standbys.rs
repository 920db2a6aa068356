//! Keeps prepared workers that take over the slot of one that has died or is recycled.
//!
//! A standby holds a slot of its own, which no pool has. So it is started, watched and replaced as any
//! worker is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::child::Child;
use super::host::Hook;
use super::restart_policy::Order;
use super::state::{MAX_WORKERS, Standbys, State, Supervisor};
use crate::base::{Result, WorkerId, cannot};
use crate::protocol::placement::Candidate;
use crate::protocol::{WorkerSlot, flag};

/// Starting a process would take the CPU from the standby's first jobs.
const REFILL_PAUSE: Duration = Duration::from_millis(10);

/// The slots that the same standbys can fill: the addresses of their [`Standbys`] and their host.
type Group = [usize; 2];

#[crate::task(name = "ringleader::pin_worker")]
fn pin_worker(cpu: usize) -> Result<()> {
    // As in a worker that is pinned from its start, control must not wait behind a task.
    ringleader_shm::sys::pin_threads_but("rl-service", cpu)
        .map_err(|cause| cannot(&format!("pin the worker to CPU {cpu}"), cause))
}

impl Supervisor {
    fn group_of<'a>(&'a self, state: &'a State, slot: WorkerSlot) -> Option<(Group, &'a Standbys)> {
        let wanted =
            state.roles.get(&slot).map_or(&self.plan.standbys, |it| &it.standbys).as_ref()?;
        let site = state.site_of.get(&slot).filter(|it| !it.is_shared())?;
        Some(([Arc::as_ptr(wanted).addr(), Arc::as_ptr(site).addr()], wanted))
    }

    /// Those that are prepared, with their slots.
    pub(super) fn standbys(state: &State) -> impl Iterator<Item = (WorkerSlot, &Arc<Child>)> {
        let holder = |slot| state.children.get(&state.policy.holder_of(slot)?);
        let holders = state.standby_slots.iter().filter_map(move |&it| Some((it, holder(it)?)));
        holders.filter(|it| it.1.connection.accepts())
    }

    /// Adds the standbys' slots that are lacking. Returns the orders for them.
    pub(super) fn add_standbys(&self, state: &mut State) -> Vec<Order> {
        let mut lacking = BTreeMap::new();
        for slot in state.policy.slots() {
            let Some((group, wanted)) = self.group_of(state, slot) else { continue };
            let (_, count) = lacking.entry(group).or_insert((slot, wanted.0));
            *count -= usize::from(state.standby_slots.contains(&slot));
        }
        let models =
            lacking.into_values().flat_map(|(slot, count)| std::iter::repeat_n(slot, count));
        let room = MAX_WORKERS.saturating_sub(state.policy.slots().len());
        let add = |model: WorkerSlot| {
            let slot = WorkerSlot(WorkerId(state.next_id));
            state.next_id += 1;
            state.standby_slots.insert(slot);
            state.roles.extend(state.roles.get(&model).cloned().map(|role| (slot, role)));
            state.site_of.insert(slot, state.site_of[&model].clone());
            state.policy.vacate(slot)
        };
        models.take(room).map(add).collect()
    }

    /// The standbys' slots whose groups have no other slot left.
    pub(super) fn needless_standbys(&self, state: &State) -> Vec<WorkerSlot> {
        let group_of = |slot| self.group_of(state, slot).map(|it| it.0);
        let others = || state.policy.slots().filter(|it| !state.standby_slots.contains(it));
        let is_needless = |&slot: &WorkerSlot| !others().any(|it| group_of(it) == group_of(slot));
        state.standby_slots.iter().copied().filter(is_needless).collect()
    }

    /// Gives the slot of `order` to a standby if there is one, and returns the order that is left.
    pub(super) fn promote_standby(&self, state: &mut State, order: Order) -> Order {
        let Order(slot, _) = order;
        let group_of = |slot| self.group_of(state, slot).map(|it| it.0);
        let found = Self::standbys(state)
            .find(|it| !state.standby_slots.contains(&slot) && group_of(it.0) == group_of(slot));
        let Some((own, child)) = found.map(|it| (it.0, it.1.clone())) else { return order };
        if let Some(cpu) = self.cpu_of(slot, state.roles.get(&slot).map(|it| &**it))
            && let Ok(mut job) = pin_worker::job(cpu).encode()
        {
            let route = self.node.route_from_here(flag::SETUP | flag::UNWANTED, None);
            let _ = self.node.submit(&child.connection, &mut job, &route, None);
        }
        state.policy.vacate(own);
        state.policy.joined(slot, child.connection.id, Instant::now());
        self.hook(&child.site, Hook::Registered(self.handle_on(&child)));
        self.publish(state, Vec::new());
        self.welcome(state, &child, slot);
        Order(own, REFILL_PAUSE)
    }
}
