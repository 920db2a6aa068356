"""Passes on what workers print and log, through this process's `sys.stdout` and loggers."""

import contextlib
import logging
import pickle
import sys
import threading
import traceback

from . import _native

_LOG_RECORD, _STDOUT = 0, 1


def log_levels() -> dict[str, int]:
    """The levels that have been set, by their loggers' names."""
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: it.level for name, it in loggers if isinstance(it, logging.Logger) and it.level}
    return {"": logging.root.level, **levels}


class Relay:
    def __init__(self) -> None:
        self.queue = _native.Output()
        # Keeps the order when several threads pass things on.
        self._lock = threading.RLock()

    def run(self) -> None:
        """Returns when the queue is closed."""
        while self.queue.wait():
            # A handler's `SystemExit` must not leave workers blocked on their output.
            with contextlib.suppress(BaseException):
                self.pass_on()

    def pass_on(self) -> None:
        with self._lock:
            for kind, data in self.queue.take():
                if kind == _LOG_RECORD:
                    _log(data)
                else:
                    _print(kind, data)


def _print(descriptor: int, data: bytes) -> None:
    stream = sys.stdout if descriptor == _STDOUT else sys.stderr
    # The stream may be closed, broken or `None`. The workers must go on all the same.
    with contextlib.suppress(Exception):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(data.decode(errors="replace").encode(encoding, "replace").decode(encoding))
        stream.flush()


def _log(data: bytes) -> None:
    try:
        record = logging.makeLogRecord(pickle.loads(data))
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)
    except Exception:
        traceback.print_exc()
