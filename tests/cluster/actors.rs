//! Values that live on a worker, and their methods.

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use futures::executor::block_on;
use futures::{FutureExt, Stream};
use ringleader::{Actor, Result, actor};

use crate::common::*;

pub struct Counter {
    count: u64,
    seen: Vec<u64>,
    /// It gets the count when the counter is dropped.
    log: Option<Rc<Path>>,
}

impl Drop for Counter {
    fn drop(&mut self) {
        self.log.as_ref().map(|log| append(log, self.count));
    }
}

#[actor]
impl Counter {
    pub fn new(count: u64) -> Self {
        Self { count, seen: Vec::new(), log: None }
    }

    pub fn logging(log: &Path) -> Counter {
        Self { count: 0, seen: Vec::new(), log: Some(log.into()) }
    }

    async fn parsing(text: &str, runs: &Path, most_runs: usize) -> anyhow::Result<Self> {
        tokio::task::yield_now().await;
        anyhow::ensure!(append(runs, 0) <= most_runs, "made too often");
        Ok(Self::new(text.parse()?))
    }

    fn sum_of(numbers: Buffer<u64>, more: Vec<u64>, kept: ringleader::Remote<u64>) -> Result<Self> {
        Ok(Self::new(numbers.iter().chain(&more).sum::<u64>() + kept.fetch()?))
    }

    pub fn add(&mut self, n: u64) -> u64 {
        self.seen.push(n);
        self.count += n;
        self.count
    }

    pub async fn add_slowly(&mut self, n: u64, time: Duration) -> u64 {
        let before = self.count;
        tokio::time::sleep(time).await;
        self.count = before;
        self.add(n)
    }

    fn add_at_gate(&mut self, gate: &Path) -> u64 {
        pass(gate);
        self.add(1)
    }

    pub fn take(&mut self, n: u64) -> Result<u64, String> {
        self.count = self.count.checked_sub(n).ok_or("too few")?;
        Ok(100 / self.count)
    }

    #[task(typed_error)]
    fn check(&self, n: u64) -> Result<(), u64> {
        if n == self.count { Ok(()) } else { Err(self.count) }
    }

    pub fn seen(&self) -> impl Iterator<Item = u64> {
        self.seen.iter().copied()
    }

    fn count_on(&self) -> impl Stream<Item = u64> + use<> {
        futures::stream::iter(self.count..)
    }

    fn crash(&self) -> u64 {
        crash()
    }

    fn crash_once(&mut self, log: &Path) -> u64 {
        if append(log, 0) == 1 { crash() } else { self.add(1) }
    }

    fn add_to(&self, other: CounterActor) -> Result<u64> {
        other.add(self.count).call()
    }

    async fn add_to_async(&self, other: CounterActor) -> Result<u64> {
        other.add(self.count).await
    }

    fn wait_for_own(&self, me: CounterActor, is_stream: bool) -> Result<u64> {
        if is_stream { me.seen().sum() } else { me.add(1).spawn().wait() }
    }

    async fn call_back(&self, me: CounterActor, other: CounterActor) -> Result<u64> {
        other.add_to(me).call()
    }

    fn add_to_at_gate(&self, other: CounterActor, gate: &Path) -> Result<u64> {
        pass(gate);
        self.add_to(other)
    }

    /// From its second life on, it is slow.
    fn at_gate(runs: &Path, gate: &Path) -> Self {
        if append(runs, 0) > 1 {
            pass(gate);
        }
        Self::new(0)
    }

    fn failing_once(runs: &Path) -> Result<Self, &'static str> {
        if append(runs, 0) == 2 { Err("not now") } else { Ok(Self::new(0)) }
    }
}

/// It signs off when it is dropped.
struct Guest(CounterActor);

impl Drop for Guest {
    fn drop(&mut self) {
        self.0.add(1).call().unwrap();
    }
}

#[actor]
impl Guest {
    fn new(host: CounterActor) -> Self {
        Self(host)
    }
}

fn seen(counter: &CounterActor) -> Vec<u64> {
    counter.seen().map(Result::unwrap).collect()
}

