"""Workers behind bridges."""

import os
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from support import hang, identity, segfault, until

import ringleader
from ringleader import hosts


def test_a_launched_host(capsys):
    host = hosts.command("far", ["env", "PLACE=far"], workers=1)
    with ringleader.Executor(hosts=host) as executor:
        assert executor.submit(lambda: print("hi") or os.environ["PLACE"]).result() == "far"
        assert capsys.readouterr().out == "hi\n"
        array = np.arange(100_000.0)
        assert (executor.submit(lambda it: it.__iadd__(1), array).result() == array + 1).all()
        assert executor.submit(np.sum, ringleader.share(array)[1:3]).result() == 3
        for call in [(identity, ringleader.empty(1)), (ringleader.empty, 1)]:
            with pytest.raises(ValueError, match="another host"):
                executor.submit(*call).result()
        error = executor.submit(segfault).exception()
        assert error.signal == signal.SIGSEGV and "in segfault" in error.stderr
        assert executor.create(dict, a=1).get("a").result() == 1
        running, queued = executor.submit(hang), executor.submit(hang)
        until(running.running)
        assert queued.cancel() and not running.cancel()
        executor.kill_workers()
        assert isinstance(running.exception(), ringleader.WorkerDied)


def test_a_host_that_differs_is_refused_naming_both_sides(tmp_path):
    venv.create(tmp_path, symlinks=True)
    python = tmp_path / "bin/python"
    [packages] = tmp_path.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "numpy-0.1.dist-info").mkdir()
    (packages / "numpy-0.1.dist-info/METADATA").write_text("Name: numpy\nVersion: 0.1\n")
    host = hosts.command("old", ["env"], python=python, workers=1)
    with pytest.raises(ringleader.LaunchError) as caught:
        ringleader.Executor(hosts=host)
    text = str(caught.value)
    assert f"numpy is 0.1 in the worker and {np.__version__} in the parent" in text
    assert str(python) in text and sys.executable in text
    with ringleader.Executor(hosts=host, same_packages=["Pandas"]) as executor:
        assert executor.submit(lambda: sys.prefix).result() == str(tmp_path)


def test_a_standing_bridge(tmp_path):
    key = tmp_path / "key"
    key.touch(0o600)
    key.write_text(os.urandom(32).hex())
    variables = {"RINGLEADER_BRIDGE": "127.0.0.1:0", "RINGLEADER_KEY_FILE": str(key)}
    command = [sys.executable, "-P", "-m", "ringleader"]
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) as bridge:
        try:
            address = bridge.stdout.readline().split()[-1].decode()
            with ringleader.Executor(hosts=hosts.bridge(address, key, workers=1)) as executor:
                assert executor.submit(os.getppid).result() == bridge.pid
        finally:
            bridge.kill()


def test_the_machine_file_of_the_environment(tmp_path, monkeypatch):
    (tmp_path / "machines").write_text("2*:\n")
    monkeypatch.setenv("RINGLEADER_MACHINE_FILE", str(tmp_path / "machines"))
    with ringleader.Executor(1) as executor:
        assert executor._max_workers == 3
    (tmp_path / "machines").write_text("*\n")
    with pytest.raises(ValueError, match="machines:1: expected a count"):
        ringleader.Executor()


def test_ssh_and_slurm(tmp_path):
    (tmp_path / "machines").write_text("h1\n")
    script = f"""
import socket, ringleader
for hosts in ringleader.hosts.machine_file({str(tmp_path / "machines")!r}), ringleader.hosts.slurm():
    with ringleader.Executor(hosts=hosts) as executor:
        print(executor.submit(socket.gethostname).result(), executor._max_workers)
"""  # noqa: E501
    namespaces = [Path(__file__).parents[2] / "tests/support/hosts.sh", "1", "sshd", "slurm", "--"]
    command = [*namespaces, "salloc", "-N1", "-n2", sys.executable, "-P", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 77 and not os.environ.get("HOSTS_ARE_REQUIRED"):
        pytest.skip("it needs root, sshd and Slurm")
    assert done.stdout == "h1 1\nh1 2\n", done.stderr
