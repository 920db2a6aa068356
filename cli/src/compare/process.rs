//! Runs an executable to its end, on a worker. If it hangs, the job's timeout kills the worker's
//! process group, and so also whatever the executable has started.

use std::collections::VecDeque;
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::Duration;

use ringleader::{Context, data, task};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::output::Result;

/// How much of the end of each output is kept.
const KEPT_BYTES: usize = 16 << 20;
/// A process that the executable has left behind can keep its output open for ever.
const OUTPUT_GRACE: Duration = Duration::from_secs(1);
const CAUSE_LINES: usize = 5;
/// What Rust prints for a panic.
pub const PANIC: &str = " panicked at ";

#[data]
#[derive(Clone)]
pub struct Executable {
    /// On the leader's host.
    pub path: PathBuf,
    /// The artifact that brings it to other hosts.
    pub artifact: Option<String>,
    /// The folder of its package, in which cargo would run it.
    pub package: Option<PathBuf>,
}

impl Executable {
    pub fn command(&self) -> Result<Command> {
        let mut command = match &self.artifact {
            Some(name) => Command::new(Context::current().artifact(name)?.path()),
            None => Command::new(&self.path),
        };
        // Another host need not have it.
        if let Some(folder) = self.package.as_ref().filter(|it| it.is_dir()) {
            command.current_dir(folder).env("CARGO_MANIFEST_DIR", folder);
        }
        Ok(command)
    }
}

/// `count` CPUs, from the one on which the scheduler has woken this worker, which is likely idle.
#[task]
pub fn choose_cpus(count: usize) -> Result<Vec<usize>> {
    let (allowed, current) = (sched_getaffinity(None)?, sched_getcpu());
    let all = (current..CpuSet::MAX_CPU).chain(0..current);
    let cpus: Vec<_> = all.filter(|&cpu| allowed.is_set(cpu)).take(count).collect();
    match cpus.len() {
        found if found < count => Err(format!("--cpus is {count}, but it has {found}").into()),
        _ => Ok(cpus),
    }
}

/// Runs `work` on a thread that has only `cpus`, as the processes that it starts then have.
fn pinned<T: Send>(cpus: &[usize], work: impl FnOnce() -> T + Send) -> Result<T> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    let pin_and_work = || sched_setaffinity(None, &set).map(|()| work());
    let outcome = std::thread::scope(|scope| scope.spawn(pin_and_work).join().unwrap());
    outcome.map_err(|cause| format!("cannot pin to the CPUs {cpus:?}: {cause}").into())
}

/// A folder that lasts as long as this worker. A hang or Ctrl-C kills the worker outright, so a shell
/// outside its process group waits for the end of its stdin, and then removes the folder.
pub fn scratch_folder() -> Result<PathBuf> {
    static MADE: OnceLock<(PathBuf, Child)> = OnceLock::new();
    if let Some((path, _)) = MADE.get() {
        return Ok(path.clone());
    }
    let folder = tempfile::TempDir::with_prefix("ringleader-compare-")
        .map_err(|cause| format!("needs a temporary folder: {cause}"))?;
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"read -r line; rm -rf "$0""#]).arg(folder.path()).process_group(0);
    let remover = shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let remover = remover.map_err(|cause| format!("needs `sh`: {cause}"))?;
    Ok(MADE.get_or_init(|| (folder.keep(), remover)).0.clone())
}

pub struct Ended {
    pub status: ExitStatus,
    stdout: Tail,
    pub stderr: Tail,
}

impl Ended {
    /// With `cpus`, the process is pinned to them.
    pub fn run(command: &mut Command, cpus: Option<&[usize]>) -> Result<Self> {
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = match cpus {
            Some(cpus) => pinned(cpus, || command.spawn())?,
            None => command.spawn(),
        };
        let mut child = child.map_err(|cause| format!("cannot be run: {cause}"))?;
        let stdout = Tail::of(child.stdout.take().unwrap());
        let stderr = Tail::of(child.stderr.take().unwrap());
        Ok(Self { status: child.wait()?, stdout, stderr })
    }

    pub fn stdout(&self) -> Result<String> {
        Some(self.stdout.text())
            .filter(|text| text.len() < KEPT_BYTES)
            .ok_or_else(|| format!("printed {} MiB or more", KEPT_BYTES >> 20).into())
    }

    pub fn check(&self) -> Result {
        if self.status.success() { Ok(()) } else { Err(self.describe().into()) }
    }

    /// Its status, and the start of its last panic or else its last words.
    pub fn describe(&self) -> String {
        let stderr = self.stderr.text();
        let is_routine = |line: &str| {
            let starts = ["Benchmarking ", "Gnuplot not found", "note: "];
            line.is_empty() || starts.iter().any(|it| line.starts_with(it))
        };
        let lines: Vec<_> = stderr.lines().filter(|it| !is_routine(it)).collect();
        let panic = lines.iter().rposition(|it| it.contains(PANIC));
        let start = panic.unwrap_or(lines.len().saturating_sub(CAUSE_LINES));
        let words = (lines[start..].iter().take(CAUSE_LINES))
            .take_while(|&&it| it != "stack backtrace:")
            .map(|it| format!("\n{it:.300}"));
        format!("ended with {}{}", self.status, String::from_iter(words))
    }
}

/// The end of what has come through a pipe.
pub struct Tail {
    bytes: Arc<Mutex<VecDeque<u8>>>,
    closed: mpsc::Receiver<()>,
}

impl Tail {
    fn of(mut pipe: impl Read + Send + 'static) -> Self {
        let (open, closed) = mpsc::channel();
        let tail = Self { bytes: Arc::default(), closed };
        let bytes = tail.bytes.clone();
        std::thread::spawn(move || {
            let (_open, mut chunk) = (open, [0; 1 << 16]);
            while let Ok(len @ 1..) = pipe.read(&mut chunk) {
                let mut bytes = bytes.lock().unwrap();
                bytes.extend(&chunk[..len]);
                let excess = bytes.len().saturating_sub(KEPT_BYTES);
                bytes.drain(..excess);
            }
        });
        tail
    }

    pub fn text(&self) -> String {
        let _ = self.closed.recv_timeout(OUTPUT_GRACE);
        String::from_utf8_lossy(self.bytes.lock().unwrap().make_contiguous()).into()
    }
}
