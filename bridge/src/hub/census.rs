//! Which hosts hold each token, beside its home.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ringleader_shm::heap::Home;
use ringleader_shm::roster::Key;

use crate::message::{Control, HostId, TokenNews};
use crate::relay::Network;

#[derive(Default)]
pub(super) struct Census {
    holders: HashMap<Vec<u8>, BTreeSet<HostId>>,
    /// For each lost host, those that may still report a token which it has sent.
    awaited: BTreeMap<HostId, BTreeSet<HostId>>,
}

fn tell_home(label: &[u8], news: TokenNews, network: &mut Network) {
    network.tell(Home::of(label).host, Control::Token(label.into(), news));
}

impl Census {
    pub fn hear(&mut self, from: HostId, label: Vec<u8>, news: TokenNews, network: &mut Network) {
        match news {
            TokenNews::Arrived(sender) => {
                let home = Home::of(&label).host;
                let holders = self.holders.entry(label.clone()).or_default();
                holders.extend([from, sender].into_iter().filter(|&host| host != home));
                network.tell(sender, Control::Token(label, TokenNews::Counted(from)));
            }
            TokenNews::Released => {
                if self.holders.get_mut(&label).is_some_and(|it| it.remove(&from) && it.is_empty())
                {
                    self.holders.remove(&label);
                    tell_home(&label, TokenNews::Unwanted, network);
                }
            }
            TokenNews::Died(_) => tell_home(&label, news, network),
            TokenNews::Counted(_) | TokenNews::Unwanted => {}
        }
    }

    /// `host` is lost, and the `others` have been told.
    pub fn lose(&mut self, host: HostId, others: BTreeSet<HostId>, network: &mut Network) {
        self.awaited.insert(host, others);
        let lost: Vec<_> = self.awaited.keys().copied().collect();
        lost.into_iter().for_each(|earlier| self.forgotten(earlier, host, network));
    }

    /// `by` will report nothing more that has come from `lost`.
    pub fn forgotten(&mut self, lost: HostId, by: HostId, network: &mut Network) {
        if !self.awaited.get_mut(&lost).is_some_and(|it| it.remove(&by) && it.is_empty()) {
            return;
        }
        self.awaited.remove(&lost);
        self.holders.retain(|label, holders| {
            if holders.remove(&lost) {
                tell_home(label, TokenNews::Died(Key::far(lost, None).0.get()), network);
            }
            if holders.is_empty() {
                tell_home(label, TokenNews::Unwanted, network);
            }
            !holders.is_empty()
        });
    }
}
