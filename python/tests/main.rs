//! Runs the Python tests, and tests what Rust programs do with Python. The first test to need it makes
//! a virtual environment in the target folder.

mod from_rust;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

ringleader::init_tests!();

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// The environment's interpreter. It starts the test's watchdog.
fn python() -> &'static Path {
    static PYTHON: LazyLock<PathBuf> = LazyLock::new(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("python");
        let library = std::env::current_exe().unwrap().with_file_name("lib_native.so");
        let mut command = Command::new(format!("{PACKAGE}/tests/environment.sh"));
        let status = command.args([&folder, &library]).status().unwrap();
        assert!(status.success(), "these tests need `python3` 3.11 or later, with `venv`");
        folder.join("bin/python")
    });
    support::watchdog_for(Duration::from_secs(900));
    let python = &*PYTHON;
    support::watchdog();
    python
}

#[test]
fn the_python_tests_pass() {
    let mut pytest = Command::new(python());
    support::watchdog_for(Duration::from_secs(900));
    // Most of them wait for other processes.
    pytest.args(["-P", "-m", "pytest", "-q", "-rs", "-n3", "-p", "no:cacheprovider"]);
    // Each worker would otherwise compile pandas and scikit-learn anew.
    pytest.env_remove("PYTHONDONTWRITEBYTECODE");
    assert!(pytest.current_dir(PACKAGE).status().unwrap().success());
}

#[test]
fn an_executor_shows_in_top_with_the_function_that_it_runs() {
    let script = "import ringleader, sys, time
def ponder(): time.sleep(600)
executor = ringleader.Executor(2)
executor.submit(ponder)
print(flush=True)
sys.stdin.read()
executor.kill_workers()";
    let mut command = Command::new(python());
    command.args(["-P", "-c", script]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    support::until(|| {
        let clusters = ringleader::status::named_clusters().unwrap();
        let Some(cluster) = clusters.iter().find(|it| it.pid == child.id()) else { return false };
        assert_eq!(cluster.name.as_deref(), Some("python -c"));
        cluster.workers.iter().any(|it| it.task.as_ref().is_some_and(|task| task.0 == "ponder"))
    });
    assert!(child.wait().unwrap().success());
}
