//! Brings workers up: launches them, prepares them, and lets them join.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, mpsc};
use std::time::{Duration, Instant};

use super::child::Child;
use super::handshake::{Launched, launch};
use super::host::{Hook, WorkerHost};
use super::hosts::reach_all;
use super::restart_policy::Order;
use super::state::{MAX_WORKERS, Role, State, Supervisor, Watched};
use crate::base::topology::Topology;
use crate::base::{Error, ErrorKind, Result, WorkerId, cannot, shut_down};
use crate::client::pool::Broadcast;
use crate::client::{Context, Pending, Worker};
use crate::protocol::{Selection, WorkerSlot, flag};
use crate::runtime::{Command, Peer};
use crate::task::{EncodedJob, Job, Options};
use crate::worker::WorkerSettings;

/// A slot to fill.
enum Opening {
    New(Arc<dyn WorkerHost>, Option<Arc<Role>>),
    Vacant(WorkerSlot),
}

struct NewWorker {
    id: WorkerId,
    slot: WorkerSlot,
    site: Arc<dyn WorkerHost>,
    role: Option<Arc<Role>>,
    is_standby: bool,
}

/// A process that has yet to be prepared.
pub(super) struct Newcomer<'a> {
    pub worker: Worker,
    pub threads: usize,
    pub role: Option<&'a Role>,
    /// See [`WorkerHost::is_foreign`].
    pub is_foreign: bool,
}

#[crate::task(name = "ringleader::link_to_existing_peers")]
fn link_to_existing_peers(context: &Context) -> Result<()> {
    context.node()?.link_to_existing_peers()
}

impl State {
    fn check_room(&self, count: usize) -> Result<()> {
        if count.saturating_add(self.children.len() + self.starting) > MAX_WORKERS {
            let why = format!("{count} more workers would pass the limit of {MAX_WORKERS}");
            return Err(Error::new(ErrorKind::TooLarge, why));
        }
        Ok(())
    }
}

impl Supervisor {
    /// Starts `count` workers in new slots, on the host of this name or in turn: all, or none.
    pub fn add_workers(&self, host: Option<&str>, count: usize) -> Result<Vec<Worker>> {
        self.check_room(count)?;
        self.add_slots((0..count).map(|_| Ok((self.site(host)?, None))).collect::<Result<_>>()?)
    }

    /// Like [`Self::add_workers`], with one for each site and role.
    pub fn add_slots(
        &self,
        slots: Vec<(Arc<dyn WorkerHost>, Option<Role>)>,
    ) -> Result<Vec<Worker>> {
        self.start_workers(
            slots.into_iter().map(|(site, role)| Opening::New(site, role.map(Arc::new))),
        )
    }

    /// Starts the worker of an actor that is alone, on a thread of its own.
    pub(super) fn start_alone(
        &self,
        near: Option<WorkerId>,
        then: Box<dyn FnOnce(Result<Arc<Peer>>) + Send>,
    ) {
        let Some(me) = self.me.upgrade() else { return then(Err(shut_down())) };
        let start = move || {
            let child = near.and_then(|id| me.state().children.get(&id).cloned());
            let site = match child.map(|it| it.site.clone()).filter(|it| !it.is_shared()) {
                Some(site) => site,
                None if near == Some(WorkerId::LEADER) => me.plan.local.clone(),
                None => me.site(None)?,
            };
            let role =
                Role { is_stage: false, cpu: None, init_jobs: Arc::default(), standbys: None };
            me.add_slots(vec![(site, Some(role))]).map(|workers| workers[0].0.clone())
        };
        // A thread that does not start would take the function with it.
        let (give, take) = mpsc::channel::<Box<dyn FnOnce(_) + Send>>();
        match ringleader_shm::sys::spawn_thread("rl-launch", move || {
            _ = take.recv().map(|then| then(start()))
        }) {
            Ok(_) => drop(give.send(then)),
            Err(cause) => then(Err(cannot("start a thread", cause))),
        }
    }

    /// Those that every worker runs first.
    pub fn init_jobs(&self) -> &[EncodedJob] {
        &self.plan.init_jobs
    }

    /// The jobs, and the resident bytes, after which a worker is recycled.
    pub fn recycling_limits(&self) -> (Option<u64>, Option<u64>) {
        (self.plan.settings.recycle_after, self.plan.settings.recycle_above)
    }

