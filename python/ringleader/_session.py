"""An executor's processes and threads, which may outlast the executor itself."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable

from . import _native
from ._future import Future
from ._output import Relay

# The seconds for which one future may hold up the others.
_LOCK_WAIT = 0.1

_running: set["Session"] = set()


def start_thread(name: str, run: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=run, name=f"ringleader-{name}", daemon=True)
    thread.start()
    return thread


def _settle(future: Future[object]) -> None:
    # An interrupt in `wait` or `as_completed` leaves the main thread holding some futures' locks.
    if future._lock.acquire(timeout=_LOCK_WAIT):
        future._lock.release()
        future._settle()
    else:
        start_thread("settler", future._settle)


def settle_futures(collector: _native.Collector) -> None:
    """Completes the futures that are watched, until the collector is closed and has no calls."""
    while futures := collector.collect():
        futures.reverse()
        while futures:
            # A callback's `SystemExit` must not leave the other futures waiting.
            with contextlib.suppress(BaseException):
                _settle(futures.pop())


class Session:
    def __init__(self, settings: dict[str, object]) -> None:
        relay = Relay()
        self._printer = start_thread("output", relay.run)
        try:
            self.pool = pool = _native.Pool(settings, relay.queue)
        except BaseException:
            relay.queue.close()
            raise

        def flush_output() -> None:
            pool.flush_output()
            relay.pass_on()

        self.collector = _native.Collector(flush_output)
        self._relay = relay
        self._has_ended = threading.Event()
        # The cluster is not shut down meanwhile.
        self._signalling = threading.RLock()
        self._pid = os.getpid()
        _running.add(self)
        self._thread = start_thread("collector", self._run)

    def _run(self) -> None:
        try:
            settle_futures(self.collector)
            with self._signalling:
                pass
            self.pool.shut_down()
        finally:
            self._relay.queue.close()
            self._printer.join()
            _running.discard(self)
            self._has_ended.set()

    def signal_workers(self, number: int) -> None:
        """Cancels the calls that have not started, and signals the workers of the others."""
        if self._pid != os.getpid():
            return
        with self._signalling:
            self.collector.close()
            self.collector.withdraw_all(True)
            self.pool.signal_workers(number)

    def join(self) -> None:
        """Waits for the end of a session whose collector is closed."""
        if self._pid != os.getpid() or threading.current_thread() in (self._thread, self._printer):
            return
        try:
            self._has_ended.wait()
        except KeyboardInterrupt:
            # Workers are not in the terminal's foreground, so they have not had the signal.
            self.signal_workers(signal.SIGKILL)
            raise


@atexit.register
def _finish() -> None:
    """As with the standard pools, the interpreter waits for the calls that are pending."""
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for session in list(_running):
        session.collector.close()
        if is_interrupted:
            session.signal_workers(signal.SIGKILL)
    for session in list(_running):
        session.join()


# Like theirs, this runs before the program's own exit handlers, and in a `multiprocessing.Process`.
with contextlib.suppress(RuntimeError):
    threading._register_atexit(_finish)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_running.clear)
