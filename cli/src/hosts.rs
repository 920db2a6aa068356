//! `ringleader hosts`.

use std::io::Write;
use std::path::PathBuf;

use ringleader::launcher::{MachineFile, MachineFormat};

use crate::output::{Result, print};

#[derive(clap::Args)]
pub struct Options {
    /// The file, with a line such as `4*user@host:22` for each host
    file: PathBuf,
    /// The tool that it was written for: julia (the default), mpich, open-mpi, grid-engine or
    /// gnu-parallel
    #[arg(long, env = "RINGLEADER_MACHINE_FORMAT", value_parser = parse_format)]
    format: Option<Format>,
}

/// An empty variable is as good as none, as it is for a cluster.
type Format = Option<MachineFormat>;

fn parse_format(text: &str) -> ringleader::Result<Format> {
    (!text.trim().is_empty()).then(|| text.parse()).transpose()
}

pub fn run(options: Options) -> Result {
    let file = match options.format.flatten() {
        Some(format) => MachineFile::read_as(options.file, format)?,
        None => MachineFile::read(options.file)?,
    };
    for warning in file.warnings() {
        let _ = writeln!(std::io::stderr(), "ringleader: warning: {warning}");
    }
    print(&file.to_string())
}
