//! `ringleader hosts`.

use std::io::Write;
use std::path::PathBuf;

use ringleader::launcher::{MachineFile, MachineFormat};

use crate::output::{Result, print};

#[derive(clap::Args)]
pub struct Options {
    /// The file, with a line such as `4*user@host:22` for each host
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Format {
    /// The tool that the machine file was written for: julia (the default), mpich, open-mpi,
    /// grid-engine or gnu-parallel
    #[arg(long, env = "RINGLEADER_MACHINE_FORMAT", value_parser = parse_format)]
    format: Option<Named>,
}

/// An empty variable is as good as none, as it is for a cluster.
type Named = Option<MachineFormat>;

fn parse_format(text: &str) -> ringleader::Result<Named> {
    (!text.trim().is_empty()).then(|| text.parse()).transpose()
}

impl Format {
    pub fn read(self, file: PathBuf) -> ringleader::Result<MachineFile> {
        match self.format.flatten() {
            Some(format) => MachineFile::read_as(file, format),
            None => MachineFile::read(file),
        }
    }
}

pub fn run(options: Options) -> Result {
    let file = options.format.read(options.file)?;
    for warning in file.warnings() {
        let _ = writeln!(std::io::stderr(), "ringleader: warning: {warning}");
    }
    print(&file.to_string())
}
