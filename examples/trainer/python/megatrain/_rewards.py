"""Lets `train` take functions as its rewards. They are called in this process, on the thread that called it."""

import json
from collections.abc import Callable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from .errors import UsageError

if TYPE_CHECKING:
    from .rewards.judge import Judge

Reward = Callable[..., Any] | str | PathLike[str]
"""A function as TRL takes it, or any value of --reward."""


class GivenRewards:
    """Owns the rewards of one call of `train`, if any of them is a function. The others then run beside those."""

    def __init__(self, reward: Reward | Sequence[Reward] | None) -> None:
        given = list(reward) if isinstance(reward, list | tuple) else [] if reward is None else [reward]
        self.values: list[object] = list(given)
        """The values of --reward that stand for them."""
        self.failure: BaseException | None = None
        """What a function has raised."""
        self._judge: Judge | None = None
        if functions := {place: each for place, each in enumerate(given) if callable(each)}:
            from .rewards import judge, loading

            if any(hasattr(each, "named_parameters") for each in functions.values()):
                raise UsageError("--reward takes functions, and no models; wrap the model in one")
            self._judge = judge.Judge(functions)
            for place, function in functions.items():
                self.values[place] = f"{loading.GIVEN_IN_PYTHON}:{loading.Reward.of_function(function).name}"

    def answer(self, request: bytes) -> bytes:
        """Answers one request of the training code, in the JSON of prepare/serving.py."""
        from .rewards.loading import RewardError

        try:
            if self._judge is None:  # A config file has named a function of an earlier program.
                raise RewardError("the run's rewards were functions of a Python program; pass them again as reward=")
            reply = {"answer": self._judge.answer(json.loads(request))}
        except RewardError as error:
            self.failure = error.__cause__
            reply = {"error": str(error)}
        # Half of a character would make the text invalid.
        return json.dumps(reply, ensure_ascii=False).encode(errors="replace")
