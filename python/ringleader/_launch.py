"""Turns an executor's arguments into the settings of its cluster."""

import json
import os
import site
import subprocess
import sys
from collections.abc import Callable, Iterable

from . import _environment, _startup
from ._output import log_levels
from ._pickling import dumps
from ._worker import Preparation
from .hosts import Hosts, machine_file

_LONGEST_NAME = 256


def _default_name() -> str:
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    return os.fsencode(f"python {script}".strip())[:_LONGEST_NAME].decode(errors="ignore")


def _default_hosts() -> list[Hosts]:
    path = os.environ.get("RINGLEADER_MACHINE_FILE", "").strip()
    file_format = os.environ.get("RINGLEADER_MACHINE_FORMAT", "").strip() or None
    return [machine_file(path, format=file_format)] if path else []


def _is_installed(entry: str) -> bool:
    roots = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    return any(os.path.commonpath([entry, root]) == root for root in roots) and (
        f"{os.sep}{sys.platlibdir}{os.sep}python" in entry or entry.endswith("-packages")
    )


def settings(
    *,
    workers: int | None,
    initializer: Callable[..., object] | None,
    initargs: Iterable[object],
    max_tasks_per_child: int | None,
    preload: list[str],
    standby: int,
    hosts: Hosts | Iterable[Hosts] | None,
    same_packages: Iterable[str] | None,
    name: str | None,
) -> dict[str, object]:
    """What `_native.Pool` takes."""
    if hosts is None:
        hosts = _default_hosts()
    hosts = [hosts] if isinstance(hosts, Hosts) else list(hosts)
    if not all(isinstance(it, Hosts) for it in hosts):
        raise TypeError("hosts must come from the functions of `ringleader.hosts`")
    if workers == 0 and not hosts:
        raise ValueError("max_workers must be greater than 0")
    path = [os.path.abspath(entry) for entry in sys.path]
    process = sys.modules.get("multiprocessing.process")
    preparation = Preparation(
        leader=_environment.place(),
        requirements=_environment.requirements(same_packages) if hosts else {},
        path=path,
        own_path=[entry for entry in path if not _is_installed(entry)],
        argv=sys.argv,
        # The proxies of a `multiprocessing.Manager` need it.
        authkey=bytes(process.current_process().authkey) if process else None,
        log_levels=log_levels(),
        preload=preload,
        initializer=None if initializer is None else dumps((initializer, tuple(initargs))),
    )
    threads = max(1, len(os.sched_getaffinity(0)) // workers) if workers else 1
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return {
        "workers": workers,
        "name": name or os.environ.get("RINGLEADER_NAME", "").strip() or _default_name(),
        "python": sys.executable,
        "arguments": [*flags, *_startup.ARGUMENTS],
        "local_environment": {
            **_environment.thread_counts(threads),
            "PYTHONPATH": os.pathsep.join(path),
            _startup.SERVER_VARIABLE: json.dumps([preload, os.environ.get("PYTHONPATH")]),
        },
        "max_tasks_per_child": max_tasks_per_child,
        "standby": standby,
        "hosts": hosts,
        "preparation": dumps(preparation),
    }
