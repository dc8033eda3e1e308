"""Folders, globs, data sets of `datasets`, and records that are tokenized already."""

import shutil

import datasets
import pytest

from helpers import TOOLS, TokenFile, call, chat, jsonl, said

CHATS = [chat(f"Is it {n}?", "yes") for n in range(4)]


def tokens_of(prepare, *inputs):
    assert prepare.run("--out", prepare.out, *inputs) == 0, prepare.stderr
    return TokenFile.read(prepare.out)


def listed(prepare, name, role="train"):
    assert prepare.run("--list", role, prepare.folder / name) == 0, prepare.stderr
    return [path.removeprefix(f"{prepare.folder}/") for path in prepare.stdout.split("\0")[:-1]]


def test_a_folder_or_a_glob_gives_its_data_files_in_order(prepare):
    (prepare.folder / "set/more").mkdir(parents=True)
    prepare.write("set/more/b.jsonl", jsonl(*CHATS[2:]))
    prepare.write("set/a.jsonl", jsonl(*CHATS[:2]))
    for name in ("README.md", ".hidden.jsonl", "logo.png"):
        prepare.write(f"set/{name}", "no data")
    expected = prepare(jsonl(*CHATS))
    assert tokens_of(prepare, prepare.folder / "set") == expected
    assert "2 files; left out README.md, logo.png" in prepare.stderr
    assert tokens_of(prepare, prepare.folder / "set/**/*.jsonl") == expected
    assert prepare.run("--show", prepare.folder / "set/*.csv") == 1
    assert "no file matches" in prepare.stderr


def folder_of(prepare, names):
    for name in names.split():
        (prepare.folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        prepare.write(f"set/{name}", "text")


SHARD = "-00000-of-00001.jsonl"


@pytest.mark.parametrize(
    ("training", "held_out", "unused"),
    [
        ("contest.txt train-0.txt train-1.txt", "test-0.txt", ""),
        ("training.jsonl", "validation.jsonl", "test.jsonl"),
        ("more_chats.jsonl train.jsonl", "Test.jsonl.gz", ""),
        ("train/a.jsonl train/dev_ops.jsonl", "test/b.jsonl", ""),
        ("notes.txt train/a.txt", "valid.txt", ""),
        ("chats.jsonl", "chats_test.jsonl", ""),
        ("train.jsonl", "eval_set.jsonl", ""),
        (f"data/train_sft{SHARD}", f"data/test_sft{SHARD}", ""),
    ],
)
def test_held_out_files_are_evaluated_and_all_others_trained_on(prepare, training, held_out, unused):
    folder_of(prepare, f"{training} {held_out} {unused}")
    assert listed(prepare, "set") == [f"set/{name}" for name in training.split()]
    assert f"held out {', '.join(sorted([held_out, *unused.split()]))}" in prepare.stderr
    assert listed(prepare, "set", "held-out") == [f"set/{held_out}"]


def test_a_book_with_train_in_its_name_hides_no_other(prepare):
    folder_of(prepare, "harbour.txt night-train.txt pier.txt")
    everything = ["set/harbour.txt", "set/night-train.txt", "set/pier.txt"]
    assert listed(prepare, "set") == listed(prepare, "set", "held-out") == everything


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("harbour.txt night-train.txt the-acid-test.txt", "whether their files are held out: the-acid-test.txt."),
        ("train.txt train_test.txt", "whether their files are held out: train_test.txt."),
        ("pre-training/train.txt pre-training/test.txt", "whether their files are held out: pre-training/test.txt."),
        ("test.txt", "has only held-out files: test.txt"),
        (f"data/train_a{SHARD} data/train_b{SHARD} data/test_a{SHARD}", "has the splits train_a, train_b; name one"),
    ],
)
def test_names_that_leave_the_split_open_are_listed(prepare, names, message):
    folder_of(prepare, names)
    assert prepare.run("--list", "train", prepare.folder / "set") == 1
    assert message in prepare.stderr


def test_links_are_followed_and_give_each_file_once(prepare):
    folder_of(prepare, "a.txt test.txt ../elsewhere/b.txt")
    for name, target in {"more": "../elsewhere", "more2": "more", "loop": ".", "c.txt": "test.txt"}.items():
        (prepare.folder / "set" / name).symlink_to(target)
    assert listed(prepare, "set") == ["set/a.txt", "set/more/b.txt"]
    (prepare.folder / "set/unmounted").symlink_to("../absent")
    assert prepare.run("--list", "train", prepare.folder / "set") == 1
    assert "unmounted is a link to ../absent, which is missing" in prepare.stderr


