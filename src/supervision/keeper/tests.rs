//! The keeper with made-up deaths and time.

use proptest::prelude::*;

use super::*;
use crate::node::{Outlook, Posts};

fn staff(keeper: &Keeper) -> (Vec<WorkerId>, Outlook) {
    Posts::staff(keeper.standings().map(|it| it.1).collect::<Vec<_>>().iter())
}

fn last_days(started_a_job: bool, left_jobs_waiting: bool) -> LastDays {
    LastDays {
        error: Error::new(ErrorKind::WorkerDied, "the cause"),
        started_a_job,
        left_jobs_waiting,
    }
}

#[test]
fn deaths_in_jobs_cause_no_pause_and_other_failures_cause_growing_ones() {
    let (mut keeper, post, now) = (Keeper::new(true), Post(WorkerId(2)), Instant::now());
    for worker in (2..100).map(WorkerId) {
        keeper.joined(post, worker, now);
        assert_eq!(
            keeper.died(worker, &last_days(true, true), now),
            Some(Order(post, Duration::ZERO))
        );
    }
    let mut pauses = Vec::new();
    for worker in (100..112).map(WorkerId) {
        assert_eq!(staff(&keeper).1.check().is_ok(), pauses.len() < 5);
        keeper.joined(post, worker, now);
        pauses.push(keeper.died(worker, &last_days(false, true), now).unwrap().1.as_millis());
    }
    assert_eq!(pauses, [25, 50, 100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000]);
    assert!(staff(&keeper).1.check().unwrap_err().to_string().ends_with("the cause"));
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn every_post_has_a_holder_or_exactly_one_order(
        replaces: bool,
        steps in proptest::collection::vec((0..6, 0..32_usize, any::<(bool, bool)>(), 0..1500_u64), 0..100),
    ) {
        let (mut keeper, mut now) = (Keeper::new(replaces), Instant::now());
        let (mut orders, mut everyone) = (Vec::new(), Vec::new());
        for (id, (action, nth, (started, waiting), ms)) in (2..).map(WorkerId).zip(steps) {
            now += Duration::from_millis(ms);
            // It may have left long ago.
            let someone = everyone.get(nth % everyone.len().max(1)).copied().unwrap_or(id);
            let order = match (action, orders.len()) {
                (0, _) | (1 | 2, 0) => { keeper.joined(Post(id), id, now); None }
                (1, count) => { prop_assert!(keeper.joined(orders.remove(nth % count), id, now)); None }
                (2, count) => keeper.launch_failed(orders.remove(nth % count), Error::invalid("")),
                (3, _) => keeper.died(someone, &last_days(started, waiting), now),
                (4, _) => keeper.retired(someone),
                _ => { keeper.dismiss(someone); None }
            };
            everyone.push(id);
            orders.extend(order.map(|order| order.0));
            orders.sort();
            let vacant = keeper.posts.iter().filter(|(_, record)| record.holder.is_none());
            prop_assert!(vacant.map(|(post, _)| post).eq(&orders));
            let (holders, outlook) = staff(&keeper);
            prop_assert!(holders.is_empty() || outlook.check().is_ok());
            prop_assert!(!holders.is_empty() || !orders.is_empty() || outlook.check().is_err());
        }
    }
}