    pub fn check_room(&self, count: usize) -> Result<()> {
        self.node.check_open()?;
        self.state().check_room(count)
    }

    pub(super) fn start_standbys(&self, state: &mut State) {
        self.add_standbys(state).into_iter().for_each(|order| self.launch(Some(order), state));
    }

    /// Carries out an order of the policy, with a standby if there is one.
    pub(super) fn fill(&self, order: Option<Order>, state: &mut State) {
        let order = order.filter(|it| state.policy.has(it.0));
        let order = order.map(|order| self.promote_standby(state, order));
        self.launch(order, state);
    }

    /// Carries it out with a new process, on a thread of its own.
    pub(super) fn launch(&self, order: Option<Order>, state: &mut State) {
        let (Some(Order(slot, pause)), Some(me)) = (order, self.me.upgrade()) else { return };
        if !pause.is_zero() {
            let now = Some(Order(slot, Duration::ZERO));
            return self
                .node
                .schedule(Instant::now() + pause, move |_| me.fill(now, &mut me.state()))
                .detach();
        }
        let replace = move || {
            if let Err(error) = me.start_workers([Opening::Vacant(slot)]) {
                me.launch_failed(slot, error, &mut me.state());
            }
        };
        if let Err(cause) = ringleader_shm::sys::spawn_thread("rl-launch", replace) {
            self.launch_failed(slot, cannot("start a thread", cause), state);
        }
    }

    fn launch_failed(&self, slot: WorkerSlot, error: Error, state: &mut State) {
        let order = state.policy.launch_failed(slot, error);
        self.publish(state, Vec::new());
        self.fill(order, state);
    }

    fn start_workers(&self, openings: impl IntoIterator<Item = Opening>) -> Result<Vec<Worker>> {
        let mut state = self.state();
        if state.is_closing {
            return Err(shut_down());
        }
        let new = |(id, opening)| match opening {
            Opening::New(site, role) => {
                Ok(NewWorker { id, slot: WorkerSlot(id), site, role, is_standby: false })
            }
            Opening::Vacant(slot) => {
                let site = state.site_of.get(&slot).filter(|_| state.policy.has(slot));
                Ok(NewWorker {
                    id,
                    slot,
                    site: site.ok_or_else(abolished)?.clone(),
                    role: state.roles.get(&slot).cloned(),
                    is_standby: state.standby_slots.contains(&slot),
                })
            }
        };
        let new_workers =
            (state.next_id..).map(WorkerId).zip(openings).map(new).collect::<Result<Vec<_>>>()?;
        // Another launch may have taken the room since it was checked. A replacement always has it.
        if new_workers.iter().any(|new| new.slot == WorkerSlot(new.id)) {
            state.check_room(new_workers.len())?;
        }
        state.next_id += new_workers.len() as u64;
        state.starting += new_workers.len();
        state.launches += 1;
        drop(state);

        let mut children = Vec::new();
        let joined = self.bring_up(&new_workers, &mut children);
        if let Err(error) = &joined {
            children.iter().for_each(|child| self.node.kill(&child.connection, error.clone()));
        }
        self.state().starting -= new_workers.len() - children.len();
        self.state().launches -= 1;
        self.changed.notify_all();
        joined.map(|()| children.iter().map(|child| self.handle_on(child)).collect())
    }

