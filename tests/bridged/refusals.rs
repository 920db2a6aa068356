//! Who is turned away, and what they are told.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use ringleader::{Bridge, Host, Key};

use crate::common::*;
use crate::stand::{Stand, on};

pub const BANNER: usize = 31;

#[track_caller]
fn is_refused(host: Host, parts: &[&str]) {
    fails(host.ping(), ErrorKind::Refused, parts);
    fails(local(0).connect(host).start(), ErrorKind::Refused, parts);
}

/// What a bridge sends before it closes a connection that has been given `bytes`.
fn answer_to(stand: &Stand, bytes: &[u8]) -> Vec<u8> {
    let (mut stream, mut answer) = (TcpStream::connect(stand.address).unwrap(), vec![0; BANNER]);
    stream.read_exact(&mut answer).unwrap();
    let _ = stream.write_all(bytes);
    let _ = stream.read_to_end(&mut answer);
    answer.split_off(BANNER)
}

#[test]
fn a_wrong_key_and_a_different_mode_are_refused() {
    let (stand, plain) = (Stand::new(&[]), Stand::new(&["plain"]));
    let address = stand.address.to_string();
    is_refused(Host::bridge(stand.address, &plain.key), &[&address, "refused the key"]);
    is_refused(Host::bridge(plain.address, &stand.key).plain(), &["refused the key"]);
    is_refused(stand.host().plain(), &["it is set to encryption", "on both"]);
    is_refused(plain.host(), &["it is set to plain TCP"]);
    assert!(children_of(stand.pid()).is_empty());
    until(|| stand.log().contains("does not have the key"));
}

#[test]
fn what_is_not_a_bridge_of_this_version_with_this_key_is_named() {
    watchdog();
    let (listener, key) = (TcpListener::bind("127.0.0.1:0").unwrap(), Key::generate().unwrap());
    let host = Host::bridge(listener.local_addr().unwrap(), &key);
    let impostor = [&b"ringleader\x02\0\0\0\0"[..], &[7; 16 + 48]].concat();
    for (greeting, kind, part) in [
        (&b"SSH-2.0-OpenSSH_9.2\x1b[2J\r\n"[..], ErrorKind::Refused, "not a ringleader bridge"),
        (b"ringleader\x09\0\0\0\0", ErrorKind::Refused, "protocol mismatch: it speaks version 9"),
        (&impostor, ErrorKind::Refused, "it does not have the key"),
        (b"ring", ErrorKind::Launch, "connection was closed"),
    ] {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut stream = listener.accept().unwrap().0;
                stream.write_all(greeting).unwrap();
                // A caller that refuses before it has read everything resets the connection.
                let _ = stream.shutdown(std::net::Shutdown::Write);
                let _ = stream.read_to_end(&mut Vec::new());
            });
            fails(host.ping(), kind, &[part]);
        });
    }
    let silent = local(0).connect(host.clone()).startup_timeout(Duration::from_millis(300));
    fails(silent.start(), ErrorKind::Launch, &["start-up timeout"]);
    fails(Host::bridge("localhost:port", &key).ping(), ErrorKind::Invalid, &["host:port"]);
}

#[test]
fn garbage_a_replay_and_silence_are_refused_while_others_are_served() {
    let stand = Stand::new(&[]);
    let (host, tap) = stand.tapped();
    host.ping().unwrap();
    let silent: Vec<_> = (0..200).map(|_| TcpStream::connect(stand.address).unwrap()).collect();
    assert!(answer_to(&stand, &[0xff; 100_000]).is_empty());
    assert!(answer_to(&stand, &tap.recordings()[0][0]).iter().all(|&byte| byte == 0));
    let (cluster, worker) = on(stand.host());
    assert_eq!(worker.call(add::job(1, 2)).unwrap(), 3);
    drop(cluster);
    until(|| threads_of(stand.pid()).len() <= 64 + 4);
    for mut stream in silent {
        assert!(stream.read_to_end(&mut Vec::new()).unwrap_or(0) <= BANNER);
    }
}

