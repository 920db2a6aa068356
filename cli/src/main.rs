//! The `ringleader` command. It exits with 1 on a failure, and with 2 on a mistake in its arguments.

mod bench;
mod bridge;
mod columns;
mod compare;
mod drawing;
mod hosts;
mod output;
mod ping;
mod pipelines;
mod ps;
mod text;
mod top;
mod units;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use output::{Result, print};
use ringleader::Key;

/// Watch programs that use ringleader, and let them run their workers on other hosts
#[derive(Parser)]
#[command(name = "ringleader", version)]
#[command(after_help = "It exits with 1 on a failure, and with 2 on a mistake in its arguments.")]
enum Command {
    /// List your named clusters and their workers
    ///
    /// A program names its cluster with `.name(..)`, or is started with RINGLEADER_NAME=NAME.
    Ps {
        /// Print JSON, with times in seconds and sizes in bytes
        #[arg(long)]
        json: bool,
    },
    /// Watch the workers of your named clusters
    Top {
        /// Only the clusters of this name
        name: Option<String>,
    },
    /// Measure calls on this machine, and advise on the wait policy and pinning
    Bench {
        /// Print JSON, with times in seconds and sizes in bytes
        #[arg(long)]
        json: bool,
    },
    /// Compare two builds of criterion benchmarks, also on a noisy machine
    ///
    /// It exits with 1 if a benchmark is slower or has failed.
    #[command(override_usage = compare::USAGE)]
    Compare(compare::Options),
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
    Hosts(hosts::Options),
    /// Print completions for a shell, as in `source <(ringleader completions bash)`
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn run(command: Command) -> Result {
    match command {
        Command::Ps { json } => ps::run(json),
        Command::Top { name } => top::run(name),
        Command::Bench { json } => bench::run(json),
        Command::Compare(options) => compare::run(options),
        Command::Keygen { file } => Ok(Key::generate()?.write_new(file)?),
        Command::Bridge(options) => bridge::run(options),
        Command::Ping(options) => ping::run(options),
        Command::Hosts(options) => hosts::run(options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "ringleader", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
    }
}

#[ringleader::main]
fn main() -> ExitCode {
    let Err(error) = run(Command::parse()) else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "ringleader: {error}");
    ExitCode::FAILURE
}
