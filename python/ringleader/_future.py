"""A future whose result the waiting thread fetches by itself."""

import concurrent.futures
import threading
import time
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from typing import Any, TypeVar

from ._native import Call

T = TypeVar("T")

RETURNED, RAISED, CANCELLED = range(3)


class Future(concurrent.futures.Future[T]):
    """The future of a call in another process. It works wherever a standard one does."""

    # The base class, `wait` and `as_completed` all take `_condition` before they read `_state` or
    # add to `_waiters`. So that is where a future is handed to the collector's thread, and one of
    # which only `result` is called never changes threads.

    __module__ = "ringleader"

    def __init__(self, call: Call | None) -> None:
        self._call = call
        self._lock = threading.RLock()
        self._watched: threading.Condition | None = None
        self._state = PENDING
        self._result: Any = None
        self._exception: BaseException | None = None
        self._waiters = []
        self._done_callbacks: list[object] = []

    @property
    def _condition(self) -> threading.Condition:  # type: ignore[override]
        with self._lock:
            if self._watched is None:
                if self._call is not None and self._call.watch(self):
                    self._settle()
                self._watched = threading.Condition(self._lock)
            return self._watched

    def _settle(self) -> None:
        """Takes the outcome of a call that has ended. After an interrupt it can be called again."""
        with self._lock:
            if self._call is None:
                return
            try:
                kind, value = self._call.outcome()
            except BaseException as error:
                is_main = threading.current_thread() is threading.main_thread()
                if is_main and not isinstance(error, Exception):
                    raise
                kind, value = RAISED, error
            if kind == RETURNED:
                self._result = value
            elif kind == RAISED:
                self._exception = value
            self._state = CANCELLED_AND_NOTIFIED if kind == CANCELLED else FINISHED
            self._call = None
            if self._watched is None:
                return
            for waiter in self._waiters:
                (waiter.add_result, waiter.add_exception, waiter.add_cancelled)[kind](self)
            self._watched.notify_all()
        self._invoke_callbacks()  # type: ignore[attr-defined]

    def _wait(self, timeout: float | None) -> None:
        call = self._call
        deadline = None if timeout is None else time.monotonic() + timeout
        if call is None or call.wait(timeout):
            return self._settle()
        with self._condition:
            left = None if deadline is None else deadline - time.monotonic()
            if not self._condition.wait_for(lambda: self._call is None, left):
                raise TimeoutError

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        if self._state != FINISHED:
            raise concurrent.futures.CancelledError
        if self._exception is None:
            return self._result  # type: ignore[no-any-return]
        try:
            raise self._exception
        finally:
            # The traceback has this frame, and this future has the exception.
            del self

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        if self._state != FINISHED:
            raise concurrent.futures.CancelledError
        return self._exception

    def cancel(self) -> bool:
        call = self._call
        if call is not None and call.withdraw():
            self._settle()
        return self._state == CANCELLED_AND_NOTIFIED

    def running(self) -> bool:
        call = self._call
        return call is not None and call.is_running()


def failed(exception: BaseException) -> Future[Any]:
    """The future of a call that could not be submitted."""
    future: Future[Any] = Future(None)
    future.set_exception(exception)
    return future
