//! Workers start as they are told to, or fail with a reason.

use std::path::PathBuf;
use std::time::Duration;

use crate::common::*;

fn shell(script: &str) -> ClusterBuilder {
    builder(2).program("sh").args(["-c", script])
}

#[test]
fn the_folder_environment_and_arguments_are_set_as_text() {
    #[task]
    fn surroundings() -> (PathBuf, Vec<Option<String>>, String, String) {
        let variables =
            ["GREETING", "PATH", "OMP_NUM_THREADS"].map(|name| std::env::var(name).ok());
        let stdin = std::fs::read_link("/proc/self/fd/0").unwrap().display().to_string();
        (
            std::env::current_dir().unwrap(),
            variables.into(),
            std::env::args().next_back().unwrap(),
            stdin,
        )
    }
    const ODD: &str = "--a 'b' $(c)\n=d";
    let folder = tempfile::tempdir().unwrap();
    let builder = builder(1).current_dir(folder.path()).args([ODD]).single_threaded_libraries();
    let (_cluster, worker) = with_worker(builder.env("GREETING", ODD).env_remove("PATH"));
    let variables = vec![Some(ODD.into()), None, Some("1".into())];
    let expected =
        (folder.path().canonicalize().unwrap(), variables, ODD.into(), "/dev/null".into());
    assert_eq!(worker.call(surroundings::job()).unwrap(), expected);
    assert!(status_of(worker.pid(), "Name").ends_with(":w2"));
}

#[test]
fn by_default_there_is_a_worker_for_each_usable_cpu() {
    watchdog();
    let cluster = Cluster::builder().start().unwrap();
    assert_eq!(cluster.workers().len(), std::thread::available_parallelism().unwrap().get());
}

#[test]
fn workers_start_in_parallel() {
    // Each waits until the other has come this far.
    let folder = tempfile::tempdir().unwrap();
    let script = r#"touch $$; until [ "$(ls | wc -l)" = 2 ]; do :; done; exec "$0" --exact ringleader_worker"#;
    let builder = shell(script).args([std::env::current_exe().unwrap()]).current_dir(folder.path());
    let cluster = builder.start().unwrap();
    assert_eq!(cluster.pool().broadcast(add::job(1, 2)).into_iter().flatten().sum::<u64>(), 6);
}

#[test]
fn exiting_silence_and_junk_before_the_greeting_are_different_errors() {
    let parts = ["exited before it greeted", "exit status: 3", "no licence"];
    let error = fails(shell("echo no licence >&2; exit 3").start(), ErrorKind::Launch, &parts);
    assert_eq!(error.exit_status().unwrap().code(), Some(3));
    let silent = shell("exec sleep 1000").startup_timeout(BRIEF).start();
    fails(silent, ErrorKind::Launch, &["did not greet within 20ms"]);
    fails(
        shell("echo oops >&2; exec yes").start(),
        ErrorKind::Launch,
        &["printed more than", "oops"],
    );
    fails(
        shell("echo oops >&2; exec yes >&3").start(),
        ErrorKind::Launch,
        &["not a greeting", "oops"],
    );
    fails(shell("exec sleep 1000 3>&-").start(), ErrorKind::Launch, &["closed its socket"]);
}

#[test]
fn a_greeting_of_another_protocol_or_format_is_refused_naming_both() {
    let greet = |text: &str| shell(&format!("printf '{text}' >&3; exec sleep 1000")).start();
    fails(greet("ringleader protocol 99"), ErrorKind::Refused, &["protocol 99", "speaks 2"]);
    let other_format = greet("ringleader protocol 2\\nformat=big-endian");
    fails(other_format, ErrorKind::Refused, &["`big-endian` in the worker", "little-endian"]);
}

#[test]
fn a_failed_launch_leaves_no_process() {
    let log = Log::new();
    let script = r#"echo $$ >> "$0"; if mkdir "$0.first"; then exec sleep 1000; fi; rmdir "$0.first"; sleep 1000 & echo $! >> "$0""#;
    fails(
        shell(script).args([log.path()]).startup_timeout(Duration::from_secs(2)).start(),
        ErrorKind::Launch,
        &[],
    );
    assert!(log.lines().len() >= 2);
    until(|| log.lines().into_iter().all(|pid| has_ended(pid as u32)));
}

#[test]
fn the_start_up_timeout_can_come_from_the_environment() {
    alone(|| {
        // SAFETY: no other thread of this process uses the environment.
        let set = |value| unsafe { std::env::set_var("RINGLEADER_STARTUP_TIMEOUT", value) };
        set(" 0.05 ");
        fails(shell("exec sleep 1000").start(), ErrorKind::Launch, &["within 50ms"]);
        for bad in ["soon", "-1", "0", "NaN"] {
            set(bad);
            fails(builder(1).start(), ErrorKind::Invalid, &["RINGLEADER_STARTUP_TIMEOUT", bad]);
        }
        builder(1).startup_timeout(Duration::MAX).start().unwrap();
    });
}

#[test]
fn bad_settings_are_named() {
    fails(builder(1).program("/no/such/program").start(), ErrorKind::Launch, &["/no/such/program"]);
    fails(
        builder(1).current_dir("/no/such/folder").start(),
        ErrorKind::Launch,
        &["/no/such/folder"],
    );
    fails(builder(1).args(["a\0b"]).start(), ErrorKind::Launch, &["NUL"]);
    fails(builder(1).pin_workers([100_000]).start(), ErrorKind::Launch, &["CPU 100000"]);
    fails(builder(1).env("A=B", "").start(), ErrorKind::Invalid, &["A=B"]);
    fails(builder(1).threads_per_worker(65).start(), ErrorKind::Invalid, &["from 1 to 64"]);
    fails(builder(1).queue_limit(0).start(), ErrorKind::Invalid, &["queue_limit"]);
    fails(builder(1).recycle_after(0).start(), ErrorKind::Invalid, &["recycle_after"]);
    fails(builder(usize::MAX).start(), ErrorKind::TooLarge, &["4096"]);
}

#[test]
fn pinned_workers_and_their_replacements_keep_to_their_cpus() {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..1024).filter(|&cpu| allowed.is_set(cpu)).take(2).collect();
    let cluster = builder(2).pin_workers(cpus.clone()).start().unwrap();
    kill(&cluster.workers()[1]);
    until(|| cluster.workers().len() == 2);
    for (worker, cpu) in cluster.workers().iter().zip(cpus.iter().cycle()) {
        assert_eq!(status_of(worker.pid(), "Cpus_allowed_list"), cpu.to_string());
    }
}

#[test]
fn a_worker_can_lead_a_cluster_of_its_own() {
    #[task]
    fn delegate(buffer: Buffer<u8>) -> ringleader::Result<bool> {
        Cluster::builder().workers(1).start()?.pool().call(is_all::job(buffer, 4))
    }
    let (_cluster, worker) = one_worker();
    assert!(worker.call(delegate::job(new_buffer(MIB, 4).unwrap())).unwrap());
}
