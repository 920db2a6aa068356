"""The start of a process that the library has launched: a fork server, a worker or a bridge."""

import atexit
import contextlib
import faulthandler
import gc
import importlib
import json
import os
import signal
import sys

from . import _capture, _environment, _native

# For a fork server: as JSON, the modules to import and the user's own `PYTHONPATH`.
SERVER_VARIABLE = "RINGLEADER_FORK_SERVER"
ARGUMENTS = ["-P", "-m", "ringleader"]

_USAGE = """\
This stands as a bridge for Python workers when it is started as
RINGLEADER_BRIDGE=ADDRESS RINGLEADER_KEY_FILE=FILE python -m ringleader"""


def _fork(preload: list[str]) -> int:
    while preload:
        # Each worker imports it again, and reports the error.
        with contextlib.suppress(BaseException):
            importlib.import_module(preload.pop(0))
    _capture.flush()
    # A worker's collections would otherwise copy every page of the server's objects.
    gc.freeze()
    pid = os.fork()
    if pid == 0:
        # What the server's modules clean up is not the worker's.
        atexit._clear()
        # The standard `random` does this by itself.
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
    return pid


def main() -> None:
    # Python would act on it only when it next runs, which in an idle process is never.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    faulthandler.enable(2)
    _capture.capture_prints()
    if os.environ.get("RINGLEADER_BRIDGE"):
        # A bridge starts its workers from the bare executable, which knows no virtual environment.
        os.environ["PYTHONEXECUTABLE"] = sys.executable
    else:
        os.environ.pop("PYTHONEXECUTABLE", None)
        os.environ.update(_environment.thread_counts(1))
    preload = ["ringleader._worker"]
    if server := os.environ.pop(SERVER_VARIABLE, None):
        modules, path = json.loads(server)
        del os.environ["PYTHONPATH"]
        os.environ.update({"PYTHONPATH": path} if path else {})
        preload += modules
    if not _native.serve(lambda: _fork(preload)):
        sys.exit(_USAGE)
