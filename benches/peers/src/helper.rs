//! The other process of a reference: this executable, started again.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Signal, set_parent_process_death_signal};

pub const FLAG: &str = "--helper";

/// It is killed when this is dropped.
pub struct Helper(pub Child, String);

impl Helper {
    /// Returns once the helper has called [`ready`].
    pub fn start(arguments: &[&str]) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(FLAG).args(arguments).stdout(Stdio::piped());
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        let mut helper = Self(command.spawn().unwrap(), String::new());
        let said = BufReader::new(helper.0.stdout.as_mut().unwrap()).read_line(&mut helper.1);
        assert!(said.unwrap() > 0, "the helper failed");
        helper
    }

    /// That of a helper which has called [`listening`].
    pub fn address(&self) -> &str {
        self.1.trim()
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn ready() {
    println!();
}

/// Like [`ready`].
pub fn listening(address: SocketAddr) {
    println!("{address}");
}

/// Waits for the one connection of a helper.
pub fn accept() -> TcpStream {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listening(listener.local_addr().unwrap());
    listener.accept().unwrap().0
}
