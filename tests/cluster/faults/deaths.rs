//! However a worker dies, its calls resolve and the others go on.

use std::io::Write;
use std::path::Path;

use ringleader::rkyv::Place;
use ringleader::rkyv::rancor::Fallible;
use ringleader::rkyv::string::{ArchivedString, StringResolver};
use ringleader::rkyv::with::{ArchiveWith, DeserializeWith, Identity, SerializeWith};

use super::via;
use crate::common::*;

#[task]
fn die(how: &str) {
    #[allow(unconditional_recursion)]
    fn recurse(depth: u64) -> u64 {
        std::hint::black_box(recurse(depth + 1)) ^ depth
    }
    match how {
        // SAFETY: none; the crash is the point.
        "segfault" => unsafe { std::ptr::without_provenance_mut::<u8>(8).write_volatile(1) },
        "abort" => std::process::abort(),
        "overflow" => _ = recurse(0),
        _ => std::process::exit(how.parse().unwrap()),
    }
}

#[test]
fn every_way_to_crash_fails_the_pending_calls_with_the_cause() {
    let (cluster, bystander) = one_worker();
    for (how, cause) in [
        ("segfault", "SIGSEGV"),
        ("abort", "SIGABRT"),
        ("overflow", "overflowed its stack"),
        ("7", "exit status: 7"),
        ("0", "exit status: 0"),
    ] {
        let worker = cluster.add_workers(1).unwrap().remove(0);
        let target = via(&worker);
        let gate = Gate::new();
        let (before, fatal) = (target.spawn(gate.job()), target.spawn(die::job(how)));
        let behind = via(&worker).spawn(add::job(3, 4));
        drop(gate.arrival());
        let error = fails(fatal.wait(), ErrorKind::WorkerDied, &["die`", cause]);
        assert_eq!(error.worker(), Some(worker.id()));
        assert_eq!(error.exit_status().unwrap().code(), how.parse().ok());
        assert!(!worker.is_alive() && !cluster.workers().contains(&worker));
        assert_eq!(before.wait().unwrap(), worker.pid());
        fails(behind.wait(), ErrorKind::WorkerDied, &["add`", cause]);
        fails(worker.cast(pid::job()), ErrorKind::WorkerDied, &[cause]);
        assert_eq!(via(&bystander).call(add::job(1, 2)).unwrap(), 3);
    }
}

#[test]
fn a_worker_killed_idle_or_in_a_task_reports_the_signal() {
    let (cluster, gate) = (start(2), Gate::new());
    let [idle, busy] = cluster.workers().try_into().unwrap();
    let pending = via(&busy).spawn(gate.job());
    let _held = gate.arrival();
    signal(busy.pid(), Signal::SIGKILL);
    signal(idle.pid(), Signal::SIGTERM);
    assert_eq!(signal_of(&fails(pending.wait(), ErrorKind::WorkerDied, &[])), Some(9));
    until(|| !idle.is_alive());
    assert_eq!(signal_of(&fails(idle.call(pid::job()), ErrorKind::WorkerDied, &[])), Some(15));
}

/// Halts at a gate halfway through a value: on reading it, or on writing it the second time, which
/// is when it goes into shared memory.
struct AtGate;

#[data]
struct Halting {
    before: Vec<u8>,
    #[rkyv(with = AtGate)]
    gate: String,
    after: Vec<u8>,
}

impl ArchiveWith<String> for AtGate {
    type Archived = ArchivedString;
    type Resolver = StringResolver;

    fn resolve_with(gate: &String, resolver: Self::Resolver, out: Place<Self::Archived>) {
        Identity::resolve_with(gate, resolver, out);
    }
}

thread_local!(static WRITES: std::cell::Cell<u8> = const { std::cell::Cell::new(0) });

fn is_worker() -> bool {
    Context::current().worker_id().get() > 1
}

impl<S: Fallible + ?Sized> SerializeWith<String, S> for AtGate
where
    Identity: SerializeWith<String, S, Resolver = StringResolver>,
{
    fn serialize_with(gate: &String, serializer: &mut S) -> Result<Self::Resolver, S::Error> {
        if is_worker() && WRITES.replace(1) == 1 {
            pass(Path::new(gate));
        }
        Identity::serialize_with(gate, serializer)
    }
}