    fn bring_up(&self, new_workers: &[NewWorker], children: &mut Vec<Arc<Child>>) -> Result<()> {
        let (launch_limit, sites) =
            (self.launch_limit(), new_workers.iter().map(|it| it.site.clone()).collect::<Vec<_>>());
        let venues = new_workers.iter().zip(reach_all(&sites, launch_limit));
        let workers = venues
            .map(|(new, venue)| Ok((self.settings_for(new), venue?)))
            .collect::<Result<Vec<_>>>()?;
        let launched = launch(&self.node, &workers, self.plan.startup_timeout, launch_limit)?;
        self.adopt(launched, new_workers, children)?;

        let newcomers: Vec<_> = (children.iter().zip(new_workers).zip(&workers))
            .map(|((child, new), (settings, _))| Newcomer {
                worker: self.handle_on(child),
                threads: settings.config.threads,
                role: new.role.as_deref(),
                is_foreign: new.site.is_foreign(),
            })
            .collect();
        let mut state = self.prepare(&newcomers, launch_limit.deadline)?;
        if let Some(dead) = children.iter().map(|it| &it.connection).find(|it| !it.is_alive()) {
            return Err(dead
                .lock()
                .refusal()
                .during("it did not stay up")
                .with_kind(ErrorKind::Launch));
        }
        for (child, NewWorker { id, slot, site, role, .. }) in children.iter().zip(new_workers) {
            // Replacements are recruited one at a time.
            if !state.policy.joined(*slot, *id, Instant::now()) {
                return Err(abolished());
            }
            state.roles.extend(role.clone().map(|role| (*slot, role)));
            state.site_of.insert(*slot, site.clone());
            child.is_prepared.store(true, Relaxed);
        }
        let joining = || children.iter().zip(new_workers).filter(|it| !it.1.is_standby);
        joining().for_each(|(it, new)| self.hook(&new.site, Hook::Registered(self.handle_on(it))));
        self.publish(&state, Vec::new());
        joining().for_each(|(child, new)| self.welcome(&mut state, child, new.slot));
        self.start_standbys(&mut state);
        Ok(())
    }

    fn settings_for(
        &self,
        &NewWorker { id, slot, ref site, ref role, is_standby }: &NewWorker,
    ) -> WorkerSettings {
        let mut settings = WorkerSettings {
            id,
            slot,
            name: self.plan.command.short_name(id),
            cpu: self.cpu_of(slot, role.as_deref()).filter(|_| !is_standby && !site.is_shared()),
            init_jobs: if site.is_foreign() { 0 } else { self.plan.init_jobs.len() },
            ..self.plan.settings.clone()
        };
        if role.is_some() || site.is_shared() {
            settings.config.threads = 1;
            // A stage gets these with its assignment, and counts items instead of jobs.
            (settings.recycle_after, settings.recycle_above) = (None, None);
        }
        settings
    }

    /// Announces processes and puts them under watch. From here on their ends are the monitor's
    /// business.
    fn adopt(
        &self,
        launched: Vec<Launched>,
        new_workers: &[NewWorker],
        children: &mut Vec<Arc<Child>>,
    ) -> Result<()> {
        let mut state = self.state();
        for ((launched, new), serial) in
            launched.into_iter().zip(new_workers).zip(self.node.members(|it| it.next_serial())..)
        {
            let child = Child::new(&self.node, launched, new.site.clone(), serial);
            state.children.insert(new.id, child.clone());
            state.starting -= 1;
            children.push(child);
        }
        self.node
            .introduce(&children.iter().map(|child| child.connection.clone()).collect::<Vec<_>>());
        let mut outcome = if state.is_closing { Err(shut_down()) } else { Ok(()) };
        drop(state);
        for child in children {
            let id = child.connection.id;
            let watch = || self.exits.add(id.get(), child.exit_fd(), Watched::Exit(child.clone()));
            if let Err(cause) = self.output.add(id, &child.pipes).and_then(|()| watch()) {
                self.commands.push(Command::Unwatched(id));
                outcome = Err(cannot("watch a worker", cause).on_worker(id));
            } else {
                self.watch_hangups(child);
            }
        }
        outcome
    }

    /// They tell of a death sooner than the pidfd does.
    fn watch_hangups(&self, child: &Arc<Child>) {
        let (id, state) = (child.connection.id, self.state());
        if let Some(sentinel) = child.sentinel.as_ref().filter(|_| state.children.contains_key(&id))
        {
            let locked = child.connection.lock();
            let fds = locked.socket().into_iter().chain([sentinel.as_fd()]);
            self.exits.add_hangups(Watched::hangup_token(id), fds, Watched::Hangup(child.clone()));
        }
    }

