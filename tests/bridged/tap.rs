//! A TCP proxy on loopback that records, alters or swallows what passes.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// The bytes of one connection: toward the bridge, and back.
pub type Recording = [Vec<u8>; 2];

#[derive(Default)]
struct Shared {
    connections: Mutex<Vec<Recording>>,
    is_cut: AtomicBool,
    must_alter: AtomicBool,
}

pub struct Tap {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

impl Tap {
    pub fn before(bridge: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let tap = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = tap.shared.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten().filter(|_| !shared.is_cut.load(SeqCst)) {
                let Ok(far) = TcpStream::connect(bridge) else { continue };
                let mut connections = shared.connections.lock().unwrap();
                let at = connections.len();
                connections.push(Recording::default());
                for (way, ends) in [[&near, &far], [&far, &near]].into_iter().enumerate() {
                    let (shared, ends) = (shared.clone(), ends.map(|it| it.try_clone().unwrap()));
                    std::thread::spawn(move || shared.copy(at, way, ends));
                }
            }
        });
        tap
    }

    pub fn recordings(&self) -> Vec<Recording> {
        self.shared.connections.lock().unwrap().clone()
    }

    /// How many bytes have passed, both ways.
    pub fn bytes(&self) -> usize {
        self.shared.connections.lock().unwrap().iter().flatten().map(Vec::len).sum()
    }

    /// While it is cut, nothing passes, not even the end of a connection.
    pub fn cut(&self, is_cut: bool) {
        self.shared.is_cut.store(is_cut, SeqCst);
    }

    /// Flips a bit of the next bytes from the bridge.
    pub fn alter(&self) {
        self.shared.must_alter.store(true, SeqCst);
    }
}

impl Shared {
    fn copy(&self, connection: usize, way: usize, [mut from, mut to]: [TcpStream; 2]) {
        to.set_nodelay(true).unwrap();
        let mut bytes = vec![0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut bytes) {
            bytes[len - 1] ^= u8::from(way == 1 && self.must_alter.swap(false, SeqCst));
            if !self.is_cut.load(SeqCst) {
                self.connections.lock().unwrap()[connection][way].extend(&bytes[..len]);
                let _ = to.write_all(&bytes[..len]);
            }
        }
        match self.is_cut.load(SeqCst) {
            true => std::mem::forget(to),
            false => drop(to.shutdown(Shutdown::Write)),
        }
    }
}

pub fn contains(haystack: &[u8], needle: &[u8]) -> bool {
    haystack.windows(needle.len()).any(|window| window == needle)
}
