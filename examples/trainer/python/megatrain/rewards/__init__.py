"""Two small rewards for `--objective grpo`, which `--reward` takes by their names. The manual is docs/rewards.md.

The other modules of this package load the user's rewards and call them.
"""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

__all__ = ["exact_answer", "think_format"]

_NUMBER = re.compile(r"[+-]?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?")
_THOUGHT_AND_ANSWER = re.compile(r"\s*<think>(.*)</think>(.*)", re.DOTALL)


def exact_answer(completions: Sequence[Any], answer: Sequence[Any], **_columns: Any) -> list[float | None]:
    """Gives 1 if a completion's final answer is the record's `answer`, and else 0. A record without one gets None."""
    return [
        None if wanted in (None, "") else float(_final_answer(_text_of(completion)) == _final_answer(str(wanted)))
        for completion, wanted in zip(completions, answer, strict=True)
    ]


def think_format(completions: Sequence[Any], **_columns: Any) -> list[float]:
    """Gives 1 if a completion is some reasoning between one <think> and one </think>, and then an answer."""
    matches = [_THOUGHT_AND_ANSWER.fullmatch(_text_of(completion)) for completion in completions]
    return [
        float(match is not None and all(part.strip() and "think>" not in part for part in match.groups()))
        for match in matches
    ]


def _text_of(completion: Any) -> str:
    """The completion of a chat is a list with one message."""
    return completion if isinstance(completion, str) else str(completion[0]["content"])


def _final_answer(text: str) -> str | Decimal:
    """Returns what the usual marks single out of a text, or else all of it. A number comes back as its value."""
    text = text.rpartition("</think>")[2].partition("<think>")[0]  # Reasoning that was cut short has no answer.
    if tagged := re.findall(r"<answer>(.*?)</answer>", text, re.DOTALL):
        text = tagged[-1]
    if "\\boxed{" in text:
        text = _until_closing_brace(text.rpartition("\\boxed{")[2])
    text = text.rpartition("####")[2].strip().removesuffix(".")
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else text


def _until_closing_brace(text: str) -> str:
    depth = 0
    for at, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth < 0:
            return text[:at]
    return text
