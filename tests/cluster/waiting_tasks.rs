//! Tasks that wait: how they are cancelled, and which other jobs their threads run meanwhile.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use ringleader::{Pending, Receiver, Remote, Result, Select, Sender};

use crate::common::*;

#[task]
fn receive(from: Receiver<u64>) -> Result<u64> {
    from.recv()
}

#[task]
fn send_all(to: Sender<u64>, count: u64) -> Result<()> {
    (0..count).try_for_each(|n| Ok(to.send(n)?))
}

#[test]
fn no_item_goes_to_a_receiver_that_has_been_stopped() {
    let (cluster, [worker, other]) = workers();
    for owner in [&cluster.leader(), &worker, &other] {
        let (sender, receiver) = owner.channel(1).unwrap();
        for n in 0..30 {
            let waiting = started(|job| worker.spawn(job), receive::job(receiver.clone()));
            waiting.cancel();
            fails(waiting.wait(), ErrorKind::Cancelled, &[]);
            sender.send(n).unwrap();
            assert_eq!(receiver.recv().unwrap(), n);
        }
    }
}

const WAYS_TO_WAIT: u8 = 11;

/// Writes a line if the wait has ended with `Cancelled`. `busy` never starts a job.
#[task]
fn wait_for_ever(way: u8, busy: Worker, log: &Path, context: &Context) -> Result<()> {
    let own = context.this_worker()?;
    let (sender, receiver) = own.channel::<u64>(0)?;
    let empty = busy.empty_remote::<u64>()?;
    context.emit(())?;
    let error = match way {
        0 => receiver.recv().err(),
        1 => receiver.recv_timeout(NEVER).err(),
        2 => receiver.iter().last().and_then(Result::err),
        3 => sender.send(1).err().map(Error::from),
        4 => Select::new().with(&receiver).with(&empty).wait().err(),
        5 => empty.fetch().err(),
        6 => busy.call(add::job(1, 2)).err(),
        7 => busy.keep(add::job(1, 2))?.wait().err(),
        8 => ringleader::Pool::from(busy)
            .map((0..).map(|n| add::job(n, n)))
            .last()
            .and_then(Result::err),
        9 => busy.spawn(add::job(1, 2).with_events::<()>().0).wait().err(),
        _ => (0..).find_map(|n| busy.cast(add::job(n, n)).err()),
    };
    if error.is_some_and(|it| it.kind() == ErrorKind::Cancelled) {
        append(log, way.into());
    }
    Ok(())
}

#[test]
fn every_wait_in_a_task_ends_with_its_cancellation() {
    let ((_cluster, [worker, busy]), gate, log) =
        (all_workers(builder(2).queue_limit(8)), Gate::new(), Log::new());
    let _busy = busy.spawn(gate.job());
    let _held = gate.arrival();
    for way in 0..WAYS_TO_WAIT {
        let (job, events) = wait_for_ever::job(way, busy.clone(), log.path()).with_events::<()>();
        let waiting = worker.spawn(job);
        assert_eq!(events.take(2).count(), 2);
        assert_eq!(worker.interrupt(), 1);
        fails(waiting.wait(), ErrorKind::Cancelled, &[]);
    }
    assert!(log.lines().into_iter().eq(0..WAYS_TO_WAIT.into()), "{:?}", log.lines());
    assert!(worker.is_alive());
}

#[test]
fn an_owner_that_reads_the_item_first_does_not_give_it_to_a_cancelled_receiver() {
    use futures::FutureExt;

    #[task]
    fn receive(context: &Context, items: ringleader::Receiver<u8>) -> Result<u8> {
        let mut item = std::pin::pin!(items.recv_async());
        assert!((&mut item).now_or_never().is_none() && items.is_empty()?);
        context.emit(())?;
        until_cancelled(context);
        Ok(0)
    }
    let (_cluster, [worker, owner]) = all_workers(local(2));
    let (sender, receiver) = owner.channel(1).unwrap();
    let (job, events) = receive::job(receiver.clone()).with_events::<()>();
    let waiting = worker.spawn(job);
    assert_eq!(events.take(2).count(), 2);
    pause(owner.pid());
    worker.interrupt();
    fails(waiting.wait(), ErrorKind::Cancelled, &[]);
    // It could not give an item back.
    pause(worker.pid());
    let mut sent = std::pin::pin!(sender.send_async(7));
    assert!((&mut sent).now_or_never().is_none());
    signal(owner.pid(), Signal::SIGCONT);
    futures::executor::block_on(sent).unwrap();
    assert_eq!(receiver.recv().unwrap(), 7);
    signal(worker.pid(), Signal::SIGCONT);
}