def test_outputs_in_a_folder_are_no_data(prepare):
    folder_of(prepare, "a.txt run/run.json run/options.toml run/notes.txt")
    folder_of(prepare, "model/config.json model/tokenizer.json model/merges.txt")
    assert listed(prepare, "set") == listed(prepare, "set/**/*.txt") == ["set/a.txt"]
    prepare.out = prepare.folder / "set/all.tokens"
    assert tokens_of(prepare, prepare.folder / "set") == tokens_of(prepare, prepare.folder / "set")


def test_json_columns_are_decoded_at_any_depth(prepare):
    prepare.use_template(TOOLS)
    answer = said("assistant", 'Say "a/b".', tool_calls=[call("f", port=None, decks=[1, "top"])])
    record = {"messages": [said("user", "Où?", tool_calls=[]), answer], "tools": [{"name": "f"}]}
    expected = prepare(jsonl(record))
    json, text = datasets.Json(), datasets.Value("string")
    calls = datasets.List({"type": text, "function": {"name": text, "arguments": json}})
    layouts = [json, datasets.List(json), datasets.LargeList({"role": text, "content": json, "tool_calls": calls})]
    for number, messages in enumerate(layouts):
        data = datasets.Dataset.from_list([record], features=datasets.Features(messages=messages, tools=json))
        data.save_to_disk(prepare.folder / f"saved{number}")
        data.to_parquet(prepare.folder / "a.parquet")
        assert tokens_of(prepare, prepare.folder / f"saved{number}") == expected
        assert tokens_of(prepare, prepare.folder / "a.parquet") == expected


def test_a_saved_data_set_gives_the_tokens_of_its_records(prepare):
    whole = datasets.Dataset.from_list(CHATS)
    datasets.DatasetDict(train=whole.select([3, 0, 1]), test=whole.select([2])).save_to_disk(
        prepare.folder / "saved", num_shards={"train": 2, "test": 1}
    )
    assert tokens_of(prepare, prepare.folder / "saved") == prepare(jsonl(CHATS[3], *CHATS[:2]))
    assert tokens_of(prepare, prepare.folder / "saved/test") == prepare(jsonl(CHATS[2]))
    (shard,) = listed(prepare, "saved", "held-out")
    assert shard.startswith("saved/test/")
    assert "truncated" in prepare.error((prepare.folder / shard).read_bytes()[:-90], name="cut.arrow")


def test_a_cached_data_set_is_found_by_its_name_without_the_network(prepare, monkeypatch):
    cache = prepare.folder / "cache"
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (prepare.folder / "ferries").mkdir()
    prepare.write("ferries/train.jsonl", jsonl(*CHATS[:3]))
    prepare.write("ferries/test.jsonl", jsonl(CHATS[3]))
    datasets.load_dataset(str(prepare.folder / "ferries"))
    shutil.move(cache / "ferries", cache / "org___ferries")  # Where it would lie if it had come from the Hub.
    assert tokens_of(prepare, "org/ferries") == prepare(jsonl(*CHATS[:3]))
    assert tokens_of(prepare, "org/ferries:default:test") == prepare(jsonl(CHATS[3]))
    assert prepare.run("--show", "org/ferries:dev") == 1
    assert "dev" in prepare.stderr
    assert prepare.run("--show", "org/trains") == 1
    assert 'load_dataset("org/trains")' in prepare.stderr


def test_records_with_tokens_keep_them_and_their_labels(prepare):
    result = prepare(
        jsonl(
            {"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]},
            {"input_ids": [8, 9]},
            {"input_ids": [8, 9], "labels": [8, -100]},
            {"input_ids": [3, 4, 5], "completion_mask": [0, 1, 0]},
        )
    )
    assert result.samples() == [[5, 6, 7], [8, 9], [3, 4, 5]]
    assert result.mask == [False, False, True, True, True, False, True, False]
    assert "1 skipped" in prepare.stderr


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"labels": [6, 7, -100]}, "not shifted"),
        ({"labels": [5, 6]}, "has 2 entries"),
        ({"input_ids": [5, 10**6]}, "outside the tokenizer's vocabulary"),
        ({"input_ids": [5, "6"]}, "whole numbers"),
    ],
)
def test_tokens_that_cannot_be_meant_are_refused(prepare, fields, cause):
    assert cause in prepare.error(jsonl({"input_ids": [5, 6, 7]} | fields)).partition("line 1")[2]
