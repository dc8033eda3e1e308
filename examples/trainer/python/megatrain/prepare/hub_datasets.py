"""The files of data sets that Hugging Face `datasets` has saved or cached."""

from pathlib import Path
from typing import Any

from . import packages
from .report import PrepareError

HELD_OUT_SPLITS = ("validation", "test")
"""The first of these that a data set has is evaluated."""


def import_datasets() -> Any:
    """Imports `datasets`, and keeps it offline and quiet: megatrain downloads no data set."""
    packages.require("datasets")
    import datasets

    datasets.config.HF_HUB_OFFLINE = True
    datasets.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    return datasets


def is_saved_data_set(folder: Path) -> bool:
    """Whether `save_to_disk` has written this folder."""
    has_state = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return has_state or (folder / "dataset_dict.json").is_file()


def saved_files(folder: Path, held_out: bool) -> list[Path]:
    """Returns the Arrow files of a folder that `save_to_disk` has written."""
    return _files_of(str(folder), held_out, "load_from_disk", str(folder))


def cached_files(name: str, held_out: bool, repository: str, config: str | None, split: str | None) -> list[Path]:
    """Returns the Arrow files of a data set in the cache of `datasets`. `name` is what the user typed."""
    return _files_of(name, held_out, "load_dataset", repository, config, split=split)


def _usual_split(name: str, splits: list[str], held_out: bool) -> str:
    """Returns the split to read when the user has named none."""
    wanted = HELD_OUT_SPLITS if held_out else ("train",)
    if found := next((split for split in wanted if split in splits), None):
        return found
    example = f"{name}{'/' if Path(name).is_dir() else ':'}{splits[0]}"
    raise PrepareError(f"{name} has no split {' or '.join(wanted)}, but {', '.join(splits)}; name one, as in {example}")


def _files_of(name: str, held_out: bool, loader: str, *arguments: str | None, **options: str | None) -> list[Path]:
    """Opens a data set with the function of `datasets` that `loader` names, and returns the files behind it."""
    datasets = import_datasets()
    try:
        found = getattr(datasets, loader)(*arguments, **options)
    except ConnectionError:
        raise PrepareError(
            f"{name} is no file, and no data set in the cache of `datasets`. To fetch one of that name:\n"
            f"""  python3 -c 'import datasets; datasets.load_dataset({", ".join(f'"{a}"' for a in arguments if a)})'"""
        ) from None
    except (OSError, ValueError, KeyError) as error:
        raise PrepareError(f"`datasets` cannot open {name}: {error}") from error
    if isinstance(found, dict):
        found = found[_usual_split(name, [str(split) for split in found], held_out)]
    if not found.cache_files:
        raise PrepareError(f"{name} is a data set without records")
    return [Path(entry["filename"]) for entry in found.cache_files]