#[test]
fn methods_change_the_value_and_fail_without_ending_it() {
    for workers in [0, 1] {
        let cluster = staffed(workers).start().unwrap();
        let counter = cluster.pool().create(CounterActor::new(5)).unwrap();
        assert_eq!(counter.add(1).call().unwrap(), 6);
        assert_eq!(block_on(counter.add(1).timeout(NEVER)).unwrap(), 7);
        fails(counter.take(8).call(), ErrorKind::Failed, &["Counter::take", "too few"]);
        fails(counter.take(7).call(), ErrorKind::Panicked, &["divide by zero"]);
        counter.add(2).cast().unwrap();
        assert_eq!(counter.check(1).spawn().wait().unwrap(), Err(2));
        assert_eq!(seen(&counter), [1, 1, 2]);
        let mut endless = counter.count_on();
        assert_eq!(endless.next().unwrap().unwrap(), 2);
        assert_eq!(counter.add(1).call().unwrap(), 3);
        assert_eq!(endless.nth(999).unwrap().unwrap(), 1002);
    }
}

#[test]
fn a_constructor_can_be_async_and_fail() {
    let ((_cluster, worker), runs) = (one_worker(), Log::new());
    let new = |text| CounterActor::parsing(text, runs.path(), 9);
    fails(worker.create(new("x")), ErrorKind::Failed, &["Counter::parsing", "invalid digit"]);
    let counter = block_on(worker.create_async(new("4"))).unwrap();
    assert_eq!((counter.add(0).call().unwrap(), counter.worker()), (4, worker));
}

#[task]
fn add_all(counter: CounterActor, first: u64) -> Result<()> {
    let spawn = |n: u64| match n % 10 {
        0 => counter.add_slowly(n, Duration::from_micros(1)).spawn(),
        _ => counter.add(n).spawn(),
    };
    (first..first + 200)
        .map(spawn)
        .collect::<Vec<_>>()
        .into_iter()
        .try_for_each(|it| it.wait().map(drop))
}

#[test]
fn methods_run_one_at_a_time_in_each_callers_order() {
    for threads in [1, 3] {
        let (_cluster, [home, other]) = all_workers(builder(2).threads_per_worker(threads));
        let counter = home.create(CounterActor::new(0)).unwrap();
        let callers = [(&home, 1000), (&other, 2000)];
        let callers = callers.map(|(on, first)| on.spawn(add_all::job(counter.clone(), first)));
        add_all(counter.clone(), 0).unwrap();
        callers.into_iter().for_each(|it| it.wait().unwrap());
        let seen = seen(&counter);
        assert_eq!(counter.add(0).call().unwrap(), seen.iter().sum::<u64>());
        for first in [0, 1000, 2000] {
            let own = first..first + 200;
            assert!(seen.iter().copied().filter(|it| own.contains(it)).eq(own.clone()));
        }
    }
}

#[task]
fn hold(counter: CounterActor) {
    std::mem::forget(counter);
}

#[task]
fn make(log: &Path, context: &Context) -> Result<CounterActor> {
    context.pool()?.create(CounterActor::logging(log))
}

#[test]
fn the_value_is_dropped_with_its_last_handle_or_that_ones_holder() {
    let ((cluster, [home, holder]), log, gate) = (workers(), Log::new(), Gate::new());
    let counter = home.create(CounterActor::logging(log.path())).unwrap();
    holder.call(hold::job(counter.clone())).unwrap();
    counter.add(7).call().unwrap();
    drop(counter);

    // Its methods are still queued when the handle goes.
    let counter = home.create(CounterActor::logging(log.path())).unwrap();
    let first = counter.add_at_gate(gate.path()).spawn();
    let arrival = gate.arrival();
    counter.add_slowly(1, BRIEF).cast().unwrap();
    drop((counter.add(1).spawn(), counter));
    assert!(holder.spawn(crate::async_tasks::for_ever::job()).wait_timeout(BRIEF).is_none());
    drop(arrival);
    assert_eq!(first.wait().unwrap(), 1);
    until(|| log.lines() == [3]);

    kill(&holder);
    until(|| log.lines() == [3, 7]);
    let _counter = home.call(make::job(log.path())).unwrap();
    cluster.shutdown().unwrap();
    assert_eq!(log.lines(), [3, 7, 0]);
}

