"""A worker's copy of the globals of `__main__`.

Each function from there arrives with the present values of the globals that it uses. As in a forked
process, all those functions share one namespace, and what an initializer or a task has assigned in
it stays.
"""

import builtins
import contextlib
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

Globals = dict[str, Any]

ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])

_module = types.ModuleType("__main__")
_namespace: Globals = vars(_module)
_namespace["__builtins__"] = builtins
# The latest value that has been sent for each name.
_received: Globals = {}
# The names that the initializer has assigned, or whose values it has changed.
_initialized: set[str] = set()
# One for each definition that is being loaded.
_recordings: list[Globals] = []


def namespace() -> Globals:
    return _namespace


def become_main() -> None:
    """For code that finds things by their module's name, as `pickle` and `typing` do."""
    sys.modules["__main__"] = _module


def receive(values: Globals) -> None:
    for recording in _recordings:
        recording.update(values)
    for name, value in values.items():
        if name in _initialized:
            continue
        before = _received.get(name, _received)
        is_same_atom = type(value) in ATOMS and type(before) is type(value) and before == value
        if not is_same_atom or _namespace.get(name, before) is before:
            _namespace[name] = _received[name] = value


@contextlib.contextmanager
def recording() -> Iterator[Globals]:
    """Gives the globals that arrive meanwhile."""
    _recordings.append({})
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def _digest(value: object) -> object:
    if callable(value) and hasattr(value, "__qualname__"):
        return None
    try:
        return hash(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    except Exception:
        # It has come as a pickle, so it has been changed.
        return object()


@contextlib.contextmanager
def initializing() -> Iterator[None]:
    """The globals that change meanwhile are never replaced by the parent's."""
    before = {name: (value, _digest(value)) for name, value in _received.items()}
    yield
    for name, value in list(_namespace.items()):
        if name not in before or before[name][0] is not value or before[name][1] != _digest(value):
            _initialized.add(name)
