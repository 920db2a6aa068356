"""The executor."""

import concurrent.futures
import copy
import functools
import operator
import signal
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, Literal, ParamSpec, Self, TypeVar

from . import _launch, _mapping, _native
from ._actor import Actor, methods_of
from ._future import Future, failed
from ._pickling import Definition, dumps, function_for, name_of
from ._session import Session
from .hosts import Hosts

P = ParamSpec("P")
T = TypeVar("T")


def _count(name: str, value: int, least: int) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if value < least:
        raise ValueError(f"{name} must be >= {least}")
    return value


def _names(name: str, values: Iterable[str]) -> list[str]:
    names = list(values)
    if isinstance(values, str) or not all(isinstance(it, str) for it in names):
        raise TypeError(f"{name} must be a list of names")
    return names


class _Owner:
    """An executor shares this with those that `options` gives. The last of them shuts down."""


class Executor(concurrent.futures.Executor):
    """A pool of processes, with the interface of `concurrent.futures.ProcessPoolExecutor`.

    A call that crashes or hangs costs only its own future. The workers have started, and have run
    the initializer, when the constructor returns.

    Args:
        max_workers: How many workers start on this host. The default is one for each CPU, or with
            `hosts` none.
        mp_context: Ignored. Workers always fork from a server.
        initializer: Is called with `initargs` in each worker, replacements too.
        max_tasks_per_child: A worker is replaced after so many calls.
        preload: Modules that the server imports once, so that no worker has to.
        standby: How many more workers wait, initialized, to take the place of one that dies.
        hosts: Other hosts to start workers on; see `ringleader.hosts`.
        same_packages: The packages that those must have in this process's versions. The default is
            all that are installed here.
        name: What `ringleader top` calls it. The default is the script's name.
    """

    __module__ = "ringleader"

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        preload: Iterable[str] = (),
        standby: int = 0,
        hosts: Hosts | Iterable[Hosts] | None = None,
        same_packages: Iterable[str] | None = None,
        name: str | None = None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if max_tasks_per_child is not None:
            max_tasks_per_child = _count("max_tasks_per_child", max_tasks_per_child, 1)
        settings = _launch.settings(
            workers=None if max_workers is None else _count("max_workers", max_workers, 0),
            initializer=initializer,
            initargs=initargs,
            max_tasks_per_child=max_tasks_per_child,
            preload=_names("preload", preload),
            standby=_count("standby", standby, 0),
            hosts=hosts,
            same_packages=None if same_packages is None else _names("same_packages", same_packages),
            name=name,
        )
        self._session = Session(settings)
        self._pool, self._collector = self._session.pool, self._session.collector
        # Dask reads this.
        self._max_workers = self._pool.worker_count()
        self._timeout: float | None = None
        self._retries = self._restarts = 0
        self._options = _native.Options(None, 0)
        self._owner = _Owner()
        weakref.finalize(self._owner, self._collector.close).atexit = False

    def options(
        self,
        *,
        timeout: float | None = None,
        retries: int | None = None,
        restarts: int | None = None,
    ) -> Self:
        """The same executor, with settings for the calls that are made through what is returned.

        Args:
            timeout: The seconds that a call may run for. Past them its worker is killed, and it
                raises `TimedOut`.
            retries: How often a call is made again after `WorkerDied` or `TimedOut`.
            restarts: How often an actor is made again after its process has died.
        """
        other = copy.copy(self)
        if timeout is not None:
            if not timeout > 0:
                raise ValueError("timeout must be greater than 0")
            other._timeout = timeout
        if retries is not None:
            other._retries = _count("retries", retries, 0)
        if restarts is not None:
            other._restarts = _count("restarts", restarts, 0)
        other._options = _native.Options(other._timeout, other._retries)
        return other

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Schedules `fn(*args, **kwargs)`. The arguments are copied now, and it never blocks."""
        try:
            function = function_for(fn, False, self._retries > 0)
            call = self._pool.submit(self._collector, self._options, function, args, kwargs, dumps)
        except Exception as error:
            self._collector.check_open()
            return failed(error)
        return Future(call)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Like the built-in `map`. All calls are submitted at once, and `fn` is pickled once.

        Args:
            timeout: The seconds from now within which each result must have come.
            chunksize: How many items make one call. There is seldom a need for more than one.
            buffersize: At most so many calls are submitted ahead of the results that are taken.
        """
        chunksize = _count("chunksize", chunksize, 1)
        if buffersize is not None:
            buffersize = _count("buffersize", buffersize, 1)
        self._collector.check_open()
        items: Iterator[_mapping.Item] = zip(*iterables, strict=False)
        if chunksize > 1:
            items = _mapping.chunks_of(items, chunksize)
        try:
            whole = functools.partial(_mapping.run_chunk, fn) if chunksize > 1 else fn
            function = function_for(whole, True, self._retries > 0, name_of(fn))
        except Exception as error:
            refusal = failed(error)
            return (refusal.result() for _ in items)
        classes: dict[type, Definition] = {}
        dumps_item = functools.partial(dumps, classes=classes)

        def submit(some: Iterator[_mapping.Item], append: _mapping.Append) -> None:
            self._pool.submit_each(
                self._collector, self._options, function, some, dumps_item, append
            )

        results = _mapping.start(submit, items, timeout, buffersize)
        return _mapping.flatten(results) if chunksize > 1 else results

    def create(self, cls: type, /, *args: Any, **kwargs: Any) -> Actor:
        """Makes `cls(*args, **kwargs)` in a new process, and gives a handle on it.

        It raises what the constructor raises. A `timeout` from `options` holds for the constructor
        and for each method.
        """
        if not isinstance(cls, type):
            raise TypeError(f"an actor is made from a class, not from {cls!r}")
        if self._retries:
            raise ValueError("an actor's methods are not retried: use `restarts`")
        self._collector.check_open()
        name, collector, options = cls.__name__, self._collector, self._options
        handle = self._pool.create(options, self._restarts, name, (cls, *args), kwargs, dumps)
        Future[None](handle.call(collector, options, name, (), {}, dumps)).result()
        return Actor(handle, name, methods_of(cls), self._timeout, collector, self)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses new calls. The workers and the actors end when the pending ones have finished.

        Args:
            wait: Whether to return only then.
            cancel_futures: Whether to cancel the calls that have not started.
        """
        self._collector.close()
        if cancel_futures:
            self._collector.withdraw_all(False)
        if wait:
            self._session.join()

    def terminate_workers(self) -> None:
        """Shuts down without waiting, cancels what has not started, and sends workers SIGTERM."""
        self._session.signal_workers(signal.SIGTERM)

    def kill_workers(self) -> None:
        """Like `terminate_workers`, with SIGKILL."""
        self._session.signal_workers(signal.SIGKILL)

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> Literal[False]:
        # Workers are not in the terminal's foreground, so they have not had the signal.
        if isinstance(exc_val, KeyboardInterrupt):
            self.kill_workers()
        self.shutdown()
        return False
