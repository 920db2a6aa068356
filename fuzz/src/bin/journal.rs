//! The leader's journal of a graph, whose workers send any frames and die at any point.
//!
//! The first byte chooses the graph. Each step after it is a byte with an action, and above that the worker
//! or the output that it is for. Its two highest bits are options, or how many frames follow the first.

#![no_main]

use ringleader::fuzzing::{Leader, kind};
use ringleader::task;
use ringleader_fuzz::{Input, sow};
use ringleader_shm::frame::{Attachment, Frame, Header};

const SEND: u8 = 0;
const RECEIVE: u8 = 1;
const FRAMES: u8 = 2;
const REPLACE: u8 = 3;
const APPLY: u8 = 4;
const LIFT_BOUND: u8 = 5;

#[task]
fn nothing() {}

ringleader_fuzz::fuzz_target!(init: sow("journal", seeds()), |bytes: &[u8]| {
    run(Input(bytes));
});

/// Returns the items whose results were received before the graph had failed.
fn run(mut input: Input<'_>) -> Vec<u64> {
    let (mut leader, mut received) =
        (Leader::new(input.byte(), nothing::job()).unwrap(), Vec::new());
    for _ in 0..64 {
        let Some(step) = input.step() else { break };
        let (nth, options) = (usize::from(step >> 3 & 7), [step & 64 != 0, step & 128 != 0]);
        match step % 8 {
            SEND => leader.send(nth as u64),
            RECEIVE => received.extend(leader.receive(nth).filter(|_| !leader.has_failed())),
            FRAMES => {
                let mut frames: Vec<_> = (0..=step >> 6).map(|_| frame(&mut input)).collect();
                leader.read(nth, &mut frames);
            }
            REPLACE => leader.replace(nth, ids(&mut input), options),
            APPLY => leader.apply(nth, options[0]),
            LIFT_BOUND => leader.lift_bound(nth, options[0]),
            _ => _ = leader.assignment(nth).unwrap(),
        }
    }
    // Whatever the journal holds, each output comes to an end.
    leader.fail();
    (0..2).for_each(|output| while leader.receive(output).is_some() {});
    received
}

/// Mostly a small one, as those of a young graph are.
fn number(input: &mut Input<'_>) -> u64 {
    match input.byte() {
        255 => u64::MAX,
        254 => u32::MAX.into(),
        253 => input.word(),
        small => small.into(),
    }
}

/// Two lanes and an envelope's number, as a word.
fn ids(input: &mut Input<'_>) -> u64 {
    let [outgoing, incoming, number] = [(); 3].map(|()| number(input));
    outgoing << 48 | (incoming & 0xffff) << 32 | number & 0xffff_ffff
}

fn frame(input: &mut Input<'_>) -> Frame {
    let (shape, depth, flags) = (input.byte(), input.byte(), number(input) as u16);
    let kind = if shape & 128 == 0 { kind::JOURNAL } else { kind::STAGE };
    let header = Header { kind, flags, depth, call: number(input), task: ids(input) };
    let mut frame = Frame { header, ..Frame::default() };
    let body: Vec<_> = (0..shape >> 2 & 3).flat_map(|_| ids(input).to_ne_bytes()).collect();
    frame.payload.set_body(&body);
    for _ in 0..shape & 3 {
        // A tag's first word is two counts, or a part's index.
        let tag = [number(input) << 32 | number(input), number(input), number(input)];
        frame.payload.push(Attachment::Tag(tag));
    }
    frame
}

fn seeds() -> Vec<Vec<u8>> {
    // The marks are as in `docs/protocol.md`.
    let (tagged, commit, last) = (2, 4, 4 + 8 + 16);
    let value = |worker: u8, item| [FRAMES | worker << 3, 0, last, 1, item, 0, 0, item];
    let part = |index, marks: u8| {
        [FRAMES | 1 << 3, 2, tagged | marks, 1, 0, 0, 0, 0, 0, index, 2, 0, 1, 0, 0, 0]
    };
    let plain = [&[0, SEND][..], &value(0, 0), &value(1, 0), &[RECEIVE]].concat();
    let parts = [&[1, SEND][..], &part(0, commit), &part(1, last), &[RECEIVE; 2]].concat();
    assert_eq!([run(Input(&plain)), run(Input(&parts))], [vec![0], vec![0, 0]]);
    let others = (0..Leader::GRAPHS).map(|graph| {
        let (checkpoint, death) = ([FRAMES, 128, last, 10, 0, 0, 0, 0], [REPLACE, 1, 0, 1]);
        [&[graph, SEND, SEND, APPLY][..], &checkpoint, &value(0, 0), &death, &[RECEIVE]].concat()
    });
    // Enough for one output to drop results, and for the other to give credit.
    let to_both = |item| [1, 2].map(|lane| [0, commit, 1, item, lane, 0, 0]).concat();
    let steps = (0..20).flat_map(|item| {
        [&[FRAMES | 1 << 3 | 1 << 6][..], &to_both(item), &[RECEIVE | 1 << 3]].concat()
    });
    let many: Vec<_> = [3].into_iter().chain(steps).collect();
    assert_eq!(run(Input(&many)), Vec::from_iter(0..20));
    [plain, parts, many].into_iter().chain(others).collect()
}
