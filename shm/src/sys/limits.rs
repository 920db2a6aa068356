//! The limits that this process runs under.

use std::fs::read_to_string;
use std::io;
use std::path::Path;

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

/// The memory that this process can use: the machine's, or its cgroup's limit if that is less.
pub fn memory_limit() -> usize {
    let system = rustix::system::sysinfo();
    let machine = system.totalram as usize * system.mem_unit as usize;
    let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(Path::new("/sys/fs/cgroup"), &membership).map_or(machine, |it| it.min(machine))
}

/// The least memory limit on the way from the process's cgroup to the root, in either version.
fn cgroup_limit(mount: &Path, membership: &str) -> Option<usize> {
    let limits = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read =
            |group| read_to_string(root.join::<&Path>(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    });
    limits.min()
}

/// Makes room for `needed` descriptors of the library's, as far as the hard limit allows.
pub fn allow_descriptors(needed: u64) {
    const USUAL_LIMIT: u64 = 1024;
    // Half of the usual limit is left to the program itself.
    if needed <= USUAL_LIMIT / 2 {
        return;
    }
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return };
    let wanted = (USUAL_LIMIT + needed).min(hard);
    if soft < wanted {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, wanted, hard);
    }
}

/// Lowers the limit on this process's private writable memory for good.
pub fn limit_data_size(bytes: u64) -> io::Result<()> {
    let bytes = bytes.min(getrlimit(Resource::RLIMIT_DATA)?.1);
    Ok(setrlimit(Resource::RLIMIT_DATA, bytes, bytes)?)
}

/// The size of the largest file that this process may make.
pub fn file_size_limit() -> u64 {
    getrlimit(Resource::RLIMIT_FSIZE).map_or(RLIM_INFINITY, |(soft, _)| soft)
}

/// How many descriptors this process may have open.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(RLIM_INFINITY, |(soft, _)| soft)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_enclosing_cgroup_sets_the_limit() {
        let mount = std::env::temp_dir().join(format!("ringleader-cgroup-{}", std::process::id()));
        for (file, text) in [
            ("a/b/memory.max", "max\n"),
            ("a/memory.max", "2048\n"),
            ("memory.max", "4096\n"),
            ("memory/c/memory.limit_in_bytes", "1024\n"),
        ] {
            std::fs::create_dir_all(mount.join(file).parent().unwrap()).unwrap();
            std::fs::write(mount.join(file), text).unwrap();
        }
        assert_eq!(cgroup_limit(&mount, "0::/a/b\n"), Some(2048));
        assert_eq!(cgroup_limit(&mount, "0::/not/mounted\n"), Some(4096));
        assert_eq!(cgroup_limit(&mount, "3:cpu:/a\n4:memory:/c\n"), Some(1024));
        assert_eq!(cgroup_limit(&mount, "3:cpu:/a\n"), None);
        std::fs::remove_dir_all(mount).unwrap();
    }
}
