//! Handles notices, one at a time and in the order of their arrival: news of the membership, and
//! what workers send to each other through the leader.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Frame, Header, Payload};
use ringleader_shm::lock;
use rkyv::with::Identity;
use rkyv::{Archive, Deserialize, Serialize};

use super::session::Session;
use super::{Node, Peer, Standing};
use crate::protocol::failure::{self, Report};
use crate::protocol::{Card, Post, kind, topic};
use crate::{Error, Result, WorkerId, codec};

/// So many pieces of news fit in a ring, if none holds an error.
const NEWS_PER_FRAME: usize = 32;
/// How often a member of another host that has ended is looked at, until its last frame has come.
const LAST_WORDS: Duration = Duration::from_millis(2);

/// A change of the membership.
pub(crate) enum News {
    Arrived(Card),
    Ended(WorkerId, Error),
    /// Its standing and whether it is shared, or `None` if it is abolished.
    Post(Post, Option<(Standing, bool)>),
    /// The leader runs the jobs of a cluster with no workers.
    LeaderWorks,
    Closing,
}

#[derive(Archive, Serialize, Deserialize)]
enum WireNews {
    Arrived([u64; 5]),
    Ended(u64, Box<Report>),
    Held { post: u64, holder: u64, is_shared: bool },
    Vacant { post: u64, hopeless: Option<Box<Report>>, is_shared: bool },
    Abolished(u64),
    LeaderWorks,
    Closing,
}

impl News {
    fn to_wire(&self) -> WireNews {
        let report = |error| Box::new(Report::short(error));
        match self {
            Self::Arrived(card) => WireNews::Arrived(card.to_words()),
            Self::Ended(id, why) => WireNews::Ended(id.get(), report(why)),
            Self::Post(post, None) => WireNews::Abolished(post.0.get()),
            &Self::Post(Post(WorkerId(post)), Some((ref standing, is_shared))) => match standing {
                Standing::Held(holder) => WireNews::Held { post, holder: holder.get(), is_shared },
                Standing::Vacant => WireNews::Vacant { post, hopeless: None, is_shared },
                Standing::Hopeless(why) => {
                    WireNews::Vacant { post, hopeless: Some(report(why)), is_shared }
                }
            },
            Self::LeaderWorks => WireNews::LeaderWorks,
            Self::Closing => WireNews::Closing,
        }
    }

    fn from_wire(wire: WireNews) -> Result<Self> {
        let news = |post, standing| Self::Post(Post(WorkerId(post)), standing);
        Ok(match wire {
            WireNews::Arrived(words) => Self::Arrived(Card::from_words(&words)?),
            WireNews::Ended(id, why) => Self::Ended(WorkerId(id), why.into_error()),
            WireNews::Held { post, holder, is_shared } => {
                news(post, Some((Standing::Held(WorkerId(holder)), is_shared)))
            }
            WireNews::Vacant { post, hopeless, is_shared } => {
                let standing =
                    hopeless.map_or(Standing::Vacant, |why| Standing::Hopeless(why.into_error()));
                news(post, Some((standing, is_shared)))
            }
            WireNews::Abolished(post) => news(post, None),
            WireNews::LeaderWorks => Self::LeaderWorks,
            WireNews::Closing => Self::Closing,
        })
    }

    pub fn decode_all(payload: &mut Payload) -> Result<Vec<Self>> {
        let news = codec::decode_owned::<Vec<WireNews>, Identity>(payload)?;
        news.into_iter().map(Self::from_wire).collect()
    }

    fn has_error(&self) -> bool {
        matches!(self, Self::Ended(..) | Self::Post(_, Some((Standing::Hopeless(_), _))))
    }
}

/// Frames that need no room in the heap, so that sending them cannot fail.
fn to_frames(news: &[News]) -> Vec<Payload> {
    let runs = news.chunk_by(|a, b| !a.has_error() && !b.has_error());
    let encode = |chunk: &[News]| {
        codec::to_payload(chunk.iter().map(News::to_wire).collect::<Vec<_>>()).ok()
    };
    runs.flat_map(|run| run.chunks(NEWS_PER_FRAME)).filter_map(encode).collect()
}

/// Something that keeps up with who holds the posts, and with the links to them.
pub(crate) trait Follower: Send + Sync {
    /// It is called under the desk's lock, and perhaps a supervisor's.
    fn posts_changed(&self);
}

fn tell(followers: &mut Vec<Weak<dyn Follower>>) {
    followers.retain(|it| it.upgrade().map(|it| it.posts_changed()).is_some());
}

#[derive(Default)]
pub(super) struct Desk {
    tray: Mutex<VecDeque<(Arc<Peer>, Frame)>>,
    /// Held while a notice is handled or news is applied.
    followers: Mutex<Vec<Weak<dyn Follower>>>,
}

impl Session<'_> {
    pub(super) fn receive_notice(&mut self, header: Header, payload: Payload) {
        let node = self.peer.node.clone();
        let mut tray = lock(&node.desk.tray);
        tray.push_back((self.peer.handle(), Frame { header, payload }));
        let is_first = tray.len() == 1;
        drop(tray);
        if is_first {
            self.peer.node.soon(move || node.clear_tray());
        }
    }
}

impl Peer {
    /// Sends a notice over a link that exists. `other` is the member that it is for or from.
    pub(super) fn send_notice(&self, topic: u8, other: WorkerId, payload: &Payload) -> Result<()> {
        let header =
            Header { kind: kind::NOTICE, flags: topic, task: other.get(), ..Header::default() };
        self.lock().send(&header, payload, Urgency::Urgent)
    }

    fn send_news(&self, frames: &[Payload]) {
        for payload in frames {
            let _ = self.send_notice(topic::NEWS, WorkerId::LEADER, payload);
        }
    }
}

