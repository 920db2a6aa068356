//! Sandboxes, containers and small limits.

use std::os::fd::AsRawFd;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{self, SigHandler};
use nix::unistd::{Uid, geteuid, setsid, setuid};

use crate::common::*;

fn works() {
    let cluster = builder(2).cancel_grace(BRIEF).start().unwrap();
    assert!(is_all(cluster.pool().call(new_buffer::job(MIB, 3)).unwrap(), 3));
    fails(cluster.pool().call(crash::job()), ErrorKind::WorkerDied, &[]);
    fails(cluster.pool().call(hang::job().timeout(BRIEF)), ErrorKind::TimedOut, &[]);
    assert_eq!(cluster.pool().call(add::job(1, 2)).unwrap(), 3);
}

#[test]
fn a_leader_can_have_given_up_root() {
    alone(|| {
        const NOBODY: u32 = 65534;
        // It fails for a user that is not root anyway.
        let _ = setuid(Uid::from_raw(NOBODY));
        assert!(!geteuid().is_root());
        works();
    });
}

#[test]
fn a_leader_can_be_process_1_and_have_no_dev_shm() {
    in_container(|| {
        assert_eq!(std::process::id(), 1);
        shell(
            "exec 9</dev/null; mount -t tmpfs none /dev; touch /dev/null
            mount --no-canonicalize --bind /proc/self/fd/9 /dev/null",
        );
        assert!(!std::path::Path::new("/dev/shm").exists());
        works();
    });
}

/// For this thread, and all that it starts.
fn forbid(call: libc::c_long, errno: libc::c_int) {
    filter_system_calls(&[call], libc::SECCOMP_RET_ERRNO | errno as u32, libc::SECCOMP_RET_ALLOW);
}

#[test]
fn a_missing_or_forbidden_system_call_is_a_clear_error() {
    alone(|| {
        for (call, name) in [
            (libc::SYS_memfd_create, "shared memory"),
            (libc::SYS_pidfd_open, "pidfd_open"),
            (libc::SYS_epoll_create1, "cannot"),
            (libc::SYS_socketpair, "cannot"),
        ] {
            for errno in [libc::ENOSYS, libc::EPERM] {
                let attempt = std::thread::spawn(move || {
                    forbid(call, errno);
                    local(1).start().map(drop)
                });
                assert_mentions(attempt.join().unwrap().unwrap_err(), &[name, "lacks or forbids"]);
                assert!(children_of(std::process::id()).is_empty());
            }
        }
    });
}

#[test]
fn many_workers_raise_the_soft_limit_on_descriptors_or_name_the_hard_one() {
    alone(|| {
        let hard = getrlimit(Resource::RLIMIT_NOFILE).unwrap().1;
        setrlimit(Resource::RLIMIT_NOFILE, 1024, hard).unwrap();
        let cluster = start(256);
        let results = cluster.pool().broadcast(add::job(1, 2));
        assert_eq!(results.into_iter().map(Result::unwrap).sum::<u64>(), 3 * 256);
        drop(cluster);

        setrlimit(Resource::RLIMIT_NOFILE, 1024, 1024).unwrap();
        assert_mentions(local(256).start().unwrap_err(), &["ulimit -n"]);
        assert!(children_of(std::process::id()).is_empty());
    });
}

#[task]
fn has_terminal() -> bool {
    std::fs::File::open("/dev/tty").is_ok()
}

/// With one, a task that asked for a password would be stopped, as a background process is.
#[test]
fn a_worker_lacks_its_leaders_terminal() {
    alone(|| {
        nix::ioctl_write_int_bad!(take_terminal, libc::TIOCSCTTY);
        let terminal = nix::pty::openpty(None, None).unwrap();
        setsid().unwrap();
        // SAFETY: the request takes an integer, and ignoring a signal installs no handler.
        unsafe {
            take_terminal(terminal.slave.as_raw_fd(), 0).unwrap();
            signal::signal(signal::SIGHUP, SigHandler::SigIgn).unwrap();
        }
        let (_cluster, worker) = one_worker();
        assert!(has_terminal() && !worker.call(has_terminal::job()).unwrap());
        let prompt = ["-c", "read -r line </dev/tty"];
        assert_mentions(local(1).program("sh").args(prompt).start().unwrap_err(), &["/dev/tty"]);
    });
}