impl<D: Fallible + ?Sized> DeserializeWith<ArchivedString, String, D> for AtGate {
    fn deserialize_with(gate: &ArchivedString, _: &mut D) -> Result<String, D::Error> {
        if is_worker() {
            pass(Path::new(gate.as_str()));
        }
        Ok(gate.to_string())
    }
}

#[task]
fn write_halting(gate: &Path) -> Halting {
    Halting { before: vec![1; MIB], gate: gate.to_str().unwrap().into(), after: vec![2; MIB] }
}

#[task]
fn read_halting(value: Halting) -> bool {
    value.before == vec![1; MIB] && value.after == vec![2; MIB]
}

#[test]
fn a_worker_killed_while_it_reads_or_writes_leaves_nothing_half_done() {
    let (cluster, gates) = (start(2), [Gate::new(), Gate::new()]);
    let [reader, writer] = cluster.workers().try_into().unwrap();
    let reading = via(&reader).spawn(read_halting::job(write_halting(&gates[0].path())));
    let writing = via(&writer).spawn(write_halting::job(gates[1].path()));
    let _held = gates.each_ref().map(Gate::arrival);
    [reader, writer].iter().for_each(kill);
    fails(reading.wait(), ErrorKind::WorkerDied, &["SIGKILL"]);
    fails(writing.wait(), ErrorKind::WorkerDied, &["SIGKILL"]);
}

#[test]
fn a_worker_stopped_while_it_reads_or_writes_loses_nothing() {
    let (cluster, gates) = (start(3), [Gate::new(), Gate::new()]);
    let [reader, writer, other] = cluster.workers().try_into().unwrap();
    let reading = via(&reader).spawn(read_halting::job(write_halting(&gates[0].path())));
    let writing = via(&writer).spawn(write_halting::job(gates[1].path()));
    let held = gates.each_ref().map(Gate::arrival);
    [reader.pid(), writer.pid()].into_iter().for_each(pause);
    drop(held);
    // This would overwrite the argument if its block were taken for free.
    (0..8).for_each(|_| drop(via(&other).view(echo_bytes::job(vec![9; MIB])).unwrap()));
    assert!(reader.is_alive() && !reading.is_ready() && !writing.is_ready());
    [reader.pid(), writer.pid()].into_iter().for_each(|pid| signal(pid, Signal::SIGCONT));
    assert!(reading.wait().unwrap());
    assert!(read_halting(writing.wait().unwrap()));
}

#[test]
fn a_kill_at_any_moment_of_a_stream_gives_right_results_and_then_errors() {
    let cluster = builder(1).replace_dead_workers(false).start().unwrap();
    for round in 0..40 {
        let worker = cluster.add_workers(1).unwrap().remove(0);
        let bytes = |n: usize| vec![n as u8; n * 37 % 3000];
        let pending: Vec<_> = (0..400)
            .inspect(|&n| {
                if n == round * 10 {
                    signal(worker.pid(), Signal::SIGKILL);
                }
            })
            .map(|n| via(&worker).spawn(echo_bytes::job(bytes(n))))
            .collect();
        let mut results = pending.into_iter().map(|it| it.wait()).enumerate().peekable();
        while let Some((n, result)) = results.next_if(|(_, result)| result.is_ok()) {
            assert_eq!(result.unwrap(), bytes(n));
        }
        assert!(results.peek().is_some());
        for error in results.map(|(_, result)| result.unwrap_err()) {
            // A pool of the dead worker is closed.
            assert!(signal_of(&error) == Some(9) || error.kind() == ErrorKind::Closed, "{error}");
        }
    }
}

#[test]
fn the_tail_of_stderr_survives_floods_bad_bytes_and_half_a_line() {
    #[task]
    fn last_words() {
        std::io::stdout().write_all(&vec![b'o'; 10_000_000]).unwrap();
        std::io::stderr().write_all(&b"flood\n".repeat(2_000_000)).unwrap();
        std::io::stderr().write_all(b"\xff\x1b[2J\nhalf a li").unwrap();
        std::process::abort();
    }
    let (_cluster, worker) = one_worker();
    let error = fails(via(&worker).call(last_words::job()), ErrorKind::WorkerDied, &["half a li"]);
    let tail = error.stderr().unwrap();
    assert!(tail.ends_with("flood\n\u{fffd}\\u{1b}[2J\nhalf a li") && tail.len() < 9000, "{tail}");
}

