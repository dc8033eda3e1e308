"""Finds the files that version 0.1 found behind a name. A run that began in that version goes on with those files."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from .hub_datasets import is_saved_data_set
from .inputs import Finder
from .report import PrepareError

_DATA_FILE = re.compile(
    r"\.(txt|md|json|jsonl|ndjson|csv|tsv|parquet|arrow|tokens|bin)(\.(gz|bz2|xz))?$", re.IGNORECASE
)
_DESCRIPTION = re.compile(r"(readme|license|dataset_infos?)\.", re.IGNORECASE)
_SPLIT_WORDS = {"train": "train", "validation": "validation|valid|val|dev|eval", "test": "test"}


def expand_as_version_0_1(argument: str, held_out: bool, outputs: Iterable[Path]) -> list[Path]:
    """Expands a name as `Finder.expand` does today.

    Files in `outputs` are left out, since they came after the run began.
    """
    written = [output.resolve() for output in outputs]

    def is_input(file: Path, start: Path) -> bool:
        return not any(file.resolve().is_relative_to(each) and not start.is_relative_to(each) for each in written)

    path = Path(argument)
    if path.is_dir() and not is_saved_data_set(path):
        start = path.resolve()
        files = _folder(path, [file for file in path.rglob("*") if file.is_file() and is_input(file, start)], held_out)
    elif not os.path.lexists(path) and glob.escape(argument) != argument:
        start = Path(re.split(r"[*?\[]", argument)[0] + "_").resolve()
        matches = [match for match in sorted(glob.glob(argument, recursive=True)) if is_input(Path(match), start)]
        files = [file for match in matches for file in expand_as_version_0_1(match, held_out, written)]
    else:
        files = Finder().expand(argument, held_out)
    if not files:
        raise PrepareError(f"{argument} no longer has the files that the run began with")
    return list(dict.fromkeys(files))


def _folder(folder: Path, files: list[Path], held_out: bool) -> list[Path]:
    names = sorted(file.relative_to(folder) for file in files)
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    names = [name for name in names if _DATA_FILE.search(name.name) and not _DESCRIPTION.match(name.name)]
    splits = {
        split: [name for name in names if re.search(rf"(?<![a-z])({words})(?![a-z])", str(name).lower())]
        for split, words in _SPLIT_WORDS.items()
    }
    if splits["train"] and (held := splits["validation"] or splits["test"]):
        names = held if held_out else splits["train"]
    return [folder / name for name in names]
