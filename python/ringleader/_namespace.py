"""A worker's copy of the globals of `__main__`.

Each function from there arrives with the present values of the globals that it uses. As in a forked
process, all those functions share one namespace, and what an initializer or a task has assigned in
it stays.
"""

import builtins
import contextlib
import itertools
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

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
# The same for the attributes of classes.
_initialized_in: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()
# The number of the state that each class was last given.
_states: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_state_numbers = itertools.count()


class Undefined:
    """Is sent for a name that a function uses, and that the sender lacks."""


class Recording(NamedTuple):
    """What loading a definition has set. A later one may overwrite it."""

    values: Globals
    states: dict[type, tuple[int, Callable[[], object]]]


# One for each definition that is being loaded.
_recordings: list[Recording] = []


def namespace() -> Globals:
    return _namespace


def become_main() -> None:
    """For code that finds things by their module's name, as `pickle` and `typing` do."""
    sys.modules["__main__"] = _module


def receive(values: Globals) -> None:
    for recording in _recordings:
        recording.values.update(values)
    for name, value in values.items():
        if name in _initialized:
            continue
        if value is Undefined:
            if _received.pop(name, Undefined) is not Undefined:
                _namespace.pop(name, None)
            continue
        before = _received.get(name, _received)
        is_same_atom = type(value) in ATOMS and type(before) is type(value) and before == value
        if not is_same_atom or _namespace.get(name, before) is before:
            _namespace[name] = _received[name] = value


def receive_state(cls: type, set_state: Callable[[], object], number: int | None = None) -> None:
    """All definitions that name a class share one object, and each brings its attributes."""
    number = next(_state_numbers) if number is None else number
    for recording in _recordings:
        recording.states[cls] = (number, set_state)
    if _states.get(cls) != number:
        kept = {it: vars(cls)[it] for it in _initialized_in.get(cls, ()) if it in vars(cls)}
        set_state()
        for name, value in kept.items():
            setattr(cls, name, value)
        _states[cls] = number


def replay(recorded: Recording) -> None:
    receive(recorded.values)
    for cls, (number, set_state) in recorded.states.items():
        receive_state(cls, set_state, number)


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    _recordings.append(Recording({}, {}))
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def _digest(value: object) -> object:
    if isinstance(value, types.FunctionType):
        return {name: id(it) for name, it in vars(value).items()}
    if callable(value) and hasattr(value, "__qualname__"):
        return None
    try:
        return hash(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    except Exception:
        # If it has come as a pickle, it has been changed.
        return type(value)


def _watch(values: Mapping[str, Any]) -> Callable[[Mapping[str, Any]], set[str]]:
    """Gives a function that finds the names which have been added or changed since."""
    before = {name: (value, _digest(value)) for name, value in values.items()}
    return lambda now: {
        name
        for name, value in list(now.items())
        if name not in before or before[name][0] is not value or before[name][1] != _digest(value)
    }


def _attributes(cls: type) -> Globals:
    """Those that hold data. A method's pickle would change with the class and the globals."""
    items = vars(cls).items()
    return {k: v for k, v in items if not k.startswith("__") and not hasattr(type(v), "__get__")}


@contextlib.contextmanager
def initializing() -> Iterator[None]:
    """The globals and class attributes that change meanwhile are never replaced by the parent's."""
    changed_globals = _watch(_received)
    classes = {cls: _watch(_attributes(cls)) for cls in _states}
    yield
    _initialized.update(changed_globals(_namespace))
    for cls, changed_attributes in classes.items():
        _initialized_in[cls] = changed_attributes(_attributes(cls))