#[test]
fn a_death_is_seen_in_a_program_that_ignores_sigchld() {
    use nix::sys::signal::{SIGCHLD, SigHandler, signal};
    alone(|| {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { signal(SIGCHLD, SigHandler::SigIgn) }.unwrap();
        let (cluster, worker) = one_worker();
        let error = fails(via(&worker).call(crash::job()), ErrorKind::WorkerDied, &[]);
        // The status can be read only while the process is still exiting.
        assert_mentions(&error, &[error.exit_status().map_or("status unknown", |_| "SIGABRT")]);
        assert_eq!(cluster.pool().call(add::job(1, 2)).unwrap(), 3);
    });
}

#[test]
fn a_death_is_told_with_its_cause_before_the_process_has_ended() {
    use nix::sys::ptrace;
    use nix::sys::wait::{WaitPidFlag, waitpid};

    #[task]
    fn last_words() {
        eprintln!("farewell");
        std::process::exit(7);
    }
    // Only a worker whose threads soon get a CPU is seen early, so one of several must be.
    let (_cluster, workers) = all_workers::<6>(builder(6).replace_dead_workers(false));
    // A traced thread stays until its tracer has seen it exit, as one that frees memory stays.
    let held = workers.each_ref().map(|worker| {
        let thread = nix::unistd::Pid::from_raw(thread_named(worker.pid(), "rl-service") as i32);
        ptrace::seize(thread, ptrace::Options::empty()).map(|()| thread).unwrap()
    });
    let mut jobs =
        Vec::from(workers.each_ref().map(|it| (via(it).spawn(last_words::job()), it.pid())));
    until(|| jobs.iter().any(|it| it.0.is_ready()));
    let (job, pid) = jobs.swap_remove(jobs.iter().position(|it| it.0.is_ready()).unwrap());
    fails(job.wait(), ErrorKind::WorkerDied, &["exit status: 7", "farewell"]);
    // Its first thread may still be freeing the memory.
    assert!(state_of(pid).is_some());
    until(|| state_of(pid) == Some('Z'));

    held.into_iter().for_each(|thread| _ = waitpid(thread, Some(WaitPidFlag::__WALL)).unwrap());
    until(|| state_of(pid).is_none());
}

#[test]
fn a_worker_that_garbles_its_rings_is_killed_and_harms_nobody() {
    /// Writes over the start of the ring that carries its replies.
    #[task]
    fn garble(words: Vec<u64>) -> u64 {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let link = maps.lines().find(|line| line.contains("ringleader-link")).unwrap();
        let start = usize::from_str_radix(link.split('-').next().unwrap(), 16).unwrap();
        // As in `docs/protocol.md`.
        let ring = std::ptr::with_exposed_provenance_mut::<u64>(start + 8 * (20_992 + 3 * 16_384));
        for (at, &word) in words.iter().enumerate().rev() {
            // Release: [record]
            // SAFETY: the ring is mapped, and is only ever used through atomics.
            unsafe { std::sync::atomic::AtomicU64::from_ptr(ring.add(at)) }
                .store(word, std::sync::atomic::Ordering::Release);
        }
        hang()
    }
    const STAMP: u64 = 1 << 63;
    const FIRST_CALL: u64 = 1 << 32;
    let cluster = local(1).shutdown_grace(BRIEF).start().unwrap();
    for (words, kind, cause) in [
        (vec![STAMP | 100_000], ErrorKind::WorkerDied, "overruns its ring"),
        (vec![STAMP | 1], ErrorKind::WorkerDied, "shorter than a header"),
        (vec![STAMP | 3, 0, 0, 200], ErrorKind::WorkerDied, "unknown kind 200"),
        (vec![STAMP | 3, FIRST_CALL, 0, 3 | 64 << 32], ErrorKind::Invalid, "do not add up"),
        (vec![STAMP | 3, FIRST_CALL, 0, 3], ErrorKind::Invalid, "cannot decode its result"),
        (
            vec![STAMP | 7, FIRST_CALL, 0, 3 | 1 << 48, 99 << 32 | 1, 1, 0, 8],
            ErrorKind::Invalid,
            "unknown segment",
        ),
    ] {
        let pending = via(&cluster.add_workers(1).unwrap()[0]).spawn(garble::job(words));
        // Nobody rings for these frames.
        until(|| pending.is_ready());
        fails(pending.wait(), kind, &[cause]);
    }
    assert_eq!(cluster.workers()[0].call(add::job(1, 2)).unwrap(), 3);
}