impl Node {
    /// Tells `follower` how the posts stand, now and after each change.
    pub fn add_follower(&self, follower: Weak<dyn Follower>) {
        if self.is_inherited() {
            return follower.upgrade().into_iter().for_each(|it| it.posts_changed());
        }
        let mut followers = lock(&self.desk.followers);
        follower.upgrade().into_iter().for_each(|it| it.posts_changed());
        if followers.len().is_power_of_two() {
            followers.retain(|it| it.strong_count() > 0);
        }
        followers.push(follower);
    }

    /// Takes in all the news that the leader has sent. Only for users' threads, which hold no lock.
    pub fn catch_up(self: &Arc<Self>) {
        if self.id != WorkerId::LEADER && !self.is_inherited() {
            // Even with nothing to read, another thread may be halfway through the last notice.
            self.member(WorkerId::LEADER).into_iter().for_each(|leader| leader.pump());
            self.clear_tray();
        }
    }

    /// The leader announces changes. Its supervisor's lock keeps them in order.
    pub fn publish(self: &Arc<Self>, news: Vec<News>) {
        let frames = to_frames(&news);
        // First, so that a worker has the news before any job that follows from it.
        self.peers().iter().filter(|it| !it.is_self()).for_each(|peer| peer.send_news(&frames));
        self.apply(news, &mut lock(&self.desk.followers));
    }

    /// Like [`Self::publish`], for new workers, who are also told how things stand.
    pub fn introduce(self: &Arc<Self>, newcomers: &[Arc<Peer>]) {
        let directory = lock(&self.directory);
        let posts = directory.posts.0.iter().map(|(&post, it)| News::Post(post, Some(it.clone())));
        let all: Vec<_> = directory.cards().map(News::Arrived).chain(posts).collect();
        drop(directory);
        let arrivals: Vec<_> = newcomers.iter().map(|peer| News::Arrived(peer.card)).collect();
        let [all, news] = [&all, &arrivals].map(|news| to_frames(news));
        let first_serial = self.next_serial();
        for peer in self.peers().iter().filter(|it| !it.is_self()) {
            peer.send_news(if peer.card.serial < first_serial { &news } else { &all });
        }
        self.apply(arrivals, &mut lock(&self.desk.followers));
    }

    fn apply(self: &Arc<Self>, news: Vec<News>, followers: &mut Vec<Weak<dyn Follower>>) {
        let mut posts_changed = false;
        for item in news {
            posts_changed |= !matches!(item, News::Arrived(_));
            let mut directory = lock(&self.directory);
            match item {
                News::Arrived(card) => {
                    directory.announced = directory.announced.max(card.serial + 1);
                    directory.add(card);
                }
                News::Ended(id, why) => {
                    drop(directory);
                    self.bury(id, &why);
                }
                News::Post(post, Some(standing)) => drop(directory.posts.0.insert(post, standing)),
                News::Post(post, None) => drop(directory.posts.0.remove(&post)),
                News::LeaderWorks => directory.leader_works = true,
                News::Closing => directory.is_closing = true,
            }
        }
        if posts_changed {
            tell(followers);
        }
    }

    fn bury(self: &Arc<Self>, id: WorkerId, why: &Error) {
        if self
            .peers()
            .iter()
            .any(|peer| peer.id == id && peer.is_distant() && peer.is_still_heard())
        {
            let (node, news) = (self.clone(), vec![News::Ended(id, why.clone())]);
            let again = move || node.apply(news, &mut lock(&node.desk.followers));
            return self.schedule(Instant::now() + LAST_WORDS, again);
        }
        self.peers()
            .iter()
            .filter(|peer| peer.id == id)
            .for_each(|peer| drop(peer.close(why.clone())));
        let route = lock(&self.directory).remove(id, why);
        route.filter(|peer| peer.is_alive()).map(|peer| peer.close(why.clone()));
        self.endpoint.heap().tidy();
        self.review_after_death();
    }

    fn clear_tray(self: &Arc<Self>) {
        let mut followers = lock(&self.desk.followers);
        while let Some((from, notice)) = { lock(&self.desk.tray).pop_front() } {
            match notice.header.kind {
                kind::NOTICE => self.handle_notice(&from, notice, &mut followers),
                kind::RELEASE => self.release(notice.payload.body()),
                kind::PROPOSAL if self.id == WorkerId::LEADER => self.pass_proposal(&notice),
                kind::PROPOSAL => {
                    self.take_up(notice);
                    tell(&mut followers);
                }
                _ => {
                    self.drop_link(&from);
                    tell(&mut followers);
                }
            }
        }
    }

    fn handle_notice(
        self: &Arc<Self>,
        from: &Peer,
        Frame { header, mut payload }: Frame,
        followers: &mut Vec<Weak<dyn Follower>>,
    ) {
        let other = WorkerId(header.task);
        let is_passing = self.id == WorkerId::LEADER && other != self.id;
        match header.flags {
            topic::NEWS if from.id == WorkerId::LEADER => match News::decode_all(&mut payload) {
                Ok(news) => self.apply(news, followers),
                Err(error) => from.kill(error.during("cannot read the leader's news")),
            },
            topic::KILL if is_passing => {
                self.member(other)
                    .into_iter()
                    .for_each(|it| it.kill(failure::decode(&mut payload)));
            }
            topic::SEVERANCE if is_passing => self.announce_severance([from.id, other], &payload),
            topic::SEVERANCE => {
                self.sever(other, &failure::decode(&mut payload));
                tell(followers);
            }

            topic => self.warn(
                Error::invalid(format!("a notice has the unknown topic {topic}"))
                    .on_worker(from.id),
            ),
        }
    }
}
