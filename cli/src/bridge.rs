//! `ringleader bridge`.

use std::path::PathBuf;

use ringleader::{Bridge, Key};

use crate::output::{Result, print};
use crate::units;

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen; port 0 is any [default: 127.0.0.1:7464]
    #[arg(long, value_name = "ADDRESS", requires = "key_file")]
    listen: Option<String>,
    /// The key that clients must have
    #[arg(
        long,
        value_name = "FILE",
        env = "RINGLEADER_KEY_FILE",
        required_unless_present = "socket"
    )]
    key_file: Option<PathBuf>,
    /// Leave the traffic unencrypted; clients must choose that too
    #[arg(long)]
    plain: bool,
    /// Run this executable as the workers, and no other
    #[arg(long, value_name = "PATH", group = "programs")]
    program: Option<PathBuf>,
    /// Run whatever executable a client sends
    #[arg(long, group = "programs", requires = "store")]
    accept_programs: bool,
    /// Keep the programs and artifacts that clients send in this folder
    #[arg(long, value_name = "DIR", requires = "programs")]
    store: Option<PathBuf>,
    /// The most that the store holds, such as 500M or 20GiB [default: 10GiB]
    #[arg(long, value_name = "SIZE", requires = "store", value_parser = units::parse_size)]
    store_limit: Option<u64>,
    /// Also offer one worker that clients share, and that keeps its state
    #[arg(long, requires = "program")]
    shared: bool,
    /// Offer that worker to your own processes through this Unix socket
    #[arg(long, value_name = "PATH", requires = "program")]
    socket: Option<PathBuf>,
}

pub fn run(options: Options) -> Result {
    let mut builder = Bridge::builder();
    if let Some(address) = options.listen {
        builder = builder.listen(address);
    }
    if let Some(file) = options.key_file {
        builder = builder.key(&Key::read(file)?);
    }
    if options.plain {
        builder = builder.plain();
    }
    if let Some(program) = options.program {
        builder = builder.program(program);
    }
    if options.accept_programs {
        builder = builder.accept_programs();
    }
    if let Some(folder) = options.store {
        builder = builder.store(folder);
    }
    if let Some(bytes) = options.store_limit {
        builder = builder.store_limit(bytes);
    }
    if options.shared {
        builder = builder.shared();
    }
    if let Some(path) = &options.socket {
        builder = builder.socket(path);
    }
    let bridge = builder.bind()?;
    bridge
        .address()
        .into_iter()
        .try_for_each(|address| print(&format!("listening on {address}\n")))?;
    options.socket.into_iter().try_for_each(|path| print(&format!("listening on {path:?}\n")))?;
    bridge.serve()
}
