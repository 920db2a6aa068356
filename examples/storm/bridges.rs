//! Two standing bridges on loopback, which come back at their addresses when they are killed.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use ringleader::{Bridge, Host, Key};

use crate::{Result, processes};

pub const FLAG: &str = "--stand-as-a-bridge";

pub struct Bridges {
    key: Key,
    standing: Vec<(Child, String)>,
}

fn start(address: &str) -> Result<(Child, String)> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args([FLAG, address]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let log = std::fs::File::create(processes::folder().join("log"))?;
    let mut child = command.stderr(log).spawn()?;
    let line = child.stdout.take().and_then(|it| BufReader::new(it).lines().next());
    Ok((child, line.ok_or_else(|| format!("no bridge could stand at {address}"))??))
}

impl Bridges {
    pub fn start() -> Result<Self> {
        let key = Key::generate()?;
        key.write_new(processes::folder().join("key"))?;
        // Each has an address of its own, so that no connection takes its port while it is down.
        Ok(Self { key, standing: vec![start("127.0.0.2:0")?, start("127.0.0.3:0")?] })
    }

    pub fn hosts(&self) -> impl Iterator<Item = Host> {
        self.standing.iter().map(|(_, address)| Host::bridge(address, &self.key).workers(2))
    }

    pub fn has(&self, pid: u32) -> bool {
        self.standing.iter().any(|it| it.0.id() == pid)
    }

    /// If that process was one of them.
    pub fn revive(&mut self, killed: u32) -> Result {
        if let Some(bridge) = self.standing.iter_mut().find(|it| it.0.id() == killed) {
            bridge.0.wait()?;
            *bridge = start(&bridge.1)?;
        }
        Ok(())
    }
}

/// It ends with the storm, whose end closes its stdin.
pub fn stand(address: &str) -> Result {
    let key = Key::read(processes::folder().join("key"))?;
    let bridge = Bridge::builder().listen(address).key(&key).own_program().bind()?;
    println!("{}", bridge.address().ok_or("it has no address")?);
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0)
    });
    bridge.serve()
}
