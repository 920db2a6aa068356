//! The private parsers that the targets in `fuzz/` reach.

use std::num::NonZeroU32;

use ringleader_shm::frame::Payload;
use ringleader_shm::liveness::Key;
use rkyv::with::Identity;

use crate::base::{Error, Result};
use crate::codec::parameters::Parameter;
use crate::codec::{self, Checked, Opened};
use crate::executor::metrics::Metrics;
use crate::hosts::launchers::{MachineFile, MachineFormat};
use crate::observe::status::{ClusterStatus, page};
pub use crate::pipeline::fuzzing::Leader;
use crate::pipeline::stage::assignment::Assignment;
use crate::protocol::compatibility::Compatibility;
use crate::protocol::handshake::Handshake;
use crate::protocol::membership::{Members, MembershipEvent, SlotState};
use crate::protocol::{Label, MemberInfo, Selection, TraceEvent, failure, saved_job};
use crate::worker::forwarding::{Callsite, Datum, Entry};

pub mod kind {
    pub const JOURNAL: u8 = crate::protocol::kind::JOURNAL;
    pub const STAGE: u8 = crate::protocol::kind::STAGE;
}

pub fn machine_file(bytes: &[u8], format: Option<MachineFormat>) -> Result<MachineFile> {
    MachineFile::from_bytes(bytes, "machines", format)
}

pub fn status_page(bytes: &[u8]) -> Option<ClusterStatus> {
    page::decode(bytes)
}

/// How many jobs the file has.
pub fn saved_job(bytes: &[u8]) -> Result<usize> {
    saved_job::parse(bytes).map(|it| it.0.len() + 1)
}

/// The file that `job` would be saved in.
pub fn save_job<T>(job: crate::Job<'_, T>) -> Result<Vec<u8>> {
    let (job, error) = (job.encode()?, Error::invalid("a seed"));
    Ok(saved_job::Contents::new(&error, &[&job, &job]).map_err(Error::invalid)?.0.concat())
}

/// Reads it as a task's arguments.
pub fn decode<P: Parameter>(payload: &mut Payload) -> Result<P::Value<'_>> {
    codec::decode::<P>(payload)
}

/// Reads it in place, as a `View` does.
pub fn view<A: Checked>(payload: Payload, look: impl FnOnce(&A)) -> Result<()> {
    Opened::new(payload).map(|opened| look(opened.get()))
}

fn leader() -> MemberInfo {
    MemberInfo::of_leader(1, Key(NonZeroU32::MIN))
}

/// Reads it as each of the bodies that ringleader itself sends.
pub fn own_bodies(payload: &mut Payload) {
    let error = failure::decode(payload);
    let _ = (format!("{error} {error:#} {error:?}"), failure::encode_short(&error));
    if let Ok(events) = MembershipEvent::decode_all(payload) {
        let mut members = Members::new(leader());
        events.into_iter().for_each(|event| members.apply(event));
        let _ = (members.select(&Selection::All), members.snapshot());
    }
    let _ = codec::decode_owned::<Metrics, Identity>(payload);
    let _ = codec::decode_owned::<Entry, Identity>(payload);
    let _ = codec::decode_owned::<Assignment, Identity>(payload);
    let _ = Handshake::parse(payload.body()).map(|it| Compatibility::of(&it));
    let _ = (TraceEvent::parse(payload.body()), Label::all_in(payload).count());
}

/// Valid ones, with something in each of their fields. An assignment is a [`Leader`]'s to give.
pub fn own_examples() -> Result<Vec<Vec<u8>>> {
    let text = || String::from("longer than sixteen bytes");
    let (member, cause) = (leader(), Error::invalid(text()));
    let error = (cause.clone().with_causes(vec![text()]).with_backtrace(Some(text())))
        .with_exit(Some(<_>::default()), text())
        .with_saved_job(Some(text().as_ref()))
        .with_origin(Some(cause.clone()))
        .on_worker(member.id);
    let slot = |state| MembershipEvent::Slot(member.slot, Some((state, true)));
    let events = [
        MembershipEvent::Arrived(member),
        slot(SlotState::Filled(member.id)),
        slot(SlotState::Vacant),
        MembershipEvent::Slot(member.slot, None),
        MembershipEvent::LeaderWorks,
        MembershipEvent::Closing,
        slot(SlotState::Failed(cause)),
        MembershipEvent::Ended(member.id, error.clone()),
    ];
    let metrics = Metrics {
        running: Some((text(), <_>::default())),
        unanswered: vec![(1, 1)],
        channels: vec![(1, 1, Some(1))],
        ..Metrics::default()
    };
    let [name, target, level] = [text(), text(), text()];
    let (file, module) = (Some(text()), Some(text()));
    let site = Callsite { name, target, level, file, line: Some(1), module, fields: vec![text()] };
    let numbers = [Datum::Signed(1), Datum::Unsigned(1), Datum::Float(1.0), Datum::Bool(true)];
    let data = numbers.into_iter().chain([Datum::Text(text()), Datum::Written(text())]).collect();
    let others = [
        failure::encode(&error),
        codec::to_payload(metrics)?,
        codec::to_payload(Entry { site, data })?,
    ];
    let payloads = MembershipEvent::encode_all(&events).into_iter().chain(others);
    Ok(payloads
        .map(|it| it.body().into())
        .chain([Compatibility::Tasks.handshake().to_bytes()])
        .collect())
}
