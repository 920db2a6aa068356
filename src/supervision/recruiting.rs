//! Brings workers up: launches them, prepares them, and lets them join.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use super::child::Child;
use super::keeper::{Order, Post};
use super::supervisor::{Membership, State, Supervisor};
use crate::launch::{Launched, WorkerSettings, launch};
use crate::node::{Peer, cannot, shut_down};
use crate::pool::Broadcast;
use crate::protocol::flag;
use crate::task::{Options, Request};
use crate::{Error, ErrorKind, Job, Pending, Result, Worker, WorkerId};

/// The most workers that a cluster has at once.
const MAX_WORKERS: usize = 4096;

impl Supervisor {
    /// Starts `count` workers in new posts: all of them, or none.
    pub fn add_workers(&self, count: usize) -> Result<Vec<Worker>> {
        self.node.check_open()?;
        if count.saturating_add(self.state().children.len()) > MAX_WORKERS {
            let why = format!("{count} more workers would pass the limit of {MAX_WORKERS}");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        self.recruit(&vec![None; count])
    }

    /// Carries out an order of the keeper, on a thread of its own.
    pub(super) fn fill(&self, order: Option<Order>, state: &mut State) {
        let (Some(Order(post, pause)), Some(me)) = (order, self.me.upgrade()) else { return };
        if !pause.is_zero() {
            let now = Some(Order(post, Duration::ZERO));
            return self
                .node
                .schedule(Instant::now() + pause, move || me.fill(now, &mut me.state()));
        }
        let replace = move || {
            if let Err(error) = me.recruit(&[Some(post)]) {
                me.launch_failed(post, error, &mut me.state());
            }
        };
        if let Err(cause) = ringleader_shm::sys::spawn_thread("rl-launch", replace) {
            self.launch_failed(post, cannot("start a thread", cause), state);
        }
    }

    fn launch_failed(&self, post: Post, error: Error, state: &mut State) {
        let order = state.keeper.launch_failed(post, error);
        state.update_pools();
        self.fill(order, state);
    }

    /// Starts a worker for each post; `None` founds one.
    fn recruit(&self, posts: &[Option<Post>]) -> Result<Vec<Worker>> {
        let mut state = self.state();
        if state.is_closing {
            return Err(shut_down());
        }
        let ids = (state.next_id..).map(WorkerId);
        let hires: Vec<_> =
            ids.zip(posts).map(|(id, post)| (id, post.unwrap_or(Post(id)))).collect();
        state.next_id += posts.len() as u64;
        state.launches += 1;
        drop(state);

        let mut children = Vec::new();
        let joined = self.bring_up(&hires, &mut children);
        if let Err(error) = &joined {
            children.iter().for_each(|child| child.peer.kill(error.clone()));
        }
        self.state().launches -= 1;
        self.changed.notify_all();
        joined.map(|()| children.iter().map(|child| Worker(child.peer.clone())).collect())
    }

    fn bring_up(&self, hires: &[(WorkerId, Post)], children: &mut Vec<Arc<Child>>) -> Result<()> {
        let plan = &self.plan;
        let deadline = Instant::now().checked_add(plan.startup_timeout);
        let settings: Vec<_> =
            hires.iter().map(|&(id, post)| self.settings_for(id, post)).collect();
        let program = (&plan.command, plan.agreement);
        let launched =
            launch(&self.node, program, &settings, plan.startup_timeout, self.abort.as_fd())?;
        let adopted: Vec<_> = launched.into_iter().map(|it| self.adopt(it, children)).collect();
        adopted.into_iter().collect::<Result<()>>()?;

        let peers: Vec<_> = children.iter().map(|child| child.peer.clone()).collect();
        let mut state = self.prepare(&peers, deadline)?;
        if let Some(dead) = peers.iter().find(|peer| !peer.is_alive()) {
            return Err(dead.refusal().during("it did not stay up").with_kind(ErrorKind::Launch));
        }
        for (child, &(id, post)) in children.iter().zip(hires) {
            // Only a shutdown abolishes a vacant post, and `prepare` has checked for that.
            state.keeper.joined(post, id, Instant::now());
            child.has_joined.store(true, Relaxed);
        }
        state.update_pools();
        peers.into_iter().for_each(|peer| state.announce(&Membership::Joined(Worker(peer))));
        Ok(())
    }

    fn settings_for(&self, id: WorkerId, post: Post) -> WorkerSettings {
        let cpus = &self.plan.cpus;
        let nth = (post.0.get() - WorkerId::LEADER.get() - 1) as usize;
        WorkerSettings {
            id,
            name: self.plan.command.short_name(id),
            cpu: nth.checked_rem(cpus.len()).map(|at| cpus[at]),
            init_jobs: self.plan.init_jobs.len(),
            ..self.plan.settings.clone()
        }
    }

    /// Puts a process under watch. From here on its end is the monitor's business.
    fn adopt(&self, launched: Launched, children: &mut Vec<Arc<Child>>) -> Result<()> {
        let (id, me) = (launched.id, self.me.clone());
        let on_retirement = move || me.upgrade().into_iter().for_each(|it| it.retired(id));
        let child = Child::new(&self.node, launched, on_retirement);
        let mut state = self.state();
        let is_closing = state.is_closing;
        state.children.insert(id, child.clone());
        drop(state);
        let watched = self.output.add(id, &child.pipes).and_then(|()| self.monitor.watch(&child));
        if let Err(cause) = watched {
            self.ended(&child);
            return Err(cannot("watch a worker", cause).on_worker(id));
        }
        children.push(child);
        if is_closing { Err(shut_down()) } else { Ok(()) }
    }

    /// Runs the init jobs and the replays on new workers. It returns holding the lock, so that no
    /// replay can be added before they join.
    pub(super) fn prepare(
        &self,
        peers: &[Arc<Peer>],
        deadline: Option<Instant>,
    ) -> Result<MutexGuard<'_, State>> {
        let on_each_thread = (0..self.node.rules.threads).flat_map(|_| &self.plan.init_jobs);
        run_on_all(peers, on_each_thread, deadline)?;
        let mut next_replay = 0;
        loop {
            let state = self.state();
            if state.is_closing {
                return Err(shut_down());
            }
            let replays: Vec<_> =
                state.replays.range(next_replay..).map(|it| it.1.clone()).collect();
            if replays.is_empty() {
                peers.iter().for_each(|peer| peer.forget_answers());
                return Ok(state);
            }
            next_replay = state.next_replay;
            drop(state);
            run_on_all(peers, replays.iter().map(Arc::as_ref), deadline)?;
        }
    }