#[task]
fn call_a_hang(context: &Context) -> Result<bool> {
    let outcome = context.pool()?.call(hang::job().timeout(BRIEF));
    Ok(outcome.is_err_and(|error| error.kind() == ErrorKind::TimedOut))
}

#[test]
fn a_childs_timeout_does_not_kill_its_parent() {
    let cluster = builder(4).cancel_grace(BRIEF).start().unwrap();
    for _ in 0..6 {
        assert!(cluster.pool().call(call_a_hang::job()).unwrap());
    }
}

static SHARED: Mutex<()> = Mutex::new(());

#[task]
fn wait_with_lock(other: Worker, gate: &Path, log: &Path) -> Result<usize> {
    let _held = SHARED.lock().unwrap();
    other.call(pass::job(gate))?;
    Ok(append(log, 1))
}

#[task]
fn take_lock(log: &Path) -> usize {
    let _held = SHARED.lock().unwrap();
    append(log, 2)
}

#[task]
fn call_take_lock(on: Worker, log: &Path, context: &Context) -> Result<usize> {
    let pending = on.spawn(take_lock::job(log));
    context.emit(())?;
    pending.wait()
}

#[test]
fn a_waiting_task_lets_in_no_job_that_its_wait_does_not_depend_on() {
    let ((_cluster, [a, b, c]), gate, log) = (workers(), Gate::new(), Log::new());
    let first = a.spawn(wait_with_lock::job(b, gate.path(), log.path()));
    let held = gate.arrival();
    let (job, events) = call_take_lock::job(a, log.path()).with_events::<()>();
    let second = c.spawn(job);
    assert_eq!(events.take(2).count(), 2);
    // The time in which it would have started is what is tested.
    std::thread::sleep(5 * BRIEF);
    drop(held);
    assert_eq!([first, second].map(|it| it.wait().unwrap()), [1, 2]);
}

#[task]
fn sleep_for(time: Duration) {
    std::thread::sleep(time);
}

#[task]
fn call_sleep(on: Worker, time: Duration, gate: &Path) -> Result<()> {
    pass(gate);
    on.call(sleep_for::job(time))
}

#[task]
fn call_add(on: Worker, context: &Context) -> Result<u64> {
    let pending = on.spawn(add::job(1, 2));
    context.emit(())?;
    pending.wait()
}

#[test]
fn a_task_is_not_charged_for_a_job_that_it_must_let_in() {
    const TIMEOUT: Duration = Duration::from_millis(1500);
    let ((_cluster, [a, b]), gate) = (all_workers(builder(2).cancel_grace(BRIEF)), Gate::new());
    let long = b.spawn(call_sleep::job(a.clone(), 2 * TIMEOUT, gate.path()));
    let held = gate.arrival();
    let (job, events) = call_add::job(b).timeout(TIMEOUT).with_events::<()>();
    let short = a.spawn(job);
    assert_eq!(events.take(2).count(), 2);
    drop(held);
    assert_eq!(short.wait().unwrap(), 3);
    long.wait().unwrap();
}

/// Waits for `on`, directly or through a job of its own worker, and then takes a while to clean up.
#[task]
fn call_add_and_tidy(on: Worker, is_kept: bool, context: &Context) -> Result<u64> {
    let sum = match is_kept {
        true => context.this_worker()?.keep(call_add::job(on))?.fetch(),
        false => call_add(on, context),
    };
    std::thread::sleep(5 * BRIEF);
    sum
}

#[test]
fn a_task_is_not_charged_for_a_job_that_its_kept_job_lets_in() {
    const TIMEOUT: Duration = Duration::from_millis(1500);
    let ((_cluster, [a, b]), gate) = (all_workers(builder(2).cancel_grace(BRIEF)), Gate::new());
    let long = b.spawn(call_sleep::job(a.clone(), 2 * TIMEOUT, gate.path()));
    let held = gate.arrival();
    let short = started(|job| a.spawn(job), call_add_and_tidy::job(b, true).timeout(TIMEOUT));
    drop(held);
    assert_eq!(short.wait().unwrap(), 3);
    long.wait().unwrap();
}