#[test]
fn the_pool_spreads_actors_and_recycling_ends_none() {
    let (cluster, log) = (builder(3).recycle_after(20).start().unwrap(), Log::new());
    let pool = cluster.pool();
    let counters = [(); 6].map(|()| pool.create(CounterActor::logging(log.path())).unwrap());
    let homes = counters.each_ref().map(|it| it.worker().pid());
    assert!(homes.iter().all(|home| homes.iter().filter(|&it| it == home).count() == 2));
    for count in 1..=50 {
        assert!(counters.iter().all(|it| it.add(1).call().unwrap() == count));
    }
    let pids: BTreeSet<_> = pool.map((0..30).map(|_| pid::job())).map(Result::unwrap).collect();
    assert!(homes.iter().all(|home| !pids.contains(home)));
    pool.call(add_all::job(counters[0].clone(), 0)).unwrap();
    drop(counters);
    until(|| homes.into_iter().all(has_ended));
    assert_eq!(log.lines().len(), 6);
}

#[task]
fn make_alone(context: &Context) -> Result<CounterActor> {
    context.this_worker()?.create(CounterActor::new(1).alone())
}

#[test]
fn one_that_is_alone_has_a_process_that_ends_with_it() {
    let ((cluster, worker), log) = (one_worker(), Log::new());
    let counter = cluster.pool().create(CounterActor::logging(log.path()).alone()).unwrap();
    let (home, other) = (counter.worker(), worker.call(make_alone::job()).unwrap());
    assert_eq!(cluster.pool().workers(), std::slice::from_ref(&worker));
    fails(other.crash().call(), ErrorKind::WorkerDied, &["SIGABRT"]);
    counter.add_slowly(4, BRIEF).cast().unwrap();
    drop((counter, other));
    until(|| has_ended(home.pid()));
    assert_eq!(log.lines(), [4]);
    let failing = CounterActor::parsing("x", log.path(), 9).alone();
    fails(block_on(worker.create_async(failing)), ErrorKind::Failed, &["invalid digit"]);
    until(|| cluster.status().workers.iter().all(|it| it.id.get() <= worker.id().get()));
}

#[task]
fn restarts_of(counter: CounterActor) -> Result<(u32, u64)> {
    Ok((counter.restarts(), counter.add(1).call()?))
}

#[test]
fn after_a_death_calls_fail_with_its_cause_or_find_the_next_life() {
    let (cluster, worker) = one_worker();
    let mortal = worker.create(CounterActor::new(0)).unwrap();
    fails(mortal.crash().call(), ErrorKind::WorkerDied, &["SIGABRT"]);
    fails(mortal.add(1).call(), ErrorKind::WorkerDied, &["SIGABRT"]);
    assert_eq!(mortal.restarts(), 0);

    let (pool, kept) = (cluster.pool(), cluster.leader().put(1).unwrap());
    let numbers = Buffer::from_slice(&[4, 5]).unwrap();
    let new = |more| CounterActor::sum_of(numbers.clone(), vec![0; more], kept.clone()).restart(2);
    let create: [&dyn Fn() -> Result<_>; 3] =
        [&|| pool.create(new(0)), &|| pool.create(new(1000).alone()), &|| {
            pool.create(CounterActor::new(0)).unwrap().worker().create(new(0))
        }];
    for create in create {
        let (counter, log) = (create().unwrap(), Log::new());
        let stale = cluster.leader().put(counter.clone()).unwrap();
        assert_eq!((counter.add(5).call().unwrap(), counter.restarts()), (15, 0));
        fails(counter.crash().call(), ErrorKind::WorkerDied, &["SIGABRT"]);
        assert_eq!((block_on(counter.add(1)).unwrap(), counter.restarts()), (11, 1));
        assert_eq!(pool.call(restarts_of::job(stale.fetch().unwrap())).unwrap(), (1, 12));
        assert_eq!(counter.crash_once(log.path()).retries(1).call().unwrap(), 11);
        assert_eq!(counter.restarts(), 2);
        kill(&counter.worker());
        fails(counter.add(1).call(), ErrorKind::WorkerDied, &["SIGKILL"]);
    }
}

