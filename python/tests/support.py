"""Functions that workers import, and helpers."""

import ctypes
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path


def until(is_so):
    """Waits for something that has no event to wait on. The test's timeout bounds it."""
    while not is_so():
        time.sleep(0.002)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] in "ZX"
    except OSError:
        return True


def identity(value):
    return value


def segfault():
    ctypes.string_at(0)


def hang():
    time.sleep(600)


class Gate:
    """Holds the calls of `gate.enter` until it is opened."""

    def __init__(self, folder):
        self.folder = folder

    def enter(self, name="call"):
        (self.folder / f"entered-{name}").touch()
        until((self.folder / "open").exists)
        return os.getpid()

    def has_entered(self, name="call"):
        return (self.folder / f"entered-{name}").exists()

    def open(self):
        (self.folder / "open").touch()


def start(source, **options):
    """Starts a script, whose functions are those of `__main__`."""
    prelude = f"import sys; sys.path.append({os.path.dirname(__file__)!r}); "
    # A shell's background jobs ignore SIGINT, and the tests may be one.
    prelude += "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    code = prelude + "import os, time, ringleader, support\n" + textwrap.dedent(source)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-P", "-c", code], **pipes, **options)


def run(source, **options):
    """The output of a script that must succeed, and say nothing on stderr."""
    process = start(source, **options)
    stdout, stderr = process.communicate()
    assert (process.returncode, stderr) == (0, ""), stdout + stderr
    return stdout
