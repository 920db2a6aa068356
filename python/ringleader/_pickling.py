"""Turns a value into a pickle and the parts that travel beside it: shared memory and actors.

The parts are the pickle's out-of-band buffers, so plain `pickle.loads` reads it.
"""

import collections
import copyreg
import functools
import io
import itertools
import marshal
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from . import _buffers, _namespace
from ._native import Actor, Block, Function
from ._snapshot import CACHED_FUNCTION, Snapshot, undefined_names

Part = Block | Actor
Pickled = tuple[bytes, list[Part]]

# How many definitions that have a snapshot are kept, by their senders and by their receivers.
_KEPT = 256
# How many others a receiver keeps. They last for one map, and may be large.
_KEPT_BRIEFLY = 4
_LONGEST_KEPT = 64 << 10
# A class without this flag is compiled into its module.
_HEAP_TYPE = 1 << 9


class Definition(NamedTuple):
    """A function or a class, pickled apart from the values that it is used with."""

    key: int
    """No other has it. It is odd if the definition has a snapshot."""
    pickle: bytes
    parts: list[Part]


_keys = itertools.count()
# By the ids of their objects.
_sent_classes: dict[int, tuple[type, Snapshot, Definition]] = {}
_sent_functions: dict[int, tuple[object, Snapshot, Function]] = {}
# What has been received, with what that has set: under even keys, and under odd ones.
_loaded: list[dict[int, tuple[Any, _namespace.Recording]]] = [{}, {}]
# The classes that have travelled by value, by numbers that all processes agree on.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_numbers: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
_received_classes: weakref.WeakSet[type] = weakref.WeakSet()
# A result may name a class that its caller has redefined meanwhile.
_recent_classes: collections.deque[type] = collections.deque(maxlen=_KEPT)


def _new_keys() -> None:
    global _keys
    _keys = itertools.count(int.from_bytes(os.urandom(7)) + 1)
    _sent_functions.clear()


_new_keys()
os.register_at_fork(after_in_child=_new_keys)


def _keep(cache: dict[int, Any], key: int, value: object, most: int) -> None:
    cache[key] = value
    for oldest in list(cache)[:-most] if len(cache) > most else ():
        cache.pop(oldest, None)


def _define(value: object) -> tuple[Definition, Snapshot | None]:
    snapshot = Snapshot()
    snapshot.add_value(value)
    data, parts = Pickler(snapshot=snapshot).run(value)
    is_kept = snapshot.is_complete and not parts and len(data) <= _LONGEST_KEPT
    return Definition(2 * next(_keys) + is_kept, data, parts), snapshot if is_kept else None


def _define_class(cls: type) -> Definition:
    definition, snapshot = _define(cls)
    if snapshot is not None:
        _keep(_sent_classes, id(cls), (cls, snapshot, definition), _KEPT)
    return definition


def name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def function_for(fn: object, is_for_map: bool, has_retries: bool, name: str = "") -> Function:
    """Pickles a callable, unless it is sure not to have changed since the last time."""
    known = _sent_functions.get(id(fn))
    if known is not None and known[1].is_current():
        return known[2]
    (key, data, parts), snapshot = _define(fn)
    # One call's changes to a callable must not show in the next `submit` of it.
    key = key if is_for_map or snapshot is not None else 0
    function = Function(key, name or name_of(fn), data, parts, is_for_map or has_retries)
    if snapshot is not None:
        _keep(_sent_functions, id(fn), (fn, snapshot, function), _KEPT)
    return function


def recall(key: int) -> Any:
    """What has been loaded under this key, or `None`. Its globals and classes are put back."""
    value, used = _loaded[key & 1].get(key, (None, None))
    if used is not None:
        _namespace.replay(used)
    return value


def load_and_keep(key: int, load: Callable[[], Any]) -> Any:
    """Nothing is kept for the key 0."""
    with _namespace.recording() as used:
        value = load()
    if key:
        _keep(_loaded[key & 1], key, (value, used), _KEPT if key & 1 else _KEPT_BRIEFLY)
    return value


def _load_class(key: int, data: bytes, parts: list[Part]) -> Any:
    def load() -> Any:
        own = [
            _buffers.block_of(memoryview(it)) if isinstance(it, Block) and it.is_private else it
            for it in parts
        ]
        return pickle.loads(data, buffers=own)

    known = recall(key)
    return load_and_keep(key, load) if known is None else known


def _find_class(number: int, name: str) -> type:
    try:
        return _classes[number]
    except KeyError:
        raise pickle.UnpicklingError(f"the class {name} no longer exists here") from None


def _set_class_state(cls: type, numbered: tuple[int, Callable[..., object], object]) -> None:
    number, set_state, state = numbered
    _namespace.receive_state(cls, functools.partial(set_state, cls, state))
    _classes[number], _numbers[cls] = cls, number
    _received_classes.add(cls)


def _set_function_state(
    function: object, parts: tuple[_namespace.Globals, Callable[..., object], object]
) -> None:
    used, set_state, state = parts
    set_state(function, state)
    _namespace.receive(used)


