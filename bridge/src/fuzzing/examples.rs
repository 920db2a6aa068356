//! Valid messages of every kind, from their tags on, for a fuzzer to start from.

use std::time::Duration;

use serde::Serialize;

use super::key;
use crate::facts::Runtime;
use crate::lifeline::End;
use crate::message::*;
use crate::{Error, Facts};

fn tagged(tag: u8, value: &impl Serialize) -> Vec<u8> {
    let mut bytes = vec![tag];
    encode(value, &mut bytes);
    bytes
}

/// What a client says before its session.
pub fn questions() -> Vec<Vec<u8>> {
    let (digest, runtime) = (blake3::hash(b"abc").into(), Some(Runtime::default()));
    let recipe = Recipe { environment: vec![("LD_X".into(), None)], ..Recipe::default() };
    let heartbeat_timeout = Duration::from_secs(1);
    let order = Order { host: 1, secret: key(), heartbeat_timeout, may_spin: false, recipe };
    vec![
        tagged(tag::OPENING, &Opening::Describe),
        tagged(tag::OPENING, &Opening::Offer { digest, len: 3, runtime }),
        [&[tag::CHUNK][..], b"abc"].concat(),
        tagged(tag::OPENING, &Opening::Begin(order)),
    ]
}

/// What it is answered.
pub fn answers() -> Vec<Vec<u8>> {
    let facts = Facts { name: "host".into(), accepts_programs: true, ..Facts::of_this_host() };
    [
        Opening::Description(facts),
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
    let line = |news| control(Control::Line(1, news));
    let host = |news| control(Control::Host(2, news));
    let worker = |news| control(Control::Worker(3, news));
    // A job on line 1, with a body of two bytes.
    let frame = |rest: &[u8]| {
        [&[tag::FRAME][..], &1_u64.to_le_bytes(), &[1; 18], &[0, 0, 0, 2, 0, 7, 7], rest].concat()
    };
    let chunk = |id: u64| {
        [&[tag::CHUNK][..], &[id, 4, 0, 1].map(u64::to_le_bytes).concat(), b"abcd"].concat()
    };
    let token = |home: u8| {
        use TokenNews::*;
        let label = [1, 0, 0, 0, home, 0, 0, 0];
        let news = [Arrived(2), Counted(0), Wanted, Died(5), Unwanted, Released];
        let news = news.map(|it| control(Control::Token(label.into(), it)));
        [&[frame(&[&[0, 0, 1, 3, 8][..], &label].concat())][..], &news].concat()
    };
    let notes = || vec![(1, Some(5)), (2, None)];
    vec![
        vec![frame(&[]), line(LineNews::Credit([0, 1])), control(Control::Beat(Duration::MAX))],
        // A small body, then an exclusive block, a tag and a gap; and lost contents.
        vec![frame(&[0, 1, 0, 0, 1, 9, 3, 0, 1, 1, 9, 4, 1, 2, 3, 5]), frame(&[1, 2, 0, b'x'])],
        // Large blocks with their chunks after and before them, and a part of the kept one.
        vec![frame(&[0, 0, 1, 1, 0, 1, 4]), chunk(1), frame(&[0, 0, 1, 2, 1, 1, 2])],
        vec![chunk(2), frame(&[0, 0, 1, 1, 1, 2, 4])],
        // One of 32 KiB, which is large enough to go back in chunks.
        vec![
            frame(&[0, 0, 1, 1, 0, 1, 0x80, 0x80, 2]),
            [
                &[tag::CHUNK][..],
                &[1, 32 << 10, 0, 1].map(u64::to_le_bytes).concat(),
                &[0; 32 << 10],
            ]
            .concat(),
        ],
        [BlockNews::Forget(1), BlockNews::Unkept(1), BlockNews::Receipt(4)]
            .map(|it| control(Control::Block(it)))
            .into(),
        token(0),
        token(1),
        vec![
            line(LineNews::Drain),
            line(LineNews::Inspect { call: 1 }),
            line(LineNews::Findings { call: 1, is_condemned: true, notes: notes() }),
            line(LineNews::End { fate: 0, notes: notes() }),
        ],
        vec![control(Control::Line(9, LineNews::Open { from: 1, to: 1, key: 1, body: vec![1] }))],
        vec![
            [&[tag::VIA, 3, 0, 0, 0][..], &line(LineNews::Drain)].concat(),
            control(Control::Flush(1)),
        ],
        [HostNews::There(None), HostNews::Lost, HostNews::Settled].map(host).into(),
        [HostNews::Where, HostNews::Unreachable("x".into()), HostNews::Forgotten].map(host).into(),
        [WorkerNews::Kill, WorkerNews::Printed(0, 1)].map(worker).into(),
        vec![
            worker(WorkerNews::Greeted(b"inbox=9\n".into(), Some(vec![1]))),
            worker(WorkerNews::Output(1, b"text".into())),
            worker(WorkerNews::Ended(End::Failed(Error::malformed()))),
        ],
    ]
}
