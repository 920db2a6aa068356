//! The bytes of version 1. A change here needs a new version, and stored files must still open.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use ringleader::{Host, Key};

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
        let golden_job = format!("0000000001000000 c4d937fe8ec8722b 01000100 2000 {arguments}");
        assert_eq!(job, golden_job.replace(' ', ""));
        assert_eq!(value, "0000000001000000 0000000000000000 03000000 0200 0501".replace(' ', ""));
    });
}

#[test]
fn a_handshake() {
    for (settings, preamble) in
        [(&[][..], b"ringleader\x02\0\0\0\0"), (&["plain"], b"ringleader\x02\0\0\0\x01")]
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

fn write_with_mode(path: &Path, contents: &str, mode: u32) {
    fs::write(path, contents).unwrap();
    fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
}

fn mode_of(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_key_file() {
    /// As `ringleader keygen` of 0c7c593 wrote it.
    const FILE: &str = "39299bca1f25564d49ec6cad6c087213727e249e44440f55e8936f5ddb1cb613\n";
    let mut stand = Stand::new(&[]);
    write_with_mode(&stand.path("key"), FILE, 0o600);
    stand.restart(&[]);
    let key = Key::read(stand.path("key")).unwrap();
    Host::bridge(stand.address, &key).ping().unwrap();
    fails(stand.host().ping(), ErrorKind::Refused, &["key"]);
    key.write_new(stand.path("copy")).unwrap();
    assert_eq!(fs::read_to_string(stand.path("copy")).unwrap(), FILE);
    assert_eq!(mode_of(stand.path("copy")), 0o600);
}

/// BLAKE3 of `abc`.
const ABC: &str = "store/blake3/6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85";
/// BLAKE3 of `a`.
const A: &str = "store/blake3/17762fddd969a453925d65717ac3eea21320b66b54342fde15128d6caf21215f";

/// Returns where a worker of `stand` finds an artifact with these contents.
fn offer(stand: &Stand, contents: &str) -> PathBuf {
    #[task]
    fn place(context: &Context) -> ringleader::Result<PathBuf> {
        Ok(context.artifact("it")?.path().into())
    }
    fs::write(stand.path("artifact"), contents).unwrap();
    let builder = local(0).artifact("it", stand.path("artifact")).connect(stand.host());
    builder.start().unwrap().pool().call(place::job()).unwrap()
}

#[test]
fn a_new_store() {
    let stand = Stand::new(&["store"]);
    assert_eq!(offer(&stand, "abc"), stand.path(ABC));
    assert_eq!(fs::read(stand.path(ABC)).unwrap(), b"abc");
    let modes = ["store", "store/blake3", ABC].map(|it| mode_of(stand.path(it)));
    assert_eq!(modes, [0o700, 0o700, 0o500]);
}

/// A store of 0c7c593 has only these files. Each one's modification time is that of its last use.
#[test]
fn an_old_store() {
    const UNFINISHED: &str = "store/blake3/arriving-9f3c5a1e07b2d648";
    let mut stand = Stand::new(&[]);
    fs::DirBuilder::new().recursive(true).mode(0o700).create(stand.path("store/blake3")).unwrap();
    for (seconds, file, contents) in [(1, ABC, "abc"), (2, A, "a"), (3, UNFINISHED, "\0\0")] {
        write_with_mode(&stand.path(file), contents, 0o500);
        let used = UNIX_EPOCH + Duration::from_secs(seconds);
        fs::File::open(stand.path(file)).unwrap().set_modified(used).unwrap();
    }
    stand.restart(&["store", "store_limit=5"]);
    assert_eq!(offer(&stand, "abc"), stand.path(ABC));
    assert!(!stand.log().contains("stored"));
    offer(&stand, "de");
    assert!(stand.log().contains("stored"));
    assert_eq!([ABC, A, UNFINISHED].map(|it| stand.path(it).exists()), [true, false, false]);
}
