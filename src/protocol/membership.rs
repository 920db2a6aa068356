//! What one process knows about the members of its cluster.
//!
//! The leader announces every change as an event, to all members in one order, so all who have
//! applied the same events agree.

use std::collections::{BTreeMap, VecDeque};

use ringleader_shm::frame::Payload;
use ringleader_shm::liveness::Key;
use rkyv::with::Identity;
use rkyv::{Archive, Deserialize, Serialize};

use super::failure::Report;
use super::member::{MemberInfo, Selection, WorkerSlot};
use crate::base::{Error, ErrorKind, Result, WorkerId, shut_down};
use crate::codec;

/// How many ended members are remembered with their causes.
const REMEMBERED: usize = 256;
/// So many events fit in a ring, if none holds an error.
const EVENTS_PER_FRAME: usize = 32;

#[derive(Debug, Clone)]
pub(crate) enum SlotState {
    Filled(WorkerId),
    /// A replacement is coming.
    Vacant,
    /// Replacements keep failing.
    Failed(Error),
}

impl PartialEq for SlotState {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Filled(a), Self::Filled(b)) => a == b,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

/// Whether a pool that has no workers can expect some.
#[derive(Debug, Clone)]
pub(crate) enum Availability {
    Expected,
    /// It has only the workers that it was made with.
    Fixed,
    Failed(Error),
}

impl Availability {
    /// What a job gets while there are no workers.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::Expected => Ok(()),
            Self::Fixed => {
                Err(Error::new(ErrorKind::Closed, "the pool has no workers, and none coming"))
            }
            Self::Failed(error) => Err(error.clone()),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) enum MembershipEvent {
    Arrived(MemberInfo),
    Ended(WorkerId, Error),
    /// Its state and whether it is among [all workers](Selection::All), or `None` if it is removed.
    Slot(WorkerSlot, Option<(SlotState, bool)>),
    /// The leader runs the jobs of a cluster with no workers.
    LeaderWorks,
    Closing,
}

pub(crate) struct Members {
    living: BTreeMap<WorkerId, MemberInfo>,
    /// How many members have been announced.
    announced: u64,
    ended: VecDeque<(MemberInfo, Error)>,
    /// Maps each slot to the process that fills it now, so that a pool follows replacements.
    pub slots: BTreeMap<WorkerSlot, (SlotState, bool)>,
    /// The slot that each living worker has filled last.
    filled: BTreeMap<WorkerId, WorkerSlot>,
    pub leader_works: bool,
    pub is_closing: bool,
}

impl Members {
    pub fn new(own: MemberInfo) -> Self {
        Self {
            living: [(own.id, own)].into(),
            announced: 1,
            ended: VecDeque::new(),
            slots: BTreeMap::new(),
            filled: BTreeMap::new(),
            leader_works: false,
            is_closing: false,
        }
    }

    pub fn apply(&mut self, event: MembershipEvent) {
        match event {
            // This is also how a worker learns its own serial number.
            MembershipEvent::Arrived(member) => {
                self.announced = self.announced.max(member.serial.saturating_add(1));
                self.add(member);
            }
            MembershipEvent::Ended(id, why) => {
                self.filled.remove(&id);
                self.ended.truncate(REMEMBERED - 1);
                self.living.remove(&id).inspect(|&it| self.ended.push_front((it, why)));
            }
            MembershipEvent::Slot(slot, Some(state)) => {
                if let SlotState::Filled(worker) = state.0 {
                    self.filled.insert(worker, slot);
                }
                self.slots.insert(slot, state);
            }
            MembershipEvent::Slot(slot, None) => drop(self.slots.remove(&slot)),
            MembershipEvent::LeaderWorks => self.leader_works = true,
            MembershipEvent::Closing => self.is_closing = true,
        }
    }

