//! Tells of a process's death before the kernel has freed its memory, which takes 100 ms for each GiB.
//!
//! The last thread to exit frees the memory, and only then closes its descriptors and fires the pidfd.
//! So a worker starts a *sentinel*: an idle thread with a descriptor table of its own, which holds only
//! the writing end of a pipe. If the sentinel is the last thread, the other table is closed at once, and
//! the link's socket hangs up. If it is not, the pipe does.
//!
//! Either is only a hint. `/proc` then shows whether every thread has let go of the memory, after which
//! none can run the program's code again. A robust futex would give the same hint, but epoll cannot wait
//! for one.

use std::fs;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::fs::FileType;

use super::socket::wait_readable;
use super::thread::spawn_with;

/// A stack counts against a worker's memory limit.
const STACK: usize = 64 << 10;
/// A small process has ended altogether after this long.
const PAUSE: Duration = Duration::from_micros(200);
/// How many pauses the threads get to find a CPU and exit.
const PAUSES: usize = 40;
/// The place of `exit_code` in `/proc/PID/stat`, counted from the field after the name.
const EXIT_CODE: usize = 49;

/// A sentinel of this process, which may not have its own table yet.
pub struct StartingSentinel {
    pipe: (PipeReader, PipeWriter),
    has_own_table: mpsc::Receiver<bool>,
}

impl StartingSentinel {
    /// `None` if no thread or descriptor is left. A death is then seen later.
    pub fn start() -> Option<Self> {
        let (pipe, (tell, has_own_table)) = (io::pipe().ok()?, mpsc::channel());
        let writer = pipe.1.as_raw_fd().cast_unsigned();
        let run = move || {
            let has_own_table = close_range(writer + 1, u32::MAX, libc::CLOSE_RANGE_UNSHARE)
                && (writer == 0 || close_range(0, writer - 1, 0));
            let _ = tell.send(has_own_table);
            if has_own_table {
                loop {
                    std::thread::park();
                }
            }
        };
        let thread = std::thread::Builder::new().name("rl-sentinel".into()).stack_size(STACK);
        spawn_with(thread, run).ok().map(|_| Self { pipe, has_own_table })
    }

    /// `None` before Linux 5.9, or if the system call is forbidden.
    pub fn finish(self) -> Option<Sentinel> {
        self.has_own_table.recv().ok()?.then(|| Sentinel(self.pipe.0.into()))
    }
}

fn close_range(first: u32, last: u32, flags: u32) -> bool {
    // SAFETY: the sentinel closes only copies in a table of its own, and never uses a descriptor.
    unsafe { libc::syscall(libc::SYS_close_range, first, last, flags) == 0 }
}

/// The reading end of the pipe, for the supervisor. It hangs up when the sentinel has exited.
#[derive(Debug)]
pub struct Sentinel(OwnedFd);

impl Sentinel {
    /// Takes it from the end of the descriptors that came with a handshake, if it is there.
    pub fn take_from(descriptors: &mut Vec<OwnedFd>) -> Option<Self> {
        let is_pipe = |fd: &mut OwnedFd| {
            rustix::fs::fstat(fd).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_fifo())
        };
        descriptors.pop_if(is_pipe).map(Self)
    }

    /// After a hint: how the process has failed, if it can run no more but has yet to end. It may wait
    /// for some milliseconds. One that exits in order is left to finish.
    pub fn early_exit_status(&self, pid: u32, pidfd: BorrowedFd<'_>) -> Option<ExitStatus> {
        let is_readable = |fd, wait| wait_readable(&[fd], Some(Instant::now() + wait)).is_some();
        let process = PathBuf::from(format!("/proc/{pid}"));
        let is_dying = || is_readable(self.as_fd(), Duration::ZERO) || has_left_memory(&process);
        if is_readable(pidfd, Duration::ZERO) || !is_dying() || !is_proc_ours() {
            return None;
        }
        let mut pauses = (0..PAUSES).take_while(|_| !is_readable(pidfd, PAUSE));
        pauses.find(|_| have_all_left_memory(&process.join("task")).unwrap_or(false))?;
        // Read any sooner, this file would make us a user of the memory, and perhaps its last.
        let stat = fs::read(process.join("stat")).ok()?;
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let status = ExitStatus::from_raw(fields.split_whitespace().nth(EXIT_CODE)?.parse().ok()?);
        // Once it has ended, its number may be another's.
        (!status.success() && !is_readable(pidfd, Duration::ZERO)).then_some(status)
    }
}

impl AsFd for Sentinel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// That of another PID namespace has other numbers.
fn is_proc_ours() -> bool {
    fs::read_link("/proc/self").is_ok_and(|it| it == Path::new(&std::process::id().to_string()))
}

/// A thread finds its executable through its memory.
fn has_left_memory(thread: &Path) -> bool {
    fs::read_link(thread.join("exe")).is_err_and(|it| it.kind() == io::ErrorKind::NotFound)
}

fn have_all_left_memory(threads: &Path) -> io::Result<bool> {
    // A listing can skip threads while others exit. The folder has a link for each, and two more.
    let (links, mut left) = (fs::metadata(threads)?.nlink(), 0);
    for thread in fs::read_dir(threads)? {
        left += u64::from(has_left_memory(&thread?.path()));
    }
    Ok(left + 2 == links)
}
