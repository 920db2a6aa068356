//! Sandboxes, containers and small limits.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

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
        // SAFETY: it takes no pointer. It fails for a user that is not root anyway.
        unsafe { libc::setuid(NOBODY) };
        assert!(!rustix::process::geteuid().is_root());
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
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program and its steps outlive the call.
    let code = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(code, 0);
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
        let hard = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: hard }).unwrap();
        let cluster = start(256);
        let results = cluster.pool().broadcast(add::job(1, 2));
        assert_eq!(results.into_iter().map(Result::unwrap).sum::<u64>(), 3 * 256);
        drop(cluster);

        setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1024) }).unwrap();
        assert_mentions(local(256).start().unwrap_err(), &["ulimit -n"]);
        assert!(children_of(std::process::id()).is_empty());
    });
}
