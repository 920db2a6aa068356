//! Frames on a real link, from a sender that also writes anything into its rings and its socket.
//!
//! Most frames are sent properly and then damaged, because a descriptor that was made up would
//! seldom name a block. What arrives is decoded, and in the end every block must be free again.

#![no_main]

mod bodies;
mod pair;

use std::hint::black_box;
use std::os::fd::AsFd;
use std::sync::Arc;

use pair::{Pair, Reader};
use ringleader_fuzz::{Input, sow};
use ringleader_shm::Result;
use ringleader_shm::doorbell::Urgency;
use ringleader_shm::frame::{Attachment, Header, INLINE_LIMIT, Payload, SmallBody};
use ringleader_shm::heap::Heap;
use ringleader_shm::link::{Addressing, Lane};
use ringleader_shm::sys::Flag;

const SEND: u8 = 0;
const RECEIVE: u8 = 1;
const FLIP: u8 = 2;
const FORGE: u8 = 3;
const PACKET: u8 = 4;
const WIND: u8 = 5;

ringleader_fuzz::fuzz_target!(init: sow("frame", seeds()), |bytes: &[u8]| {
    let mut input = Input(bytes);
    let heap = Heap::found().unwrap();
    // Too little to wake the reclaimer, whose threads would pile up.
    heap.set_limit(512 << 10);
    let _ = run(&mut Pair::new(&heap, input.byte()), &heap, input);
    assert_eq!(heap.usage().held, 0);
});

/// Ends when the receiver gives the link up.
fn run(pair: &mut Pair, heap: &Arc<Heap>, mut input: Input<'_>) -> Result<()> {
    let mut payload = Payload::default();
    for _ in 0..32 {
        let Some(step) = input.step() else { break };
        let lane = Lane::BOTH[usize::from(step >> 7)];
        match step % 8 {
            SEND => _ = send(pair, lane, heap, &mut input),
            FLIP => pair.flip(lane, input.byte().into(), input.word()),
            FORGE => pair.forge(lane, input.piece()),
            PACKET => pair.send_packet(input.byte(), input.piece()),
            WIND if step & 64 != 0 => pair.wind(lane, input.byte().into()),
            _ => _ = receive(&mut pair.reader, lane, &mut payload)?,
        }
    }
    for lane in Lane::BOTH {
        while receive(&mut pair.reader, lane, &mut payload)? {}
    }
    Ok(())
}

fn send(pair: &mut Pair, lane: Lane, heap: &Arc<Heap>, input: &mut Input<'_>) -> Result<()> {
    let header = Header { task: input.byte().into(), ..Header::default() };
    let (shape, body, mut payload) = (input.byte(), input.piece(), Payload::default());
    if shape & 128 != 0 || body.len() > INLINE_LIMIT {
        payload.set_block(heap.copy(body)?.freeze());
    } else {
        payload.set_body(body);
    }
    for _ in 0..shape % 32 {
        payload.push(match input.byte() % 6 {
            0 => Attachment::Shared(heap.copy(input.piece())?.freeze()),
            1 => Attachment::Exclusive(heap.copy(input.piece())?),
            2 => Attachment::Token(heap.mint(input.piece())?),
            3 => Attachment::File(Flag::new().unwrap().as_fd().try_clone_to_owned().unwrap()),
            4 => Attachment::Tag([input.word(); 3]),
            _ => Attachment::Taken,
        });
    }
    pair.sender.send(lane, &header, &payload, Urgency::Prompt)
}

/// Returns whether there was a frame.
fn receive(reader: &mut Reader, lane: Lane, payload: &mut Payload) -> Result<bool> {
    let header = match reader {
        Reader::Process(link) => {
            let (mut count, mut lines) = (0, Vec::new());
            link.receive_small(lane, &Header::default(), |len, body: SmallBody| {
                assert!(len <= size_of_val(&body));
                count += 1;
            });
            link.receive_lines(lane, |header| header.kind == 27, &mut lines);
            assert!(lines.iter().all(|it| it.payload.body().len() <= 32));
            if count + lines.len() > 0 {
                return Ok(true);
            }
            link.receive(lane, payload)?
        }
        Reader::Bridge(end) => {
            let relayed = end.receive(payload, |header| header.kind != 0)?;
            end.credit(lane, 1);
            relayed.map(|it| it.header)
        }
    };
    let Some(header) = header else { return Ok(false) };
    // The sanitizer does not watch shared memory, but a block that is not mapped would fault.
    for bytes in payload.shared_bytes() {
        black_box((bytes.first().copied(), bytes.last().copied()));
    }
    let _ = Addressing::of(&ringleader_shm::frame::Frame { header, payload: payload.share() });
    bodies::decode(header.task, payload);
    Ok(true)
}

fn seeds() -> Vec<Vec<u8>> {
    let piece = Input::piece_of;
    // As the bodies expect them: a buffer, then one that moves.
    let buffers = [&[0][..], &piece(&[1; 8]), &[1], &piece(&[2; 8])].concat();
    let mut frames: Vec<_> = (bodies::examples().into_iter())
        .map(|(task, body)| [&[SEND, task, 2][..], &piece(&body), &buffers].concat())
        .collect();
    let others = [&[2][..], &piece(&[1; 128]), &[3, 4], &[1; 8], &[5; 15]].concat();
    frames.extend([
        [&[SEND, 1, 128 + 18][..], &piece(b"body"), &others].concat(),
        [&[WIND + 64, 1, SEND, 0, 0][..], &piece(&[1; 60]), &[RECEIVE]].concat(),
        [&[SEND, 1, 2][..], &piece(b""), &buffers, &[FLIP, 5], &[1; 8]].concat(),
        [&[PACKET, 1][..], &piece(&[1; 16]), &[FORGE], &piece(&[0; 24])].concat(),
    ]);
    (0..2).flat_map(|reader| frames.iter().map(move |it| [&[reader], &it[..]].concat())).collect()
}
