//! What is written on the token of a reference, or of one side of a channel or a topic.

use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::heap::Home;

use super::member::{ClusterId, MemberInfo};
use crate::base::{Error, Result};

/// Names something that one process keeps and others send messages to. It is random.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ObjectId(pub u64);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// A reference to the result of a job that the maker has submitted.
    Result,
    /// A reference that anyone may set.
    Slot,
    Sender,
    Receiver,
    Topic,
    Subscriber,
}

impl Role {
    pub fn is_reference(self) -> bool {
        matches!(self, Self::Result | Self::Slot)
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Label {
    pub cluster: ClusterId,
    pub object: ObjectId,
    pub role: Role,
    /// A channel's or a topic's.
    pub capacity: usize,
    pub owner: MemberInfo,
    pub maker: MemberInfo,
}

impl Label {
    pub fn to_words(self) -> [u64; 16] {
        let home = Home { host: self.owner.host, member: self.owner.id.get() as u32 };
        let ([high, low], mut words) = (self.cluster, [0; 16]);
        let head = [home.word(), high, low, self.object.0, self.role as u64, self.capacity as u64];
        words[..6].copy_from_slice(&head);
        words[6..11].copy_from_slice(&self.owner.to_words());
        words[11..].copy_from_slice(&self.maker.to_words());
        words
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let malformed = || Error::invalid("a handle is malformed");
        let [_home, words @ ..]: [u64; 16] =
            bytemuck::try_pod_read_unaligned(bytes).map_err(|_| malformed())?;
        let roles =
            [Role::Result, Role::Slot, Role::Sender, Role::Receiver, Role::Topic, Role::Subscriber];
        Ok(Self {
            cluster: [words[0], words[1]],
            object: ObjectId(words[2]),
            role: *roles.get(words[3] as usize).ok_or_else(malformed)?,
            capacity: words[4] as usize,
            owner: MemberInfo::from_words(&words[5..10])?,
            maker: MemberInfo::from_words(&words[10..])?,
        })
    }

    /// Those of a payload's tokens.
    pub fn all_in(payload: &Payload) -> impl Iterator<Item = Self> {
        payload.attachments().iter().filter_map(Self::of)
    }

    fn of(attachment: &Attachment) -> Option<Self> {
        let Attachment::Token(token) = attachment else { return None };
        Self::parse(token.label()).ok()
    }

    /// That of the token which is a payload's last attachment.
    pub fn at_end_of(payload: &Payload) -> Option<Self> {
        Self::of(payload.attachments().last()?)
    }
}
