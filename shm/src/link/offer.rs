//! The far end of a link, on its way to the process that it is meant for.

use std::os::fd::OwnedFd;

use super::kind;
use crate::frame::{Attachment, Frame, Header, Payload};
use crate::liveness::{Key, Lease, LivenessTable};
use crate::{Error, Result};

/// What the far end is made from.
pub struct LinkOffer {
    /// The rings, the socket and the offerer's bells.
    pub files: [OwnedFd; 3],
    /// The key under which the offerer holds what it receives.
    pub offerer_inbox: Key,
    /// The same for the far end.
    pub lease: Lease,
}

/// Which two members of a cluster an offer is between.
#[derive(Debug, Clone, Copy)]
pub struct Addressing {
    /// The offerer's id.
    pub from: u32,
    /// The other's id.
    pub to: u32,
    /// Its host.
    pub host: u32,
    /// Its key there.
    pub key: Key,
}

fn malformed() -> Error {
    Error::malformed("a frame about a link is malformed")
}

/// Removes a payload's last attachment, which must be a descriptor.
pub fn pop_file(payload: &mut Payload) -> Result<OwnedFd> {
    payload.check()?;
    match payload.pop() {
        Some(Attachment::File(file)) => Ok(file),
        _ => Err(malformed()),
    }
}

impl Addressing {
    /// The ids `from` and `to`. They are in the header, and so are known even if the rest is lost.
    pub fn ends(header: &Header) -> (u32, u32) {
        (header.task as u32, (header.task >> 32) as u32)
    }

    /// That of an offer's frame.
    pub fn of(frame: &Frame) -> Result<Self> {
        frame.payload.check()?;
        let Some(&Attachment::Tag([host, key, _])) = frame.payload.attachments().first() else {
            return Err(malformed());
        };
        let (from, to) = Self::ends(&frame.header);
        Ok(Self { from, to, host: host as u32, key: Key::from_word(key).ok_or_else(malformed)? })
    }
}

impl LinkOffer {
    /// A frame with `body`. The lease must be [handed over](Lease::hand_over) once that is sent.
    pub fn into_frame(self, addressing: Addressing, body: &[u8]) -> (Frame, Lease) {
        let Addressing { from, to, host, key } = addressing;
        let mut frame = Frame::default();
        frame.header.kind = kind::LINK_OFFER;
        frame.header.call = self.lease.key().word() << 32 | self.offerer_inbox.word();
        frame.header.task = u64::from(to) << 32 | u64::from(from);
        frame.payload.set_body(body);
        frame.payload.push(Attachment::Tag([host.into(), key.word(), 0]));
        self.files.into_iter().for_each(|file| frame.payload.push(Attachment::File(file)));
        (frame, self.lease)
    }

    /// Takes over the lease of an offer's frame, so that it is freed unless that is passed on.
    pub fn lease_in(header: &Header, liveness: &LivenessTable) -> Result<Lease> {
        Ok(liveness.adopt(Key::from_word(header.call >> 32).ok_or_else(malformed)?))
    }

    /// Takes it out of its frame.
    pub fn from_frame(frame: &mut Frame, lease: Lease) -> Result<Self> {
        let offerer_inbox = Key::from_word(frame.header.call).ok_or_else(malformed)?;
        let [bells, socket, rings] = [(); 3].map(|()| pop_file(&mut frame.payload));
        Ok(Self { files: [rings?, socket?, bells?], offerer_inbox, lease })
    }
}
