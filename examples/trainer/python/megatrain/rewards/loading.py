"""Finds the functions that --reward names, and tells their code from any other."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import rewards as shipped
from ..prepare.report import PrepareError

GIVEN_IN_PYTHON = "<python>"
"""In a value of --reward, this stands in the place of the file for a function that was passed to `megatrain.train`."""


class RewardError(PrepareError):
    """A reward cannot be used, or has failed. The message names it, and has the traceback if there is one."""

    @classmethod
    def of_exception(cls, what: str, error: BaseException) -> "RewardError":
        """The traceback begins with the user's code, and leaves out ours and that of the import system."""
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith((__package__, "importlib")):
            frames = frames.tb_next
        return cls(f"{what}:\n{''.join(traceback.format_exception(type(error), error, frames)).rstrip()}")


@dataclass(frozen=True)
class Reward:
    name: str
    function: Callable[..., Any]
    code: bytes
    """A resume compares a hash of this."""

    @classmethod
    def of_function(cls, function: Callable[..., Any]) -> "Reward":
        """Takes a function of the calling program. Only its own source counts as its code."""
        inner = function
        while isinstance(inner, partial):
            inner = inner.func
        named = inner if hasattr(inner, "__name__") else type(inner)
        try:
            code = inspect.getsource(named).encode(errors="replace")
        except (OSError, TypeError):  # It was typed at a prompt, or is compiled.
            code = b""
        return cls(named.__name__, function, code)


def fingerprint(rewards: list[Reward]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(reward.code).digest() for reward in rewards)).hexdigest()[:16]


class Loader:
    """Runs each file once, however many rewards it has, so that they share its variables."""

    def __init__(self) -> None:
        self._files: dict[str, ModuleType] = {}

    def load(self, value: str) -> Reward:
        """`value` is FILE.py:NAME, MODULE:NAME, or the name of one of the package's own rewards."""
        place, _, name = value.rpartition(":")
        if not place and name in shipped.__all__:
            return Reward(name, getattr(shipped, name), b"")
        if not place:
            raise RewardError(
                f"--reward {value} names no function; give FILE.py:NAME, MODULE:NAME, {' or '.join(shipped.__all__)}"
            )
        if place == GIVEN_IN_PYTHON:
            raise RewardError(
                f"the reward {name} was a function in a Python program; go on from that program with resume=True, or "
                f"add --reward FILE.py:{name} --allow-changes"
            )
        module = self._module(place)
        function = getattr(module, name, None)
        if not callable(function):
            own = [key for key, each in vars(module).items() if inspect.isfunction(each) and not key.startswith("_")]
            raise RewardError(f"{place} has no function {name!r}" + (f"; it has {', '.join(own)}" if own else ""))
        file = Path(getattr(module, "__file__", None) or "")
        return Reward(name, function, file.read_bytes() if file.is_file() and module is not shipped else b"")

    def _module(self, place: str) -> ModuleType:
        is_file = place.endswith(".py")
        if is_file and not Path(place).is_file():
            raise RewardError(f"--reward names {place}, and there is no such file")
        try:
            if not is_file:
                return importlib.import_module(place)
            if place not in self._files:
                self._files[place] = _run_file(Path(place))
            return self._files[place]
        except (Exception, SystemExit) as error:
            raise RewardError.of_exception(f"cannot load the rewards of {place}", error) from error


def _run_file(path: Path) -> ModuleType:
    """Imports a file as Python would if its folder were on the path. It can then import its neighbours, and pass its
    functions to the workers of `multiprocessing`.
    """
    if str(path.parent) not in sys.path:
        # The rewards' process looks in the working directory last, and the file's neighbours must win over that.
        sys.path.insert(len(sys.path) - (sys.path[-1] == str(Path.cwd())), str(path.parent))
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    other = sys.modules.get(path.stem) or importlib.util.find_spec(path.stem.replace(".", "_"))
    if other and module.__file__ not in (getattr(other, "__file__", None), getattr(other, "origin", None)):
        module.__name__ = f"reward_file_{len(sys.modules)}"  # A file such as math.py must not hide that module.
    sys.modules[module.__name__] = module
    # The source is compiled anew, since Python's cache would miss an edit within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
