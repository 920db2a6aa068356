//! The tasks and helpers that many tests use.

use std::fs::File;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use std::time::Duration;

use nix::sys::resource::{Resource, UsageWho, getrusage, setrlimit};
pub use nix::sys::signal::Signal;
pub use ringleader::{
    Buffer, BufferMut, Cluster, ClusterBuilder, Context, Error, ErrorKind, Job, Worker, data, task,
};

pub use crate::support::*;

pub const MIB: usize = 1 << 20;
/// Longer than any test runs.
pub const NEVER: Duration = Duration::from_secs(3600);
pub const BRIEF: Duration = Duration::from_millis(20);

/// Arms the watchdog too. The graces never end, unless a test is about them.
pub fn local(workers: usize) -> ClusterBuilder {
    watchdog();
    Cluster::builder().workers(workers).silence_output().cancel_grace(NEVER)
}

/// Like [`local`], with the workers wherever this executable tests them.
pub fn builder(workers: usize) -> ClusterBuilder {
    crate::place(local(0), workers)
}

/// Like [`builder`], except that with no workers the leader runs the jobs.
pub fn staffed(workers: usize) -> ClusterBuilder {
    if workers == 0 { local(0) } else { builder(workers) }
}

pub fn start(workers: usize) -> Cluster {
    builder(workers).start().unwrap()
}

pub fn with_worker(builder: ClusterBuilder) -> (Cluster, Worker) {
    let cluster = builder.start().unwrap();
    let worker = cluster.workers()[0].clone();
    (cluster, worker)
}

pub fn one_worker() -> (Cluster, Worker) {
    with_worker(builder(1))
}

/// Like [`alone`], and no process of the test may take more than 128 MiB.
pub fn capped<F: FnOnce()>(test: F) {
    capped_at(128, test);
}

pub fn capped_at<F: FnOnce()>(mebibytes: u64, test: F) {
    if std::env::var_os("ALONE").is_none() {
        return alone(test);
    }
    // This stops a runaway. It is wider than the cap, because it counts untouched stacks too.
    let most = (8 * mebibytes) << 20;
    setrlimit(Resource::RLIMIT_DATA, most, most).unwrap();
    alone(test);
    let descendants = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap().max_rss() as u64;
    // Its own `ru_maxrss` would include the peak of the harness that started it.
    let own: u64 = status_of(std::process::id(), "VmHWM").parse().unwrap();
    let peak = own.max(descendants) >> 10;
    assert!(peak <= mebibytes, "a process has taken {peak} MiB, of {mebibytes} allowed");
}

