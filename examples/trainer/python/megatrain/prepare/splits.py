"""Decides which of a folder's files are held out. Their names mean what they mean to `datasets`."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path, PurePath

from .hub_datasets import HELD_OUT_SPLITS, import_datasets
from .report import PrepareError, listing
from .source import extension_of


def _matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    return re.compile("|".join(map(glob_translate, patterns)))


class _Rules:
    """The patterns of `datasets`, made to work on a list of names.

    That library's own search would not do: it follows no links, and walks a folder 60 times.
    """

    def __init__(self) -> None:
        rules = import_datasets().data_files
        self.by_folder = {str(s): _matcher(each) for s, each in rules.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME.items()}
        self.by_name = {str(s): _matcher(each) for s, each in rules.DEFAULT_PATTERNS_SPLIT_IN_FILENAME.items()}
        self.shard = _matcher([rules.SPLIT_PATTERN_SHARDED.format(split="*")])
        self._no_subject = {"", "of"}.union(*rules.SPLIT_KEYWORDS.values())
        self._separator = re.compile(f"[{rules.NON_WORDS_CHARS}]+")

    def other_words(self, name: PurePath) -> tuple[str, ...]:
        """Returns what a file's name says besides its split and its numbers, such as `chats` for
        chats_test-01.jsonl.
        """
        stem = name.name.lower().rpartition(extension_of(name.name))[0]
        return tuple(word for word in self._separator.split(stem) if word not in self._no_subject)


def _named(matchers: dict[str, re.Pattern[str]], name: str) -> set[str]:
    """Returns the splits whose patterns match a name."""
    return {split for split, matcher in matchers.items() if matcher.match(name.lower())}


def _assign_splits(folder: Path, names: list[PurePath], rules: _Rules) -> dict[PurePath, str]:
    """Returns `train`, `validation` or `test` for each name. A file that is named for no split is trained on."""
    of_folder = {parent: _named(rules.by_folder, f"{parent}/file") for parent in {name.parent for name in names}}
    of_name = {name: _named(rules.by_name, name.name) for name in names}
    splits = {name: of_folder[name.parent] or of_name[name] for name in names}
    has_split_folders = any(of_folder.values())
    has_unnamed_files = not all(splits.values())
    training_words = {rules.other_words(name) for name in names if of_name[name] <= {"train"}}

    def is_ambiguous(name: PurePath) -> bool:
        if "train" in splits[name] and len(splits[name]) > 1:  # train_test.jsonl
            return True
        if of_name[name] <= {"train"} or not of_folder[name.parent] <= {"train"}:
            return False
        # test.jsonl, and chats_test.jsonl beside chats.jsonl, name a split. dev_ops.jsonl may name a subject.
        words = rules.other_words(name)
        names_a_split = not words or words in training_words
        if of_folder[name.parent]:
            return names_a_split
        return not names_a_split and (has_split_folders or has_unnamed_files)

    if ambiguous := list(filter(is_ambiguous, names)):
        raise PrepareError(
            f"{folder}: these names leave open whether their files are held out: {listing(ambiguous, 20)}. "
            "Rename them, or give --data and --eval-data the files themselves, or globs"
        )
    return {name: next((each for each in HELD_OUT_SPLITS if each in splits[name]), "train") for name in names}


def choose_split(folder: Path, names: list[PurePath], held_out: bool) -> tuple[list[PurePath], list[PurePath]]:
    """Returns the names to read, and the names that are held out. A folder that holds nothing out is
    evaluated whole.
    """
    rules = _Rules()
    splits = _assign_splits(folder, names, rules)
    held = [name for name in names if splits[name] != "train"]
    wanted = next((each for each in HELD_OUT_SPLITS if held_out and each in splits.values()), "train")
    chosen = [name for name in names if splits[name] == wanted]
    if not chosen:
        raise PrepareError(f"{folder} has only held-out files: {listing(held, 20)}. To train on one, name it")
    # The Hub's shards may be of any splits, such as train_sft and train_gen, which are not meant to be mixed.
    shard_splits = sorted({re.split(r"-\d{5}-of-", name.name)[0] for name in chosen if rules.shard.match(str(name))})
    if len(shard_splits) > 1:
        example = shlex.quote(f"{folder}/data/{shard_splits[0]}-*")
        raise PrepareError(f"{folder} has the splits {listing(shard_splits, 20)}; name one, as in {example}")
    return chosen, held
