//! Builds the benchmarks of the working tree and of a revision, for `--base`.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;

use super::process::Executable;
use crate::output::Result;

/// The old and the new executable of each bench target, by its package's folder and its name.
pub type Targets = BTreeMap<String, [Option<Executable>; 2]>;

/// From `cargo metadata`.
#[derive(Deserialize)]
struct Workspace {
    workspace_root: PathBuf,
    target_directory: PathBuf,
}

/// The message in which cargo names an executable.
#[derive(Deserialize)]
struct Built {
    manifest_path: PathBuf,
    target: Target,
    executable: PathBuf,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

/// The file is a lock, which keeps another comparison from replacing the old executables.
pub fn build(revision: &str, cargo_arguments: &[OsString]) -> Result<(Targets, File)> {
    let root = path(Command::new("git").args(["rev-parse", "--show-toplevel"]))?;
    let mut resolve = Command::new("git");
    resolve.args(["rev-parse", "--verify", "--quiet", "--end-of-options"]);
    let commit = output(resolve.arg(format!("{revision}^{{commit}}")))
        .map_err(|_| format!("this repository has no commit {revision:?}"))?;
    let manifest = path(Command::new("cargo").args(["locate-project", "--message-format=plain"]))?;
    let metadata = ["metadata", "--no-deps", "--format-version=1"];
    let workspace: Workspace =
        serde_json::from_slice(&output(Command::new("cargo").args(metadata))?)?;

    let old_target = workspace.target_directory.join("ringleader-compare/target");
    // Cargo looks for a package's workspace in the folders above it, but not past `target/package`.
    let old_root = old_target.join("package/base");
    let in_old = |path: &Path| match path.strip_prefix(&root) {
        Ok(relative) => Ok(old_root.join(relative)),
        Err(_) => Err(format!("{path:?} is outside the repository {root:?}")),
    };
    let mut targets = Targets::new();
    let mut build_side = |side: usize, root: &Path, cargo: &mut Command| -> Result {
        let messages = output(cargo.args(cargo_arguments))?;
        let lines = messages.split(|&it| it == b'\n');
        let built = lines.filter_map(|it| serde_json::from_slice::<Built>(it).ok());
        for built in built.filter(|it| it.target.kind == ["bench"]) {
            let package = built.manifest_path.parent().unwrap_or(root);
            let name = package.strip_prefix(root).unwrap_or(package).join(built.target.name);
            let (path, package) = (built.executable, Some(package.into()));
            targets.entry(name.display().to_string()).or_default()[side] =
                Some(Executable { path, artifact: None, package });
        }
        Ok(())
    };
    let cargo_bench = |manifest: &Path| {
        let mut cargo = Command::new("cargo");
        cargo.args(["bench", "--no-run", "--message-format=json-render-diagnostics"]);
        cargo.arg("--manifest-path").arg(manifest);
        cargo
    };
    build_side(1, &root, &mut cargo_bench(&manifest))
        .map_err(|cause| format!("cannot build the working tree: {cause}"))?;

    let old_lock_file = in_old(&workspace.workspace_root)?.join("Cargo.lock");
    fs::create_dir_all(in_old(&workspace.workspace_root)?)?;
    let lock = File::create(old_target.join("lock"))?;
    lock.try_lock()
        .map_err(|cause| format!("is another comparison using {old_root:?}? {cause}"))?;
    // A revision that has no lock file gets the working tree's versions of its dependencies.
    fs::copy(workspace.workspace_root.join("Cargo.lock"), old_lock_file)?;
    export(&root, OsStr::from_bytes(&commit), &old_root)?;
    let mut cargo = cargo_bench(&in_old(&manifest)?);
    // In one folder the two builds would overwrite each other. Cargo refuses a second `--target-dir`.
    cargo.arg("--target-dir").arg(&old_target).env("CARGO_BUILD_BUILD_DIR", &old_target);
    build_side(0, &old_root, &mut cargo)
        .map_err(|cause| format!("cannot build {revision:?}: {cause}"))?;
    Ok((targets, lock))
}

/// Writes the files of a commit, and of its submodules, to `folder`. With an index of its own, git
/// changes nothing in the repository, and rewrites only the files that differ from last time.
fn export(repository: &Path, commit: &OsStr, folder: &Path) -> Result {
    let git = |arguments: &str| {
        let mut git = Command::new("git");
        git.current_dir(repository).env("GIT_INDEX_FILE", folder.join(".ringleader-index"));
        git.arg("--work-tree").arg(folder);
        git.args(["-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false"]);
        output(git.args(arguments.split(' ')).arg(commit))
    };
    git("read-tree --reset -u --no-recurse-submodules")?;
    for entry in git("ls-tree -r -z --full-tree")?.split(|&it| it == 0) {
        let Some(submodule) = entry.strip_prefix(b"160000 commit ") else { continue };
        let mut words = submodule.splitn(2, |&it| it == b'\t').map(OsStr::from_bytes);
        if let (Some(commit), Some(path)) = (words.next(), words.next())
            && repository.join(path).join(".git").exists()
        {
            export(&repository.join(path), commit, &folder.join(path))?;
        }
    }
    Ok(())
}

fn path(command: &mut Command) -> Result<PathBuf> {
    Ok(OsString::from_vec(output(command)?).into())
}

/// Without its last newline. What the command says on stderr goes to the user.
fn output(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let mut output = output.map_err(|cause| format!("cannot run {program}: {cause}"))?;
    if !output.status.success() {
        return Err(format!("{program} ended with {}", output.status).into());
    }
    output.stdout.pop_if(|it| *it == b'\n');
    Ok(output.stdout)
}
