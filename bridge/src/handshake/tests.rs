//! The Noise messages of version 1. A change here needs a new version.
//!
//! The bytes were worked out from Noise's specification, without `snow`.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use super::*;
use crate::message::Opening;

const ENCRYPTED: &[u8] = b"ringleader\x02\0\0\0\0";
const PURPOSE: Purpose = Purpose { session: [0x55; 16], from: 7, is_bulk: true };

fn key() -> Key {
    Key::parse(b"000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f").unwrap()
}

fn banner() -> Vec<u8> {
    [ENCRYPTED, &[0xcc; 16]].concat()
}

fn hello() -> Vec<u8> {
    [ENCRYPTED, &[0x55; 16], &[7, 0, 0, 0, 1]].concat()
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn take(socket: &mut UnixStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    socket.read_exact(&mut bytes).unwrap();
    bytes
}

/// A side whose ephemeral key is fixed.
fn side(banner: &[u8], is_caller: bool) -> HandshakeState {
    let (key, prologue) = (key(), [banner, &hello()].concat());
    let ephemeral = [if is_caller { 0x11 } else { 0x22 }; 32];
    let builder = noise(&key, &prologue).unwrap().fixed_ephemeral_key_for_testing_only(&ephemeral);
    if is_caller { builder.build_initiator() } else { builder.build_responder() }.unwrap()
}

fn first_record(noise: HandshakeState) -> String {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let mut wire = Exchange(ours.into(), Instant::now()).finish(noise, false).unwrap();
    wire.say(&Opening::Describe, TIMEOUT).unwrap();
    hex(&take(&mut theirs, 24))
}

#[test]
fn the_proofs_and_the_first_records() {
    assert_eq!(PATTERN, "Noise_NNpsk0_25519_AESGCM_SHA256");
    let (mut caller, mut listener) = (side(&banner(), true), side(&banner(), false));
    // Each is an ephemeral public key, and the seal of an empty payload.
    let proof = prove(&mut caller).unwrap();
    assert_eq!(
        hex(&proof),
        "7b4e909bbe7ffe44c465a220037d608ee35897d31ef972f07f74892cb0f73f13\
         559efe58b0473e5705bb82d8ba233b12"
    );
    listener.read_message(&proof, &mut []).unwrap();
    let proof = prove(&mut listener).unwrap();
    assert_eq!(
        hex(&proof),
        "0faa684ed28867b97f4a6a2dee5df8ce974e76b7018e3f22a1c4cf2678570f20\
         51ef11855a27935b8d5d5211af3f0631"
    );
    caller.read_message(&proof, &mut []).unwrap();
    assert_eq!(first_record(caller), "1600ebdbef535100993f44b522fb5db76c368588570083dc");
    assert_eq!(first_record(listener), "160032d4597ae736e074bf10d868d6c6025c0faf5c2a2bae");
}

// The real sides choose random keys, so these two tie them to the sides above.

#[test]
fn a_caller_has_that_prologue() {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let caller = std::thread::spawn(|| call(ours.into(), (&key(), false), PURPOSE, 12 * TIMEOUT));
    theirs.write_all(&banner()).unwrap();
    assert_eq!(take(&mut theirs, 36), hello());
    let mut listener = side(&banner(), false);
    listener.read_message(&take(&mut theirs, 48), &mut []).unwrap();
    theirs.write_all(&prove(&mut listener).unwrap()).unwrap();
    caller.join().unwrap().unwrap();
}

#[test]
fn a_listener_has_that_prologue() {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    let listener = std::thread::spawn(|| answer(ours.into(), false, |_| Some(key())));
    let mut caller = side(&take(&mut theirs, 31), true);
    theirs.write_all(&[&hello()[..], &prove(&mut caller).unwrap()].concat()).unwrap();
    caller.read_message(&take(&mut theirs, 48), &mut []).unwrap();
    assert_eq!(listener.join().unwrap().unwrap().1, PURPOSE);
}
