"""A worker's side of printing and logging."""

import contextlib
import io
import logging
import pickle
import sys
from typing import Any

from . import _native
from ._namespace import ATOMS


class _Pipe(io.FileIO):
    def write(self, data: Any, /) -> int:
        _native.note_output()
        return super().write(data)


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # This also leaves the traceback in `exc_text`.
            text = self.format(record)
            fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
            plain = {name: _plain(value) for name, value in fields.items()}
            if not _native.send_log(pickle.dumps(plain)):
                print(text, file=sys.stderr)
        except Exception:
            self.handleError(record)


def _plain(value: object, depth: int = 4) -> object:
    """`extra` may hold anything, and the parent must be able to read every record."""
    if type(value) in ATOMS:
        return value
    if depth and (type(value) is list or type(value) is tuple):
        return type(value)(_plain(it, depth - 1) for it in value)
    if depth and type(value) is dict:
        return {_plain(key, 0): _plain(it, depth - 1) for key, it in value.items()}
    return str(value)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def capture_prints() -> None:
    """Has each line written at once, so that a crash loses none."""
    flush()
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(
            io.BufferedWriter(_Pipe(descriptor, "w", closefd=False)),
            "utf-8",
            "backslashreplace",
            line_buffering=True,
        )
        for descriptor in (1, 2)
    )


def capture_logs(levels: dict[str, int]) -> None:
    logging.root.handlers = [_Forwarder()]
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
