//! `ringleader ping`.

use std::path::PathBuf;

use ringleader::{Host, Key};

use crate::output::{Result, print};
use crate::units;

#[derive(clap::Args)]
pub struct Options {
    /// The bridge, as HOST:PORT, or HOST for port 7464
    address: String,
    /// The key that the bridge has
    #[arg(long, value_name = "FILE", env = "RINGLEADER_KEY_FILE")]
    key_file: PathBuf,
    /// For a bridge that leaves its traffic unencrypted
    #[arg(long)]
    plain: bool,
}

pub fn run(options: Options) -> Result {
    let host = Host::bridge(options.address, &Key::read(options.key_file)?);
    let info = if options.plain { host.plain() } else { host }.ping()?;
    let lines = [
        ("host", info.name),
        ("version", info.version),
        ("target", info.target),
        ("cores", info.cores.to_string()),
        ("memory", units::size(info.memory)),
        ("load", format!("{:.2}", info.load)),
        ("uptime", units::time(info.uptime)),
        ("jobs served", info.jobs_served.to_string()),
        ("clients", info.clients.to_string()),
        ("programs", if info.accepts_programs { "accepted" } else { "not accepted" }.into()),
        ("round trip", units::time(info.round_trip)),
    ];
    print(&lines.map(|(name, value)| format!("{name:<12} {value}\n")).concat())
}
