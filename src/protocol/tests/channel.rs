//! A channel's owner, senders with credit, and a receiver that often changes its mind. Each link
//! keeps its order, and the links are read in any order.

use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;
use ringleader_shm::frame::{Attachment, Payload};
use ringleader_shm::link::Cursor;

use crate::base::WorkerId;
use crate::protocol::channel::{Channel, Item};
use crate::protocol::message::{Client, Message, Outbox, Outgoing};
use crate::protocol::{ObjectId, code, kind, opcode};

const SENDERS: usize = 2;
/// The receiver's place among the processes.
const RECEIVER: usize = SENDERS;

#[derive(Clone)]
struct Process {
    at: usize,
    is_owner: bool,
}

impl Client for Process {
    fn id(&self) -> WorkerId {
        WorkerId(self.at as u64)
    }

    fn is_owner(&self) -> bool {
        self.is_owner
    }

    fn is_alive(&self) -> bool {
        true
    }

    fn can_receive(&self) -> bool {
        true
    }

    fn has_unread_frames(&self) -> bool {
        false
    }

    fn is_being_read(&self) -> bool {
        false
    }

    fn open_cursor(&self) -> Option<Cursor> {
        None
    }
}

#[derive(Default)]
struct Link {
    to_owner: VecDeque<(u16, u64, Payload)>,
    from_owner: VecDeque<Outgoing<Process>>,
    /// Whether a request is unanswered, and whether that has been retracted.
    request: Option<bool>,
    credit: u64,
    /// How many of its items the sender knows to be accepted.
    sent: u8,
}

struct World {
    channel: Channel<Process>,
    owner_receives: bool,
    links: [Link; SENDERS + 1],
    received: Vec<[u8; 2]>,
}

impl World {
    /// The process does what it does next: it sends, takes, or retracts its take.
    fn act(&mut self, at: usize, retracts: bool) {
        let (link, account, mut item) = (&mut self.links[at], at as u64 + 1, Payload::default());
        item.set_body(&[at as u8, link.sent]);
        match link.request {
            Some(false) if at == RECEIVER && retracts => {
                link.to_owner.push_back((opcode::RETRACT, 0, Payload::default()));
                link.request = Some(true);
            }
            Some(_) => {}
            None if link.credit > 0 => {
                link.to_owner.push_back((opcode::ITEM, account, item));
                (link.credit, link.sent) = (link.credit - 1, link.sent + 1);
            }
            None => {
                item.push(Attachment::Tag([account, 0, 0]));
                link.to_owner.push_back((
                    if at == RECEIVER { opcode::TAKE } else { opcode::OFFER },
                    0,
                    item,
                ));
                link.request = Some(false);
            }
        }
    }

    fn owner_reads(&mut self, at: usize) {
        let Some((opcode, number, mut payload)) = self.links[at].to_owner.pop_front() else {
            return;
        };
        let (from, mut outbox) =
            (Process { at, is_owner: at == RECEIVER && self.owner_receives }, Outbox::default());
        match opcode {
            opcode::ITEM => self.channel.append(
                ObjectId(number),
                &mut [Item::take_from(&mut payload)].into(),
                &mut outbox,
            ),
            _ => self.channel.handle(
                &from,
                Message { object: ObjectId(0), opcode, number },
                &mut payload,
                &mut outbox,
            ),
        }
        outbox.0.into_iter().for_each(|frame| self.links[frame.to.at].from_owner.push_back(frame));
    }

    fn process_reads(&mut self, at: usize) {
        let link = &mut self.links[at];
        let Some(Outgoing { header, payload, .. }) = link.from_owner.pop_front() else { return };
        match (header.kind, header.flags) {
            (kind::MESSAGE, opcode::GRANT) => link.credit += header.call,
            (kind::MESSAGE, _) => {
                link.credit = 0;
                link.to_owner.push_back((opcode::YIELD, header.task, Payload::default()));
            }
            (_, code) if link.request.take().expect("it answers a request") => {
                link.to_owner.push_back((opcode::PUT_BACK, code.into(), payload));
            }
            (_, code::DONE) if at == RECEIVER => {
                self.received.push(payload.body().try_into().unwrap())
            }
            (_, code) => link.sent += u8::from(code == code::DONE),
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn items_arrive_once_and_in_order_within_the_capacity(
        capacity in 0..10_usize,
        owner_receives: bool,
        steps in vec((0..3, 0..=RECEIVER, any::<bool>()), 0..250),
    ) {
        let channel = Channel::new(ObjectId(0), capacity);
        let mut world = World { channel, owner_receives, links: Default::default(), received: Vec::new() };
        let sent = |world: &World| world.links.iter().map(|it| usize::from(it.sent)).sum::<usize>();
        for (action, at, retracts) in steps {
            match action {
                0 => world.act(at, retracts),
                1 => world.owner_reads(at),
                _ => world.process_reads(at),
            }
            // One more is on its way to the receiver, or has been put back.
            prop_assert!(sent(&world) <= world.received.len() + capacity + 1);
        }
        for _ in 0..200 {
            world.act(RECEIVER, false);
            for at in 0..=RECEIVER {
                world.owner_reads(at);
                world.process_reads(at);
            }
        }
        for at in 0..SENDERS {
            let items = world.received.iter().filter(|it| usize::from(it[0]) == at).map(|it| it[1]);
            prop_assert_eq!(Vec::from_iter(items), Vec::from_iter(0..world.links[at].sent));
        }
    }
}
