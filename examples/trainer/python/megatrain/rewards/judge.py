"""Calls reward functions as TRL does, for `RewardFunctions` in training/data/reward_functions.hpp.

A `Judge` answers that class's requests, either in a process of its own or, if the rewards are functions of a program
that has called `megatrain.train`, in that program.
"""

import asyncio
import copy
import faulthandler
import inspect
import json
import math
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from ..prepare.images.picture import PictureError
from ..prepare.images.worker import load_picture
from ..prepare.report import excerpt, listing
from ..prepare.serving import serve
from .loading import Loader, Reward, RewardError, fingerprint

Json = dict[str, Any]

_ALWAYS = ("prompts", "completions", "completion_ids")
_ON_REQUEST = ("trainer_state", "log_metric", "log_extra")
"""A function gets these only if it names them, so that its `**columns` are nothing but the records' columns."""
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Judge:
    """Owns a run's rewards. `given` has those that are functions already, by their places among the values of
    --reward.
    """

    def __init__(self, given: Mapping[int, Callable[..., Any]] | None = None) -> None:
        self._given = given or {}
        self._rewards: list[Reward] = []
        self._loop: asyncio.AbstractEventLoop | None = None

    def answer(self, request: Json) -> Any:
        """Raises `RewardError` if a reward fails."""
        if request["do"] == "load":
            loader = Loader()
            self._rewards = [
                Reward.of_function(self._given[place]) if place in self._given else loader.load(value)
                for place, value in enumerate(os.fsdecode(bytes(value)) for value in request["rewards"])
            ]
            return {"names": _distinct([each.name for each in self._rewards]), "code": fingerprint(self._rewards)}
        if request["do"] == "check":
            for reward in self._rewards:
                _require_arguments(reward, request["columns"], request["data"])
            return None
        return self._score(request)

    def _score(self, request: Json) -> Json:
        """Calls each reward once, with all completions of the request."""
        inputs = _inputs(request["groups"], request["columns"])
        places = [group["place"] for group in request["groups"] for _ in group["texts"]]
        metrics: dict[str, list[float]] = {}
        extras: dict[str, list[Any]] = {}
        hooks = {
            "trainer_state": SimpleNamespace(global_step=request["steps_taken"], max_steps=request["steps"]),
            "log_metric": lambda name, value: metrics.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda name, values: extras.update({str(name): list(map(_plain, values))}),
        }
        # Each function gets copies, so that one which changes its arguments misleads no other.
        results = [_call(reward, copy.deepcopy(inputs), hooks) for reward in self._rewards]
        if any(map(inspect.isawaitable, results)):
            results = self._await_all(results)
        means = {name: fmean(values) for name, values in metrics.items() if all(map(math.isfinite, values))}
        return {
            "rewards": [_checked(reward, each, places) for reward, each in zip(self._rewards, results, strict=True)],
            "metrics": means,
            "extras": {name: values for name, values in extras.items() if len(values) == len(places)},
        }

    def _await_all(self, results: list[Any]) -> list[Any]:
        """Runs the async rewards together. They keep one event loop for the whole run, since their clients are bound
        to it. It runs on another thread, because that of a notebook has a running loop already.
        """

        async def finish(reward: Reward, result: Any) -> Any:
            try:
                return await result if isinstance(result, Awaitable) else result
            except (Exception, SystemExit) as error:
                raise RewardError.of_exception(f"the reward {reward.name} has raised an exception", error) from error

        async def finish_all() -> list[Any]:
            return await asyncio.gather(*map(finish, self._rewards, results))

        self._loop = self._loop or asyncio.new_event_loop()
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._loop.run_until_complete, finish_all()).result()


def _distinct(names: list[str]) -> list[str]:
    """Numbers the rewards that share a name, so that each has its own metric."""
    return [
        name if names.count(name) == 1 else f"{name}_{names[: at + 1].count(name)}" for at, name in enumerate(names)
    ]


def _plain(value: Any) -> Any:
    """Returns a value that JSON can hold."""
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)


