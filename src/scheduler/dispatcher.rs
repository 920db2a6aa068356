//! A pool's shared state, behind one lock.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use ringleader_shm::frame::Payload;
use ringleader_shm::heap::HostSet;
use ringleader_shm::{QuickLock, lock};

use super::logic::Scheduler;
use super::switchboard::{Address, Mailbox, MailboxId, Switchboard, Ticket};
use super::world::{JobKey, Terms};
use crate::node::{
    Completion, Follower, Node, Outlook, Peer, Reminder, Selection, Sink, SinkId, Watch, shut_down,
};
use crate::protocol::{Label, Role};
use crate::task::Request;

/// Its jobs all have one depth, so that none waits here behind a job that waits for it.
pub(crate) struct Dispatcher {
    pub node: Arc<Node>,
    /// `None` if its one worker is fixed.
    selection: Option<Selection>,
    me: Weak<Self>,
    state: QuickLock<State>,
    /// Changes whenever a waiter's condition may have.
    pub(super) progress: AtomicU64,
    /// Whether jobs have come back since the timer last fired.
    has_completed: AtomicBool,
}

pub(super) struct State {
    pub scheduler: Scheduler<Ticket>,
    pub board: Switchboard,
    /// Set while replies must be read even if no caller waits for them.
    watches: Vec<Watch>,
    timer: Reminder,
}

impl Dispatcher {
    fn new(node: &Arc<Node>, selection: Option<Selection>, depth: u16) -> Arc<Self> {
        Arc::new_cyclic(|me: &Weak<Self>| Self {
            node: node.clone(),
            selection,
            me: me.clone(),
            state: QuickLock::new(State {
                scheduler: Scheduler::new(node.rules.threads),
                board: Switchboard { depth, ..Switchboard::default() },
                watches: Vec::new(),
                timer: Reminder::default(),
            }),
            progress: AtomicU64::new(0),
            has_completed: AtomicBool::new(false),
        })
    }

    /// A pool of whoever holds some posts.
    pub fn of_posts(node: &Arc<Node>, selection: Selection, depth: u16) -> Arc<Self> {
        let dispatcher = Self::new(node, Some(selection), depth);
        node.add_follower(dispatcher.me.clone());
        dispatcher
    }

    /// A pool of one worker, which is not replaced.
    pub fn of_one(peer: &Arc<Peer>, depth: u16) -> Arc<Self> {
        let dispatcher = Self::new(&peer.node, None, depth);
        dispatcher.set_workers(vec![peer.clone()], Outlook::Fixed);
        dispatcher
    }

    /// Reads the state without changing the scheduler.
    #[inline]
    pub(super) fn inspect<R>(&self, look: impl FnOnce(&mut State) -> R) -> R {
        look(&mut self.state.lock())
    }

    /// Changes the state, then does what follows from the change.
    #[inline]
    pub(super) fn update<R>(
        &self,
        change: impl FnOnce(&mut Scheduler<Ticket>, &mut Switchboard) -> R,
    ) -> R {
        let mut guard = self.state.lock();
        let State { scheduler, board, watches, timer } = &mut *guard;
        let result = change(scheduler, board);

        if !board.room_waiters.is_empty() {
            let limit = self.queue_limit(board);
            board.errands.wakers.extend(board.room_waiters.admit(scheduler.live_jobs(), limit));
        }
        if std::mem::take(&mut board.is_stirred) {
            self.progress.store(self.progress.load(Relaxed) + 1, Relaxed);
        }
        if !scheduler.has_queue() && board.abandoned_mailboxes == 0 {
            watches.clear();
        } else if !Watch::covers(watches, &board.peers) {
            *watches = board.peers.iter().map(Watch::new).collect();
        }
        if let Some(time) = scheduler.next_time().filter(|&time| timer.needs(time)) {
            let me = self.me.clone();
            self.node.schedule(time, move || me.upgrade().into_iter().for_each(|it| it.wake(time)));
        }
        if let Some(SinkId(at)) = board.sink.take_if(|_| scheduler.live_jobs() == 0) {
            // The caller has another reference, so this is not the last.
            lock(&self.node.busy_pools).remove(at);
        }
        if !board.errands.is_empty() {
            let errands = std::mem::take(&mut board.errands);
            drop(guard);
            errands.run(&self.node);
        }
        result
    }

    fn wake(&self, time: std::time::Instant) {
        if self.inspect(|state| state.timer.fired(time)) {
            // While another thread reads the replies, doing so here would only get in its way.
            if !self.has_completed.swap(false, Relaxed) {
                self.pump();
                self.has_completed.store(false, Relaxed);
            }
            self.update(|scheduler, board| scheduler.advance(board));
        }
    }

    pub(super) fn queue_limit(&self, board: &Switchboard) -> usize {
        self.node.rules.queue_limit.saturating_mul(board.peers.len().max(1))
    }

    /// Reads what the workers have sent.
    pub fn pump(&self) {
        self.inspect(|state| state.board.peers.clone())
            .iter()
            .for_each(|peer| peer.pump_if_ready());
    }

