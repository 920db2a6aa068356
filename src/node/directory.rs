//! What this process knows about the members of its cluster. The leader's is the truth, and the
//! others follow it through the [desk](super::desk).

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ringleader_shm::link::{Link, Port};
use ringleader_shm::lock;
use ringleader_shm::roster::Key;

use super::linking::Stranger;
use super::{Node, Outlook, Overseer, Peer, Posts, Selection, Standing, shut_down};
use crate::protocol::{Card, Post};
use crate::{Error, ErrorKind, Result, WorkerId};

/// How many ended members are remembered with their causes.
const REMEMBERED: usize = 256;

pub(super) struct Directory {
    /// The living, each with the peer that this process's calls go through once it is needed.
    members: BTreeMap<WorkerId, (Card, Option<Arc<Peer>>)>,
    /// How many members have been announced.
    pub announced: u64,
    ended: VecDeque<(Card, Error)>,
    pub posts: Posts,
    /// The leader stands in for a pool of all workers while there are none.
    pub leader_works: bool,
    pub is_closing: bool,
}

/// What has become of a process.
pub(crate) enum Fate {
    Living,
    Ended(Error),
}

impl Directory {
    pub fn new(own: Card) -> Self {
        Self {
            members: [(own.id, (own, None))].into(),
            announced: 1,
            ended: VecDeque::new(),
            posts: Posts::default(),
            leader_works: false,
            is_closing: false,
        }
    }

    pub fn cards(&self) -> impl Iterator<Item = Card> {
        self.members.values().map(|member| member.0)
    }

    /// This is also how a worker learns its own serial number.
    pub fn add(&mut self, card: Card) {
        self.members.entry(card.id).or_insert((card, None)).0 = card;
    }

    /// Returns a peer that was made for it while its links were being closed.
    pub fn remove(&mut self, id: WorkerId, why: &Error) -> Option<Arc<Peer>> {
        let (card, peer) = self.members.remove(&id)?;
        self.ended.truncate(REMEMBERED - 1);
        self.ended.push_front((card, why.clone()));
        peer
    }

    pub fn take_route(&mut self, id: WorkerId) -> Option<Arc<Peer>> {
        self.members.get_mut(&id)?.1.take()
    }

    /// Forgets `peer` if this process's calls go through it.
    pub fn drop_route(&mut self, peer: &Peer) {
        if let Some((_, route)) = self.members.get_mut(&peer.id) {
            route.take_if(|route| std::ptr::eq(&**route, peer));
        }
    }

    /// Its peers refer back to the node.
    pub fn clear(&mut self) -> impl Sized + use<> {
        (self.is_closing, self.announced) = (true, u64::MAX);
        std::mem::take(&mut self.members)
    }

    fn cause_of_end(&self, is_it: impl Fn(&Card) -> bool) -> Error {
        match self.ended.iter().find(|ended| is_it(&ended.0)) {
            Some((_, why)) => why.clone(),
            None if self.is_closing => shut_down(),
            None => Error::new(ErrorKind::WorkerDied, "its process has ended"),
        }
    }
}

impl Node {
    /// Adds a member that this process has a link to from the start: a child, or the leader.
    pub fn add_linked(
        self: &Arc<Self>,
        card: Card,
        link: (Link, Port),
        overseer: Box<dyn Overseer>,
    ) -> Arc<Peer> {
        let peer = Peer::new(self, card, overseer);
        peer.lock().attach(link);
        lock(&self.directory).members.insert(card.id, (card, Some(peer.clone())));
        peer
    }

    /// The peer for a living member that this process has heard of.
    pub fn member(self: &Arc<Self>, id: WorkerId) -> Option<Arc<Peer>> {
        let mut directory = lock(&self.directory);
        let (card, peer) = directory.members.get_mut(&id)?;
        Some(peer.get_or_insert_with(|| Peer::new(self, *card, Stranger::new(self, id))).clone())
    }

