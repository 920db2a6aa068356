"""Tells whether a function or a class would still give the pickle that it gave before.

Pickling a function by value takes several times as long as a whole call. If all that it refers to
is immutable, it is enough to look whether the same objects are still in the same places.
"""

import collections
import dis
import enum
import functools
import logging
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from ._namespace import ATOMS

CACHED_FUNCTION = type(functools.cache(len))

_MISSING = object()
_FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__", "__doc__")
# The pickler shows these to the snapshot too, or else they travel by name.
_DEFINITIONS = (type, types.FunctionType, CACHED_FUNCTION, enum.Enum, logging.Logger)
_CONSTANTS = ATOMS | {range, re.Pattern}
_DESCRIPTORS = (
    classmethod,
    staticmethod,
    property,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    type(collections.namedtuple("Sample", "field").field),  # type: ignore[attr-defined]
)


def _is_immutable(value: object) -> bool:
    if type(value) in _CONSTANTS or isinstance(value, _DEFINITIONS):
        return True
    if type(value) is tuple or type(value) is frozenset:
        return all(map(_is_immutable, value))
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | None)
    return isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def undefined_names(function: types.FunctionType) -> set[str]:
    """The names in its code that its globals lack."""
    names = {name for code in _codes_in(function.__code__) for name in code.co_names}
    return names.difference(function.__globals__)


def _assigns_to_closure(code: types.CodeType) -> bool:
    return bool(code.co_freevars) and any(
        it.opname in ("STORE_DEREF", "DELETE_DEREF") and it.argval in code.co_freevars
        for inner in _codes_in(code)
        for it in dis.get_instructions(inner)
    )


def _is_generated(function: types.FunctionType) -> bool:
    """Whether `dataclass` or `namedtuple` has made it, and so nobody changes what it refers to."""
    home = str(function.__globals__.get("__name__"))
    return (
        home in ("collections", "dataclasses", "reprlib")
        or home.startswith("namedtuple_")
        or function.__code__.co_qualname.startswith("__create_fn__.")
    )


class Snapshot:
    """The places that a pickle has read, with what was in them."""

    def __init__(self) -> None:
        self.is_complete = True
        """Whether nothing else can change the pickle."""
        self._attributes: list[tuple[object, str, object]] = []
        self._items: list[tuple[Mapping[str, Any], str, object]] = []
        self._sizes: list[tuple[Mapping[str, Any], int]] = []

    def is_current(self) -> bool:
        for mapping, key, value in self._items:
            if mapping.get(key, _MISSING) is not value:
                return False
        for mapping, size in self._sizes:
            if len(mapping) != size:
                return False
        try:
            for owner, name, value in self._attributes:
                if getattr(owner, name) is not value:
                    return False
        except ValueError:  # A cell has been emptied.
            return False
        return True

    def add_value(self, value: object) -> None:
        self.is_complete = self.is_complete and _is_immutable(value)
        if isinstance(value, types.ModuleType):
            # The pickle names those of its submodules that have been imported.
            self._sizes.append((sys.modules, len(sys.modules)))

    def _add_mapping(self, mapping: Mapping[str, Any]) -> None:
        self._sizes.append((mapping, len(mapping)))
        self._items.extend((mapping, key, value) for key, value in mapping.items())

    def add_function(self, function: types.FunctionType, used: Mapping[str, Any]) -> None:
        """`used` are the globals that are pickled with it."""
        if _is_generated(function):
            return
        self._attributes.extend(
            (function, it, getattr(function, it)) for it in _FUNCTION_ATTRIBUTES
        )
        space = function.__globals__
        undefined = undefined_names(function)
        # A worker that kept it would start the next call from this one's values.
        self.is_complete = self.is_complete and not _assigns_to_closure(function.__code__)
        self._items.extend((space, name, used.get(name, _MISSING)) for name in [*used, *undefined])
        values = [function.__defaults__, *used.values()]
        for mapping in (vars(function), function.__kwdefaults__):
            if mapping is not None:
                self._add_mapping(mapping)
                values.extend(mapping.values())
        for cell in function.__closure__ or ():
            try:
                self._attributes.append((cell, "cell_contents", cell.cell_contents))
                values.append(cell.cell_contents)
            except ValueError:
                self.is_complete = False
        for value in values:
            self.add_value(value)

    def add_class(self, cls: type) -> None:
        self._add_mapping(vars(cls))
        for name, value in vars(cls).items():
            # These are the records of `dataclass`, `enum`, `namedtuple` and `abc`.
            is_record = name[0] == name[-1] == "_" or name in ("_field_defaults", "_abc_impl")
            if not is_record and not isinstance(value, _DESCRIPTORS):
                self.add_value(value)
