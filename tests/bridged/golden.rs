//! The bytes of version 1. A change here needs a new version, and stored files must still open.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use ringleader::Key;

use crate::common::*;
use crate::hosts::first_records;
use crate::stand::Stand;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn a_job_and_its_value() {
    #[task(name = "golden")]
    fn golden(number: u32, text: &str) -> u16 {
        (number as usize + text.len()) as u16
    }
    alone(|| {
        let (_cluster, worker) = with_worker(local(1));
        assert_eq!(worker.call(golden::job(0x0102, "abc")).unwrap(), 0x0105);
        let [job, value] = [0, 3].map(|ring| hex(&first_records(ring).concat()));
        // The call, the task's hash, the kind, flags and depth, the body's length, and the body.
        let arguments = "6162630000000000 0201000000000000 0000000000000000 0300000000000000";
        let golden_job = format!("0000000001000000 c4d937fe8ec8722b 01000000 2000 {arguments}");
        assert_eq!(job, golden_job.replace(' ', ""));
        assert_eq!(value, "0000000001000000 0000000000000000 03000000 0200 0501".replace(' ', ""));
    });
}

#[test]
fn a_handshake() {
    for (settings, preamble) in
        [(&[][..], b"ringleader\x01\0\0\0\0"), (&["plain"], b"ringleader\x01\0\0\0\x01")]
    {
        let stand = Stand::new(settings);
        let mut banner = [0; 31];
        TcpStream::connect(stand.address).unwrap().read_exact(&mut banner).unwrap();
        assert!(banner.starts_with(preamble));

        let (host, tap) = stand.tapped();
        if settings.is_empty() { host } else { host.plain() }.ping().unwrap();
        let [asked, _] = &tap.recordings()[0];
        assert_eq!(asked[..36], [&preamble[..], &[0; 21]].concat());
        if !settings.is_empty() {
            // After Noise's message comes the question what the host is.
            assert_eq!(hex(&asked[36 + 48..][..6]), "020000000100");
        }
    }
}

#[test]
fn a_key_file() {
    const FILE: &str = "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f\n";
    watchdog();
    let folder = tempfile::tempdir().unwrap();
    let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
    fs::write(&old, FILE).unwrap();
    fs::set_permissions(&old, PermissionsExt::from_mode(0o600)).unwrap();
    Key::read(&old).unwrap().write_new(&new).unwrap();
    assert_eq!(fs::read_to_string(new).unwrap(), FILE);
}

#[test]
fn a_store() {
    /// BLAKE3 of `abc`.
    const FILE: &str =
        "store/blake3/6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85";
    let offer = |stand: &Stand| {
        fs::write(stand.path("artifact"), "abc").unwrap();
        local(0).artifact("it", stand.path("artifact")).connect(stand.host()).start().unwrap();
        stand.log().matches("stored").count()
    };
    let (empty, filled) = (Stand::new(&["store"]), Stand::new(&["store"]));
    assert_eq!(offer(&empty), 1);
    assert_eq!(fs::read(empty.path(FILE)).unwrap(), b"abc");
    assert_eq!(fs::metadata(empty.path(FILE)).unwrap().permissions().mode() & 0o777, 0o500);
    fs::write(filled.path(FILE), "abc").unwrap();
    fs::set_permissions(filled.path(FILE), PermissionsExt::from_mode(0o500)).unwrap();
    assert_eq!(offer(&filled), 0);
}