#[test]
fn a_bridge_runs_only_what_it_was_set_up_for() {
    let (own, bare) = (Stand::new(&[]), Stand::new(&["no_program"]));
    bare.host().ping().unwrap();
    fails(
        local(0).connect(bare.host()).start(),
        ErrorKind::Refused,
        &["no program", "--accept-programs"],
    );
    let refused = |builder: ClusterBuilder, part| {
        fails(builder.connect(own.host()).start(), ErrorKind::Refused, &[part])
    };
    refused(local(0).env("LD_PRELOAD", "/no/such/library"), "LD_PRELOAD");
    refused(local(0).artifact("table", "Cargo.toml"), "no store");
    refused(local(0).connect(own.host().shared()), "no shared worker");
    // It is offered no program, and so runs its own.
    let (_cluster, worker) =
        with_worker(local(0).program("/bin/false").connect(own.host()).args(HARNESS));
    assert_eq!(worker.call(add::job(1, 2)).unwrap(), 3);
}

pub const HARNESS: [&str; 3] = ["--exact", "--nocapture", "ringleader_worker"];

#[test]
fn a_worker_that_cannot_start_on_its_host_says_why() {
    let stand = Stand::new(&[]);
    let builder = || local(0).connect(stand.host().name("far"));
    fails(
        builder().current_dir("/no/such/folder").start(),
        ErrorKind::Launch,
        &["host `far`", "/no/such/folder"],
    );
    let exits = builder().program("own").args(["--no-such-flag"]).start();
    fails(exits, ErrorKind::Launch, &["host `far`", "exited before it greeted", "no-such-flag"]);
}

#[test]
fn a_key_file_is_private_and_is_read_as_editors_save_it() {
    let stand = Stand::new(&[]);
    let (path, copy) = (stand.path("key"), stand.path("copy"));
    let text = std::fs::read_to_string(&path).unwrap();
    let digits = text.trim();
    fails(stand.key.write_new(&path), ErrorKind::Invalid, &["exists"]);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let read = |bytes: &[u8], mode| {
        std::fs::write(&copy, bytes).unwrap();
        std::fs::set_permissions(&copy, PermissionsExt::from_mode(mode)).unwrap();
        Key::read(&copy)
    };
    let wide: Vec<_> =
        format!("\u{feff}{digits}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in
        [format!("{digits}\r\n").into(), format!("\u{feff} {}", digits.to_uppercase()).into(), wide]
    {
        Host::bridge(stand.address, &read(&bytes, 0o600).unwrap()).ping().unwrap();
    }
    let errors = [
        fails(read(text.as_bytes(), 0o640), ErrorKind::Invalid, &["mode 640", "chmod 600"]),
        fails(read(&digits.as_bytes()[1..], 0o600), ErrorKind::Invalid, &["64 hexadecimal"]),
        fails(read(text.repeat(2).as_bytes(), 0o600), ErrorKind::Invalid, &["64 hexadecimal"]),
        fails(Key::read(stand.path("none")), ErrorKind::Invalid, &["cannot be read"]),
    ];
    let shown = format!(
        "{errors:?} {:?} {:?} {}",
        stand.host(),
        Bridge::builder().key(&stand.key),
        stand.log()
    );
    assert!(!shown.contains(&digits[8..24]) && shown.contains("Key(..)"));
}

#[test]
fn settings_that_make_no_sense_are_invalid() {
    let stand = Stand::new(&[]);
    let bridge = || Bridge::builder().listen(0).key(&stand.key);
    for (builder, part) in [
        (Bridge::builder().own_program(), "needs a key"),
        (bridge().accept_programs(), "needs a store"),
        (bridge().accept_programs().own_program(), "either"),
        (bridge().store(stand.path("store")), "needs a program"),
        (bridge().shared(), "program of its own"),
        (bridge().program(stand.path("log")), "cannot run"),
        (bridge().own_program().store(stand.path("log")), "cannot use the store"),
    ] {
        fails(builder.bind(), ErrorKind::Invalid, &[part]);
    }
    fails(bridge().listen(stand.address).bind(), ErrorKind::Launch, &["cannot listen", "in use"]);
    assert!(bridge().bind().unwrap().address().unwrap().ip().is_loopback());
    for (host, part) in [
        (stand.host().name("local"), "leader's own"),
        (stand.host().shared().workers(2), "one worker"),
        (stand.host().heartbeat_timeout(Duration::ZERO), "10 ms"),
    ] {
        fails(local(0).connect(host).start(), ErrorKind::Invalid, &[part]);
    }
    fails(local(0).connect(stand.host().workers(5000)).start(), ErrorKind::TooLarge, &["4096"]);
}
