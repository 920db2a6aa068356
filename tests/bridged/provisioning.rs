//! Programs and artifacts that hosts are sent.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ringleader::Result;

use crate::common::*;
use crate::stand::{Stand, on};

#[task]
fn inspect(name: &str, context: &Context) -> Result<(PathBuf, usize, u8)> {
    let artifact = context.artifact(name)?;
    Ok((artifact.path().into(), artifact.len(), artifact.last().copied().unwrap_or(0)))
}

fn stored(stand: &Stand) -> Vec<PathBuf> {
    fs::read_dir(stand.path("store/blake3")).unwrap().map(|it| it.unwrap().path()).collect()
}

fn uploads(stand: &Stand) -> usize {
    stand.log().matches("stored").count()
}

fn overwrite(path: &Path, at: u64, bytes: &[u8]) {
    fs::set_permissions(path, PermissionsExt::from_mode(0o700)).unwrap();
    let mut contents = fs::read(path).unwrap();
    contents[at as usize..][..bytes.len()].copy_from_slice(bytes);
    // A file that has been running may still be busy.
    fs::remove_file(path).unwrap();
    fs::File::create(path).unwrap().write_all_at(&contents, 0).unwrap();
    fs::set_permissions(path, PermissionsExt::from_mode(0o700)).unwrap();
}

#[test]
fn a_program_travels_only_when_the_host_lacks_a_whole_copy() {
    #[task]
    fn executable() -> std::io::Result<PathBuf> {
        std::env::current_exe()
    }
    let mut stand = Stand::new(&["accept_programs"]);
    let run = |stand: &Stand| {
        (on(stand.host()).0.pool().call(executable::job()).unwrap(), uploads(stand))
    };
    assert_eq!(run(&stand), (stored(&stand)[0].clone(), 1));
    stand.restart(&["accept_programs"]);
    assert_eq!(run(&stand).1, 1);
    overwrite(&stored(&stand)[0], 5000, b"damage");
    assert_eq!(run(&stand).1, 2);
    assert_eq!(stored(&stand).len(), 1);
}

#[test]
fn a_program_that_the_host_cannot_run_is_refused_before_it_travels() {
    let stand = Stand::new(&["accept_programs"]);
    let (original, copy) = (fs::read("/bin/true").unwrap(), stand.path("program"));
    let place =
        |text: &[u8]| original.windows(text.len()).position(|it| it == text).unwrap() as u64;
    for (at, bytes, kind, part) in [
        (18, &[243, 0][..], ErrorKind::Refused, std::env::consts::ARCH),
        (place(b"ld-linux"), b"ld-other", ErrorKind::Refused, "needs the loader"),
        (place(b"GLIBC_2"), b"GLIBC_9", ErrorKind::Refused, "needs glibc 9."),
        (0, b"text", ErrorKind::Invalid, "not an executable"),
    ] {
        fs::write(&copy, &original).unwrap();
        overwrite(&copy, at, bytes);
        fails(local(0).program(&copy).connect(stand.host()).start(), kind, &["the program", part]);
    }
    assert_eq!(stored(&stand), [] as [PathBuf; 0]);
}

#[test]
fn an_artifact_is_sent_once_a_host_and_read_in_place() {
    let stand = Stand::new(&["store"]);
    let (model, empty) = (stand.path("a model%20\n"), stand.path("empty"));
    fs::write(&model, vec![7; 3 * MIB]).and_then(|()| fs::write(&empty, [])).unwrap();
    let (host, tap) = stand.tapped();
    for _ in 0..2 {
        let builder = local(1).artifact("the model", &model).artifact("", &empty);
        let cluster = builder.connect(host.clone().workers(2)).start().unwrap();
        for worker in cluster.workers().into_iter().chain([cluster.leader()]) {
            let (path, len, last) = worker.call(inspect::job("the model")).unwrap();
            assert_eq!((len, last), (3 * MIB, 7));
            assert!(if worker.is_local() { path == model } else { stored(&stand).contains(&path) });
            assert_eq!(worker.call(inspect::job("")).unwrap().1, 0);
            fails(worker.call(inspect::job("other")), ErrorKind::Failed, &["no artifact `other`"]);
        }
    }
    assert_eq!(tap.bytes() / MIB, 3);
    fails(
        local(1).artifact("gone", "/no/such/file").start(),
        ErrorKind::Invalid,
        &["gone", "/no/such/file"],
    );
}

#[test]
fn a_full_store_drops_what_is_unused_for_longest_and_never_what_is_in_use() {
    let stand = Stand::new(&["store", "store_limit=2000"]);
    let with = |len, byte: u8| {
        let path = stand.path(&byte.to_string());
        fs::write(&path, vec![byte; len]).unwrap();
        local(0).artifact("table", path).connect(stand.host()).start()
    };
    let contents = || {
        let mut firsts: Vec<_> = stored(&stand).iter().map(|it| fs::read(it).unwrap()[0]).collect();
        firsts.sort_unstable();
        firsts
    };
    let visit = |len, byte| {
        drop(with(len, byte).unwrap());
        until(|| {
            stand.log().matches("has gone").count() == stand.log().matches("has connected").count()
        });
    };
    fails(with(2001, 9), ErrorKind::Refused, &["no room for 2001 bytes", "2000"]);
    [1, 2, 1, 3].into_iter().for_each(|byte| visit(1000, byte));
    assert_eq!((contents(), uploads(&stand)), (vec![1, 3], 3));

    let user = with(1000, 1).unwrap();
    fails(with(1001, 4), ErrorKind::Refused, &["1000 are in use"]);
    assert_eq!(contents(), [1, 3]);
    drop(user);
    until(|| stand.log().matches("has gone").count() == 5);
    visit(2000, 5);
    assert_eq!(contents(), [5]);
}