    /// The peer for a card, which may be ahead of the news or long out of date.
    pub fn peer_for(self: &Arc<Self>, card: Card) -> Arc<Peer> {
        let mut directory = lock(&self.directory);
        if card.serial >= directory.announced {
            directory.add(card);
        }
        drop(directory);
        self.member(card.id).unwrap_or_else(|| {
            let why = lock(&self.directory).cause_of_end(|ended| ended.id == card.id);
            Peer::ended(self, card, Stranger::new(self, card.id), why)
        })
    }

    pub fn own_peer(self: &Arc<Self>) -> Arc<Peer> {
        self.member(self.id).unwrap_or_else(|| self.peer_for(self.identity.card))
    }

    /// The serial number of the next member that the leader announces.
    pub fn next_serial(&self) -> u64 {
        lock(&self.directory).announced
    }

    /// The living members that were announced before this one.
    pub fn elders(self: &Arc<Self>) -> Vec<Arc<Peer>> {
        let own = self.own_peer().card.serial;
        let cards: Vec<_> =
            lock(&self.directory).cards().filter(|card| card.serial < own).collect();
        cards.into_iter().filter_map(|card| self.member(card.id)).collect()
    }

    /// Like [`Self::member`], with the reason if there is none.
    pub fn find_member(self: &Arc<Self>, id: WorkerId) -> Result<Arc<Peer>> {
        self.member(id).ok_or_else(|| {
            let directory = lock(&self.directory);
            let highest = directory
                .cards()
                .chain(directory.ended.iter().map(|it| it.0))
                .map(|it| it.id)
                .max();
            let error = match id > WorkerId::LEADER && Some(id) <= highest || directory.is_closing {
                true => directory.cause_of_end(|ended| ended.id == id),
                false => Error::invalid("this cluster never had such a worker"),
            };
            error.on_worker(id)
        })
    }

    /// For a key of this host or a [far](Key::far) one. Once it is `Ended`, all that the process
    /// sent has been read.
    pub fn fate_of(&self, process: Key) -> Fate {
        let is_it = |card: &Card| match card.host == self.identity.card.host {
            true => card.key == process,
            false => {
                [Some(card.key), None].into_iter().any(|it| Key::far(card.host, it) == process)
            }
        };
        let directory = lock(&self.directory);
        match directory.cards().any(|card| is_it(&card)) {
            true => Fate::Living,
            false => Fate::Ended(directory.cause_of_end(is_it)),
        }
    }

    pub fn standing(&self, post: Post) -> Option<Standing> {
        lock(&self.directory).posts.0.get(&post).map(|it| it.0.clone())
    }

    pub fn posts(&self) -> Posts {
        lock(&self.directory).posts.clone()
    }

    pub fn is_leader_working(&self) -> bool {
        lock(&self.directory).leader_works
    }

    pub fn is_closing(&self) -> bool {
        lock(&self.directory).is_closing
    }

    /// The holders of some posts, by id, and what a pool of those posts can expect.
    pub fn staff(self: &Arc<Self>, selection: &Selection) -> (Vec<Arc<Peer>>, Outlook) {
        if let Err(error) = self.check_process() {
            return (Vec::new(), Outlook::Hopeless(error));
        }
        let directory = lock(&self.directory);
        if directory.is_closing {
            return (Vec::new(), Outlook::Hopeless(shut_down()));
        }
        let (mut holders, outlook) = Posts::staff(directory.posts.select(selection).map(|it| it.1));
        let has_leader = match selection {
            Selection::Shared => directory.leader_works && matches!(outlook, Outlook::Fixed),
            Selection::Only(posts) => posts.contains(&Post(WorkerId::LEADER)),
        };
        if has_leader {
            holders.insert(0, WorkerId::LEADER);
        }
        drop(directory);
        (holders.into_iter().filter_map(|id| self.member(id)).collect(), outlook)
    }

    pub fn check_route(&self, to: &Card) -> Result<()> {
        let Some(name) = self.identity.topology.separates(self.identity.card.post.0, to.post.0)
        else {
            return Ok(());
        };
        let why = format!("the topology `{name}` gives worker {} no link to it", self.id);
        Err(Error::new(ErrorKind::Refused, why).on_worker(to.id))
    }
}
