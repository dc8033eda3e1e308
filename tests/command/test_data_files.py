"""Each kind of input through the real programs, and which files a name stands for."""

import gzip
import json
import re
import resource
import shutil
import subprocess
import sys

import pytest
from command_support import PROGRAM, TEXT
from test_data import base_model, needs_prepare

pytestmark = needs_prepare
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
CHAT = {"messages": [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]}
PAIR = {"prompt": "ping", "completion": " pong"}


def chat_model(megatrain):
    model = base_model(megatrain)
    megatrain.write("model/chat_template.jinja", TEMPLATE)
    return model


def count_python_starts(megatrain):
    """Returns a function that gives the number of starts since it was last called."""
    log = megatrain.folder / "starts"
    log.write_text("")
    megatrain.write("bin/python3", f'#!/bin/sh\necho >> "{log}"\nexec "{sys.executable}" "$@"\n')
    (megatrain.folder / "bin/python3").chmod(0o755)
    megatrain.environment["PATH"] = f"{megatrain.folder / 'bin'}:{megatrain.environment['PATH']}"

    def starts():
        count = len(log.read_text())
        log.write_text("")
        return count

    return starts


def tokens_in(megatrain, label):
    return int(re.search(rf"(?m)^{label} +([\d,]+) tokens", megatrain.stdout)[1].replace(",", ""))


def test_every_kind_of_input_is_read_in_one_run(megatrain, monkeypatch):
    datasets = pytest.importorskip("datasets")
    folder = megatrain.folder
    chat, pair = "1 messages record, 6 tokens, 2 of them", "1 prompt-completion record, 3 tokens, 2 of them"
    turns = [{"from": "human", "value": "ping"}, {"from": "gpt", "value": "pong"}]
    files = {
        "a.txt": ("ping pong " * 20, "(text): 41 tokens"),
        "a.jsonl": (json.dumps(CHAT), f"(jsonl): {chat}"),
        "a.json": (json.dumps([{"conversations": turns}], indent=1), "(json): 1 sharegpt record, 6 tokens"),
        "a.csv": ("Title;\ninstruction;output\nping;pong\n".encode("utf-16"), "(csv): 1 alpaca record, 6 tokens"),
        "a.tsv": ("question\tanswer\nping\tpong\n", "(csv): 1 question-answer record, 6 tokens"),
        "a.jsonl.gz": (gzip.compress(b'{"text": "ping"}\n'), "(jsonl): 1 text record, 2 tokens"),
        "ids.jsonl": ('{"input_ids": [4, 5, 0]}\n', "(jsonl): 1 tokens record, 3 tokens"),
    }
    for name, (content, _) in files.items():
        megatrain.write(name, content)
    megatrain.write("parts/b.jsonl", json.dumps(PAIR))
    megatrain.write("folder/deep/c.jsonl", json.dumps(PAIR))
    as_json = datasets.Features(messages=datasets.List(datasets.Json()))
    datasets.Dataset.from_list([CHAT], features=as_json).to_parquet(folder / "a.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list([CHAT], features=as_json)).save_to_disk(folder / "saved")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "sets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    megatrain.write("ferries/train.jsonl", json.dumps(PAIR))
    datasets.load_dataset(str(folder / "ferries"))
    shutil.move(folder / "sets/ferries", folder / "sets/org___ferries")  # Where a download would have put it.
    megatrain.environment["HF_DATASETS_CACHE"] = str(folder / "sets")

    starts = count_python_starts(megatrain)
    names = [*files, "a.parquet", "parts/*.jsonl", "folder", "saved", "org/ferries"]
    megatrain.train("--data", *names[1:], model=chat_model(megatrain), data=names[0], steps=1)
    expected = [f"{name} {report}" for name, (_, report) in files.items()]
    expected += [f"a.parquet (parquet): {chat}", f"parts/b.jsonl (jsonl): {pair}", f"deep/c.jsonl (jsonl): {pair}"]
    expected += [f"saved/train/data-00000-of-00001.arrow (arrow): {chat}", f"ferries-train.arrow (arrow): {pair}"]
    assert [line for line in expected if line not in megatrain.stderr] == []
    assert starts() == 2  # One finds the files, and one tokenizes them.


def test_megatrain_prepare_reads_saved_pairs_by_itself(megatrain):
    datasets = pytest.importorskip("datasets")
    pairs = [{"prompt": "ping", "chosen": " pong", "rejected": " Friday"}] * 4
    datasets.Dataset.from_list(pairs).save_to_disk(megatrain.folder / "saved")
    model = chat_model(megatrain)
    command = [PROGRAM.with_name("megatrain-prepare"), *model, "--out", "pairs.tokens", "saved"]
    done = subprocess.run(command, cwd=megatrain.folder, env=megatrain.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "4 preference records, 24 tokens" in done.stderr
    (step,) = megatrain.train("--objective", "dpo", "--dtype", "fp32", model=model, data="pairs.tokens", steps=1)
    assert step["loss"] == pytest.approx(0.693147, abs=1e-5)


def test_many_files_take_one_process_and_few_files_of_the_cache(megatrain):
    contents = {"jsonl": json.dumps(CHAT), "txt": "ping pong"}
    names = [megatrain.write(f"set/{n:03}.{end}", text) for n in range(150) for end, text in contents.items()]
    starts = count_python_starts(megatrain)
    line = megatrain.training("--overwrite", "--data", *names[1:], model=chat_model(megatrain), data=names[0], steps=1)
    for expected_starts in (1, 0):
        megatrain(*line, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)))
        assert starts() == expected_starts
        assert "150 samples" in megatrain.stdout
        assert tokens_in(megatrain, "data") == 150 * 5 + (150 * 3 - 1) // 16 * 16
    assert len(list(megatrain.folder.glob("cache/megatrain/*.tokens"))) == 2


def test_a_folder_named_as_both_gives_each_file_to_one_side(megatrain):
    for name, length in {"training.txt": 160, "more.txt": 33, "validation.txt": 49, "run/notes.txt": 99}.items():
        megatrain.write(f"words/{name}", (name.encode() + TEXT)[:length])
    megatrain.train("--eval-data", "words", "--out", "words/run", data="words", steps=1)
    assert (tokens_in(megatrain, "data"), tokens_in(megatrain, "eval data")) == (192, 48)


def test_a_file_that_eval_data_names_is_not_trained_on(megatrain):
    megatrain.write("set/a.txt", TEXT[:161])
    megatrain.write("set/b.txt", TEXT[::-1][:49])
    (megatrain.folder / "link.txt").symlink_to("set/b.txt")
    megatrain.train("--eval-data", "link.txt", "--data", "set/b.txt", data="set/a.txt", steps=1)
    assert "--data leaves out 1 file that --eval-data names: set/b.txt" in megatrain.stderr
    assert (tokens_in(megatrain, "data"), tokens_in(megatrain, "eval data")) == (160, 48)
    megatrain.train("--eval-data", "set/b*", data="set/*.txt", steps=1)
    assert (tokens_in(megatrain, "data"), tokens_in(megatrain, "eval data")) == (160, 48)
    message = megatrain.error(*megatrain.training("--overwrite", "--eval-data", "link.txt", data="set/b.txt"))
    assert "nothing is left to train on" in message
