"""Objects that live in a process of their own."""

import functools
import os
from collections.abc import Callable
from typing import Any

from . import _native
from ._future import Future, failed
from ._pickling import dumps
from ._session import settle_futures, start_thread


@functools.cache
def _spare_collector() -> _native.Collector:
    """For the handles that have come from another process, and so have no executor here."""
    collector = _native.Collector(lambda: None)
    start_thread("collector", lambda: settle_futures(collector))
    return collector


os.register_at_fork(after_in_child=_spare_collector.cache_clear)


class Actor:
    """The handle on an object that `Executor.create` has made. Each of its methods gives a future.

    Methods run one at a time, in each caller's order. A handle can be an argument or a result. The
    object and its process end with the last handle, or with the executor.
    """

    __module__ = "ringleader"

    # All names are private, since any other could be a method's.
    def __init__(
        self,
        handle: _native.Actor,
        name: str,
        methods: frozenset[str],
        timeout: float | None,
        collector: _native.Collector | None = None,
        executor: object = None,
    ) -> None:
        self.__handle, self.__name, self.__methods = handle, name, methods
        self.__timeout, self.__options = timeout, _native.Options(timeout, 0)
        # The executor would shut down if it were collected.
        self.__collector, self.__executor = collector, executor

    def __call(self, method: str, /, *args: object, **kwargs: object) -> Future[Any]:
        collector, name = self.__collector or _spare_collector(), f"{self.__name}.{method}"
        collector.check_open()
        try:
            return Future(self.__handle.call(collector, self.__options, name, args, kwargs, dumps))
        except Exception as error:
            return failed(error)

    def __getattr__(self, name: str) -> Callable[..., Future[Any]]:
        if name not in self.__methods:
            raise AttributeError(f"the actor {self.__name} has no method {name!r}")
        return functools.partial(self.__call, name)

    def __call__(self, /, *args: object, **kwargs: object) -> Future[Any]:
        return self.__call("__call__", *args, **kwargs)

    def __dir__(self) -> list[str]:
        return sorted(self.__methods)

    def __reduce__(self) -> tuple[Any, ...]:
        return Actor, (self.__handle, self.__name, self.__methods, self.__timeout)

    def __repr__(self) -> str:
        return f"<ringleader.Actor {self.__name}>"


def methods_of(cls: type) -> frozenset[str]:
    names = (name for name in dir(cls) if not name.startswith("__"))
    return frozenset(name for name in names if callable(getattr(cls, name, None)))
