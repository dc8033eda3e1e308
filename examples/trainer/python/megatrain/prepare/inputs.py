"""From what a user names to files: folders, globs, and data sets that Hugging Face `datasets` has saved or cached."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from .hub_datasets import cached_files, is_saved_data_set, saved_files
from .report import PrepareError, counted, listing, say
from .source import COLUMNAR_EXTENSIONS, TEXT_EXTENSIONS, extension_of
from .splits import choose_split

_DATA_EXTENSIONS = (*TEXT_EXTENSIONS, *COLUMNAR_EXTENSIONS, ".tokens", ".bin")
_DESCRIPTION = re.compile(r"(readme|licen[cs]e|dataset_infos?)\.", re.IGNORECASE)
_DATA_SET_NAME = re.compile(r"([\w.-]+/[\w.-]+)(?:(?::([\w.-]+))?:([\w.-]+))?")


def _identity(path: Path) -> tuple[int, int]:
    """Returns a file's device and inode, which are the same for all paths that lead to it."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_output(folder: Path) -> bool:
    """Whether a folder holds a run, a model or an adapter, whose JSON files are no data."""
    pairs = [("run.json", "options.toml"), ("config.json", "tokenizer.json"), ("config.json", "model.safetensors")]
    return (folder / "adapter_config.json").is_file() or any(
        all((folder / name).is_file() for name in pair) for pair in pairs
    )


class Finder:
    """Expands the names that a user gives into files.

    `outputs` are the files and folders that the command writes, which no folder or glob gives as data. With `reports`,
    the user is told what was taken from each folder.
    """

    def __init__(self, outputs: Iterable[Path] = (), reports: bool = True) -> None:
        self._reports = reports
        self._outputs = {os.path.realpath(path) for path in outputs}

    def expand(self, argument: str, held_out: bool = False) -> list[Path]:
        """Returns the files behind a file's name, a folder, a glob or a data set's name.

        Of data that has splits, it takes `train`. With `held_out` it takes `validation`, or else `test`.
        """
        path = Path(argument)
        if path.is_dir():
            return saved_files(path, held_out) if is_saved_data_set(path) else self._folder(path, held_out)
        if os.path.lexists(path):
            return [path]
        if glob.escape(argument) != argument:
            return self._glob(argument, held_out)
        if (name := _DATA_SET_NAME.fullmatch(argument)) and not path.parent.is_dir():
            return cached_files(argument, held_out, name[1], name[2], name[3])
        return [path]

    def _is_named_output(self, path: Path) -> bool:
        return os.path.realpath(path) in self._outputs

    def _glob(self, pattern: str, held_out: bool) -> list[Path]:
        matches = [Path(match) for match in sorted(glob.glob(pattern, recursive=True))]
        # The folders that the pattern spells out are meant, whatever they are.
        depth = next(index for index, part in enumerate(Path(pattern).parts) if glob.escape(part) != part)
        reached = {each for match in matches for each in (match, *match.parents) if len(each.parts) > depth}
        outputs = {each for each in reached if self._is_named_output(each) or (each.is_dir() and _is_output(each))}
        matches = [match for match in matches if outputs.isdisjoint((match, *match.parents))]
        if not matches:
            raise PrepareError(f"no file matches {pattern}")
        return list(dict.fromkeys(file for match in matches for file in self._matched(match, held_out)))

    def _matched(self, match: Path, held_out: bool) -> list[Path]:
        return self.expand(str(match), held_out) if match.is_dir() else [match]

    def _walk(self, folder: Path, held_out: bool, above: frozenset[tuple[int, int]]) -> Iterator[tuple[Path, bool]]:
        """Yields each file below a folder, and whether it is data.

        It follows links, but not back to a folder in `above`.
        """
        above |= {_identity(folder)}
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if not path.exists():
                raise PrepareError(f"{path} is a link to {os.readlink(path)}, which is missing; restore or remove it")
            if self._is_named_output(path) or (path.is_dir() and _is_output(path)):
                yield path, False
            elif not path.is_dir():
                is_data = extension_of(path.name) in _DATA_EXTENSIONS and not _DESCRIPTION.match(path.name)
                yield path, is_data and path.stat().st_size > 0
            elif is_saved_data_set(path):
                files = saved_files(path, held_out)
                yield from ((path / os.path.relpath(file, path), True) for file in files)
            elif _identity(path) not in above:
                yield from self._walk(path, held_out, above)

    def _folder(self, folder: Path, held_out: bool) -> list[Path]:
        """Returns the data files of the wanted split, and reports which files were held out or left out."""
        if self._is_named_output(folder):
            raise PrepareError(
                f"{folder} is both the data and --out; give --out a folder of its own, which may be in it"
            )
        found = {
            PurePath(path.relative_to(folder)): is_data for path, is_data in self._walk(folder, held_out, frozenset())
        }
        names = [name for name, is_data in found.items() if is_data]
        if not names:
            raise PrepareError(f"{folder} is a folder without text, JSON, CSV, Parquet, Arrow or token files")
        chosen, held = choose_split(folder, names, held_out)
        # A file that links lead to twice is read once, and is held out if either of its names says so.
        seen = set() if held_out else {_identity(folder / name) for name in held}
        files = []
        for name in chosen:
            if (identity := _identity(folder / name)) not in seen:
                seen.add(identity)
                files.append(name)
        if not files:
            raise PrepareError(f"{folder} has only held-out files, and links to them")
        report = f"{folder}: {counted(len(files), 'file')}"
        if held and not held_out:
            report += f"; held out {listing(held)}"
        if left := sorted(found.keys() - {*files, *([] if held_out else held)}):
            report += f"; left out {listing(left)}"
        if self._reports:
            say(report)
        return [folder / name for name in files]
