//! The floor: two processes and one cache line each way, with no library between them.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU32, Ordering::*};
use std::time::{Duration, Instant};

use ringleader_shm::Atomics;
use ringleader_shm::sys::MemoryFile;
use rustix::thread::futex::{self, Flags};

use crate::helper::{self, Helper};
use crate::measure::{Sample, latency, touch};

/// In words. Each direction has a counter, and a sleeper's flag on a line of its own.
const REQUEST: usize = 0;
const REPLY: usize = 64;
const ASLEEP: usize = 32;
const PAYLOAD: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wait {
    Spin,
    Futex,
    SpinThenYield,
    SpinThenFutex,
}

const WAITS: [Wait; 4] = [Wait::Spin, Wait::Futex, Wait::SpinThenYield, Wait::SpinThenFutex];

impl Wait {
    fn named(name: &str) -> Self {
        WAITS.into_iter().find(|it| format!("{it:?}") == name).unwrap()
    }
}

struct Line {
    words: Atomics<AtomicU32>,
    wait: Wait,
}

impl Line {
    fn payload(&self) -> *mut [u8] {
        let words = &self.words[PAYLOAD..];
        std::ptr::slice_from_raw_parts_mut(words.as_ptr().cast_mut().cast(), words.len() * 4)
    }

    #[inline]
    fn send(&self, at: usize, count: u32) {
        if matches!(self.wait, Wait::Spin | Wait::SpinThenYield) {
            return self.words[at].store(count, Release);
        }
        self.words[at].store(count, SeqCst);
        if self.words[at + ASLEEP].load(SeqCst) != 0 {
            let _ = futex::wake(&self.words[at], Flags::empty(), 1);
        }
    }

    #[inline]
    fn receive(&self, at: usize, count: u32) {
        let poll = || {
            (0..64).any(|_| {
                let has_come = self.words[at].load(Acquire) == count;
                if !has_come {
                    std::hint::spin_loop();
                }
                has_come
            })
        };
        match self.wait {
            Wait::Spin => while !poll() {},
            Wait::SpinThenYield => {
                while !poll() {
                    std::thread::yield_now();
                }
            }
            Wait::SpinThenFutex if poll() => {}
            Wait::SpinThenFutex => {
                let start = Instant::now();
                while !poll() {
                    if start.elapsed() > Duration::from_micros(30) {
                        return self.sleep(at, count);
                    }
                }
            }
            Wait::Futex => self.sleep(at, count),
        }
    }

    fn sleep(&self, at: usize, count: u32) {
        self.words[at + ASLEEP].store(1, SeqCst);
        while self.words[at].load(SeqCst) != count {
            let _ = futex::wait(&self.words[at], Flags::empty(), count - 1, None);
        }
        self.words[at + ASLEEP].store(0, Relaxed);
    }
}

pub struct Client {
    line: Line,
    count: u32,
    pub server: Helper,
}

/// Returns the line, and a function that starts a helper on it.
fn new_line(wait: Wait, payload_len: usize) -> (Line, impl Fn(&[&str]) -> Helper) {
    let len = PAYLOAD * 4 + payload_len;
    let file = MemoryFile::create("floor", len).unwrap();
    let line = Line { words: Atomics::over(file.map_all().unwrap()), wait };
    (line, move |more: &[&str]| {
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_fd().as_raw_fd());
        Helper::start(&[&["bare", &path, &len.to_string(), &format!("{wait:?}")], more].concat())
    })
}

/// Three processes in a row, each of which changes one byte of a shared mebibyte.
pub fn chain(wait: Wait) -> Sample {
    let (line, start) = new_line(wait, 1 << 20);
    let _stages = ["0", "1", "2"].map(|stage| start(&[stage]));
    let mut count = 0;
    latency(|| {
        count += 1;
        line.send(REQUEST, count);
        line.receive(3 * REPLY, count);
    })
}

impl Client {
    /// For each request, the server reads each cache line of `payload_len` shared bytes.
    pub fn new(wait: Wait, payload_len: usize) -> Self {
        let (line, start) = new_line(wait, payload_len);
        Self { line, count: 0, server: start(&[]) }
    }

    #[inline]
    pub fn send(&mut self) {
        self.count += 1;
        self.line.send(REQUEST, self.count);
    }

    #[inline]
    pub fn receive(&self) {
        self.line.receive(REPLY, self.count);
    }

    #[inline]
    pub fn call(&mut self) {
        self.send();
        self.receive();
    }

    pub fn call_with(&mut self, bytes: &[u8]) {
        // SAFETY: the server reads the payload only between a request and its reply.
        unsafe { &mut *self.line.payload() }.copy_from_slice(bytes);
        self.call();
    }
}

pub fn serve(arguments: &[&str]) {
    let [path, len, wait, stage @ ..] = arguments else { panic!("bad arguments") };
    let file = File::options().read(true).write(true).open(path).unwrap();
    let mapping = MemoryFile::adopt(file.into(), len.parse().unwrap()).unwrap().map_all().unwrap();
    let line = Line { words: Atomics::over(mapping), wait: Wait::named(wait) };
    helper::ready();
    if let ["near", address] = stage {
        let mut hop = Hop::new(TcpStream::connect(address).unwrap(), line.wait);
        for count in 1..u32::MAX {
            line.receive(REQUEST, count);
            hop.send();
            hop.receive();
            line.send(REPLY, count);
        }
    }
    if let [stage] = stage {
        let at = stage.parse::<usize>().unwrap() * REPLY;
        for count in 1..u32::MAX {
            line.receive(at, count);
            line.words[PAYLOAD].store(line.words[PAYLOAD].load(Relaxed) + 1, Relaxed);
            line.send(at + REPLY, count);
        }
    }
    for count in 1..u32::MAX {
        line.receive(REQUEST, count);
        // SAFETY: the client writes the payload only between a reply and the next request.
        std::hint::black_box(touch(unsafe { &*line.payload() }));
        line.send(REPLY, count);
    }
}

/// A connection between two relays. It is polled unless they use plain futexes.
struct Hop(TcpStream);

impl Hop {
    fn new(stream: TcpStream, wait: Wait) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_nonblocking(wait != Wait::Futex).unwrap();
        Self(stream)
    }

    fn send(&mut self) {
        self.0.write_all(&[0; 64]).unwrap();
    }

    fn receive(&mut self) {
        loop {
            match self.0.read(&mut [0; 64]) {
                Ok(64) => return,
                Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::yield_now(),
                _ => std::process::exit(0),
            }
        }
    }
}

/// Four processes: a line, loopback TCP, and another line.
pub fn relayed(wait: Wait) -> Sample {
    let (far, (line, start)) = (Helper::start(&["far", &format!("{wait:?}")]), new_line(wait, 0));
    let mut client = Client { line, count: 0, server: start(&["near", far.address()]) };
    latency(|| client.call())
}

pub fn relay_far(wait: &str) {
    let mut client = Client::new(Wait::named(wait), 0);
    let mut hop = Hop::new(helper::accept(), client.line.wait);
    loop {
        hop.receive();
        client.call();
        hop.send();
    }
}