def _with_cache(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _itself(part: Part) -> Part:
    return part


class _Namespace:
    """Stands for the globals of `__main__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace.namespace, ()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value."""

    def __init__(
        self,
        *,
        classes: dict[type, Definition] | None = None,
        snapshot: Snapshot | None = None,
        is_for_leader: bool = False,
        shares: bool = False,
    ) -> None:
        """
        Args:
            classes: If given, those that travel by value are pickled apart, and kept here.
            snapshot: Learns what a definition depends on.
            is_for_leader: It is a result, and only names the classes that have come from there.
            shares: All buffers are put in read-only blocks.
        """
        self._file = io.BytesIO()
        self._parts: list[Part] = []
        # The empty buffers that stand for parts.
        self._markers: dict[pickle.PickleBuffer, Part] = {}
        self._classes, self._snapshot = classes, snapshot
        self._is_for_leader, self._shares = is_for_leader, shares
        # cloudpickle's own is a `ChainMap`, which is slow to find that it lacks a type.
        self.dispatch_table = {
            **copyreg.dispatch_table,
            **cloudpickle.Pickler.dispatch_table.maps[0],
        }
        super().__init__(self._file, 5, self._buffer_callback(self._parts, self._markers, shares))

    @staticmethod
    def _buffer_callback(
        parts: list[Part], markers: dict[pickle.PickleBuffer, Part], shares: bool
    ) -> Callable[[pickle.PickleBuffer], bool]:
        # It does not refer to the pickler, so that no cycle keeps the blocks.
        def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
            part = markers.get(buffer)
            data = buffer.raw()
            if part is None and (place := _buffers.locate(data, shares)):
                part = place[0].part(place[1], data.nbytes)
            elif part is None:
                if data.nbytes < (1 if shares else _buffers.LARGE):
                    return True
                part = _buffers.block_of(data)
                part = part.shared(False) if shares else part
            parts.append(part)
            return False

        return stays_in_band

    def run(self, value: object) -> Pickled:
        self.dump(value)
        return self._file.getvalue(), self._parts

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if issubclass(kind, type):
            return self._reduce_class(value)
        if kind is Block or kind is Actor:
            marker = pickle.PickleBuffer(bytearray())
            self._markers[marker] = value
            return _itself, (marker,)
        if kind is types.CodeType:
            # cloudpickle leaves out the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if kind is CACHED_FUNCTION and value.__module__ == "__main__":
            # It would travel by a name that the worker lacks.
            return _with_cache, (value.__wrapped__, value.cache_parameters())
        if _buffers.is_plain_array(value):
            return self._reduce_array(value)
        return NotImplemented

    def _reduce_array(self, array: Any) -> Any:
        place = _buffers.locate(array, self._shares)
        if place is not None:
            return _buffers.array_in, (*place, array.shape, array.strides, array.dtype)
        if array.nbytes < (1 if self._shares else _buffers.LARGE):
            if array.dtype.isbuiltin == 1 and array.dtype.kind in "biufc" and not array.flags.fnc:
                return type(array), (array.shape, array.dtype.char, bytearray(array.tobytes()))
            # A read-only array would stay so.
            is_fit = array.flags.writeable and array.flags.forc
            return NotImplemented if is_fit else array.copy("A").__reduce_ex__(5)
        block, strides = _buffers.copy_array(array)
        block = block.shared(False) if self._shares else block
        return _buffers.array_in, (block, 0, array.shape, strides, array.dtype)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        if function.__globals__ is globals():
            return NotImplemented
        reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            return reduced
        make, (code, _, *rest), (attributes, slots), _, _, set_state = reduced
        used = slots["__globals__"]
        if self._snapshot is not None:
            self._snapshot.add_function(function, used)
        spaces = (vars(sys.modules["__main__"]), _namespace.namespace())
        if self._is_for_leader or all(function.__globals__ is not it for it in spaces):
            return reduced
        used = {**dict.fromkeys(undefined_names(function), _namespace.Undefined), **used}
        state = (used, set_state, (attributes, {**slots, "__globals__": {}}))
        return make, (code, _Namespace(), *rest), state, None, None, _set_function_state

    def _reduce_class(self, cls: type) -> Any:
        if not cls.__flags__ & _HEAP_TYPE and cls.__module__ != "builtins":
            return NotImplemented
        if self._is_for_leader and cls in _received_classes:
            return _find_class, (_numbers[cls], cls.__qualname__)
        if self._classes is not None:
            known = _sent_classes.get(id(cls))
            if cls not in self._classes and known is not None and known[1].is_current():
                self._classes[cls] = known[2]
            if cls in self._classes:
                return _load_class, tuple(self._classes[cls])
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if self._classes is not None and not self._is_for_leader:
            return _load_class, tuple(self._classes.setdefault(cls, _define_class(cls)))
        if self._snapshot is not None:
            self._snapshot.add_class(cls)
        if cls not in _numbers:
            _numbers[cls] = next(_keys)
            _classes[_numbers[cls]] = cls
        _recent_classes.append(cls)
        make, arguments, state, _, _, set_state = reduced
        return make, arguments, (_numbers[cls], set_state, state), None, None, _set_class_state


def dumps(value: object, classes: dict[type, Definition] | None = None) -> Pickled:
    return Pickler(classes={} if classes is None else classes).run(value)
