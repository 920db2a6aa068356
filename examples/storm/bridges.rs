//! Two standing bridges on loopback, which come back at their addresses when they are killed.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ringleader::{Bridge, Host, Key};

use crate::{Result, processes};

pub const FLAG: &str = "--stand-as-a-bridge";

/// A child that a killed bridge had begun to start keeps its port, until that child executes.
const LONGEST_ABSENCE: Duration = Duration::from_secs(10);

struct Standing {
    process: Child,
    address: String,
    killed_at: Option<Instant>,
}

impl Standing {
    fn start(address: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([FLAG, address]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let log = processes::folder().join("log");
        let mut process = command.stderr(std::fs::File::create(&log)?).spawn()?;
        let Some(line) = process.stdout.take().and_then(|it| BufReader::new(it).lines().next())
        else {
            process.wait()?;
            return Err(format!("no bridge at {address}: {}", std::fs::read_to_string(log)?).into());
        };
        Ok(Self { process, address: line?, killed_at: None })
    }
}

pub struct Bridges {
    key: Key,
    all: [Standing; 2],
}

impl Bridges {
    pub fn start() -> Result<Self> {
        let key = Key::generate()?;
        key.write_new(processes::folder().join("key"))?;
        // Each has an address of its own, so that no connection takes its port while it is down.
        Ok(Self { key, all: [Standing::start("127.0.0.2:0")?, Standing::start("127.0.0.3:0")?] })
    }

    pub fn hosts(&self) -> impl Iterator<Item = Host> {
        self.all.iter().map(|it| Host::bridge(&it.address, &self.key).workers(2))
    }

    /// False if that process is none of them.
    pub fn note_kill(&mut self, pid: u32) -> bool {
        let bridge =
            self.all.iter_mut().find(|it| it.process.id() == pid && it.killed_at.is_none());
        bridge.map(|it| it.killed_at = Some(Instant::now())).is_some()
    }

    pub fn are_standing(&self) -> bool {
        self.all.iter().all(|it| it.killed_at.is_none())
    }

    pub fn revive(&mut self) -> Result {
        for bridge in &mut self.all {
            let Some(killed_at) = bridge.killed_at else { continue };
            bridge.process.wait()?;
            match Standing::start(&bridge.address) {
                Ok(new) => *bridge = new,
                Err(cause) if killed_at.elapsed() > LONGEST_ABSENCE => return Err(cause),
                Err(_) => {}
            }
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
