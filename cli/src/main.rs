//! The `ringleader` command. It exits with 1 on a failure, and with 2 on a mistake in its arguments.

mod bridge;
mod ping;
mod units;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use ringleader::Key;
use ringleader::launcher::MachineFile;

/// Lets programs that use ringleader run their workers on other hosts.
#[derive(Parser)]
#[command(name = "ringleader", version)]
enum Command {
    /// Write a new random key to a file that only you can read
    Keygen {
        /// The file, which must not exist yet
        file: PathBuf,
    },
    /// Stand as a bridge, which starts workers for the clusters that connect to it
    Bridge(bridge::Options),
    /// Ask a bridge what its host is
    Ping(ping::Options),
    /// Print the entries of a machine file as they are understood, and contact nothing
    Hosts {
        /// The file, with a line such as `4*user@host:22` for each host
        file: PathBuf,
    },
}

/// A reader that has gone is no failure.
fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Keygen { file } => Key::generate().and_then(|key| key.write_new(file)),
        Command::Bridge(options) => bridge::run(options),
        Command::Ping(options) => ping::run(options),
        Command::Hosts { file } => MachineFile::read(file).map(|file| print(&file.to_string())),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "ringleader: {error}");
    ExitCode::FAILURE
}
