//! Figures, events and the timeline.

use std::sync::Mutex;
use std::time::Duration;

use ringleader::Result;
use ringleader::status::{ClusterStatus, WorkerState, named_clusters};
use serde_json::Value;

use crate::common::*;

#[task]
fn nap(millis: u64) -> u64 {
    std::thread::sleep(Duration::from_millis(millis));
    millis
}

#[task]
fn same(number: u64) -> u64 {
    number
}

#[task]
fn hand_on(other: Worker) -> Result<()> {
    other.cast(add::job(1, 2))
}

fn published(name: &str) -> Option<ClusterStatus> {
    let is_ours =
        |it: &ClusterStatus| it.name.as_deref() == Some(name) && it.pid == std::process::id();
    named_clusters().unwrap().into_iter().find(is_ours)
}

#[test]
fn the_status_says_what_each_worker_does_and_has_done() {
    let ((cluster, [busy, idle]), gate) = (workers(), Gate::new());
    assert!(
        cluster.status().workers.iter().all(|it| it.state == WorkerState::Idle && it.calls == 0)
    );
    let _kept = idle.keep(new_buffer::job(MIB, 1)).unwrap();
    (0..3).for_each(|_| drop(idle.call(nap::job(20))));
    let _pending = [busy.spawn(gate.job()), busy.spawn(pid::job()), busy.spawn(pid::job())];
    let _held = gate.arrival();
    idle.call(hand_on::job(busy.clone())).unwrap();

    let [first, second] = cluster.status().workers.try_into().unwrap();
    assert_eq!(
        (first.id, first.pid, &first.host),
        (busy.id(), Some(busy.pid()), &cluster.host_of(&busy).unwrap())
    );
    assert_eq!((first.state, first.queued, first.calls), (WorkerState::Running, 3, 0));
    let (task, time) = first.task.unwrap();
    assert!(
        task.ends_with("::pass") && cluster.status().workers[0].task.as_ref().unwrap().1 > time
    );
    assert_eq!(
        (second.state, second.task, second.queued, second.calls),
        (WorkerState::Idle, None, 0, 5)
    );
    assert!(
        second.latency.p99 >= Duration::from_millis(20) && second.latency.p50 <= second.latency.p99
    );
    assert!(
        second.memory > 0 && second.shared >= MIB as u64 && second.rate > 0.0 && second.cpu > 0.0
    );
}

#[test]
fn the_status_shows_a_stopped_worker_and_counts_restarts() {
    let (cluster, worker) = one_worker();
    pause(worker.pid());
    assert_eq!([(); 2].map(|()| cluster.status().workers[0].state), [WorkerState::Silent; 2]);
    signal(worker.pid(), Signal::SIGCONT);
    until(|| cluster.status().workers[0].state == WorkerState::Idle);
    (0..2).for_each(|_| drop(cluster.pool().call(crash::job())));
    let pid = cluster.pool().call(pid::job()).unwrap();
    let [only] = cluster.status().workers.try_into().unwrap();
    assert_eq!((only.pid, only.restarts), (Some(pid), 2));
}

#[test]
fn the_status_names_a_pipelines_slowest_stage() {
    let cluster = builder(0).name("pipeline").start().unwrap();
    let pipeline = cluster
        .pipeline()
        .then(same::stage())
        .then(nap::stage())
        .then(same::stage())
        .start()
        .unwrap();
    for _ in 0..5 {
        pipeline.send(50).unwrap();
        pipeline.recv().unwrap().unwrap();
    }
    let status = cluster.status();
    let [it] = status.pipelines.try_into().unwrap();
    assert_eq!((it.finished, it.slowest, it.stages.len()), (5, Some(1), 3));
    assert!(it.stages[1].task.ends_with("::nap") && it.stages[1].workers == [status.workers[1].id]);
    assert!(
        status
            .workers
            .iter()
            .all(|it| (it.state, it.queued, it.calls) == (WorkerState::Idle, 0, 5))
    );
    drop(pipeline);
    assert!(cluster.status().pipelines.is_empty());
}

#[test]
fn a_named_cluster_is_published_for_as_long_as_it_runs() {
    let name = "published \x1b[31m é";
    let (cluster, worker) = with_worker(builder(1).name(name));
    assert_eq!(published(name).unwrap().workers[0].pid, Some(worker.pid()));
    worker.call(add::job(1, 2)).unwrap();
    until(|| published(name).unwrap().workers[0].calls == 1);
    cluster.shutdown().unwrap();
    assert!(published(name).is_none());
    fails(local(0).name("n".repeat(257)).start(), ErrorKind::Invalid, &["256 bytes"]);
}