#[test]
fn a_task_that_is_cancelled_beneath_another_job_keeps_its_grace_however_deep_that_is() {
    #[task]
    fn call_pass(depth: u8, on: Worker, gates: Vec<PathBuf>, context: &Context) -> Result<()> {
        if depth > 1 {
            return context.this_worker()?.call(call_pass::job(depth - 1, on, gates));
        }
        pass(&gates[0]);
        on.call(pass::job(&gates[1])).map(drop)
    }
    let (_cluster, [a, b]) = all_workers(builder(2).cancel_grace(Duration::from_millis(1500)));
    // This links them, for which both must be running.
    assert_eq!(a.call(call_add::job(b.clone())).unwrap(), 3);
    for depth in [1, 2, 5] {
        let (first, second) = (Gate::new(), Gate::new());
        let other = b.spawn(call_pass::job(depth, a.clone(), vec![first.path(), second.path()]));
        let held = first.arrival();
        let beneath = started(|job| a.spawn(job), call_add_and_tidy::job(b.clone(), false));
        // Either worker could let a job in, so each is stopped while the other acts.
        let is_asleep = |pid| all_asleep(pid, None);
        until(|| is_asleep(a.pid()));
        pause(a.pid());
        drop(held);
        until(|| is_asleep(b.pid()));
        pause(b.pid());
        signal(a.pid(), Signal::SIGCONT);
        let held = second.arrival();
        signal(b.pid(), Signal::SIGCONT);
        beneath.cancel();
        fails(beneath.wait(), ErrorKind::Cancelled, &[]);
        drop(held);
        other.wait().unwrap();
        assert_eq!(a.call(add::job(1, 2)).unwrap(), 3);
    }
}

/// Calls along `path`. The last job runs until it is told to stop, or for ever if it `is_deaf`.
#[task]
fn descend(
    mut path: Vec<Worker>,
    is_deaf: bool,
    gate: Option<PathBuf>,
    context: &Context,
) -> Result<()> {
    if !path.is_empty() {
        return path.remove(0).call(descend::job(path, is_deaf, gate));
    }
    gate.inspect(|it| _ = pass(it));
    until(|| !is_deaf && context.is_cancelled());
    Ok(())
}

/// Ways for calls to lead from the first of three workers back to it.
const ROUND_TRIPS: [&[usize]; 5] = [&[0], &[0, 0], &[1, 0], &[1, 2, 0], &[1, 1, 0, 2, 0]];

#[test]
fn a_tasks_timeout_and_cancellation_reach_a_descendant_above_it() {
    let ((_cluster, all), gate) = (all_workers::<3>(builder(3).cancel_grace(NEVER)), Gate::new());
    for trip in ROUND_TRIPS {
        let path = || trip.iter().map(|&at| all[at].clone()).collect();
        let cancelled = all[0].spawn(descend::job(path(), false, Some(gate.path())));
        drop(gate.arrival());
        cancelled.cancel();
        fails(cancelled.wait(), ErrorKind::Cancelled, &[]);
        let timed = all[0].spawn(descend::job(path(), false, None).timeout(5 * BRIEF));
        fails(timed.wait(), ErrorKind::TimedOut, &[]);
        assert_eq!(all[0].call(add::job(1, 2)).unwrap(), 3);
    }
}

#[test]
fn a_descendant_that_hangs_above_a_cancelled_task_is_killed() {
    for trip in ROUND_TRIPS {
        let (_cluster, all) = all_workers::<3>(builder(3).cancel_grace(BRIEF));
        let (path, gate) = (trip.iter().map(|&at| all[at].clone()).collect(), Gate::new());
        let pending = all[0].spawn(descend::job(path, true, Some(gate.path())));
        drop(gate.arrival());
        pending.cancel();
        fails(pending.wait(), ErrorKind::Cancelled, &[]);
        until(|| !all[0].is_alive());
    }
}

#[test]
fn a_task_is_not_charged_for_a_job_that_another_has_left_on_its_worker() {
    const TIMEOUT: Duration = Duration::from_secs(1);
    #[task]
    fn send_late(to: Sender<u64>) -> Result<()> {
        std::thread::sleep(2 * TIMEOUT);
        Ok(to.send(7)?)
    }
    #[task]
    fn leave_behind(to: Sender<u64>, gate: &Path, context: &Context) -> Result<()> {
        pass(gate);
        context.this_worker()?.cast(add::job(1, 2))?;
        context.this_worker()?.cast(send_late::job(to))
    }
    let ((cluster, [worker]), gate) = (all_workers(builder(1).cancel_grace(BRIEF)), Gate::new());
    let (sender, receiver) = cluster.leader().channel(1).unwrap();
    let (_first, held) = (worker.spawn(leave_behind::job(sender, gate.path())), gate.arrival());
    let second = worker.spawn(receive::job(receiver).timeout(TIMEOUT));
    drop(held);
    assert_eq!(second.wait().unwrap(), 7);
}

