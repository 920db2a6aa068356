"""What a worker's process must have in common with its parent's, and what it is given."""

import os
import platform
import re
import sys
from collections.abc import Iterable

from ._native import VERSION

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
)
# No task's result depends on these, and environments that are otherwise alike differ in them.
_INSTALLERS = frozenset(["pip", "setuptools", "uv", "wheel"])


def thread_counts(threads: int) -> dict[str, str]:
    """Variables that keep numerical libraries to so many threads, unless the user has chosen."""
    # The others fall back on OpenMP's.
    if os.environ.get("OMP_NUM_THREADS"):
        return {}
    return {name: str(threads) for name in _THREAD_COUNTS if not os.environ.get(name)}


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _installed() -> dict[str, str]:
    from importlib.metadata import distributions

    # The first on the path is the one that is imported.
    found = [it.metadata for it in distributions()][::-1]
    versions = {_normal(it["Name"]): it["Version"] for it in found if "Name" in it}
    return {**versions, "Python": platform.python_version(), "ringleader": VERSION}


def requirements(packages: Iterable[str] | None) -> dict[str, str]:
    """The versions that another host must have: of Python, and of these or of all packages."""
    installed = _installed()
    if packages is None:
        return {name: it for name, it in installed.items() if name not in _INSTALLERS}
    names = ["Python", "ringleader", "cloudpickle", *map(_normal, packages)]
    if missing := [name for name in names if name not in installed]:
        raise ValueError(f"same_packages names {', '.join(missing)}, which is not installed here")
    return {name: installed[name] for name in names}


def place() -> str:
    return f"{platform.node()} ({sys.executable})"


def differences(required: dict[str, str], leader: str) -> str | None:
    """Says how this process falls short of the `requirements` of the one at `leader`."""
    installed = _installed()
    lines = [
        f"{name} is {installed.get(name, 'missing')} in the worker and {version} in the parent"
        for name, version in sorted(required.items())
        if installed.get(name) != version
    ]
    heading = f"the worker on {place()} differs from the parent on {leader}:"
    return "\n  ".join([heading, *lines]) if lines else None