    /// The events that tell a new member how things stand.
    pub fn snapshot(&self) -> Vec<MembershipEvent> {
        let slots =
            self.slots.iter().map(|(&it, state)| MembershipEvent::Slot(it, Some(state.clone())));
        self.living().map(MembershipEvent::Arrived).chain(slots).collect()
    }

    /// Adds a member that is known to be alive, whether or not it has been announced.
    pub fn add(&mut self, member: MemberInfo) {
        self.living.insert(member.id, member);
    }

    /// A handle has named `member`. It may be ahead of the events, or long out of date.
    pub fn hear_of(&mut self, member: MemberInfo) {
        if member.serial >= self.announced {
            self.add(member);
        }
    }

    /// Forgets everyone, for good.
    pub fn clear(&mut self) {
        (self.is_closing, self.announced) = (true, u64::MAX);
        self.living.clear();
    }

    pub fn living(&self) -> impl Iterator<Item = MemberInfo> {
        self.living.values().copied()
    }

    pub fn get(&self, id: WorkerId) -> Option<MemberInfo> {
        self.living.get(&id).copied()
    }

    /// The serial number of the next member that the leader announces.
    pub fn next_serial(&self) -> u64 {
        self.announced
    }

    /// Why there is no living member of this id.
    pub fn why_missing(&self, id: WorkerId) -> Error {
        let highest = self.living().chain(self.ended.iter().map(|it| it.0)).map(|it| it.id).max();
        match id > WorkerId::LEADER && Some(id) <= highest || self.is_closing {
            true => self.cause_of_end(|ended| ended.id == id).on_worker(id),
            false => Error::invalid("this cluster never had such a worker").on_worker(id),
        }
    }

    pub fn cause_of_end(&self, is_it: impl Fn(&MemberInfo) -> bool) -> Error {
        match self.ended.iter().find(|ended| is_it(&ended.0)) {
            Some((_, why)) => why.clone(),
            None if self.is_closing => shut_down(),
            None => Error::new(ErrorKind::WorkerDied, "its process has ended"),
        }
    }

    /// Why a process has ended, if it has. `process` is a key of `host`, or a [remote](Key::remote) one.
    pub fn end_of(&self, process: Key, host: u32) -> Option<Error> {
        let is_it = |it: &MemberInfo| match it.host == host {
            true => it.key == process,
            false => {
                [Some(it.key), None].into_iter().any(|key| Key::remote(it.host, key) == process)
            }
        };
        (!self.living().any(|it| is_it(&it))).then(|| self.cause_of_end(is_it))
    }

    /// The one that it was started for, unless it was a standby and has taken over another.
    pub fn slot_of(&self, member: &MemberInfo) -> WorkerSlot {
        self.filled.get(&member.id).copied().unwrap_or(member.slot)
    }

    pub fn state_of(&self, slot: WorkerSlot) -> Option<SlotState> {
        self.slots.get(&slot).map(|it| it.0.clone())
    }

    /// Whether one of a pool's slots is waiting for a replacement.
    pub fn has_vacancy(&self, selection: &Selection) -> bool {
        self.states_of(selection).any(|state| matches!(state, SlotState::Vacant))
    }

    fn states_of(&self, selection: &Selection) -> impl Iterator<Item = &SlotState> {
        let is_chosen = move |slot, is_in_all| match selection {
            Selection::All => is_in_all,
            Selection::Slots(slots) => slots.contains(slot),
            Selection::One(_) => false,
        };
        self.slots.iter().filter(move |(slot, it)| is_chosen(*slot, it.1)).map(|(_, it)| &it.0)
    }

