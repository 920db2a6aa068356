//! All that a bridge reads from a connection, on both sides, before and after the key is proved.
//!
//! The first byte chooses the reader. A handshake and the decoder get the rest as it is. For the
//! others it is steps: a byte of options, and a piece.

#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use ringleader_bridge::fuzzing::{self, Step};
use ringleader_fuzz::{Input, sow};

const LISTENER: u8 = 0;
const CALLER: u8 = 1;
const NEGOTIATION: u8 = 2;
const CALLING: u8 = 3;
const SESSION: u8 = 4;
const HUB: u8 = 5;
/// It needs no sockets, and so tries the messages' fields many times as fast.
const DECODER: u8 = 6;
/// Beside the reader: the traffic is encrypted, or for a negotiation, the bridge has a program.
const VARIANT: u8 = 8;

/// Among a step's options, whose two lowest bits are its connection: the piece is any part of the
/// stream. Otherwise it is a message, and is given its length.
const RAW: u8 = 4;
const FORGED: u8 = 8;
const STALLS: u8 = 16;
/// Zeros follow the piece, so that short inputs make large blocks.
const PADDED: u8 = 32;
const PADDING: usize = 32 << 10;

/// Each process has its own store.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let name = format!("artifacts/bridge-store/{}", std::process::id());
    let folder = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(name);
    ringleader_bridge::Store::open(&folder, None).unwrap();
    folder
});

ringleader_fuzz::fuzz_target!(init: sow("bridge", seeds()), |bytes: &[u8]| {
    run(Input(bytes));
});

/// Returns whether a talk has led to a session.
fn run(mut input: Input<'_>) -> bool {
    let (reader, rest) = (input.byte(), input.0);
    let is_plain = reader & VARIANT == 0;
    let steps = std::iter::from_fn(|| step(&mut input)).take(64);
    match reader & !VARIANT {
        LISTENER => assert!(fuzzing::admit(rest, is_plain).is_err()),
        CALLER => assert!(fuzzing::trust(rest, is_plain).is_err()),
        NEGOTIATION => return fuzzing::negotiation(&stream(steps), &FOLDER, !is_plain),
        CALLING => return fuzzing::calling(&stream(steps), &FOLDER),
        SESSION => fuzzing::session(steps, is_plain),
        HUB => fuzzing::hub(steps, is_plain),
        DECODER => fuzzing::decode(rest),
        _ => {}
    }
    false
}

fn step(input: &mut Input<'_>) -> Option<Step> {
    let (options, mut bytes) = (input.step()?, input.piece().to_vec());
    if options & PADDED != 0 {
        bytes.resize(bytes.len() + PADDING, 0);
    }
    if options & RAW == 0 {
        bytes.splice(..0, (bytes.len() as u32).to_le_bytes());
    }
    let [is_forged, stalls] = [FORGED, STALLS].map(|it| options & it != 0);
    Some(Step { connection: usize::from(options & 3), bytes, is_forged, stalls })
}

fn stream(steps: impl Iterator<Item = Step>) -> Vec<u8> {
    steps.take(8).map(|it| it.bytes).collect::<Vec<_>>().concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let script = |reader: u8, messages: &[Vec<u8>]| {
        let steps = messages.iter().flat_map(|it| match it.strip_suffix(&[0; PADDING]) {
            Some(start) => [vec![PADDED], Input::piece_of(start)].concat(),
            None => [vec![0], Input::piece_of(it)].concat(),
        });
        [reader].into_iter().chain(steps).collect::<Vec<_>>()
    };
    let mut seeds =
        vec![script(NEGOTIATION, &fuzzing::questions()), script(CALLING, &fuzzing::answers())];
    assert!(seeds.iter().all(|seed| run(Input(seed))));
    // Each side also decodes what only it should say.
    seeds.extend(fuzzing::answers().into_iter().map(|it| script(NEGOTIATION, &[it])));
    seeds.extend(fuzzing::questions().into_iter().map(|it| script(CALLING, &[it])));
    seeds.push(script(
        NEGOTIATION | VARIANT,
        &[&fuzzing::questions()[..2], &fuzzing::questions()[4..]].concat(),
    ));
    for (variant, is_plain) in [(0, true), (VARIANT, false)] {
        let stranger = fuzzing::stranger(is_plain);
        // A seed that is refused for less would never put a proof to the test.
        for outcome in [fuzzing::admit(&stranger, is_plain), fuzzing::trust(&stranger, is_plain)] {
            assert_eq!(outcome.unwrap_err().to_string(), "it does not have the key");
        }
        seeds.extend([LISTENER, CALLER].map(|it| [&[it | variant], &stranger[..]].concat()));
    }
    let traffic = fuzzing::traffic();
    let messages = [fuzzing::questions(), fuzzing::answers(), traffic.concat()].concat();
    let short = messages.iter().filter(|it| it.len() < PADDING);
    seeds.extend(short.map(|it| [&[DECODER], &it[1..]].concat()));
    for reader in [SESSION, HUB] {
        seeds.extend(traffic.iter().map(|messages| script(reader, messages)));
        seeds.push(script(reader | VARIANT, &traffic[0]));
    }
    seeds
}
