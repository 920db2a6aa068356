"""The calls of one `Executor.map`."""

import collections
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ._future import Future
from ._native import Call, take_results

T = TypeVar("T")

# How many items are submitted between two looks at the results.
_STRIDE = 128

Item = tuple[object, ...]
# An exception stands for an item that cannot be pickled.
Append = Callable[[Call | Exception], None]


def chunks_of(items: Iterator[Item], size: int) -> Iterator[Item]:
    while chunk := tuple(itertools.islice(items, size)):
        yield chunk


def run_chunk(function: Callable[..., T], /, *chunk: Iterable[object]) -> list[T]:
    return [function(*arguments) for arguments in chunk]


def flatten(chunks: Iterator[list[T]]) -> Iterator[T]:
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()


def start(
    submit: Callable[[Iterator[Item], Append], None],
    items: Iterator[Item],
    timeout: float | None,
    buffersize: int | None,
) -> Iterator[Any]:
    """Submits all items, or the first `buffersize`, and gives an iterator over the results."""
    deadline = None if timeout is None else time.monotonic() + timeout
    calls: collections.deque[Call | Exception] = collections.deque()
    # Results that come before those of `calls`.
    values: collections.deque[Any] = collections.deque()

    def submit_all() -> None:
        # Freeing the calls that end meanwhile keeps the rest in the CPU's cache.
        while True:
            before = len(calls)
            submit(itertools.islice(items, _STRIDE), calls.append)
            if len(calls) - before < _STRIDE:
                return
            values.extend(take_results(calls))

    def take() -> Any:
        call = calls[0]
        if isinstance(call, Exception):
            raise call
        left = None if deadline is None else deadline - time.monotonic()
        value: Any = Future(call).result(left)
        calls.popleft()
        return value

    def results() -> Iterator[Any]:
        try:
            while values or calls:
                if buffersize is None:
                    values.extend(take_results(calls))
                else:
                    submit(itertools.islice(items, 1), calls.append)
                if not values:
                    yield take()
                while values:
                    yield values.popleft()
        finally:
            _cancel(calls)

    try:
        if buffersize is None:
            submit_all()
        else:
            submit(itertools.islice(items, buffersize), calls.append)
    except KeyboardInterrupt:
        _cancel(calls)
        raise
    return results()


def _cancel(calls: collections.deque[Call | Exception]) -> None:
    # The newest first, or each that is taken from a worker would make room for the next.
    while calls:
        call = calls.pop()
        if isinstance(call, Call):
            call.withdraw()