#[test]
fn a_tasks_events_reach_the_leaders_subscriber_in_the_callers_span() {
    #[task]
    fn speak(number: u64, next: Option<Worker>, then_crash: bool) -> Result<()> {
        tracing::trace!("too fine");
        tracing::warn!(target: "speaker", number, ratio = 0.5, text = "a b", shape = ?(1, 2), "hello {number}");
        next.iter().try_for_each(|next| next.call(speak::job(number + 1, None, false)))?;
        std::thread::spawn(move || tracing::info!(target: "helper", number)).join().unwrap();
        then_crash.then(crash);
        Ok(())
    }
    alone(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        let subscriber =
            tracing_subscriber::fmt().without_time().with_max_level(tracing::Level::INFO);
        subscriber.with_writer(Mutex::new(file.reopen().unwrap())).init();
        let (cluster, [a, b]) = workers();
        tracing::info_span!("request", id = 7)
            .in_scope(|| a.call(speak::job(1, Some(b.clone()), false)))
            .unwrap();
        let pool = cluster.pool_of([&a]).unwrap();
        tracing::info_span!("batch")
            .in_scope(|| pool.map([speak::job(5, None, false)]).for_each(drop));
        b.call(speak::job(9, None, true)).unwrap_err();
        cluster.flush_output();
        let text = std::fs::read_to_string(&file).unwrap();
        assert_mentions(
            &text,
            &[
                "WARN request{id=7}: speaker: hello 1 number=1 ratio=0.5 text=\"a b\" shape=(1, 2) worker=2\n",
                "WARN request{id=7}: speaker: hello 2 number=2 ratio=0.5 text=\"a b\" shape=(1, 2) worker=3\n",
                "WARN batch: speaker: hello 5",
                "WARN speaker: hello 9",
                "INFO helper: number=1 worker=2\n",
            ],
        );
        assert!(!text.contains("too fine"));
    });
}

#[test]
fn the_timeline_has_queueing_running_arrows_and_deaths() {
    #[task]
    fn call_nap(other: Worker) -> Result<u64> {
        other.call(nap::job(30))
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("timeline.json");
    let (cluster, [a, b]) = all_workers(builder(2).trace_to(&path).replace_dead_workers(false));
    let (nested, queued) = (a.spawn(call_nap::job(b.clone())), a.spawn(add::job(1, 2)));
    nested.wait().and(queued.wait()).unwrap();
    b.call(crash::job()).unwrap_err();
    drop((cluster, local(0).trace_to(&path).start().unwrap()));
    assert!(folder.path().join("timeline.json.2").exists());

    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let is_of = |text: &Value, task: &str| {
        text.as_str().is_some_and(|it| it.ends_with(&format!("::{task}")))
    };
    let slice = |category: &str, task| {
        events.iter().find(|it| it["cat"] == category && is_of(&it["name"], task)).unwrap()
    };
    let number = |event: &Value, field: &str| event[field].as_f64().unwrap();
    for (task, from, to, category) in [
        ("call_nap", 1, 2, "running"),
        ("nap", 2, 3, "running"),
        ("add", 1, 2, "running"),
        ("crash", 1, 3, "unfinished"),
    ] {
        let (call, run) = (slice("call", task), slice(category, task));
        assert_eq!([&call["pid"], &run["pid"]], [from, to]);
        let at = |phase, slice: &Value| {
            events
                .iter()
                .find(|it| {
                    it["ph"] == phase
                        && ["pid", "tid", "ts"].iter().all(|key| it[key] == slice[key])
                })
                .unwrap()
        };
        assert_eq!(at("s", call)["id"], at("f", run)["id"]);
    }
    assert!(number(slice("running", "nap"), "dur") >= 30_000.0);
    let waits: Vec<_> = events
        .iter()
        .filter(|it| it["cat"] == "queued" && is_of(&it["args"]["task"], "add"))
        .collect();
    assert!(
        waits.len() == 2 && waits[0]["pid"] == 2 && number(waits[0], "ts") < number(waits[1], "ts")
    );
    let death = events.iter().find(|it| it["name"] == "died").unwrap();
    assert!(death["pid"] == 3 && death["args"]["why"].as_str().unwrap().contains("SIGABRT"));
    fails(
        local(0).trace_to("/no/such/folder/file").start(),
        ErrorKind::Invalid,
        &["timeline", "/no/such"],
    );
}

#[test]
fn any_name_of_a_task_is_a_string_in_the_timeline() {
    #[task(name = "a \"b\" \\ \t \u{1} é 🦀")]
    fn oddly_named() {}
    let file = tempfile::NamedTempFile::new().unwrap();
    builder(1).trace_to(file.path()).start().unwrap().pool().call(oddly_named::job()).unwrap();
    let events: Vec<Value> = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    assert!(events.iter().any(|it| it["name"] == "a \"b\" \\ \t \u{1} é 🦀"));
}
