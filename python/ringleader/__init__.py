"""A process pool that is faster than threads, and survives a segfault.

>>> import ringleader
>>> with ringleader.Executor(2) as executor:
...     list(executor.map(lambda n: n * n, range(4)))
[0, 1, 4, 9]
"""

from . import hosts
from ._actor import Actor
from ._errors import LaunchError, TimedOut, WorkerDied
from ._executor import Executor
from ._future import Future
from ._native import VERSION as __version__
from ._sharing import empty, share

__all__ = [
    "Actor",
    "Executor",
    "Future",
    "LaunchError",
    "TimedOut",
    "WorkerDied",
    "__version__",
    "empty",
    "hosts",
    "share",
]
