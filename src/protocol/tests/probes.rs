//! Probes among processes that wait for each other at random.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;

use crate::base::WorkerId;
use crate::protocol::probes::Waits;

const PROCESSES: u64 = 7;

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn a_probe_comes_back_exactly_from_those_that_close_a_cycle(
        edges in vec((0..PROCESSES, 0..PROCESSES), 0..16),
        order in vec(0..16_usize, 32),
    ) {
        let edges: BTreeSet<_> = edges.into_iter().filter(|(from, to)| from != to).collect();
        let callees = |id| edges.iter().filter(move |it| it.0 == id).map(|it| it.1);
        let mut processes: Vec<_> = (0..PROCESSES).map(|id| Waits::new(WorkerId(id))).collect();
        for (id, waits) in (0..).zip(&mut processes) {
            waits.begin(callees(id).map(|to| (WorkerId(to), None)).collect(), Vec::new());
        }
        let mut in_flight: Vec<_> = processes[0].start_probe().into_iter().map(|it| (WorkerId(0), it)).collect();
        let mut delivered = 0;
        while !in_flight.is_empty() {
            let (from, (to, probe)) = in_flight.swap_remove(order[delivered] % in_flight.len());
            in_flight.extend(processes[to.0 as usize].on_probe(from, probe, false).into_iter().flatten().map(|it| (to, it)));
            delivered += 1;
        }
        prop_assert!(delivered <= edges.len());

        let mut reached = BTreeSet::from([0]);
        (0..PROCESSES).for_each(|_| reached.extend(reached.clone().into_iter().flat_map(callees)));
        reached.retain(|&id| edges.contains(&(id, 0)));
        prop_assert_eq!(BTreeSet::from_iter(processes[0].cycles_of(0).iter().map(|it| it.from.0)), reached);
    }
}