    /// It runs no other code, so a supervisor may hold its lock.
    fn set_workers(&self, mut workers: Vec<Arc<Peer>>, mut outlook: Outlook) {
        let out_of_reach = workers.iter().find_map(|peer| self.node.check_route(&peer.card).err());
        workers.retain(|peer| self.node.check_route(&peer.card).is_ok());
        if let Some(error) = out_of_reach.filter(|_| workers.is_empty()) {
            outlook = Outlook::Hopeless(error);
        }
        // Among equals a worker chooses itself, and then not the same as every other worker.
        let own_place = workers.partition_point(|peer| peer.id < self.node.id);
        workers.rotate_left(own_place);
        let ids: Vec<_> = workers.iter().map(|peer| peer.id).collect();
        let errands = self.update(|scheduler, board| {
            board.set_peers(workers.iter().chain(board.peers.iter()).cloned().collect());
            scheduler.set_workers(&ids, outlook, board);
            std::mem::take(&mut board.errands)
        });
        if !errands.is_empty() {
            let node = self.node.clone();
            self.node.defer(move || errands.run(&node));
        }
    }

    /// Fails if it has no workers and cannot expect any.
    pub fn check_hope(&self) -> crate::Result<()> {
        self.inspect(|State { scheduler, board, .. }| {
            let has_worker = scheduler.workers().any(|id| board.peer(id).is_alive());
            if has_worker { Ok(()) } else { scheduler.outlook.check() }
        })
    }

    /// Takes a job, however many it has. Returns its key, and how many more would be sent at once.
    #[inline]
    pub fn accept(&self, request: Request, address: Address) -> (JobKey, usize) {
        let options = request.options.as_ref();
        // It would run above the task that submits it, which may hold the channel's other end.
        let is_end = |label: Label| matches!(label.role, Role::Sender | Role::Receiver);
        let shuns = Label::all_in(&request.payload).any(is_end).then_some(self.node.id);
        let near = hosts_with_data(&request.payload, self.node.identity.card.host);
        let terms = (options.is_some() || shuns.is_some() || near.is_some()).then(|| {
            let (retry, deadline) =
                options.map(|it| (it.retry.clone(), it.deadline)).unwrap_or_default();
            Box::new(Terms { retry, deadline, shuns, near })
        });
        self.update(|scheduler, board| {
            if board.sink.is_none() {
                board.sink =
                    self.me.upgrade().map(|me| SinkId(lock(&self.node.busy_pools).insert(me)));
            }
            if let Address::Mailbox(mailbox, _) = address {
                board.mailboxes[mailbox.0].expected += 1;
            }
            (scheduler.submit(Ticket { request, address }, terms, board), scheduler.room())
        })
    }

    pub fn cancel(&self, key: JobKey) {
        self.update(|scheduler, board| scheduler.cancel(key, true, board));
    }

    pub fn open_mailbox(&self) -> MailboxId {
        MailboxId(self.inspect(|state| state.board.mailboxes.insert(Mailbox::default())))
    }

    /// Discards what is in a mailbox and what will come, and cancels those of `unwanted` that have
    /// not started.
    pub fn close_mailbox(&self, MailboxId(at): MailboxId, unwanted: impl Iterator<Item = JobKey>) {
        let _contents = self.update(|scheduler, board| {
            let mailbox = &mut board.mailboxes[at];
            board.listeners.leave(&mut mailbox.place);
            let contents = (std::mem::take(&mut mailbox.deliveries), mailbox.waker.take());
            if mailbox.expected == 0 {
                board.mailboxes.remove(at);
            } else {
                mailbox.is_abandoned = true;
                board.abandoned_mailboxes += 1;
                unwanted.for_each(|key| scheduler.cancel(key, false, board));
            }
            contents
        });
    }
}

/// The owners of a job's references, or else the hosts that have its largest block, if that is
/// large enough to matter.
#[inline]
fn hosts_with_data(payload: &Payload, here: u32) -> Option<HostSet> {
    const LARGE: usize = 64 << 10;
    if payload.is_plain() {
        return None;
    }
    let references =
        Label::all_in(payload).filter(|it| matches!(it.role, Role::Result | Role::Slot));
    let owners = references.fold(None, |hosts: Option<HostSet>, it| {
        Some(hosts.unwrap_or_default().with(it.owner.host))
    });
    let largest = payload.shared_bytes().max_by_key(|it| it.len()).filter(|it| it.len() >= LARGE);
    owners.or(largest.map(|bytes| bytes.hosts().with(here)))
}

impl Sink for Dispatcher {
    fn complete(&self, peer: &Peer, completions: Vec<Completion>) {
        self.has_completed.store(true, Relaxed);
        let endings = completions.into_iter().map(|it| (JobKey(it.token), it.ending));
        self.update(|scheduler, board| scheduler.completed(peer.id, endings, board));
    }

    fn close(&self) {
        self.set_workers(Vec::new(), Outlook::Hopeless(shut_down()));
    }
}

impl Follower for Dispatcher {
    fn posts_changed(&self) {
        if let Some((workers, outlook)) = self.selection.as_ref().map(|it| self.node.staff(it)) {
            self.set_workers(workers, outlook);
        }
    }
}