#[track_caller]
pub fn fails<T>(result: ringleader::Result<T>, kind: ErrorKind, parts: &[&str]) -> Error {
    let Err(error) = result else { panic!("it did not fail with {kind:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(&error, parts);
    error
}

pub fn signal_of(error: &Error) -> Option<i32> {
    error.exit_status()?.signal()
}

/// Kills a worker, and waits until the cluster knows.
pub fn kill(worker: &Worker) {
    signal(worker.pid(), Signal::SIGKILL);
    until(|| !worker.is_alive());
}

/// Holds a task until the test lets it go: a named pipe that the task reads to its end.
pub struct Gate(tempfile::TempDir);

impl Gate {
    pub fn new() -> Self {
        let gate = Self(tempfile::tempdir().unwrap());
        rustix::fs::mkfifoat(rustix::fs::CWD, gate.path(), rustix::fs::Mode::RWXU).unwrap();
        gate
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("gate")
    }

    pub fn job(&self) -> Job<'static, u32> {
        pass::job(self.path())
    }

    /// Waits until a task is at the gate. Dropping the result lets it go.
    pub fn arrival(&self) -> File {
        File::options().write(true).open(self.path()).unwrap()
    }
}

/// Returns the worker's pid.
#[task]
pub fn pass(gate: &Path) -> u32 {
    File::open(gate).unwrap().read_to_end(&mut Vec::new()).unwrap();
    std::process::id()
}

/// A file to which jobs add a line each time that they run.
pub struct Log(tempfile::NamedTempFile);

impl Log {
    pub fn new() -> Self {
        Self(tempfile::NamedTempFile::new().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn job(&self, line: u64) -> Job<'static, usize> {
        append::job(self.path().to_owned(), line)
    }

    pub fn lines(&self) -> Vec<u64> {
        let text = std::fs::read_to_string(self.path()).unwrap();
        text.lines().map(|line| line.parse().unwrap()).collect()
    }
}

/// What this process's subscriber has been told. Only a test that runs [`alone`] can have one.
pub struct Transcript(tempfile::NamedTempFile);

impl Transcript {
    pub fn of_tracing() -> Self {
        let file = tempfile::NamedTempFile::new().unwrap();
        tracing_subscriber::fmt().without_time().with_writer(file.reopen().unwrap()).init();
        Self(file)
    }

    pub fn text(&self) -> String {
        std::fs::read_to_string(&self.0).unwrap()
    }
}

/// Returns how many lines there are now.
#[task]
pub fn append(log: &Path, line: u64) -> usize {
    let mut file = File::options().append(true).open(log).unwrap();
    std::io::Write::write_all(&mut file, format!("{line}\n").as_bytes()).unwrap();
    std::fs::read_to_string(log).unwrap().lines().count()
}

#[task]
pub fn add(a: u64, b: u64) -> u64 {
    a + b
}

#[task]
pub fn pid() -> u32 {
    std::process::id()
}

#[task]
pub fn echo_bytes(bytes: &[u8]) -> Vec<u8> {
    bytes.to_vec()
}

#[task]
pub fn filled(len: usize, byte: u8) -> Vec<u8> {
    vec![byte; len]
}

#[task]
pub fn new_buffer(len: usize, byte: u8) -> ringleader::Result<Buffer<u8>> {
    let mut buffer = BufferMut::for_overwrite(len)?;
    buffer.fill(byte);
    Ok(buffer.freeze())
}

#[task]
pub fn is_all(buffer: Buffer<u8>, byte: u8) -> bool {
    buffer.chunks(4096).all(|chunk| chunk == &[byte; 4096][..chunk.len()])
}

#[task]
pub fn crash() -> u64 {
    std::process::abort()
}

#[task]
pub fn hang() -> u64 {
    loop {
        std::thread::park();
    }
}

/// Returns as soon as it is told to stop.
#[task]
pub fn until_cancelled(context: &Context) -> u64 {
    until(|| context.is_cancelled());
    0
}

/// Spawns a job and waits until it has started.
pub fn started<T>(
    spawn: impl FnOnce(Job<'static, T>) -> ringleader::Pending<T>,
    job: Job<'static, T>,
) -> ringleader::Pending<T> {
    let (job, mut events) = job.with_events::<()>();
    let pending = spawn(job);
    events.next().unwrap().unwrap();
    pending
}

/// This process's, as paths.
pub fn descriptors() -> Vec<PathBuf> {
    std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The bytes of this process's blocks that anyone holds. A reference or a channel holds a block of
/// the process that made it.
#[task]
pub fn held() -> ringleader::Result<usize> {
    Ok(ringleader::heap_usage()?.held)
}

/// How many links a process has mapped.
pub fn links_of(pid: u32) -> usize {
    std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().matches("ringleader-link").count()
}

pub fn all_workers<const N: usize>(builder: ClusterBuilder) -> (Cluster, [Worker; N]) {
    let cluster = builder.start().unwrap();
    let workers = cluster.workers().try_into().unwrap();
    (cluster, workers)
}

pub fn workers<const N: usize>() -> (Cluster, [Worker; N]) {
    all_workers(builder(N))
}

/// The same numbers on every run.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, end: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % end
    }
}

/// Installs a seccomp filter for this thread, and all that it starts.
pub fn filter_system_calls(calls: &[libc::c_long], for_those: u32, for_others: u32) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32));
        steps.push(step(libc::BPF_RET, 0, for_those));
    }
    steps.push(step(libc::BPF_RET, 0, for_others));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.leak().as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the program and its steps outlive the call.
    let code = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(code, 0);
}
