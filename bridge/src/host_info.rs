//! What a host is, and whether a program can run on it.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use elf::ElfStream;
use elf::abi::{EM_AARCH64, EM_X86_64, PT_INTERP, SHT_GNU_VERNEED};
use elf::endian::AnyEndian;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// What a bridge says about itself and its host.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct HostInfo {
    pub name: String,
    pub version: String,
    pub target: String,
    pub cores: usize,
    pub memory: u64,
    pub load: f64,
    pub uptime: Duration,
    pub jobs_served: u64,
    pub clients: usize,
    pub accepts_programs: bool,
}

/// The CPUs that this process may use, by its affinity and its cgroup.
fn usable_cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl HostInfo {
    /// Those of a bridge that has just started here.
    pub(crate) fn of_this_host() -> Self {
        let libc = ringleader_shm::sys::glibc_version();
        let libc = libc.map_or("musl".into(), |version| format!("gnu (glibc {version})"));
        Self {
            name: rustix::system::uname().nodename().to_string_lossy().into(),
            version: env!("CARGO_PKG_VERSION").into(),
            target: format!("{}-linux-{libc}", std::env::consts::ARCH),
            cores: usable_cpus(),
            memory: ringleader_shm::sys::memory_limit() as u64,
            load: ringleader_shm::sys::load_average(),
            uptime: Duration::ZERO,
            jobs_served: 0,
            clients: 0,
            accepts_programs: false,
        }
    }
}

/// What an executable needs of its host. A script needs nothing that can be checked.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Runtime {
    machine: Option<u16>,
    loader: Option<String>,
    glibc: Option<Vec<u32>>,
}

fn version_in(text: &str) -> Option<Vec<u32>> {
    text.split('.').map(|part| part.parse().ok()).collect()
}

fn architecture(machine: u16) -> String {
    match machine {
        EM_X86_64 => "x86_64".into(),
        EM_AARCH64 => "aarch64".into(),
        other => format!("ELF machine {other}"),
    }
}

impl Runtime {
    pub fn of(file: &File) -> Result<Self> {
        let mut start = [0; 2];
        if file.read_exact_at(&mut start, 0).is_ok() && start == *b"#!" {
            return Ok(Self::default());
        }
        let elf = ElfStream::<AnyEndian, _>::open_stream(file)
            .map_err(|cause| Error::invalid(format!("it is not an executable: {cause}")))?;
        let loader = elf.segments().iter().find(|it| it.p_type == PT_INTERP).and_then(|segment| {
            let mut path = vec![0; segment.p_filesz.min(4096) as usize];
            file.read_exact_at(&mut path, segment.p_offset).ok()?;
            Some(String::from_utf8_lossy(&path).trim_end_matches('\0').to_owned())
        });
        Ok(Self { machine: Some(elf.ehdr.e_machine), loader, glibc: newest_glibc(elf) })
    }

    pub fn loader(&self) -> Option<&str> {
        self.loader.as_deref()
    }

    /// Fails if it cannot run on this host.
    pub fn check(&self) -> Result<()> {
        let has_loader = self.loader().is_none_or(|it| Path::new(it).exists());
        self.check_for(std::env::consts::ARCH, has_loader, ringleader_shm::sys::glibc_version())
    }

    /// The same for a host with this architecture and this version of glibc.
    pub(crate) fn check_for(
        &self,
        here: &str,
        has_loader: bool,
        libc: Option<String>,
    ) -> Result<()> {
        if let Some(built_for) = self.machine.map(architecture).filter(|it| it != here) {
            return Err(Error::refused(format!(
                "the program is for {built_for}, and this host is {here}"
            )));
        }
        if let Some(loader) = self.loader.as_ref().filter(|_| !has_loader) {
            return Err(Error::refused(format!(
                "the program needs the loader {loader} of its C library, which this host lacks"
            )));
        }
        match (&self.glibc, libc) {
            (Some(needed), Some(libc)) if version_in(&libc).is_some_and(|it| it < *needed) => {
                let needed = needed.iter().map(u32::to_string).collect::<Vec<_>>().join(".");
                Err(Error::refused(format!(
                    "the program needs glibc {needed}, and this host has {libc}"
                )))
            }
            _ => Ok(()),
        }
    }
}

/// The names of the versions that it needs are among its dynamic strings.
fn newest_glibc(mut elf: ElfStream<AnyEndian, impl Read + Seek>) -> Option<Vec<u32>> {
    let needs = elf.section_headers().iter().find(|it| it.sh_type == SHT_GNU_VERNEED)?;
    let strings = *elf.section_headers().get(needs.sh_link as usize)?;
    let names = elf.section_data(&strings).ok()?.0.split(|&byte| byte == 0);
    names
        .filter_map(|name| version_in(std::str::from_utf8(name).ok()?.strip_prefix("GLIBC_")?))
        .max()
}