    /// A pool's workers, by id, and whether it can expect others.
    pub fn select(&self, selection: &Selection) -> (Vec<WorkerId>, Availability) {
        if self.is_closing {
            return (Vec::new(), Availability::Failed(shut_down()));
        } else if let &Selection::One(id) = selection {
            return (vec![id], Availability::Fixed);
        }
        let (mut workers, mut availability) = (Vec::new(), Availability::Fixed);
        for state in self.states_of(selection) {
            if let SlotState::Filled(worker) = state {
                workers.push(*worker);
            }
            availability = match (state, availability) {
                (SlotState::Failed(why), Availability::Fixed) => Availability::Failed(why.clone()),
                (SlotState::Failed(_), availability) => availability,
                _ => Availability::Expected,
            };
        }
        let has_leader = match selection {
            Selection::Slots(slots) => slots.contains(&WorkerSlot(WorkerId::LEADER)),
            _ => self.leader_works && matches!(availability, Availability::Fixed),
        };
        workers.extend(has_leader.then_some(WorkerId::LEADER));
        workers.sort_unstable();
        (workers, availability)
    }
}

#[derive(Archive, Serialize, Deserialize)]
enum WireEvent {
    Arrived([u64; 5]),
    Ended(u64, Box<Report>),
    Filled { slot: u64, worker: u64, is_in_all: bool },
    Vacant { slot: u64, failure: Option<Box<Report>>, is_in_all: bool },
    Removed(u64),
    LeaderWorks,
    Closing,
}

impl MembershipEvent {
    fn to_wire(&self) -> WireEvent {
        let report = |error| Box::new(Report::short(error));
        match self {
            Self::Arrived(member) => WireEvent::Arrived(member.to_words()),
            Self::Ended(id, why) => WireEvent::Ended(id.get(), report(why)),
            Self::Slot(slot, None) => WireEvent::Removed(slot.0.get()),
            &Self::Slot(WorkerSlot(WorkerId(slot)), Some((ref state, is_in_all))) => match state {
                SlotState::Filled(id) => WireEvent::Filled { slot, worker: id.get(), is_in_all },
                SlotState::Vacant => WireEvent::Vacant { slot, failure: None, is_in_all },
                SlotState::Failed(why) => {
                    WireEvent::Vacant { slot, failure: Some(report(why)), is_in_all }
                }
            },
            Self::LeaderWorks => WireEvent::LeaderWorks,
            Self::Closing => WireEvent::Closing,
        }
    }

    fn from_wire(wire: WireEvent) -> Result<Self> {
        let event = |slot, state| Self::Slot(WorkerSlot(WorkerId(slot)), state);
        Ok(match wire {
            WireEvent::Arrived(words) => Self::Arrived(MemberInfo::from_words(&words)?),
            WireEvent::Ended(id, why) => Self::Ended(WorkerId(id), why.into_error()),
            WireEvent::Filled { slot, worker, is_in_all } => {
                event(slot, Some((SlotState::Filled(WorkerId(worker)), is_in_all)))
            }
            WireEvent::Vacant { slot, failure, is_in_all } => {
                let state =
                    failure.map_or(SlotState::Vacant, |it| SlotState::Failed(it.into_error()));
                event(slot, Some((state, is_in_all)))
            }
            WireEvent::Removed(slot) => event(slot, None),
            WireEvent::LeaderWorks => Self::LeaderWorks,
            WireEvent::Closing => Self::Closing,
        })
    }

    /// Bodies that need no room in the heap, so that sending them cannot fail.
    pub fn encode_all(events: &[Self]) -> Vec<Payload> {
        let has_error = |it: &Self| {
            matches!(it, Self::Ended(..) | Self::Slot(_, Some((SlotState::Failed(_), _))))
        };
        let runs = events.chunk_by(|a, b| !has_error(a) && !has_error(b));
        let encode = |run: &[Self]| {
            codec::to_payload(run.iter().map(Self::to_wire).collect::<Vec<_>>()).ok()
        };
        runs.flat_map(|run| run.chunks(EVENTS_PER_FRAME)).filter_map(encode).collect()
    }

    pub fn decode_all(payload: &mut Payload) -> Result<Vec<Self>> {
        let events = codec::decode_owned::<Vec<WireEvent>, Identity>(payload)?;
        events.into_iter().map(Self::from_wire).collect()
    }
}
