"""Arrays that are never copied."""

import math
import operator
import pickle
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar

from ._native import Block
from ._pickling import Pickler

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")


def share(value: T) -> T:
    """A read-only copy of an array in shared memory. Sending it, or a view of it, copies nothing.

    `value` may also be a DataFrame, an Arrow table, or anything else that holds arrays. The memory
    stays valid for as long as any process has a part of it.
    """
    data, parts = Pickler(shares=True).run(value)
    copy: T = pickle.loads(data, buffers=parts)
    return copy


def empty(
    shape: SupportsIndex | Sequence[SupportsIndex], dtype: "DTypeLike" = float
) -> "NDArray[Any]":
    """A writable array of zeros in shared memory. A task that is given it, or a view of it, writes
    to the same memory as the caller. It cannot go to another host.
    """
    import numpy

    element = numpy.dtype(dtype)
    if element.hasobject:
        raise TypeError(f"an array of {element} holds pointers, and cannot be shared")
    lengths = [operator.index(it) for it in numpy.atleast_1d(numpy.array(shape, object))]
    if any(length < 0 for length in lengths):
        raise ValueError("negative dimensions are not allowed")
    block = Block.allocate(min(math.prod(lengths) * element.itemsize, sys.maxsize), True)
    return numpy.ndarray(lengths, element, memoryview(block.shared(True)))
