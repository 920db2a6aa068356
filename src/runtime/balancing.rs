//! The service thread's part in pools: their timers, and moving jobs that others could start sooner.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use ringleader_shm::lock;

use super::node::Node;
use super::scheduler::{Pace, PoolMembers};
use super::submitting::{FAST_TICK, SLOW_TICK};
use crate::connection::Connection;
use crate::protocol::Selection;

/// The members of the pools that have been asked for in one round.
#[derive(Default)]
struct Pools(BTreeMap<Selection, Arc<PoolMembers>>);

impl Pools {
    /// Learns those that have jobs on `connection`, whose lock they could not be looked up under.
    fn learn(&mut self, node: &Node, connection: &Connection) {
        let pools = connection.lock().calls.pools();
        for pool in pools {
            self.0.entry(pool).or_insert_with_key(|pool| node.pool_members(pool));
        }
    }
}

impl Node {
    /// Does what is due, and returns when to come again.
    pub(super) fn serve_pools(&self, now: Instant) -> Option<Instant> {
        let version = self.membership_version();
        let has_changed = std::mem::replace(&mut self.scheduler().version, version) != version;
        if has_changed {
            self.follow_membership(now);
        }
        let tick = lock(&self.scheduler.tick).take_if(|tick| tick.0 <= now);
        if let Some((_, pause)) = tick {
            self.tick(pause, now);
        }
        let next = self.with_effects(|effects| {
            let state = &mut *self.scheduler();
            state.next_service = Some(now);
            state.queue.on_timer(now);
            for pool in has_changed.then(|| state.queue.resting_pools()).into_iter().flatten() {
                if let Err(error) = self.pool_members(&pool).check() {
                    state.queue.end_resting(&error, |call| call.route.pool.as_ref() == Some(&pool));
                }
            }
            self.place_jobs(state, effects);
            state.next_service = state.queue.next_time();
            state.next_service
        });
        next.into_iter().chain(lock(&self.scheduler.tick).map(|tick| tick.0)).min()
    }

    /// Takes back the jobs of the workers that have left their pools.
    fn follow_membership(&self, now: Instant) {
        // A shutdown has given them all the time that there is.
        if self.members(|it| it.is_closing) {
            return;
        }
        let mut pools = Pools::default();
        for connection in self.connections().iter().filter(|it| it.load() > 0) {
            pools.learn(self, connection);
            let has_left = |pool: &Selection| {
                pools
                    .0
                    .get(pool)
                    .is_some_and(|it| it.workers.iter().all(|it| it.id != connection.id))
            };
            let all = (usize::MAX, false);
            connection.lock().calls.take_back(
                all,
                |it| it.route.pool.as_ref().is_some_and(has_left),
                now,
            );
            self.drive(connection);
        }
    }

    /// The ticks come fast while jobs wait behind others that finish, and ever slower while none does.
    fn tick(&self, pause: Duration, now: Instant) {
        let (mut pools, connections) = (Pools::default(), self.connections());
        let busy = connections.iter().filter(|it| it.load() >= self.config.threads).count();
        // The leader is seldom in a pool, and a job that stalls is looked at anyway.
        let may_steal = busy + 1 < self.members(|it| it.living().count());
        let (mut is_active, mut is_flowing) = (self.has_queued_jobs(), false);
        for connection in connections.iter() {
            let mut locked = connection.lock();
            let (stalled_for, (all, waiting)) = (locked.calls.tick(now), locked.calls.pool_jobs());
            is_active |= locked.calls.take_pool_activity() || all > 0;
            is_flowing |= waiting > 0 && stalled_for.is_none();
            locked.publish();
            drop(locked);
            if all > 0 && (may_steal || stalled_for.is_some()) {
                pools.learn(self, connection);
                let others = |pool: &Selection| {
                    pools
                        .0
                        .get(pool)
                        .map(|it| self.placer().others(&it.workers, connection.id))
                        .unwrap_or_default()
                };
                self.placer().rebalance(&mut connection.lock().calls, stalled_for, others, now);
            }
            self.drive(connection);
        }
        let pause = if is_flowing { FAST_TICK } else { SLOW_TICK.min(2 * pause) };
        let pace = match () {
            () if is_flowing => Pace::Fast,
            () if is_active => Pace::Slow,
            () => Pace::Never,
        };
        let mut tick = lock(&self.scheduler.tick);
        *tick = (pace > Pace::Never).then_some((now + pause, pause));
        let before = self.scheduler.pace.swap(pace as u8, Relaxed);
        drop(tick);
        // A job that was sent during this tick has relied on the old pace.
        if pace == Pace::Never
            && before > pace as u8
            && connections.iter().any(|it| it.lock().calls.pool_jobs().0 > 0)
        {
            self.quicken_ticks(Pace::Fast);
        }
    }
}