#[task]
fn call_from_threads(context: &Context) -> Result<Vec<u32>> {
    let pool = context.pool()?;
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|_| scope.spawn(|| pool.call(pid::job()))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn a_task_can_call_its_own_pool_from_other_threads() {
    let (_cluster, [worker, ..]) = workers::<4>();
    for _ in 0..20 {
        assert!(!worker.call(call_from_threads::job()).unwrap().contains(&worker.pid()));
    }
}

#[task]
fn pass_on(next: Worker, gate: &Path) -> Result<u32> {
    pass(gate);
    next.spawn(pid::job()).wait()
}

#[test]
fn calls_that_wait_for_each_other_in_a_ring_finish() {
    let ((_cluster, ring), gates) = (workers::<4>(), [(); 4].map(|()| Gate::new()));
    let next = |at: usize| &ring[(at + 1) % 4];
    let calls =
        [0, 1, 2, 3].map(|at| ring[at].spawn(pass_on::job(next(at).clone(), gates[at].path())));
    drop(gates.each_ref().map(Gate::arrival));
    assert_eq!(calls.map(|it| it.wait().unwrap()), [0, 1, 2, 3].map(|at| next(at).pid()));
}

#[task]
fn fetch_own_result(holder: Remote<Remote<u64>>) -> Result<u64> {
    holder.fetch()?.fetch()
}

#[test]
fn a_wait_that_can_never_end_is_an_error() {
    let (cluster, worker) = one_worker();
    let (sender, receiver) = cluster.leader().channel(0).unwrap();
    let (consumer, producer) =
        (worker.spawn(receive::job(receiver)), worker.spawn(send_all::job(sender, 1)));
    if worker.is_local() {
        fails(consumer.wait(), ErrorKind::Failed, &["deadlock", "receive", "send_all"]);
        assert_eq!(producer.wait().unwrap_err().origin().kind(), ErrorKind::Closed);
    } else {
        // The handles on other hosts cannot be counted, so there it is only suspected.
        consumer.cancel();
    }
    let holder = worker.empty_remote().unwrap();
    let result = worker.keep(fetch_own_result::job(holder.clone())).unwrap();
    holder.set(result.clone()).unwrap();
    fails(result.fetch(), ErrorKind::Failed, &["deadlock", "own job"]);
}

#[test]
fn a_wait_that_may_never_end_gets_a_warning_that_names_both_tasks() {
    let (lines, printed) = std::sync::mpsc::channel();
    let (cluster, worker) =
        with_worker(builder(1).on_output(move |line| drop(lines.send(line.text().into_owned()))));
    let (sender, receiver) = cluster.leader().channel(0).unwrap();
    let consumer: Pending<_> = worker.spawn(receive::job(receiver));
    let _producer = worker.spawn(send_all::job(sender.clone(), 1));
    assert_mentions(printed.recv().unwrap(), &["possible deadlock", "receive", "send_all"]);
    sender.send(7).unwrap();
    assert_eq!(consumer.wait().unwrap(), 7);
}

#[task]
fn fetch_after(gate: &Path, holder: Remote<Remote<u64>>) -> Result<u64> {
    let wanted = holder.fetch()?;
    pass(gate);
    wanted.fetch()
}

#[test]
fn tasks_that_wait_for_references_queued_behind_each_other_finish() {
    let ((cluster, both), gates) = (workers::<2>(), [Gate::new(), Gate::new()]);
    let holders = [(); 2].map(|()| cluster.leader().empty_remote().unwrap());
    let waiting =
        [0, 1].map(|at| both[at].spawn(fetch_after::job(gates[at].path(), holders[at].clone())));
    for at in 0..2 {
        holders[at].set(both[1 - at].keep(add::job(at as u64, 5)).unwrap()).unwrap();
    }
    drop(gates.each_ref().map(Gate::arrival));
    assert_eq!(waiting.map(|it| it.wait().unwrap()), [5, 6]);
}
