//! Which hosts hold each token, beside its home.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ringleader_shm::crash::Point;
use ringleader_shm::heap::Home;
use ringleader_shm::liveness::Key;

use crate::message::{Control, HostEvent, HostId, TokenEvent};
use crate::relay::Network;

#[derive(Default)]
pub(super) struct HolderTable {
    holders: HashMap<Vec<u8>, BTreeSet<HostId>>,
    /// For each lost host, those that may still report a token which it has sent, and all that have
    /// been told of the loss.
    awaited: BTreeMap<HostId, [BTreeSet<HostId>; 2]>,
}

fn tell_home(label: &[u8], event: TokenEvent, network: &mut Network) {
    network.tell(Home::of(label).host, Control::Token(label.into(), event));
}

impl HolderTable {
    pub fn hear(&mut self, from: HostId, label: Vec<u8>, event: TokenEvent, network: &mut Network) {
        match event {
            TokenEvent::Arrived(sender) => {
                let home = Home::of(&label).host;
                let holders = self.holders.entry(label.clone()).or_default();
                if holders.is_empty() {
                    tell_home(&label, TokenEvent::Wanted, network);
                }
                holders.extend([from, sender].into_iter().filter(|&host| host != home));
                Point::HolderCounted.pass();
                network.tell(sender, Control::Token(label, TokenEvent::Counted(from)));
            }
            TokenEvent::Released => {
                if self.holders.get_mut(&label).is_some_and(|it| it.remove(&from) && it.is_empty())
                {
                    self.holders.remove(&label);
                    tell_home(&label, TokenEvent::Unwanted, network);
                }
            }
            TokenEvent::Died(_) => tell_home(&label, event, network),
            TokenEvent::Counted(_) | TokenEvent::Wanted | TokenEvent::Unwanted => {}
        }
    }

    /// Tells `other` that `host` is lost, and that this is settled once it is.
    pub fn tell_of_loss(&mut self, host: HostId, other: HostId, network: &mut Network) {
        network.tell(other, Control::Host(host, HostEvent::Lost));
        match self.awaited.get_mut(&host) {
            Some([_, told]) => _ = told.insert(other),
            None => network.tell(other, Control::Host(host, HostEvent::Settled)),
        }
    }

    pub fn lose(&mut self, host: HostId, others: BTreeSet<HostId>, network: &mut Network) {
        self.awaited.insert(host, [others.clone(), BTreeSet::new()]);
        others.into_iter().for_each(|other| self.tell_of_loss(host, other, network));
        let lost: Vec<_> = self.awaited.keys().copied().collect();
        lost.into_iter().for_each(|earlier| self.forgotten(earlier, host, network));
    }

    /// `by` will report nothing more that has come from `lost`.
    pub fn forgotten(&mut self, lost: HostId, by: HostId, network: &mut Network) {
        if !self.awaited.get_mut(&lost).is_some_and(|[it, _]| it.remove(&by) && it.is_empty()) {
            return;
        }
        for other in self.awaited.remove(&lost).into_iter().flat_map(|[_, told]| told) {
            network.tell(other, Control::Host(lost, HostEvent::Settled));
        }
        self.holders.retain(|label, holders| {
            if holders.remove(&lost) {
                tell_home(label, TokenEvent::Died(Key::remote(lost, None).0.get()), network);
            }
            if holders.is_empty() {
                tell_home(label, TokenEvent::Unwanted, network);
            }
            !holders.is_empty()
        });
    }
}
