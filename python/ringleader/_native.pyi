"""The extension module. Its source is in `python/src`."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, final

from _typeshed import ReadableBuffer, StrPath

_Dumps: TypeAlias = Callable[[object], tuple[bytes, list[Block | Actor]]]

VERSION: str

@final
class Block:
    """Bytes in shared memory. A private block is a copy for one receiver."""

    @staticmethod
    def allocate(len: int, zeroed: bool) -> Block: ...
    def shared(self, writable: bool) -> Block:
        """The same bytes, which from now on travel without being copied."""
    def part(self, offset: int, len: int) -> Block: ...
    @property
    def is_private(self) -> bool: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def find_shared(object: ReadableBuffer) -> tuple[Block, int] | None: ...

@final
class Function:
    def __new__(
        cls, key: int, name: str, pickle: bytes, parts: Sequence[Block | Actor], is_reused: bool
    ) -> Function: ...

@final
class Options:
    def __new__(cls, timeout: float | None, retries: int) -> Options: ...

@final
class Call:
    def wait(self, timeout: float | None) -> bool:
        """Waits for at most 10 ms, and tells whether the call has ended."""
    def watch(self, future: object) -> bool:
        """Has the collector give `future` when the call ends, or else tells that it has ended."""
    def is_running(self) -> bool: ...
    def withdraw(self) -> bool:
        """Cancels the call unless it has started, and tells whether it is cancelled."""
    def outcome(self) -> tuple[int, Any]:
        """0 and the result, 1 and an exception, or 2 if it was cancelled."""

@final
class Collector:
    def __new__(cls, flush_output: Callable[[], None]) -> Collector: ...
    def check_open(self) -> None: ...
    def collect(self) -> list[Any]:
        """Waits for watched futures to end. Empty once it is closed and all calls have ended."""
    def close(self) -> None: ...
    def withdraw_all(self, stop_retries: bool) -> None: ...

@final
class Output:
    def wait(self) -> bool:
        """Waits for something to take. False once it is closed and empty."""
    def take(self) -> list[tuple[int, bytes]]:
        """Text for descriptor 1 or 2, and with 0 pickled log records."""
    def close(self) -> None: ...

@final
class Hosts:
    """Hosts for an executor's workers. The functions of `ringleader.hosts` make them."""

    @staticmethod
    def _machine_file(
        path: StrPath, format: str | None, python: StrPath, ssh_args: Sequence[str], tunnel: bool
    ) -> Hosts: ...
    @staticmethod
    def _slurm(python: StrPath, srun_args: Sequence[str]) -> Hosts: ...
    @staticmethod
    def _command(
        name: str, prefix: Sequence[str], python: StrPath, workers: int | None
    ) -> Hosts: ...
    @staticmethod
    def _bridge(address: str, key_file: StrPath, workers: int | None) -> Hosts: ...

@final
class Actor:
    def call(
        self,
        collector: Collector,
        options: Options,
        name: str,
        positional: tuple[object, ...],
        keywords: dict[str, object],
        dumps: _Dumps,
    ) -> Call: ...

@final
class Pool:
    def __new__(cls, settings: dict[str, object], output: Output) -> Pool: ...
    def worker_count(self) -> int: ...
    def submit(
        self,
        collector: Collector,
        options: Options,
        function: Function,
        positional: tuple[object, ...],
        keywords: dict[str, object] | None,
        dumps: _Dumps,
    ) -> Call: ...
    def submit_each(
        self,
        collector: Collector,
        options: Options,
        function: Function,
        items: Iterator[tuple[object, ...]],
        dumps: _Dumps,
        append: Callable[[Call | Exception], None],
    ) -> None:
        """Gives `append` a call for each item, or the reason why it cannot be pickled."""
    def create(
        self,
        options: Options,
        restarts: int,
        name: str,
        positional: tuple[object, ...],
        keywords: dict[str, object],
        dumps: _Dumps,
    ) -> Actor: ...
    def signal_workers(self, signal: int) -> None: ...
    def flush_output(self) -> None: ...
    def shut_down(self) -> None: ...

def take_results(calls: deque[Call | Exception]) -> list[Any]:
    """Removes the first calls that have quietly returned a small value, and gives those."""

def serve(fork: Callable[[], int]) -> bool: ...
def is_caller_leader() -> bool: ...
def note_output() -> None: ...
def send_log(record: bytes) -> bool: ...
