//! Brings workers up: launches them, prepares them, and lets them join.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use super::child::Child;
use super::keeper::Order;
use super::sites::reach_all;
use super::supervisor::{Membership, Role, State, Supervisor};
use crate::launch::{Hook, Launched, MAX_WORKERS, Site, WorkerSettings, launch};
use crate::node::{Happening, Peer, Selection, cannot, shut_down};
use crate::pool::Broadcast;
use crate::protocol::{Post, flag};
use crate::task::{Options, Request};
use crate::{Context, Error, ErrorKind, Job, Pending, Result, Topology, Worker, WorkerId};

/// A post to fill.
enum Opening {
    New(Arc<dyn Site>, Option<Arc<Role>>),
    Vacant(Post),
}

struct Hire {
    id: WorkerId,
    post: Post,
    site: Arc<dyn Site>,
    role: Option<Arc<Role>>,
}

/// A process that has yet to be prepared.
pub(super) struct Newcomer<'a> {
    pub peer: Arc<Peer>,
    pub threads: usize,
    pub role: Option<&'a Role>,
}

#[crate::task(name = "ringleader::link_to_elders")]
fn link_to_elders(context: &Context) -> Result<()> {
    context.node()?.elders().iter().try_for_each(Peer::link_eagerly)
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
    /// Starts `count` workers in new posts, on the host of this name or in turn: all, or none.
    pub fn add_workers(&self, host: Option<&str>, count: usize) -> Result<Vec<Worker>> {
        self.check_room(count)?;
        self.add_posts((0..count).map(|_| Ok((self.site(host)?, None))).collect::<Result<_>>()?)
    }

    /// Like [`Self::add_workers`], with one for each site and role.
    pub fn add_posts(&self, posts: Vec<(Arc<dyn Site>, Option<Role>)>) -> Result<Vec<Worker>> {
        self.recruit(posts.into_iter().map(|(site, role)| Opening::New(site, role.map(Arc::new))))
    }

    /// The jobs, and the resident bytes, after which a worker is recycled.
    pub fn recycling_limits(&self) -> (Option<u64>, Option<u64>) {
        (self.plan.settings.recycle_after, self.plan.settings.recycle_above)
    }

    pub fn check_room(&self, count: usize) -> Result<()> {
        self.node.check_open()?;
        self.state().check_room(count)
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
            if let Err(error) = me.recruit([Opening::Vacant(post)]) {
                me.launch_failed(post, error, &mut me.state());
            }
        };
        if let Err(cause) = ringleader_shm::sys::spawn_thread("rl-launch", replace) {
            self.launch_failed(post, cannot("start a thread", cause), state);
        }
    }

    fn launch_failed(&self, post: Post, error: Error, state: &mut State) {
        let order = state.keeper.launch_failed(post, error);
        self.publish(state, Vec::new());
        self.fill(order, state);
    }

    fn recruit(&self, openings: impl IntoIterator<Item = Opening>) -> Result<Vec<Worker>> {
        let mut state = self.state();
        if state.is_closing {
            return Err(shut_down());
        }
        let hire = |(id, opening)| match opening {
            Opening::New(site, role) => Ok(Hire { id, post: Post(id), site, role }),
            Opening::Vacant(post) => {
                let site = state.site_of.get(&post).filter(|_| state.keeper.has(post));
                Ok(Hire {
                    id,
                    post,
                    site: site.ok_or_else(abolished)?.clone(),
                    role: state.roles.get(&post).cloned(),
                })
            }
        };
        let hires =
            (state.next_id..).map(WorkerId).zip(openings).map(hire).collect::<Result<Vec<_>>>()?;
        // Another launch may have taken the room since it was checked. A replacement always has it.
        if hires.iter().any(|hire| hire.post == Post(hire.id)) {
            state.check_room(hires.len())?;
        }
        state.next_id += hires.len() as u64;
        state.starting += hires.len();
        state.launches += 1;
        drop(state);

        let mut children = Vec::new();
        let joined = self.bring_up(&hires, &mut children);
        if let Err(error) = &joined {
            children.iter().for_each(|child| child.peer.kill(error.clone()));
        }
        self.state().starting -= hires.len() - children.len();
        self.state().launches -= 1;
        self.changed.notify_all();
        joined.map(|()| children.iter().map(|child| Worker(child.peer.clone())).collect())
    }

    fn bring_up(&self, hires: &[Hire], children: &mut Vec<Arc<Child>>) -> Result<()> {
        let (patience, sites) =
            (self.patience(), hires.iter().map(|it| it.site.clone()).collect::<Vec<_>>());
        let venues = hires.iter().zip(reach_all(&sites, patience));
        let workers = venues
            .map(|(hire, venue)| Ok((self.settings_for(hire), venue?)))
            .collect::<Result<Vec<_>>>()?;
        let launched = launch(&self.node, &workers, self.plan.startup_timeout, patience)?;
        self.adopt(launched, hires, children)?;

        let peers: Vec<_> = (children.iter().zip(hires).zip(&workers))
            .map(|((child, hire), (settings, _))| Newcomer {
                peer: child.peer.clone(),
                threads: settings.rules.threads,
                role: hire.role.as_deref(),
            })
            .collect();
        let mut state = self.prepare(&peers, patience.deadline)?;
        if let Some(dead) = peers.iter().map(|it| &it.peer).find(|peer| !peer.is_alive()) {
            return Err(dead.refusal().during("it did not stay up").with_kind(ErrorKind::Launch));
        }
        for (child, Hire { id, post, site, role }) in children.iter().zip(hires) {
            // Replacements are recruited one at a time.
            if !state.keeper.joined(*post, *id, Instant::now()) {
                return Err(abolished());
            }
            state.roles.extend(role.clone().map(|role| (*post, role)));
            state.site_of.insert(*post, site.clone());
            let before = state.holders.get(post).map_or(0, |it| it.0);
            state.holders.insert(*post, (before + 1, *id));
            child.has_joined.store(true, Relaxed);
            self.hook(site, Hook::Registered(Worker(child.peer.clone())));
        }
        self.publish(&state, Vec::new());
        peers.into_iter().for_each(|it| state.announce(&Membership::Joined(Worker(it.peer))));
        Ok(())
    }

    fn settings_for(&self, &Hire { id, post, ref site, ref role }: &Hire) -> WorkerSettings {
        let cpus = &self.plan.cpus;
        let nth = (post.0.get() - WorkerId::LEADER.get() - 1) as usize;
        let mut settings = WorkerSettings {
            id,
            post,
            name: self.plan.command.short_name(id),
            cpu: nth.checked_rem(cpus.len()).map(|at| cpus[at]),
            init_jobs: self.plan.init_jobs.len(),
            ..self.plan.settings.clone()
        };
        if role.is_some() || site.is_shared() {
            (settings.cpu, settings.rules.threads) = (role.as_ref().and_then(|it| it.cpu), 1);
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
        hires: &[Hire],
        children: &mut Vec<Arc<Child>>,
    ) -> Result<()> {
        let mut state = self.state();
        for ((launched, hire), serial) in
            launched.into_iter().zip(hires).zip(self.node.next_serial()..)
        {
            let (id, me, site) = (launched.card.id, self.me.clone(), hire.site.clone());
            let on_happening = move |happening| match (me.upgrade(), happening) {
                (Some(me), Happening::Retirement) => me.retired(id),
                (Some(me), Happening::Interruption) => me.hook(&site, Hook::Interrupted(id)),
                (None, _) => {}
            };
            let child = Child::new(&self.node, launched, (hire.site.clone(), serial), on_happening);
            state.children.insert(id, child.clone());
            state.starting -= 1;
            children.push(child);
        }
        self.node.introduce(&children.iter().map(|child| child.peer.clone()).collect::<Vec<_>>());
        let mut outcome = if state.is_closing { Err(shut_down()) } else { Ok(()) };
        drop(state);
        for child in children {
            let id = child.peer.id;
            if let Err(cause) =
                self.output.add(id, &child.pipes).and_then(|()| self.monitor.watch(child))
            {
                self.ended(child);
                outcome = Err(cannot("watch a worker", cause).on_worker(id));
            }
        }
        outcome
    }

    /// Runs the init jobs and the replays on new workers. It returns holding the lock, so that no
    /// replay can be added before they join.
    pub(super) fn prepare(
        &self,
        workers: &[Newcomer<'_>],
        deadline: Option<Instant>,
    ) -> Result<MutexGuard<'_, State>> {
        let is_eager = self.plan.settings.topology == Topology::AllToAllEager;
        let linking = is_eager.then(|| link_to_elders::job().into_request()).transpose()?;
        let first_jobs = workers.iter().flat_map(|Newcomer { peer, threads, role }| {
            let on_each_thread = (0..*threads).flat_map(|_| &self.plan.init_jobs);
            let of_role = role.iter().flat_map(|role| role.init_jobs.iter());
            on_each_thread.chain(&linking).chain(of_role).map(move |request| (peer, request))
        });
        run_all(first_jobs, deadline)?;
        let peers = workers.iter().map(|it| &it.peer);
        let mut next_replay = 0;
        loop {
            let state = self.state();
            if state.is_closing {
                return Err(shut_down());
            }
            let replays: Vec<_> =
                state.replays.range(next_replay..).map(|it| it.1.clone()).collect();
            if replays.is_empty() {
                peers.for_each(|peer| peer.forget_answers());
                return Ok(state);
            }
            next_replay = state.next_replay;
            drop(state);
            run_all(
                peers.clone().flat_map(|peer| replays.iter().map(move |it| (peer, &**it))),
                deadline,
            )?;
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
        let replay = Arc::new(Request { task, payload: payload.share(), options: options.into() });

        let mut state = self.state();
        let serial = state.next_replay;
        state.next_replay += 1;
        state.replays.insert(serial, replay);
        let workers: Vec<_> =
            self.node.staff(&Selection::Shared).0.into_iter().map(Worker).collect();
        drop(state);
        let results: Vec<_> =
            job.send(&workers, flag::SETUP).into_iter().map(Pending::wait).collect();
        if results.iter().any(Result::is_err) {
            self.state().replays.remove(&serial);
        }
        results
    }
}

fn abolished() -> Error {
    Error::new(ErrorKind::Closed, "its pipeline has ended")
}

fn run_all<'a>(
    jobs: impl Iterator<Item = (&'a Arc<Peer>, &'a Request)>,
    deadline: Option<Instant>,
) -> Result<()> {
    let mut sent = Vec::new();
    for (peer, request) in jobs {
        let claim = Worker(peer.clone()).send(request, flag::SETUP).map_err(not_prepared)?;
        sent.push((peer.id, request.task, Pending::new(request.task, |_| Ok(()), claim)));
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
