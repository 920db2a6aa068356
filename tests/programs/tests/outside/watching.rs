//! Programs that the environment has asked to show themselves.

use std::os::unix::fs::PermissionsExt;

use ringleader::status::named_clusters;

use crate::support::*;
use crate::{Running, command, run};

const LEADER: &str = env!("CARGO_BIN_EXE_leader");

fn pages() -> Vec<std::path::PathBuf> {
    std::fs::read_dir("/dev/shm").unwrap().map(|it| it.unwrap().path()).collect()
}

fn leader(name: &str) -> std::process::Command {
    let mut leader = command(LEADER, &["defaults"]);
    leader.env("RINGLEADER_NAME", name).env("RINGLEADER_WORKERS", "1");
    leader
}

#[test]
fn a_page_is_private_and_is_swept_after_a_kill() {
    // For a `/dev/shm` of its own.
    among_hosts("1", || {
        shell("mount -t tmpfs none /dev/shm");
        let start = |name| {
            let (leader, mut lines) = Running::start(&mut leader(name));
            lines.next().map(|_| leader).unwrap()
        };
        let _unnamed = start("");
        assert!(pages().is_empty());
        let first = start("first");
        let [page] = pages().try_into().unwrap();
        assert_eq!(page.metadata().unwrap().permissions().mode() & 0o777, 0o600);

        std::fs::File::options()
            .write(true)
            .open(&page)
            .and_then(|mut it| std::io::Write::write_all(&mut it, &[7; 64]))
            .unwrap();
        until(|| named_clusters().unwrap().len() == 1);
        drop(first);
        let second = start("second");
        assert!(pages().len() == 1 && !page.exists());
        drop(second);
        assert!(named_clusters().unwrap().is_empty() && pages().is_empty());
    });
}

#[test]
fn a_full_or_missing_dev_shm_only_turns_the_page_off() {
    among_hosts("1", || {
        for trouble in [
            "mount -t tmpfs -o size=4k none /dev/shm; echo > /dev/shm/full",
            "mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3",
        ] {
            shell(trouble);
            let (code, output, warning) = run(&mut leader("named"));
            assert_eq!(
                (code, &*output, warning.lines().count()),
                (Some(0), "local\n", 1),
                "{warning}"
            );
            assert_mentions(warning, &["\"named\" has no status page", "/dev/shm"]);
            assert!(named_clusters().unwrap().is_empty());
        }
    });
}
