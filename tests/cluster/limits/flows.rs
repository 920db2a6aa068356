//! What events, channels and pipelines hold.

use std::path::PathBuf;

use ringleader::{Event, Result};

use crate::common::*;

#[test]
fn a_job_keeps_65_536_unread_events() {
    #[task]
    fn emit(count: u32, context: &Context) -> Result<()> {
        (0..count).try_for_each(|n| context.emit(n))
    }
    capped(|| {
        let (_cluster, worker) = one_worker();
        // With its start, that is one too many.
        let (job, mut events) = emit::job(65_536).with_events::<u32>();
        worker.call(job).unwrap();
        assert_eq!(events.next().unwrap().unwrap(), Event::Missed(1));
        assert!(matches!(events.next(), Some(Ok(Event::Emitted { value: 0, .. }))));
        assert_eq!(events.count(), 65_535);
    });
}

#[test]
fn a_channel_can_have_room_for_2_to_the_24_items() {
    capped(|| {
        let (cluster, worker) = one_worker();
        for owner in [cluster.leader(), worker] {
            let refusal = ["at most 16777216", "16777217"];
            fails(owner.channel::<u8>((1 << 24) + 1), ErrorKind::TooLarge, &refusal);
            let (sender, receiver) = owner.channel(1 << 24).unwrap();
            sender.send(7u8).unwrap();
            assert_eq!(receiver.recv().unwrap(), 7);
        }
    });
}

#[task]
fn increment(number: u32) -> u32 {
    number + 1
}

#[test]
fn a_pipeline_of_1025_steps_is_refused() {
    capped(|| {
        let cluster = start(0);
        // A count that is allowed gets as far as the mistake in the last step.
        let start = |steps| {
            let most = (1..steps).fold(cluster.pipeline(), |it, _| it.then(increment::stage()));
            most.then(increment::stage().workers(0)).start()
        };
        fails(start(1025), ErrorKind::Invalid, &["at most 1024 steps"]);
        fails(start(1024), ErrorKind::Invalid, &["a stage needs a worker"]);
    });
}

#[test]
#[ignore = "it starts 1,024 processes"]
fn an_item_goes_through_1024_steps() {
    capped_at(512, || {
        let cluster = local(0).startup_timeout(NEVER).start().unwrap();
        let steps = (0..1024).fold(cluster.pipeline(), |it, _| it.then(increment::stage()));
        let pipeline = steps.start().unwrap();
        assert_eq!(pipeline.map([0, 1]).collect::<Result<Vec<_>>>().unwrap(), [1024, 1025]);
    });
}

#[task]
fn hold(gate: Option<PathBuf>) -> bool {
    gate.as_deref().map(pass).is_some()
}

fn fill(stage: ringleader::Stage<Option<PathBuf>, bool>, bound: usize) {
    let (cluster, gate) = (start(0), Gate::new());
    let pipeline = cluster.pipeline().then(stage).start().unwrap();
    pipeline.send(Some(gate.path())).unwrap();
    let held = gate.arrival();
    (1..bound).for_each(|_| pipeline.try_send(None).unwrap());
    assert_eq!(pipeline.try_send(None).unwrap_err().kind(), ErrorKind::Full);
    drop(held);
    pipeline.close();
    assert_eq!(pipeline.iter().map(Result::unwrap).count(), bound);
}

#[test]
fn a_stage_holds_8_items_and_can_be_set_to_65_536() {
    capped(|| {
        fill(hold::stage(), 8);
        let cluster = start(0);
        let start = |bound| cluster.pipeline().then(increment::stage().bound(bound)).start();
        fails(start(65_537), ErrorKind::Invalid, &["increment", "1 to 65536", "65537"]);
        assert_eq!(start(65_536).unwrap().map([1]).next().unwrap().unwrap(), 2);
    });
}

#[test]
fn a_stage_holds_65_536_items() {
    capped(|| fill(hold::stage().bound(65_536), 65_536));
}
