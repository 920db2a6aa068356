//! Stores on file systems with rules of their own.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use ringleader::launcher::Command;

use crate::common::*;
use crate::launchers::{host, own_executable, surroundings};
use crate::stand::{Stand, on};

/// Makes `flock` refuse what NFS does, by flock(2) and fcntl(2). It also refuses `rename`, which on
/// NFS can take a file from under another host.
const NFS_RULES: &str = r#"
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

int flock(int fd, int operation) {
    int mode = fcntl(fd, F_GETFL) & O_ACCMODE;
    if ((operation & LOCK_EX && mode == O_RDONLY) || (operation & LOCK_SH && mode == O_WRONLY))
        return errno = EBADF, -1;
    return syscall(SYS_flock, fd, operation);
}

int rename(const char *from, const char *to) {
    return errno = EPERM, -1;
}
"#;

#[test]
fn a_store_with_the_locks_of_nfs_evicts_what_no_host_is_using() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("nfs.c"), NFS_RULES).unwrap();
    shell(&format!("cd {:?}; cc -shared -fPIC -o nfs.so nfs.c", folder.path()));
    let preload = format!("LD_PRELOAD={}/nfs.so", folder.path().display());
    let stand = Stand::behind(&[&preload], &["store", "store_limit=2000"]);
    let visit = |len, byte: u8| {
        let path = folder.path().join("table");
        fs::write(&path, vec![byte; len]).unwrap();
        drop(local(0).artifact("table", path).connect(stand.host()).start()?);
        until(|| {
            stand.log().matches("has gone").count() == stand.log().matches("has connected").count()
        });
        Ok(())
    };
    let stored = || {
        let paths = fs::read_dir(stand.path("store/blake3")).unwrap().map(|it| it.unwrap().path());
        let mut files: Vec<_> = paths.map(|it| (fs::read(&it).unwrap()[0], it)).collect();
        files.sort();
        files
    };
    let contents = || stored().into_iter().map(|it| it.0).collect::<Vec<_>>();
    [1, 2, 3].into_iter().for_each(|byte| visit(1000, byte).unwrap());
    assert_eq!(contents(), [2, 3]);

    let other_host = File::open(&stored()[0].1).unwrap();
    other_host.lock_shared().unwrap();
    fails(visit(1001, 4), ErrorKind::Refused, &["1000 are in use"]);
    assert_eq!(contents(), [2, 3]);
    visit(1000, 5).unwrap();
    assert_eq!(contents(), [2, 5]);
    assert!(stored().iter().all(|it| it.1.metadata().unwrap().mode() & 0o777 == 0o500));
}

#[test]
fn a_launch_never_replaces_the_copy_that_another_host_has_just_stored() {
    let folder = tempfile::tempdir().unwrap();
    let others = folder.path().join("others");
    fs::copy(own_executable(), &others).unwrap();
    // The other host gets there at the last moment, whichever tool gives the copy its name.
    let race = format!(
        r#"for last; do :; done; PATH=${{PATH#*:}}; ln {others:?} "$last"; exec "${{0##*/}}" "$@""#
    );
    fs::write(folder.path().join("ln"), race).unwrap();
    shell(&format!("cd {:?}; chmod +x ln; cp ln mv", folder.path()));
    let path = format!("PATH={}:{}", folder.path().display(), std::env::var("PATH").unwrap());
    let launcher = Command::new(["env", &path]).store(folder.path().join("store"));
    let (_cluster, worker) = on(host("node", launcher));
    let copy = worker.call(surroundings::job()).unwrap().0;
    assert_eq!(copy.metadata().unwrap().ino(), others.metadata().unwrap().ino());
    assert_eq!(fs::read_dir(folder.path().join("store")).unwrap().count(), 1);
}

#[test]
fn a_store_that_cannot_hold_a_program_says_why() {
    in_container(|| {
        let home = tempfile::tempdir().unwrap();
        let launch = |options: &str| {
            shell(&format!("mount -t tmpfs -o {options} none {:?}", home.path()));
            let variable = format!("HOME={}", home.path().display());
            let launcher = Command::new(["env", "-u", "XDG_CACHE_HOME", &variable]);
            let cluster = local(0).connect(host("box", launcher)).start();
            shell(&format!(r#"[ -z "$(find {0:?} -type f)" ]; umount {0:?}"#, home.path()));
            cluster
        };
        let store = format!("the store {}/.cache/ringleader", home.path().display());
        fails(launch("noexec"), ErrorKind::Launch, &[&store, "noexec", "`store`"]);
        fails(launch("ro"), ErrorKind::Launch, &[&store, "cannot be written", "`store`"]);
        fails(launch("size=64k"), ErrorKind::Launch, &[&store, "No space left"]);

        let stand = Stand::new(&["accept_programs"]);
        shell(&format!("mount -t tmpfs -o noexec none {:?}", stand.path("store")));
        fails(local(0).connect(stand.host()).start(), ErrorKind::Refused, &["noexec", "--store"]);
        shell(&format!("umount {:?}", stand.path("store")));
    });
}
