//! Executors of other languages, which measure themselves.
//!
//! A script prints an empty line when it is ready. Then it answers each request, a line such as
//! `call` or `map 10`, with a line of p50 and p99 in nanoseconds and a rate. It ends with its input.

use std::cell::{LazyCell, RefCell};
use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use crate::measure::{NOTHING, Sample};

#[derive(Clone, Copy)]
pub struct Executor {
    pub name: &'static str,
    interpreter: &'static str,
    script: &'static str,
}

pub const JULIA: Executor =
    Executor { name: "Julia Distributed", interpreter: "julia", script: "distributed.jl" };
pub const PYTHON: Executor =
    Executor { name: "Python's process pool", interpreter: "python3", script: "process_pool.py" };

impl Executor {
    pub fn is_installed(self) -> bool {
        Command::new(self.interpreter).arg("--version").output().is_ok_and(|it| it.status.success())
    }

    /// The script runs from the first sample until the result is dropped.
    pub fn sampler(self, request: String) -> impl Fn() -> Sample {
        let script = LazyCell::new(move || RefCell::new(Script::start(self)));
        move || script.borrow_mut().ask(&request)
    }
}

/// Prints the table of the Python package, if `python3` has that.
pub fn print_python_pools(filters: &[&str]) {
    let probe = Command::new("python3").args(["-c", "import numpy, ringleader"]).output();
    if probe.is_ok_and(|it| it.status.success()) {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/python_pools.py");
        assert!(Command::new("python3").arg(script).args(filters).status().unwrap().success());
    }
}

struct Script(Child, Lines<BufReader<ChildStdout>>);

impl Script {
    fn start(Executor { interpreter, script, .. }: Executor) -> Self {
        let mut command = Command::new(interpreter);
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts").join(script));
        // Julia reports each worker that is killed.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut script = Self(child, lines);
        script.answer();
        script
    }

    fn answer(&mut self) -> String {
        self.1.next().expect("a script has failed: run it by hand to see why").unwrap()
    }

    fn ask(&mut self, request: &str) -> Sample {
        writeln!(self.0.stdin.as_mut().unwrap(), "{request}").unwrap();
        let figures: Vec<_> = self.answer().split(' ').map(|it| it.parse().unwrap()).collect();
        Sample { p50: figures[0], p99: figures[1], rate: figures[2], ..NOTHING }
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        // This closes its input first.
        let _ = self.0.wait();
    }
}
