//! Valid messages of every kind, from their tags on, for a fuzzer to start from.

use std::fs::File;
use std::time::Duration;

use serde::Serialize;

use super::key;
use crate::exit_socket::End;
use crate::host_info::Runtime;
use crate::message::*;
use crate::{Error, HostInfo, handshake};

fn tagged(tag: u8, value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![tag];
    encode(value, &mut bytes);
    bytes
}

/// A handshake, from either side, in which only the proof is wrong.
pub fn stranger(is_plain: bool) -> Vec<u8> {
    [&handshake::preamble(is_plain)[..], &[0; 21], &[9; 48]].concat()
}

/// What a client says before its session.
pub fn questions() -> Vec<Vec<u8>> {
    let runtime = Runtime::of(&File::open(std::env::current_exe().unwrap()).unwrap()).ok();
    let digest = blake3::hash(b"abc").into();
    let spawn_spec = SpawnSpec {
        arguments: vec!["a".into()],
        environment: vec![("LD_X".into(), None), ("B".into(), Some("c".into()))],
        folder: Some("/".into()),
        is_shared: false,
    };
    let heartbeat_timeout = Duration::from_secs(1);
    let order = Order { host: 1, secret: key(), heartbeat_timeout, may_spin: false, spawn_spec };
    vec![
        tagged(tag::OPENING, &Opening::Describe),
        tagged(tag::OPENING, &Opening::Offer { digest, len: 3, runtime }),
        [&[tag::CHUNK][..], b"abc"].concat(),
        tagged(tag::OPENING, &Opening::Offer { digest, len: 3, runtime: None }),
        tagged(tag::OPENING, &Opening::Begin(order)),
    ]
}

/// What it is answered.
pub fn answers() -> Vec<Vec<u8>> {
    let host_info =
        HostInfo { name: "host".into(), accepts_programs: true, ..HostInfo::of_this_host() };
    [
        Opening::Description(host_info),
        Opening::Send,
        Opening::Ready("/a".into()),
        Opening::Welcome([1; 16]),
    ]
    .map(|it| tagged(tag::OPENING, &it))
    .into()
}

/// Short exchanges within a session.
pub fn traffic() -> Vec<Vec<Vec<u8>>> {
    let control = |control| tagged(tag::CONTROL, &control);
    let tunnel = |event| control(Control::Tunnel(1, event));
    let host = |event| control(Control::Host(2, event));
    let worker = |event| control(Control::Worker(3, event));
    // A job on tunnel 1, with a body of two bytes.
    let frame = |rest: &[u8]| {
        [&[tag::FRAME][..], &1_u64.to_le_bytes(), &[1; 18], &[0, 0, 0, 2, 0, 7, 7], rest].concat()
    };
    let chunk = |id: u64| {
        [&[tag::CHUNK][..], &[id, 4, 0, 1].map(u64::to_le_bytes).concat(), b"abcd"].concat()
    };
    let token = |home: u8| {
        use TokenEvent::*;
        let label = [1, 0, 0, 0, home, 0, 0, 0];
        let event = [Arrived(2), Counted(0), Wanted, Died(5), Unwanted, Released];
        let event = event.map(|it| control(Control::Token(label.into(), it)));
        [&[frame(&[&[0, 0, 1, 3, 8][..], &label].concat())][..], &event].concat()
    };
    // Of 32 KiB, which is large enough to go back in chunks.
    let large = |id: u8, is_exclusive: bool| {
        let head = [id.into(), 32 << 10, 0, 1].map(u64::to_le_bytes).concat();
        vec![
            frame(&[0, 0, 1, 1, is_exclusive.into(), id, 0x80, 0x80, 2]),
            [&[tag::CHUNK][..], &head, &[0; 32 << 10]].concat(),
        ]
    };
    let via = |host: u8, message: Vec<u8>| [&[tag::VIA, host, 0, 0, 0][..], &message].concat();
    let open = |id| {
        control(Control::Tunnel(id, TunnelEvent::Open { from: 1, to: 1, key: 1, body: vec![1] }))
    };
    let there = |address: &str| {
        let address = address.parse().unwrap();
        host(HostEvent::There(Some(Contact {
            address,
            session: [1; 16],
            key: key(),
            is_plain: true,
        })))
    };
    let jobs = || vec![(1, Some(5), true), (2, None, false)];
    vec![
        vec![
            frame(&[]),
            tunnel(TunnelEvent::Credit([0, 1])),
            control(Control::Beat(Duration::MAX)),
        ],
        // A small body, then an exclusive block, a tag and a gap; and lost contents.
        vec![frame(&[0, 1, 0, 0, 1, 9, 3, 0, 1, 1, 9, 4, 1, 2, 3, 5]), frame(&[1, 2, 0, b'x'])],
        // Large blocks with their chunks after and before them, and a part of the kept one.
        vec![frame(&[0, 0, 1, 1, 0, 1, 4]), chunk(1), frame(&[0, 0, 1, 2, 1, 1, 2])],
        vec![chunk(2), frame(&[0, 0, 1, 1, 1, 2, 4])],
        // One that is both shared and given away.
        vec![frame(&[0, 0, 2, 1, 0, 1, 4, 1, 1, 1, 4]), chunk(1)],
        // The way back names a block that it has sent, until that is refused or let go of.
        [
            large(1, false),
            vec![
                frame(&[0, 0, 1, 2, 1, 1, 0x80, 0x80, 1]),
                control(Control::Block(BlockEvent::Unkept(1))),
            ],
            large(2, false),
            vec![control(Control::Block(BlockEvent::Forget(2))), frame(&[0, 0, 1, 5])],
        ]
        .concat(),
        // More than the heap has room for, and more than a socket holds.
        (1..8).flat_map(|id| large(id, id == 7)).collect(),
        (1..12).flat_map(|id| large(id, true)).collect(),
        [BlockEvent::Forget(1), BlockEvent::Unkept(1), BlockEvent::Receipt(4)]
            .map(|it| control(Control::Block(it)))
            .into(),
        token(0),
        token(1),
        vec![
            tunnel(TunnelEvent::Drain),
            tunnel(TunnelEvent::StatusRequest { call: 1 }),
            tunnel(TunnelEvent::StatusReply { is_kill_ordered: true, jobs: jobs() }),
            tunnel(TunnelEvent::End { fate: 0, jobs: jobs() }),
        ],
        vec![open(9)],
        vec![via(3, tunnel(TunnelEvent::Drain)), control(Control::Flush(1))],
        // A receipt waits for a host that turns out to be reached through the hub.
        vec![via(3, chunk(1)), control(Control::Host(3, HostEvent::There(None))), via(3, open(9))],
        vec![there("127.0.0.1:1")],
        vec![there("[::1]:1")],
        [HostEvent::There(None), HostEvent::Lost, HostEvent::Settled].map(host).into(),
        [HostEvent::Where, HostEvent::Unreachable("x".into()), HostEvent::Forgotten]
            .map(host)
            .into(),
        [WorkerEvent::Kill, WorkerEvent::Printed(0, 1)].map(worker).into(),
        vec![
            worker(WorkerEvent::Answered(b"inbox=9\n".into(), Some(vec![1]))),
            worker(WorkerEvent::Output(1, b"text".into())),
            control(Control::Flush(1)),
            worker(WorkerEvent::Ended(End::Failed(Error::malformed()))),
        ],
        [End::Exited(Some(9)), End::Lost("x".into()), End::Left]
            .map(WorkerEvent::Ended)
            .map(worker)
            .into(),
    ]
}
