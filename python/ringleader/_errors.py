"""The exceptions that come from the pool and not from the user's code."""

from concurrent.futures import BrokenExecutor
from signal import Signals


class WorkerDied(RuntimeError):
    """The process that ran a call has ended. The executor goes on with a replacement."""

    __module__ = "ringleader"

    function: str | None = None
    """The name of the function that was called."""
    exitcode: int | None = None
    """As in `multiprocessing`: -N for signal N. `None` if it is unknown, as for a lost host."""
    stderr: str = ""
    """The last 8 KiB that the worker wrote there. After a fault they hold its Python stack."""

    @property
    def signal(self) -> int | None:
        """The signal that ended the worker, if one did."""
        if self.exitcode is None or self.exitcode >= 0:
            return None
        return next((it for it in Signals if it == -self.exitcode), -self.exitcode)


class TimedOut(TimeoutError):
    """A call has run for longer than `Executor.options` allowed, and has been stopped."""

    __module__ = "ringleader"

    function: str | None = None
    """The name of the function that was called."""


class LaunchError(BrokenExecutor):
    """Workers cannot be started: the initializer fails, or a host is out of reach or differs."""

    __module__ = "ringleader"


class RemoteTraceback(Exception):
    """The cause of an exception from a worker. Its text is the traceback there."""


def add_remote_traceback(exception: BaseException, traceback: str) -> None:
    # An exception class may forbid assignments, as a frozen dataclass does.
    object.__setattr__(exception, "__cause__", RemoteTraceback(f'\n"""\n{traceback}"""'))


def from_native(
    kind: str, text: str, function: str | None, exitcode: int | None, stderr: str | None
) -> Exception:
    """The exception for an error of the library. `kind` names its `ErrorKind`."""
    text = text.lstrip(" :")
    if function is not None:
        text = f"`{function}`{' ' if text.startswith('on worker') else ': '}{text}"
    match kind:
        # A job that has started is cancelled only by killing its worker.
        case "WorkerDied" | "Cancelled":
            died = WorkerDied(text)
            died.function, died.exitcode, died.stderr = function, exitcode, stderr or ""
            return died
        case "TimedOut":
            timed_out = TimedOut(text)
            timed_out.function = function
            return timed_out
        case "Launch" | "Refused":
            return LaunchError(text)
        case "OutOfMemory" | "TooLarge":
            return MemoryError(text)
        case _:
            return RuntimeError(text)