#[test]
fn a_restart_that_fails_says_why_and_its_life_ends_with_the_handles() {
    let (cluster, runs) = (start(1), Log::new());
    let counter =
        cluster.pool().create(CounterActor::parsing("1", runs.path(), 1).restart(1)).unwrap();
    kill(&counter.worker());
    fails(counter.add(1).call(), ErrorKind::Failed, &["cannot restart", "made too often"]);
    fails(counter.add(1).call(), ErrorKind::WorkerDied, &["SIGKILL"]);

    let log = Log::new();
    let counter = cluster.pool().create(CounterActor::logging(log.path()).restart(1)).unwrap();
    kill(&counter.worker());
    assert_eq!(seen(&counter), [0; 0]);
    fails(counter.add(1).retries(1).cast(), ErrorKind::Invalid, &["called or awaited"]);
    drop(counter);
    until(|| log.lines() == [0]);
}

#[test]
fn neither_a_dropped_future_nor_an_async_methods_timeout_kills() {
    let ((_cluster, worker), gate) = (with_worker(builder(1).cancel_grace(BRIEF)), Gate::new());
    let counter = worker.create(CounterActor::new(0)).unwrap();
    let mut future = counter.add_at_gate(gate.path());
    assert!((&mut future).now_or_never().is_none());
    let arrival = gate.arrival();
    drop(future);
    let mut next = counter.add(1).spawn();
    assert!(next.wait_timeout(10 * BRIEF).is_none());
    drop(arrival);
    assert_eq!(next.wait().unwrap(), 2);

    let slow = counter.add_slowly(10, NEVER).timeout(Duration::from_secs(1)).spawn();
    let behind = counter.add(100).timeout(Duration::from_millis(300)).spawn();
    fails(behind.wait(), ErrorKind::TimedOut, &[]);
    assert_eq!(counter.add(1).call().unwrap(), 3);
    fails(slow.wait(), ErrorKind::TimedOut, &[]);
}

#[test]
fn actors_call_each_other_and_one_that_calls_itself_is_told() {
    let (_cluster, worker) = one_worker();
    let [first, second] = [1, 10].map(|n| worker.create(CounterActor::new(n)).unwrap());
    assert_eq!(first.add_to(second.clone()).call().unwrap(), 11);
    assert_eq!(first.add_to_async(second.clone()).call().unwrap(), 12);
    let busy = second.add_slowly(0, BRIEF).spawn();
    assert_eq!(first.add_to(second.clone()).call().unwrap(), 13);
    assert_eq!(busy.wait().unwrap(), 12);
    fails(first.add_to(first.clone()).call(), ErrorKind::Failed, &["deadlock"]);
    fails(first.add_to_async(first.clone()).call(), ErrorKind::Failed, &["deadlock"]);
    for is_stream in [false, true] {
        fails(
            first.wait_for_own(first.clone(), is_stream).call(),
            ErrorKind::Failed,
            &["deadlock"],
        );
    }
    fails(first.call_back(first.clone(), second).call(), ErrorKind::Failed, &["deadlock"]);
}

struct Outlet(ringleader::Sender<u8>);

#[actor]
impl Outlet {
    fn new(sender: ringleader::Sender<u8>) -> Self {
        Self(sender)
    }

    /// Each of the jobs waits for an item, and then makes a call.
    fn feed(&self, items: ringleader::Receiver<u8>, on: Worker) -> Result<u64> {
        let job = |_| on.spawn(take_and_add::job(items.clone()));
        let mut jobs: Vec<_> = (0..200).map(job).collect();
        assert!(jobs[0].wait_timeout(10 * BRIEF).is_none());
        (0..200).try_for_each(|_| self.0.send(1))?;
        jobs.into_iter().map(|it| it.wait()).sum()
    }
}

#[task]
fn take_and_add(items: ringleader::Receiver<u8>, context: &Context) -> Result<u64> {
    context.this_worker()?.call(add::job(items.recv()?.into(), 0))
}

