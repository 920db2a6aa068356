//! The policy with made-up deaths and time.

use proptest::prelude::*;

use super::*;
use crate::protocol::membership::{Availability, Members, MembershipEvent};
use crate::protocol::{MemberInfo, Selection};

/// What a pool of all the policy's slots would see.
fn pool_of(policy: &RestartPolicy) -> (Vec<WorkerId>, Availability) {
    let key = ringleader_shm::liveness::Key(std::num::NonZeroU32::MIN);
    let mut members = Members::new(MemberInfo::of_leader(1, key));
    for (slot, state) in policy.slot_states() {
        members.apply(MembershipEvent::Slot(slot, Some((state, true))));
    }
    members.select(&Selection::All)
}

fn exit_report(started_a_job: bool, left_jobs_waiting: bool) -> ExitReport {
    ExitReport {
        error: Error::new(ErrorKind::WorkerDied, "the cause"),
        started_a_job,
        left_jobs_waiting,
    }
}

#[test]
fn deaths_in_jobs_cause_no_pause_and_other_failures_cause_growing_ones() {
    let (mut policy, slot, now) =
        (RestartPolicy::new(true), WorkerSlot(WorkerId(2)), Instant::now());
    for worker in (2..100).map(WorkerId) {
        policy.joined(slot, worker, now);
        assert_eq!(
            policy.died(worker, &exit_report(true, true), now),
            Some(Order(slot, Duration::ZERO))
        );
    }
    let mut pauses = Vec::new();
    for worker in (100..112).map(WorkerId) {
        assert_eq!(pool_of(&policy).1.check().is_ok(), pauses.len() < 5);
        policy.joined(slot, worker, now);
        pauses.push(policy.died(worker, &exit_report(false, true), now).unwrap().1.as_millis());
    }
    assert_eq!(pauses, [25, 50, 100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000]);
    assert!(pool_of(&policy).1.check().unwrap_err().to_string().ends_with("the cause"));
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn every_slot_has_a_holder_or_exactly_one_order(
        replaces: bool,
        steps in proptest::collection::vec((0..6, 0..32_usize, any::<(bool, bool)>(), 0..1500_u64), 0..100),
    ) {
        let (mut policy, mut now) = (RestartPolicy::new(replaces), Instant::now());
        let (mut orders, mut everyone) = (Vec::new(), Vec::new());
        for (id, (action, nth, (started, waiting), ms)) in (2..).map(WorkerId).zip(steps) {
            now += Duration::from_millis(ms);
            // It may have left long ago.
            let someone = everyone.get(nth % everyone.len().max(1)).copied().unwrap_or(id);
            let order = match (action, orders.len()) {
                (0, _) | (1 | 2, 0) => { policy.joined(WorkerSlot(id), id, now); None }
                (1, count) => { prop_assert!(policy.joined(orders.remove(nth % count), id, now)); None }
                (2, count) => policy.launch_failed(orders.remove(nth % count), Error::invalid("")),
                (3, _) => policy.died(someone, &exit_report(started, waiting), now),
                (4, _) => policy.retired(someone),
                _ => { policy.dismiss(someone); None }
            };
            everyone.push(id);
            orders.extend(order.map(|order| order.0));
            orders.sort();
            let vacant = policy.slots.iter().filter(|(_, record)| record.holder.is_none());
            prop_assert!(vacant.map(|(slot, _)| slot).eq(&orders));
            let (holders, availability) = pool_of(&policy);
            prop_assert!(holders.is_empty() || availability.check().is_ok());
            prop_assert!(!holders.is_empty() || !orders.is_empty() || availability.check().is_err());
        }
    }
}
