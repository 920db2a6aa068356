//! The private parsers that the targets in `fuzz/` reach.

use ringleader_shm::frame::Payload;
use rkyv::with::Identity;

use crate::base::{Error, Result};
use crate::codec::parameters::Parameter;
use crate::codec::{self, Checked, Opened};
use crate::executor::metrics::Metrics;
use crate::hosts::launchers::{MachineFile, MachineFormat};
use crate::observe::status::{ClusterStatus, page};
use crate::pipeline::stage;
use crate::protocol::membership::MembershipEvent;
use crate::protocol::{Label, TraceEvent, failure, saved_job};
use crate::worker::forwarding;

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

pub fn encode_failure(error: &Error) -> Payload {
    failure::encode(error)
}

/// Reads it as each of the bodies that ringleader itself sends.
pub fn own_bodies(payload: &mut Payload) {
    let error = failure::decode(payload);
    let _ = (format!("{error} {error:#} {error:?}"), failure::encode_short(&error));
    let _ = MembershipEvent::decode_all(payload);
    let _ = codec::decode_owned::<Metrics, Identity>(payload);
    let _ = codec::decode_owned::<forwarding::Entry, Identity>(payload);
    let _ = codec::decode_owned::<stage::Assignment, Identity>(payload);
    let _ = (TraceEvent::parse(payload.body()), Label::all_in(payload).count());
}
