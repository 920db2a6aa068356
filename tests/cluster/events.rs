//! What running jobs report.

use std::path::Path;
use std::time::Duration;

use ringleader::{Event, Events};

use crate::common::*;

#[task]
fn count_aloud(up_to: u32, context: &Context) -> ringleader::Result<u32> {
    (0..up_to).try_for_each(|n| context.emit(n)).map(|()| up_to)
}

fn describe(event: ringleader::Result<Event<u32>>) -> String {
    match event.unwrap() {
        Event::Started { job, worker, .. } => format!("{job} on {worker}"),
        Event::Emitted { job, value, .. } => format!("{job}: {value}"),
        Event::Missed(count) => format!("{count} missed"),
        other => panic!("{other:?}"),
    }
}

#[test]
fn events_arrive_while_the_job_runs_and_may_hold_buffers() {
    #[task]
    fn preview(gate: &Path, context: &Context) -> ringleader::Result<u32> {
        let context = context.clone();
        std::thread::spawn(move || context.emit(new_buffer(MIB, 8)?)).join().unwrap()?;
        Ok(pass(gate))
    }
    let ((_cluster, worker), gate) = (one_worker(), Gate::new());
    let (job, mut events) = preview::job(gate.path()).with_events::<Buffer<u8>>();
    let pending = worker.spawn(job);
    assert!(
        matches!(events.next(), Some(Ok(Event::Started { worker: id, .. })) if id == worker.id())
    );
    let Some(Ok(Event::Emitted { value, .. })) = events.next() else { panic!("no preview") };
    assert!(is_all(value, 8) && events.next_timeout(BRIEF).is_none() && !pending.is_ready());
    drop(gate.arrival());
    assert!(events.next().is_none());
    pending.wait().unwrap();
}

#[test]
fn all_events_are_there_in_order_before_the_result() {
    let cluster = start(1);
    let (job, mut events) = count_aloud::job(10_000).with_events();
    cluster.pool().call(job).unwrap();
    let ready = std::iter::from_fn(|| events.next_timeout(Duration::ZERO)).map(describe);
    assert!(ready.eq(["0 on 2".into()].into_iter().chain((0..10_000).map(|n| format!("0: {n}")))));
}

#[test]
fn jobs_share_a_channel_and_each_attempt_is_announced() {
    let (cluster, (sender, events)) = (start(1), Events::channel());
    let jobs = [count_aloud::job(2), count_aloud::job(1)].into_iter().zip(7..);
    assert_eq!(
        cluster
            .pool()
            .map(jobs.map(|(job, n)| job.report_to(&sender, n)))
            .filter(Result::is_ok)
            .count(),
        2
    );
    cluster.pool().call(crash::job().retries(1).report_to(&sender, 9)).unwrap_err();
    drop(sender);
    let expected = ["7 on 2", "7: 0", "7: 1", "8 on 2", "8: 0", "9 on 2", "9 on 3"];
    assert_eq!(events.map(describe).collect::<Vec<_>>(), expected);
}

#[test]
fn a_caller_that_is_not_watching_stalls_nobody_and_loses_only_events() {
    let ((_cluster, worker), gate) = (one_worker(), Gate::new());
    let (sender, events) = Events::with_capacity(2);
    let unread = worker.spawn(count_aloud::job(20_000).report_to(&sender, 0));
    let unwanted = worker.spawn(count_aloud::job(20_000).with_events::<u32>().0);
    let unasked = worker.spawn(count_aloud::job(20_000));
    worker.cast(gate.job()).unwrap();
    drop((gate.arrival(), sender));
    assert_eq!([unread, unwanted, unasked].map(|it| it.wait().unwrap()), [20_000; 3]);
    assert_eq!(events.map(describe).collect::<Vec<_>>(), ["19999 missed", "0: 19998", "0: 19999"]);
}

#[test]
fn an_event_of_another_type_is_an_error_in_its_place() {
    let (_cluster, worker) = one_worker();
    let (job, mut events) = count_aloud::job(1).with_events::<i32>();
    worker.call(job).unwrap();
    fails(events.nth(1).unwrap(), ErrorKind::Invalid, &["i32", "another type"]);
}
