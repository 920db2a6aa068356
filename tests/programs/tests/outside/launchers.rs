//! Unchanged programs on other hosts, through a real sshd and a real Slurm.

use crate::support::*;
use crate::{Running, command, run};

const LEADER: &str = env!("CARGO_BIN_EXE_leader");
const WORDCOUNT: &str = env!("CARGO_BIN_EXE_wordcount");
const SLURM: &str = env!("CARGO_BIN_EXE_slurm");
const MACHINE_FORMAT: &str = "RINGLEADER_MACHINE_FORMAT";
const MACHINE_FILE: &str = "RINGLEADER_MACHINE_FILE";

fn machine_file(text: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

#[track_caller]
fn counts_as_here(command_line: &mut std::process::Command, workers: &str) {
    let (code, counted, report) = run(command_line.arg("../../src"));
    assert_eq!(
        (code, counted),
        (Some(0), run(&mut command(WORDCOUNT, &["../../src"])).1),
        "{report}"
    );
    assert_mentions(report, &[workers]);
    until(|| running("blake3").is_empty());
}

#[test]
fn the_environment_sets_the_defaults() {
    let with = |name, value: &str| run(command(LEADER, &["defaults"]).env(name, value));
    assert_eq!(with("RINGLEADER_WORKERS", " 3 ").1, "local local local\n");
    assert_eq!(with("RINGLEADER_WORKERS", "Auto").1, with(MACHINE_FILE, "").1);
    assert_mentions(with("RINGLEADER_WORKERS", "many").2, &["RINGLEADER_WORKERS", "many"]);
    let file = machine_file("");
    assert_mentions(
        with(MACHINE_FILE, &format!("{}.none", file.path().display())).2,
        &[MACHINE_FILE, "cannot read"],
    );
    std::fs::write(&file, "\nnode*4").unwrap();
    assert_mentions(with(MACHINE_FILE, file.path().to_str().unwrap()).2, &[":2: expected a count"]);
    assert_mentions(
        run(command(WORDCOUNT, &["--slurm"]).env_remove("SLURM_JOB_NODELIST")).2,
        &["salloc"],
    );
}

#[test]
fn wordcount_runs_through_ssh() {
    among_hosts("2 sshd", || {
        let file = machine_file("3*h1\r\nh2:24 slots=2");
        counts_as_here(command(WORDCOUNT, &[]).env(MACHINE_FILE, file.path()), "on 5 workers");
    });
}

#[test]
fn nothing_keeps_running_after_the_leader_is_killed() {
    among_hosts("2 sshd", || {
        let file = machine_file("h2\nhidden");
        let mut leader = command(LEADER, &["defaults"]);
        let (leader, mut lines) =
            Running::start(leader.env(MACHINE_FILE, file.path()).env("RINGLEADER_WORKERS", "1"));
        assert_eq!(lines.next().unwrap(), "local h2 hidden");
        assert_eq!([running("blake3").len(), running("/sleep").len()], [4, 3]);
        drop(leader);
        until(|| {
            ["blake3", "/sleep", "/bin/ssh", LEADER].into_iter().all(|it| running(it).is_empty())
        });
    });
}

#[test]
fn wordcount_runs_through_slurm() {
    among_hosts("2 slurm", || {
        // Its lines are labelled, and its own step has all of the allocation.
        let step = [
            "--nodes=2",
            "--ntasks-per-node=2",
            "srun",
            "--nodes=1",
            "--ntasks=1",
            "--ntasks-per-node=1",
            "--exclusive",
        ];
        let mut inside = command("salloc", &step);
        counts_as_here(
            inside.args(["env", "SLURM_LABELIO=1", WORDCOUNT, "--slurm"]),
            "on 4 workers",
        );
    });
}

#[test]
fn a_file_of_mpich_is_warned_of_until_its_format_is_named() {
    among_hosts("2 sshd", || {
        let file = machine_file("h[1-2]:4");
        let with = |format| {
            let mut command = command(WORDCOUNT, &[]);
            command.env(MACHINE_FILE, file.path()).env(MACHINE_FORMAT, format);
            command
        };
        let (code, _, complaint) = run(with("").arg("../../src"));
        let (warning, error) = complaint.split_once('\n').unwrap();
        assert_eq!(code, Some(1));
        assert_mentions(warning, &["ringleader: ", ":1: `h1:4`", "MPICH"]);
        assert_mentions(error, &["host `h1:4`", "MPICH", "Connection refused"]);
        assert_mentions(run(with("pbs").arg("../../src")).2, &[MACHINE_FORMAT, "mpich"]);
        counts_as_here(&mut with("mpich"), "on 8 workers");
    });
}

#[test]
fn each_step_has_all_of_its_nodes_gpus() {
    among_hosts("2 slurm", || {
        for (request, options, expected) in [
            ("--gpus=4", "", "h1=0,1 h2=0,1"),
            ("--gpus=3", "", "h1=0,1 h2=0"),
            ("--ntasks-per-node=2 --gpus-per-task=1", "", "h1=0,1 h2=0,1"),
            ("--gpus=4 --ntasks-per-gpu=1 --gpu-bind=single:1", "", "h1=0,1 h2=0,1"),
            ("--gpus=4 --cpus-per-gpu=1", "", "h1=0,1 h2=0,1"),
            ("--gres=gpu:2", "", "h1=0,1 h2=0,1"),
            ("--gpus-per-node=1", "", "h1=0 h2=0"),
            ("--gpus=4", "--gpus-per-node=1", "h1=0 h2=0"),
            ("--ntasks=2", "", "h1= h2="),
        ] {
            let mut salloc = command("salloc", &["--nodes=2"]);
            salloc.args(request.split(' ')).arg(SLURM).args(options.split_whitespace());
            let (_, gpus, complaint) = run(&mut salloc);
            assert_eq!(gpus.trim().replace('\n', " "), expected, "{request}: {complaint}");
        }
    });
}

#[test]
fn a_batch_job_that_exports_nothing_still_launches() {
    among_hosts("2 slurm", || {
        let output = tempfile::NamedTempFile::new().unwrap();
        let mut sbatch = command("sbatch", &["--wait", "--nodes=2", "--export=NONE", "--output"]);
        let (code, _, complaint) = run(sbatch.arg(output.path()).args(["--wrap", SLURM]));
        let printed = std::fs::read_to_string(&output).unwrap();
        assert_eq!((code, &*printed), (Some(0), "h1=\nh2=\n"), "{complaint}");
    });
}
