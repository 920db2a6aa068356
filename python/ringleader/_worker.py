"""What the extension module calls in a worker."""

import importlib
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import NamedTuple

from . import _capture, _environment, _namespace, _native
from ._pickling import Part, Pickled, Pickler, dumps, load_and_keep
from ._pickling import recall as recall


class Preparation(NamedTuple):
    """What each worker is told first. Any version of Python can read it."""

    leader: str
    requirements: dict[str, str]
    path: list[str]
    own_path: list[str]
    """The entries that are no part of the parent's installation."""
    argv: list[str]
    authkey: bytes | None
    log_levels: dict[str, int]
    preload: list[str]
    initializer: Pickled | None
    """With its arguments."""


class _Refusal(Exception):
    """Its text is all that there is to say."""


def prepare(load: Callable[[], Preparation], is_local: bool) -> None:
    settings = load()
    if is_local:
        sys.path[:] = settings.path
    elif differences := _environment.differences(settings.requirements, settings.leader):
        raise _Refusal(differences)
    else:
        sys.path[:0] = settings.own_path
    _namespace.become_main()
    sys.argv[:] = settings.argv
    if settings.authkey is not None:
        import multiprocessing

        multiprocessing.current_process().authkey = settings.authkey
    _capture.capture_logs(settings.log_levels)
    for name in settings.preload:
        importlib.import_module(name)
    if settings.initializer is not None:
        data, parts = settings.initializer
        initializer, arguments = pickle.loads(data, buffers=parts)
        with _namespace.initializing():
            initializer(*arguments)


def load_function(key: int, name: str, load: Callable[[], object]) -> object:
    return load_and_keep(key, lambda: (name, load()))


def describe(exception: BaseException) -> str:
    if isinstance(exception, _Refusal):
        return str(exception)
    return "".join(traceback.format_exception(exception))


def dump_result(value: object) -> Pickled:
    return Pickler(is_for_leader=True).run(value) if _native.is_caller_leader() else dumps(value)


def dump_exception(exception: BaseException) -> tuple[bytes, list[Part], str]:
    """One that cannot be pickled gives way to the reason for that."""
    text = describe(exception)
    try:
        return (*dump_result(exception), text)
    except Exception as error:
        reason = f"the call has raised {type(exception).__name__}, which cannot be pickled: {error}"
        return (*dump_result(pickle.PicklingError(reason)), text)
