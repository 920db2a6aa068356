//! The leader's view of the members, and that of workers who follow its events with a delay.

use std::collections::VecDeque;
use std::num::NonZeroU32;

use proptest::collection::vec;
use proptest::prelude::*;
use ringleader_shm::frame::Payload;
use ringleader_shm::liveness::Key;

use crate::base::{Error, ErrorKind, WorkerId};
use crate::protocol::membership::{Members, MembershipEvent, SlotState};
use crate::protocol::{MemberInfo, Selection, WorkerSlot};

struct Follower {
    members: Members,
    unread: VecDeque<Payload>,
}

impl Follower {
    fn read(&mut self, frames: usize) {
        for mut frame in self.unread.drain(..frames.min(self.unread.len())) {
            MembershipEvent::decode_all(&mut frame)
                .unwrap()
                .into_iter()
                .for_each(|it| self.members.apply(it));
        }
    }
}

fn view(members: &Members) -> impl PartialEq + std::fmt::Debug {
    let (workers, availability) = members.select(&Selection::All);
    (members.living().collect::<Vec<_>>(), workers, availability.check().is_ok())
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    /// Handles name members to workers at any time: before they are announced, and after their ends.
    #[test]
    fn all_agree_once_they_have_read_the_events(steps in vec((0..5, 0..64_usize, 0..64_usize), 0..60)) {
        let key = Key(NonZeroU32::MIN);
        let mut leader = Members::new(MemberInfo::of_leader(1, key));
        let (mut everyone, mut followers) = (Vec::<MemberInfo>::new(), Vec::<Follower>::new());
        for (action, a, b) in steps {
            let (a, b) = (a % everyone.len().max(1), b % everyone.len().max(1));
            let mut events = Vec::new();
            match action {
                _ if action == 0 || everyone.is_empty() => {
                    let id = WorkerId(everyone.len() as u64 + 2);
                    let info = MemberInfo { id, slot: WorkerSlot(id), serial: leader.next_serial(), host: 0, pid: 1, key };
                    let unread = MembershipEvent::encode_all(&leader.snapshot()).into();
                    followers.push(Follower { members: Members::new(MemberInfo { serial: 0, ..info }), unread });
                    everyone.push(info);
                    let filled = Some((SlotState::Filled(id), true));
                    events = vec![MembershipEvent::Arrived(info), MembershipEvent::Slot(info.slot, filled)];
                }
                1 if leader.get(everyone[a].id).is_some() => {
                    let why = Error::new(ErrorKind::WorkerDied, "it died");
                    let state = [None, Some(SlotState::Vacant), Some(SlotState::Failed(why.clone()))][b % 3].clone();
                    let slot = MembershipEvent::Slot(everyone[a].slot, state.map(|it| (it, true)));
                    events = vec![MembershipEvent::Ended(everyone[a].id, why), slot];
                }
                // A worker runs no job before it has read how things stand.
                2 if followers[a].members.next_serial() > everyone[a].serial => followers[a].members.hear_of(everyone[b]),
                _ => followers[a].read(b + 1),
            }
            followers.iter_mut().for_each(|it| it.unread.extend(MembershipEvent::encode_all(&events)));
            events.into_iter().for_each(|it| leader.apply(it));
        }
        for follower in &mut followers {
            follower.read(usize::MAX);
            prop_assert_eq!(view(&follower.members), view(&leader));
        }
    }
}

#[test]
fn the_highest_serial_number_does_not_start_the_count_again() {
    let leader = MemberInfo::of_leader(1, Key(NonZeroU32::MIN));
    let mut members = Members::new(leader);
    members.apply(MembershipEvent::Arrived(MemberInfo { serial: u64::MAX, ..leader }));
    assert_eq!(members.next_serial(), u64::MAX);
}