    pub fn broadcast_and_replay<T>(&self, job: Job<'_, T>) -> Vec<Result<T>> {
        let job = match self.node.check_open().and_then(|()| Broadcast::new(job)) {
            Ok(job) => job,
            Err(error) => return vec![Err(error)],
        };
        let Request { task, payload, options } = &job.request;
        // A deadline would have passed, and a reporter would keep its channel open for ever.
        let timeout_only =
            |it: &Options| Box::new(Options { timeout: it.timeout, ..Options::default() });
        let options = options.as_deref().map(timeout_only);
        let replay =
            payload.try_clone().map(|payload| Arc::new(Request { task, payload, options }));

        let mut state = self.state();
        let serial = state.next_replay;
        state.next_replay += 1;
        state.replays.extend(replay.map(|replay| (serial, replay)));
        let workers: Vec<_> = state.staff(None).0.into_iter().map(Worker).collect();
        drop(state);
        let results: Vec<_> =
            job.send(&workers, flag::SETUP).into_iter().map(Pending::wait).collect();
        if results.iter().any(Result::is_err) {
            self.state().replays.remove(&serial);
        }
        results
    }
}

fn run_on_all<'a>(
    peers: &[Arc<Peer>],
    requests: impl Iterator<Item = &'a Request>,
    deadline: Option<Instant>,
) -> Result<()> {
    let mut sent = Vec::new();
    for request in requests {
        for peer in peers {
            let claim = Worker(peer.clone()).send(request, flag::SETUP).map_err(not_prepared)?;
            sent.push((peer.id, request.task, Pending::new(request.task, |_| Ok(()), claim)));
        }
    }
    sent.into_iter().try_for_each(|(worker, task, mut pending)| {
        let left =
            deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
        let late = || Err(Error::invalid("it outlasted the start-up timeout"));
        let outcome = pending.wait_timeout(left).unwrap_or_else(late);
        outcome.map_err(|error| not_prepared(error).in_task(task.name()).on_worker(worker))
    })
}

fn not_prepared(error: Error) -> Error {
    error.during("cannot prepare the worker").with_kind(ErrorKind::Launch)
}
