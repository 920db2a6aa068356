"""Moves buffers and NumPy arrays into shared memory, or finds that they are there."""

import sys
from typing import TYPE_CHECKING, Any

from ._native import Block, find_shared

if TYPE_CHECKING:
    from numpy import dtype, ndarray

# A smaller buffer is cheaper to copy inside the pickle.
LARGE = 32 << 10


def block_of(buffer: memoryview) -> Block:
    """A private block with a copy of contiguous bytes."""
    block = Block.allocate(buffer.nbytes, False)
    memoryview(block)[:] = buffer
    return block


def is_plain_array(value: Any) -> bool:
    """Whether it is a NumPy array of which the bytes are all that there is."""
    numpy = sys.modules.get("numpy")
    return type(value) is getattr(numpy, "ndarray", None) and not value.dtype.hasobject


def array_in(
    block: Block,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    element: "dtype[Any]",
) -> "ndarray[Any, Any]":
    import numpy

    return numpy.ndarray(shape, element, memoryview(block), offset, strides)


def copy_array(array: "ndarray[Any, Any]") -> tuple[Block, tuple[int, ...]]:
    """A private block with its elements, and their strides there."""
    import numpy

    block = Block.allocate(array.nbytes, False)
    copy = numpy.ndarray(
        array.shape, array.dtype, memoryview(block), order="F" if array.flags.fnc else "C"
    )
    numpy.copyto(copy, array)
    return block, copy.strides


def locate(buffer: Any, must_be_read_only: bool) -> tuple[Block, int] | None:
    """The shared block that a buffer lies in, and the offset of its first element."""
    place = find_shared(buffer) if buffer.nbytes else None
    return place if place and (not must_be_read_only or memoryview(place[0]).readonly) else None