#[test]
fn the_jobs_of_a_method_do_not_pile_up_and_a_task_that_waits_lets_an_actor_be_dropped() {
    let (cluster, [home, other]) = workers();
    let (sender, receiver) = cluster.leader().channel(256).unwrap();
    let outlet = home.create(OutletActor::new(sender)).unwrap();
    assert_eq!(outlet.feed(receiver.clone(), other).call().unwrap(), 200);
    let reader = started(|it| home.spawn(it), take_and_add::job(receiver));
    drop(outlet);
    assert_eq!(reader.wait().unwrap_err().origin().kind(), ErrorKind::Closed);
}

#[test]
fn a_destructor_calls_a_neighbour() {
    let (_cluster, worker) = one_worker();
    let host = worker.create(CounterActor::new(0)).unwrap();
    drop(worker.create(GuestActor::new(host.clone())).unwrap());
    until(|| host.add(0).call().unwrap() == 1);
}

#[task]
fn add_from_below(counter: CounterActor, depth: u8, sent: &Path, context: &Context) -> Result<u64> {
    let Some(depth) = depth.checked_sub(1) else {
        let pending = counter.add(1).spawn();
        append(sent, 0);
        return pending.wait();
    };
    context.this_worker()?.call(add_from_below::job(counter, depth, sent))
}

#[test]
fn a_deep_call_that_waits_for_an_actor_lets_that_ones_shallower_call_start() {
    let ((_cluster, [near, far]), gate, sent) = (workers(), Gate::new(), Log::new());
    let [inner, outer] = [&near, &far].map(|it| it.create(CounterActor::new(5)).unwrap());
    let first = outer.add_to_at_gate(inner, gate.path()).spawn();
    let arrival = gate.arrival();
    let second = near.spawn(add_from_below::job(outer, 3, sent.path()));
    until(|| sent.lines().len() == 1);
    drop(arrival);
    assert_eq!((first.wait().unwrap(), second.wait().unwrap()), (10, 6));
}

#[test]
fn a_restart_outlasts_a_caller_that_gives_up_and_one_that_has_failed() {
    let (cluster, runs, gate) = (start(1), Log::new(), Gate::new());
    let new = CounterActor::at_gate(runs.path(), gate.path()).restart(1);
    let counter = cluster.pool().create(new).unwrap();
    kill(&counter.worker());
    fails(counter.add(1).timeout(BRIEF).call(), ErrorKind::TimedOut, &[]);
    let end = std::time::Instant::now() + BRIEF;
    fails(block_on(counter.add(1).deadline(end)), ErrorKind::TimedOut, &[]);
    std::thread::scope(|scope| {
        scope.spawn(|| drop(gate.arrival()));
        assert_eq!((counter.add(1).call().unwrap(), runs.lines().len()), (1, 2));
    });

    let runs = Log::new();
    let counter =
        cluster.pool().create(CounterActor::failing_once(runs.path()).restart(2)).unwrap();
    kill(&counter.worker());
    fails(counter.add(1).call(), ErrorKind::Failed, &["not now"]);
    for count in 1..=20 {
        assert_eq!(counter.add_slowly(1, Duration::from_millis(1)).call().unwrap(), count);
    }
}

#[test]
fn on_a_recycled_worker_methods_still_wait_for_room() {
    let cluster = builder(1).recycle_after(5).start().unwrap();
    let counter = cluster.pool().create(CounterActor::new(0)).unwrap();
    until(|| {
        counter.add(0).call().is_ok()
            && cluster.pool().call(pid::job()).unwrap() != counter.worker().pid()
    });
    counter.add_slowly(0, Duration::from_secs(1)).cast().unwrap();
    (0..5000).for_each(|_| counter.add(1).cast().unwrap());
    assert_eq!(counter.add(0).call().unwrap(), 5000);
}

#[test]
fn ten_thousand_come_and_go() {
    let (cluster, log) = (start(2), Log::new());
    let pool = cluster.pool();
    let count = if pool.workers().iter().all(Worker::is_local) { 10_000 } else { 1000 };
    let counters: Vec<_> = (0..count).map(|n| pool.create(CounterActor::new(n)).unwrap()).collect();
    assert!(counters.iter().map(|it| it.add(0).call().unwrap()).eq(0..count));
    let last = pool.create(CounterActor::logging(log.path())).unwrap();
    drop((counters, last));
    until(|| log.lines() == [0]);
}
