"""`train`, `plan` and `generate`, which run the command's verbs of those names in this process."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike, fsencode
from pathlib import Path
from typing import Any

from ._host import Host
from ._keywords import Metrics, Record, command_line
from ._record_images import image_fields
from ._records import as_files, sources
from ._rewards import GivenRewards, Reward
from ._session import native, on_all_ranks
from .errors import Error, UsageError

Data = str | PathLike[str] | Iterable[Record | PathLike[str]] | None
"""A file, a folder, a glob or a data set's name; a list of those; a list of records; or a `datasets.Dataset`."""


@dataclass(frozen=True)
class Run:
    """What a run has left in its folder."""

    folder: Path
    metrics: list[Metrics] = field(repr=False)
    """The lines of metrics.jsonl. After a resume, they include the earlier steps."""
    model: Path | None
    """The folder of the exported model, if there is one."""
    adapter: Path | None
    """The folder of the exported adapter, if there is one."""


def train(
    *,
    data: Data = None,
    eval_data: Data = None,
    reward: Reward | Sequence[Reward] | None = None,
    on_step: Callable[[Metrics], object] | None = None,
    quiet: bool = False,
    **options: object,
) -> Run:
    """Does what `megatrain train` does. Each keyword is one of its options: `seq_len=512` is `--seq-len 512`.

    `reward` takes functions too, which are called in this process, and among ranks only on rank 0.

    `on_step` is called with the metrics of each step. `quiet` turns off the report and the progress bars, but not the
    warnings. On Ctrl-C, or if `on_step` raises, the run ends its step and saves a checkpoint before the exception goes
    on, and the same call with `resume=True` continues it.
    """
    rewards = GivenRewards(reward)
    host = Host(quiet, on_step, rewards.answer)
    words = command_line(options | {"reward": rewards.values})

    def work() -> Run:
        try:
            return _read_run(Path(native().train(_with_data(words, data, eval_data), host)).absolute())
        except Error as error:
            raise error from rewards.failure

    return on_all_ranks("train", work, native().Follower(words + _stand_ins(data, eval_data), "train", host), host)


def plan(
    *,
    generate: bool = False,
    data: Data = None,
    eval_data: Data = None,
    reward: Reward | Sequence[Reward] | None = None,
    **options: object,
) -> dict[str, Any]:
    """Returns the fields of `megatrain plan --json`. A run that does not fit is no error: `"fits"` is then False.

    With `generate`, the plan and the keywords are those of `megatrain plan generate`.
    """
    host = Host(quiet=True)
    words = command_line(options | {"reward": GivenRewards(reward).values})
    if generate:
        words.insert(0, "generate")

    def work() -> dict[str, Any]:
        return dict(json.loads(native().plan(_with_data(words, data, eval_data), host)))

    return on_all_ranks("plan", work, native().Follower(words + _stand_ins(data, eval_data), "plan", host), host)


def generate(
    *, prompt: str | Sequence[str] | None = None, data: Data = None, quiet: bool = False, **options: object
) -> list[dict[str, Any]]:
    """Does what `megatrain generate` does for `data` or a `prompt`, and returns its lines: each record with its answer.

    `prompt` may be a list of several. The model is loaded for this one call, and without any state for training. With
    `out`, the lines also go to that file as they end, and the same call with `resume=True` goes on after an
    interruption.
    """
    if (data is None) == (prompt is None):
        raise UsageError("give generate either a prompt, or records as data")
    if isinstance(prompt, list | tuple):
        data = _records_of_prompts(prompt, options.pop("system", None), options.pop("raw", None))
    else:
        options["prompt"] = prompt
    host = Host(quiet)
    words = command_line({**options, "json": True})

    def work() -> list[dict[str, Any]]:
        printed = native().generate(_with_data(words, data, None), host)
        out = options.get("out")
        lines = Path(out).expanduser().read_bytes() if isinstance(out, str | PathLike) else fsencode(printed)
        return [json.loads(line) for line in lines.splitlines()]

    return on_all_ranks("generate", work, native().Follower(words + _stand_ins(data, None), "generate", host), host)


def _records_of_prompts(prompts: Sequence[str], system: object, raw: object) -> Iterator[Record]:
    """Returns the records that mean what each prompt would mean alone. A list of texts would name files."""
    if raw and system:
        raise UsageError("--raw uses no chat template, so leave out --system")
    if system:
        return ({"prompt": each, "system": system} for each in prompts)
    return ({"text": each} if raw else each for each in prompts)


def _with_data(words: list[str], data: Data, eval_data: Data) -> list[str]:
    given: Mapping[str, Data] = {"data": data, "eval_data": eval_data}
    files = {name: as_files(value, name, image_fields(words)) for name, value in given.items() if value is not None}
    return words + command_line(files)


def _stand_ins(data: Data, eval_data: Data) -> list[str]:
    """Returns the data's words for a rank other than 0. It reads no data, but its other options may need some named."""
    given: Mapping[str, Data] = {"data": data, "eval_data": eval_data}
    return command_line({name: ["unread"] * len(sources(value)) for name, value in given.items() if value is not None})


def _read_run(folder: Path) -> Run:
    def export(name: str) -> Path | None:
        return folder / name if (folder / name).is_dir() else None

    metrics = folder / "metrics.jsonl"
    lines = metrics.read_bytes().splitlines() if metrics.is_file() else []
    return Run(folder, [json.loads(line) for line in lines], export("model"), export("adapter"))
