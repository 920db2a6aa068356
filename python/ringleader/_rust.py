"""Calls a function for a Rust program. `src/from_rust.rs` is the other half.

A signature is the layout of the argument, that of the result, and the function's name.
"""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import msgpack


@functools.cache
def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.append(os.getcwd())
        return importlib.import_module(source)
    folder, file = os.path.split(os.path.abspath(source))
    spec = importlib.util.spec_from_file_location(file.removesuffix(".py"), source)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    # As for a script, the files beside it can be imported.
    sys.path.insert(0, folder)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


@functools.cache
def load(signature: str) -> tuple[Callable[..., Any], list[str], list[str]]:
    argument, result, name = signature.split(" ", 2)
    source, _, path = name.rpartition(":")
    if not source or not path:
        raise ValueError(f"{name!r} is neither `path/to/file.py:name` nor `package.module:name`")
    function: Any = functools.reduce(getattr, path.split("."), _import(source))
    if not callable(function):
        raise TypeError(f"{name} is not callable")
    return function, [it for it in argument.split(",") if it != "unit"], result.split(",")


def _read(layout: str, value: Any) -> object:
    if layout == "serde":
        return msgpack.unpackb(value, strict_map_key=False)
    import numpy

    return numpy.frombuffer(value, layout.partition(":")[2])


def _plain(value: Any) -> object:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be returned through serde")
    return value.tolist()


def _write(layout: str, value: Any) -> object:
    if layout == "unit":
        return None
    if layout == "serde":
        return msgpack.packb(value, default=_plain)
    import numpy

    element = numpy.dtype(layout.partition(":")[2])
    array = numpy.asarray(memoryview(value) if isinstance(value, bytes) else value)
    if array.ndim == 0:
        raise TypeError(f"it must return an array of {element}, not {type(value).__name__}")
    if array.dtype != element and array.dtype.kind in "iu" and element.kind in "iu":
        bounds = numpy.iinfo(element)
        if array.size and not bounds.min <= int(array.min()) <= int(array.max()) <= bounds.max:
            raise OverflowError(f"it has returned a number that is no {element}")
        array = array.astype(element)
    array = array.astype(element, order="C", casting="same_kind", copy=False)
    return numpy.require(array, requirements="A").reshape(-1).view("uint8")


def call(signature: str, *arguments: object) -> tuple[object, object]:
    function, argument_layouts, result_layouts = load(signature)
    result = function(*map(_read, argument_layouts, arguments))
    if len(result_layouts) == 1:
        return _write(result_layouts[0], result), None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"it must return a pair, not {type(result).__name__}")
    return _write(result_layouts[0], result[0]), _write(result_layouts[1], result[1])
