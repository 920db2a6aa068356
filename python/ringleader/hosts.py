"""Other hosts for an executor's workers: `Executor(hosts=ringleader.hosts.slurm())`.

Each must have this process's version of Python and of its packages. `python` is the interpreter's
path there, and by default the same as here.
"""

import os
import sys
from collections.abc import Sequence

from ._native import Hosts

__all__ = ["Hosts", "bridge", "command", "machine_file", "slurm"]

_Path = str | os.PathLike[str]


def machine_file(
    path: _Path,
    *,
    format: str | None = None,
    python: _Path | None = None,
    ssh_args: Sequence[str] = (),
    tunnel: bool = False,
) -> Hosts:
    """The hosts of a file with lines such as `8*me@node1`, through ssh.

    Args:
        format: For another tool's file: `mpich`, `open-mpi`, `grid-engine` or `gnu-parallel`.
        ssh_args: Options for the client, such as `["-i", "key"]`.
        tunnel: Whether all traffic goes through ssh, so that no port is opened.
    """
    return Hosts._machine_file(path, format, python or sys.executable, ssh_args, tunnel)


def slurm(*, python: _Path | None = None, srun_args: Sequence[str] = ()) -> Hosts:
    """The nodes of the Slurm job that this process is in, with a worker for each allocated CPU."""
    return Hosts._slurm(python or sys.executable, srun_args)


def command(
    name: str, prefix: Sequence[str], *, workers: int | None = None, python: _Path | None = None
) -> Hosts:
    """The host on which `prefix`, such as `["docker", "exec", "-i", "box"]`, runs a command.

    It gets one worker for each of its CPUs unless `workers` says otherwise.
    """
    return Hosts._command(name, prefix, python or sys.executable, workers)


def bridge(address: str, key_file: _Path, *, workers: int | None = None) -> Hosts:
    """The host at `address`, where `python -m ringleader` stands as a bridge.

    It gets one worker for each of its CPUs unless `workers` says otherwise.
    """
    return Hosts._bridge(address, key_file, workers)
