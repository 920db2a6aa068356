//! Runs whole programs.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::support;

/// Runs a program to its end, and returns its exit code, stdout and stderr.
pub fn run(command: &mut Command) -> (Option<i32>, String, String) {
    support::watchdog();
    let output = command.output().unwrap();
    let text = |bytes: Vec<u8>| bytes.into_iter().map(char::from).collect();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

pub fn command(program: impl AsRef<OsStr>, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments);
    command
}

/// A program that is killed when the test ends.
pub struct Running(pub Child);

impl Running {
    /// Also returns its stdout, line by line.
    pub fn start(command: &mut Command) -> (Self, impl Iterator<Item = String> + use<>) {
        support::watchdog();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        (Self(child), lines)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