    /// Runs the init jobs and the replays on new workers. It returns holding the lock, so that no
    /// replay can be added before they join.
    pub(super) fn prepare(
        &self,
        workers: &[Newcomer<'_>],
        deadline: Option<Instant>,
    ) -> Result<MutexGuard<'_, State>> {
        let is_eager = self.plan.settings.topology == Topology::AllToAllEager;
        let linking = is_eager.then(|| link_to_existing_peers::job().encode()).transpose()?;
        let first_jobs =
            workers.iter().flat_map(|Newcomer { worker, threads, role, is_foreign }| {
                let on_each_thread =
                    (0..*threads).filter(|_| !*is_foreign).flat_map(|_| &self.plan.init_jobs);
                let of_role = role.iter().flat_map(|role| role.init_jobs.iter());
                on_each_thread.chain(&linking).chain(of_role).map(move |job| (worker, job))
            });
        run_all(first_jobs, deadline)?;
        let newcomers = workers.iter().map(|it| &it.worker);
        let replayers = workers.iter().filter(|it| !it.is_foreign).map(|it| &it.worker);
        let mut next_replay = 0;
        loop {
            let state = self.state();
            if state.is_closing {
                return Err(shut_down());
            }
            let replays: Vec<_> =
                state.replays.range(next_replay..).map(|it| it.1.clone()).collect();
            if replays.is_empty() {
                newcomers.for_each(|it| it.0.connection.lock().calls.has_answered = false);
                return Ok(state);
            }
            next_replay = state.next_replay;
            drop(state);
            run_all(
                replayers.clone().flat_map(|worker| replays.iter().map(move |it| (worker, &**it))),
                deadline,
            )?;
        }
    }

    pub fn broadcast_and_replay<T>(&self, job: Job<'_, T>) -> Vec<Result<T>> {
        let job = match self.node.check_open().and_then(|()| Broadcast::new(job)) {
            Ok(job) => job,
            Err(error) => return vec![Err(error)],
        };
        let EncodedJob { task, payload, options } = &job.encoded;
        // A deadline would have passed, and a reporter would keep its channel open for ever.
        let options = Options { timeout: options.timeout, ..Options::default() };
        let replay = Arc::new(EncodedJob { task, payload: payload.share(), options });

        let mut state = self.state();
        let serial = state.next_replay;
        state.next_replay += 1;
        state.replays.insert(serial, replay);
        let workers: Vec<_> = self
            .node
            .select(&Selection::All)
            .0
            .into_iter()
            .map(|it| Worker(self.node.peer(it)))
            .collect();
        let own_standbys = Self::standbys(&state).filter(|it| !it.1.site.is_foreign());
        let (standbys, handles): (Vec<_>, Vec<_>) =
            own_standbys.map(|it| (it.1.clone(), self.handle_on(it.1))).unzip();
        // Under the lock, so that one which is promoted has it before any other job.
        let on_standbys = job.send(&handles, flag::SETUP);
        drop(state);
        let mut results: Vec<_> =
            job.send(&workers, flag::SETUP).into_iter().map(Pending::wait).collect();
        if results.iter().any(Result::is_err) {
            self.state().replays.remove(&serial);
            return results;
        }
        let began = Instant::now();
        for (standby, mut pending) in standbys.iter().zip(on_standbys) {
            let left = self.plan.startup_timeout.saturating_sub(began.elapsed());
            let Err(error) = pending.wait_timeout(left).unwrap_or_else(outlasted) else { continue };
            match standby.has_joined() {
                true => results.push(Err(error)),
                false => self.node.kill(&standby.connection, not_prepared(error)),
            }
        }
        results
    }
}

fn abolished() -> Error {
    Error::new(ErrorKind::Closed, "its pipeline has ended")
}

fn run_all<'a>(
    jobs: impl Iterator<Item = (&'a Worker, &'a EncodedJob)>,
    deadline: Option<Instant>,
) -> Result<()> {
    let mut sent = Vec::new();
    for (worker, job) in jobs {
        let call = worker.submit_with(&mut job.share(), flag::SETUP).map_err(not_prepared)?;
        sent.push((worker.id(), job.task, Pending::new(job.task, |_| Ok(()), Ok(call))));
    }
    sent.into_iter().try_for_each(|(worker, task, mut pending)| {
        let left =
            deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
        let outcome = pending.wait_timeout(left).unwrap_or_else(outlasted);
        outcome.map_err(|error| not_prepared(error).in_task(task.name()).on_worker(worker))
    })
}

fn outlasted<T>() -> Result<T> {
    Err(Error::invalid("it outlasted the start-up timeout"))
}

fn not_prepared(error: Error) -> Error {
    error.during("cannot prepare the worker").with_kind(ErrorKind::Launch)
}