def _inputs(groups: list[Json], columns: list[str]) -> dict[str, list[Any]]:
    """Returns the arguments that have an entry for each completion. A record that lacks a column has None there."""
    inputs: dict[str, list[Any]] = {name: [] for name in (*columns, *_ALWAYS)}
    for group in groups:
        try:
            images = list(map(load_picture, group.get("pictures", [])))
        except PictureError as error:
            raise RewardError(str(error)) from None
        for text, ids in zip(group["texts"], group["ids"], strict=True):
            record, prompt = json.loads(group["record"]), json.loads(group["prompt"])
            if images:
                _insert_images(images, record, prompt)
            for name in columns:
                inputs[name].append(record.get(name))
            inputs["prompts"].append(prompt)
            inputs["completions"].append([{"role": "assistant", "content": text}] if group["is_chat"] else text)
            inputs["completion_ids"].append(ids)
    return inputs


def _insert_images(images: list[Any], record: Json, prompt: Any) -> None:
    """Puts PIL images where TRL has them: into the parts of a chat, and into the record's `images` or `image`."""
    contents = [message["content"] for message in prompt] if isinstance(prompt, list) else []
    parts = [part for content in contents if isinstance(content, list) for part in content if part["type"] == "image"]
    for part, image in zip(parts, images, strict=False):
        part["image"] = image
    if record.get("images"):
        record["images"] = list(images)
    elif "image" in record:
        record["image"] = list(images) if isinstance(record["image"], list) else images[0]


def _parameters(reward: Reward) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(reward.function).parameters.values())
    except (TypeError, ValueError):  # A compiled function may have no signature, and then gets all arguments.
        return [inspect.Parameter("columns", inspect.Parameter.VAR_KEYWORD)]


def _require_arguments(reward: Reward, columns: list[str], data: str) -> None:
    for parameter in _parameters(reward):
        is_required = parameter.kind in _BY_KEYWORD and parameter.default is parameter.empty
        if is_required and parameter.name not in (*_ALWAYS, *_ON_REQUEST, *columns):
            raise RewardError(
                f"the reward {reward.name} takes `{parameter.name}`, and no record of {data} has that field. A reward "
                f"is called by keyword, with {listing([*_ALWAYS, *columns], most=20)}"
            )


def _call(reward: Reward, inputs: Json, hooks: Json) -> Any:
    parameters = _parameters(reward)
    named = {parameter.name for parameter in parameters if parameter.kind in _BY_KEYWORD}
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    arguments = {name: hook for name, hook in hooks.items() if name in named}
    arguments |= {name: values for name, values in inputs.items() if takes_all or name in named}
    try:
        result = reward.function(**arguments)
        return list(result) if inspect.isgenerator(result) or isinstance(result, map) else result
    except (Exception, SystemExit) as error:
        raise RewardError.of_exception(f"the reward {reward.name} has raised an exception", error) from error


def _checked(reward: Reward, result: Any, places: list[str]) -> list[float | None]:
    """Returns a reward's result as a number or None for each completion."""
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, Sequence) or isinstance(values, str | bytes):
        raise RewardError(
            f"the reward {reward.name} has returned {excerpt(result)}, and not a list with a number for each completion"
        )
    if len(values) != len(places):
        raise RewardError(
            f"the reward {reward.name} has returned {len(values)} values for {len(places)} completions; it must give "
            "each a number, or None"
        )
    numbers: list[float | None] = []
    for value, place in zip(values, places, strict=True):
        try:
            number = None if value is None else math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        # The limit is that of the fp32 in which TRL holds rewards. It keeps their sums and squares finite.
        if number is not None and not abs(number) < 3.4e38:
            raise RewardError(
                f"the reward {reward.name} has returned {excerpt(value)} for a completion of {place}, which is not a "
                "finite number; return None for a completion that it cannot judge"
            )
        numbers.append(number)
    return numbers


def serve_rewards() -> None:
    """Is the process of a run's rewards, until the run asks it to end."""
    faulthandler.enable()  # A crash in compiled code then prints the traceback too.
    sys.path.append(os.getcwd())  # MODULE:NAME finds the modules that `python -m` would.
    judge = Judge()

    def answer(request: Json) -> Any:
        if request["do"] == "end":
            # Python's own way out closes the rewards' files. The alarm ends it if one of their threads does not.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(5)
            sys.exit()
        try:
            return judge.answer(request)
        finally:
            sys.stdout.flush()

    serve(answer)
