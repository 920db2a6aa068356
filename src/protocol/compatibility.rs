//! Decides whether two programs can understand each other's frames.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use super::handshake::Handshake;
use crate::base::build::{build_id, file_hash};
use crate::base::log::printable;
use crate::base::{Error, ErrorKind, Result};
use crate::task::registry;

const MAX_TABLE_BYTES: u64 = 64 << 20;

/// What a worker must have in common with its leader, beside the protocol and rkyv's format.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Compatibility {
    /// It was started from the leader's own executable, so there is nothing to compare.
    Executable,
    Build,
    /// The signatures of the tasks that both have.
    Tasks,
}

impl Compatibility {
    const ALL: [Self; 3] = [Self::Executable, Self::Build, Self::Tasks];

    pub fn of(handshake: &Handshake) -> Self {
        let name = handshake.get::<String>("compatibility");
        Self::ALL.into_iter().find(|it| Some(format!("{it:?}")) == name).unwrap_or(Self::Build)
    }

    /// A handshake that describes this program.
    pub fn handshake(self) -> Handshake {
        // Without a build id the whole file must be hashed, which is worth it only if it is checked.
        let build = build_id().or_else(|| (self == Self::Build).then(file_hash));
        Handshake::default()
            .with("compatibility", format_args!("{self:?}"))
            .with("format", rkyv_format())
            .with("program", program())
            .with_some("build", build)
    }

    /// Compares a peer's handshake, and its table of tasks, with this program's.
    pub fn check(self, theirs: &Handshake, table: Option<OwnedFd>) -> Result<()> {
        let ours = self.handshake();
        let their_program = theirs.get::<String>("program").unwrap_or_default();
        let differ = |what: &str, their_value: &str, our_value: &str, advice: &str| {
            let why = format!(
                "{what} is `{their_value}` in the worker ({their_program}) \
                 and `{our_value}` in the leader ({}){advice}",
                program()
            );
            Err(Error::new(ErrorKind::Refused, why))
        };
        let field = |name| [theirs, &ours].map(|side| side.get::<String>(name).unwrap_or_default());
        let ([their_format, our_format], [their_build, our_build]) =
            (field("format"), field("build"));
        if their_format != our_format {
            return differ("rkyv's format", &their_format, &our_format, "");
        }
        if self != Self::Tasks {
            let advice = "; to compare only their tasks, use `allow_other_builds`";
            return match their_build == our_build {
                true => Ok(()),
                false => differ("the build", &their_build, &our_build, advice),
            };
        }
        let table =
            table.ok_or(io::ErrorKind::NotFound.into()).and_then(read_table).map_err(|cause| {
                Error::new(ErrorKind::Refused, format!("cannot read its tasks: {cause}"))
            })?;
        let signatures: HashMap<_, _> = table.lines().filter_map(|it| it.split_once(' ')).collect();
        for (id, task) in registry::all() {
            let ours = task.full_signature();
            if let Some(theirs) = signatures.get(&*format!("{id:x}")).filter(|it| **it != ours) {
                return differ(&format!("task `{}`", task.name()), theirs, &ours, "");
            }
        }
        Ok(())
    }
}

/// This program's tasks in a nameless file, because they may not fit in a packet.
pub(crate) fn task_table() -> io::Result<OwnedFd> {
    let mut file = ringleader_shm::sys::nameless_file("ringleader-tasks")?;
    let lines =
        registry::all().iter().map(|(id, task)| format!("{id:x} {}\n", task.full_signature()));
    file.write_all(lines.collect::<String>().as_bytes())?;
    Ok(file.into())
}

fn read_table(fd: OwnedFd) -> io::Result<String> {
    let file = File::from(fd);
    let mut bytes = vec![0; file.metadata()?.len().min(MAX_TABLE_BYTES) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(printable(&bytes))
}

/// Rkyv's cargo features choose these, for the whole program.
pub(super) fn rkyv_format() -> String {
    let order = match rkyv::to_bytes::<rkyv::rancor::Failure>(&1_u16) {
        Ok(bytes) if bytes[0] == 1 => "little",
        _ => "big",
    };
    let (width, align) =
        (size_of::<rkyv::Archived<usize>>() * 8, align_of::<rkyv::Archived<u64>>());
    format!("0.8, {order}-endian, {width}-bit pointers, aligned to {align}")
}

fn program() -> &'static str {
    static PATH: OnceLock<String> = OnceLock::new();
    PATH.get_or_init(|| std::env::current_exe().unwrap_or_default().display().to_string())
}
