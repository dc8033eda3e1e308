"""Loads the extension module, and takes a call to all ranks.

Under mpirun or srun, every rank runs the same program, and so makes the same calls. Rank 0 does what a process that is
alone would do, while the others follow its orders. All then return rank 0's result, or raise the same exception.
"""

import atexit
import os
import pickle
import sys
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ._host import Host
from ._libraries import load_nvidia_libraries
from .errors import Error, UsageError

if TYPE_CHECKING:
    from ._native import Follower

Result = TypeVar("Result")

unclosed: list[Callable[[], None]] = []
"""Closes each trainer that is still open among ranks. All ranks must close one together, so none may collect it."""


class Finality(IntEnum):
    """Where ranks have come to different calls, those at the most final one wait there, and the others raise."""

    WORK = 0
    CLOSE = 1
    EXIT = 2


@cache
def native() -> Any:
    """Returns the extension module, which _native.pyi describes. The first call joins the ranks, if there are any."""
    if find_spec("._native", __package__) is None:
        raise ImportError(
            f"megatrain was built without its module for Python {sys.version_info.major}.{sys.version_info.minor}. "
            "Install Python's headers (on Debian and Ubuntu: sudo apt-get install python3-dev), and then install "
            "megatrain with this Python's pip"
        )
    load_nvidia_libraries()
    module = import_module("._native", __package__)
    # megatrain-prepare and megatrain-plot get this interpreter and its packages, whatever is on PATH.
    launcher = (
        f"import importlib, sys; sys.path[:] = {[os.path.abspath(folder) for folder in sys.path]!a}; "
        "importlib.import_module(sys.argv.pop(1).replace('-', '.') + '.cli').launch()"
    )
    module.open_session([sys.executable, "-c", launcher])
    if module.ranks() > 1:
        atexit.register(_leave_ranks)
    return module


def rank() -> int:
    """Returns the number of this process among those that mpirun or srun has started, or 0 if it is alone."""
    return int(native().rank())


def ranks() -> int:
    """Returns how many processes train together."""
    return int(native().ranks())


def on_all_ranks(
    name: str, work: Callable[[], Result], follower: "Follower", host: Host, finality: Finality = Finality.WORK
) -> Result:
    """Calls `work` on rank 0, while each other rank serves it with its `follower`. `name` is for messages."""
    result: Any = None
    error: BaseException | None = None
    with host.serving():
        _meet(name, finality)
        try:
            if rank() == 0:
                result = work()
            else:
                follower.follow()
        except BaseException as raised:
            error = raised
        if rank() == 0:
            native().release_followers(host)
        error = host.outcome(error)
        if ranks() > 1:
            result, error = _share(result, error)
    error = error or host.outcome(None)  # A signal may have come at the last moment.
    if error is not None:
        raise error
    return cast(Result, result)


def _gather(value: object) -> list[Any]:
    return [pickle.loads(message) for message in native().gather(pickle.dumps(value))]


def _meet(name: str, finality: Finality) -> None:
    """Returns once all ranks have come to the same call. A rank that waited for one that never comes would hang."""
    while ranks() > 1:
        calls = _gather((finality, name))
        if all(call == (finality, name) for call in calls):
            return
        if finality == Finality.WORK or finality < max(calls)[0]:
            other = next(number for number, call in enumerate(calls) if call != (finality, name))
            raise UsageError(
                f"rank {rank()} has come to {name}, but rank {other} to {calls[other][1]}; "
                "all ranks must make the same calls of megatrain, in the same order"
            )


def _share(result: object, error: BaseException | None) -> tuple[Any, BaseException | None]:
    """Returns the result of rank 0, and this rank's own error, or else that of the first rank with one."""
    try:
        portable = pickle.loads(pickle.dumps(error))
    except Exception:  # An exception of the user's may hold anything.
        portable = Error(f"rank {rank()}: {type(error).__name__}: {error}")
    outcomes = _gather((result, portable))
    return outcomes[0][0], error or next((theirs for _, theirs in outcomes if theirs is not None), None)


def _leave_ranks() -> None:
    _meet("the program's end", Finality.EXIT)
    for close in list(unclosed):
        close()
    native().close_session()
