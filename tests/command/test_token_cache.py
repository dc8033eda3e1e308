"""How the command starts megatrain-prepare, when it reuses a result, and how long it keeps one."""

import json
import os
import shutil
import signal
import stat
import sys
import time
from pathlib import Path

import pytest
from command_support import PROGRAM
from test_data import base_model, field_hash, needs_prepare, token_file

STORED = Path(__file__).parent / "fixtures/defaults-0.1/mixture-lora"
# It stands in for the program where only the calls matter, and gives the tokens that lie in reader.tokens.
STAND_IN = f"""#!{sys.executable} -S
import shutil, sys
print("called")
(jobs,) = (word.removeprefix("--jobs=") for word in sys.argv if word.startswith("--jobs="))
for job in open(jobs).read().split("\\0\\0")[:-1]:
    shutil.copy("reader.tokens", job.split("\\0")[0])
"""
OTHER_TOKENS = token_file().replace(b"\1\0\2\0", b"\2\0\1\0")


def use_program(megatrain, script=STAND_IN):
    """The program beside the command comes before any on PATH."""
    (megatrain.folder / "bin").mkdir()
    try:
        os.link(megatrain.program, megatrain.folder / "bin/megatrain")
    except OSError:
        shutil.copy(megatrain.program, megatrain.folder / "bin/megatrain")
    megatrain.program = megatrain.folder / "bin/megatrain"
    if script:
        (megatrain.folder / megatrain.write("bin/megatrain-prepare", script)).chmod(0o755)
    megatrain.write("reader.tokens", token_file())
    return base_model(megatrain)


def tokenizes(megatrain, data):
    megatrain("eval", "--model", "model", "--backend", "cpu", "--seq-len", 16, "--data", data)
    return "called" in megatrain.stderr


def cached(megatrain):
    return sorted(megatrain.folder.glob("cache/megatrain/*.tokens"))


def test_the_cache_follows_data_and_tokenizer_and_heals(megatrain):
    use_program(megatrain)
    data = megatrain.folder / megatrain.write("a.txt", "one")
    os.truncate(data, 257 << 20)
    assert tokenizes(megatrain, data)
    assert not tokenizes(megatrain, data)
    times = data.stat()
    with data.open("r+b") as file:
        file.seek(123_456_789)
        file.write(b"x")
    os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert tokenizes(megatrain, data)

    assert tokenizes(megatrain, "text.txt")
    megatrain.write("model/chat_template.jinja", "new")
    assert tokenizes(megatrain, "text.txt")
    for entry in cached(megatrain):
        os.truncate(entry, 70)
    assert tokenizes(megatrain, "text.txt")
    assert not tokenizes(megatrain, "text.txt")


@needs_prepare
def test_the_cache_is_private_and_takes_any_file_name(megatrain):
    earlier = megatrain.folder / megatrain.write("cache/megatrain/a.txt-0123456789abcdef.tokens", token_file())
    earlier.chmod(0o644)
    earlier.parent.chmod(0o755)
    name = megatrain.write("-my $(data); 'x'.txt", "ping pong " * 20)
    megatrain("eval", *base_model(megatrain), "--backend", "cpu", "--seq-len", 16, f"--data={name}", umask=0)
    assert f"{name} (text): 41 tokens" in megatrain.stderr
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (earlier.parent, *cached(megatrain))]
    assert modes == [0o700, 0o600, 0o600]


def test_the_bound_spares_unfinished_runs_and_the_tokens_of_the_releases(megatrain):
    model = use_program(megatrain)
    megatrain.write("cache/megatrain/release.txt-0123456789abcdef.tokens", token_file())
    megatrain.train("--stop-after", 1, "--out", "unfinished", model=model, data=megatrain.write("unfinished.txt", "a"))
    megatrain.train(model=model, data=megatrain.write("finished.txt", "b"))
    assert tokenizes(megatrain, megatrain.write("older.txt", "c"))
    assert tokenizes(megatrain, megatrain.write("used.txt", "d"))

    def left_after(name, room):
        for entry in cached(megatrain):
            days = 1 if entry.name.startswith("used") else 2
            os.utime(entry, (time.time() - days * 86400,) * 2)
        megatrain.environment["MEGATRAIN_CACHE_LIMIT"] = str(room * len(token_file()))
        assert tokenizes(megatrain, megatrain.write(f"{name}.txt", name))
        return [entry.name.partition(".")[0] for entry in cached(megatrain)]

    assert left_after("new", room=3) == ["new", "release", "unfinished", "used"]
    assert left_after("newer", room=1) == ["newer", "release", "unfinished"]


def test_a_run_keeps_its_tokens_when_reader_and_tokenizer_change(megatrain):
    model = use_program(megatrain)
    options = ["--eval-data", megatrain.write("held.txt", "a")]
    megatrain.write("reader.tokens", OTHER_TOKENS)
    assert tokenizes(megatrain, "held.txt")
    megatrain.write("reader.tokens", token_file())
    megatrain.train(*options, "--out", "whole", model=model)
    megatrain.train(*options, "--stop-after", 2, model=model)
    shutil.copytree(megatrain.folder / "run", megatrain.folder / "copy")
    megatrain.write("model/tokenizer_config.json", '{"eos_token": "<eos>" }')
    megatrain.write("reader.tokens", OTHER_TOKENS)
    megatrain(*megatrain.training(*options, "--resume", model=model))
    assert megatrain.outcome()[0] == megatrain.outcome("whole")[0]

    shutil.rmtree(megatrain.folder / "cache")
    message = megatrain.error(*megatrain.training("--resume", "--out", "copy", model=model))
    assert "no longer in the cache, and the tokenizer's files have changed: --allow-changes goes on" in message


def stored_run(megatrain, data):
    """The line that resumes a run of version 0.1.0, with `data` for its file of chats, and what it must give."""
    unbroken = json.loads((STORED / "unbroken.json").read_text())
    line = [data if word == "chats.jsonl" else word for word in unbroken["line"]]
    return [*line, "--out", "run", "--resume"], [step["loss"] for step in unbroken["metrics"]]


@needs_prepare
def test_a_run_of_the_release_keeps_the_files_and_tokens_of_its_folder(megatrain):
    shutil.copytree(STORED, megatrain.folder, dirs_exist_ok=True)
    for name in ("set/train/chats.jsonl", "set/test/chats.jsonl", "set/more_chats.jsonl"):  # It read only the first.
        megatrain.write(name, (STORED / "chats.jsonl").read_bytes())
    line, losses = stored_run(megatrain, "set")
    megatrain(*line)
    assert "set/train/chats.jsonl is already tokenized" in megatrain.stderr
    assert [step["loss"] for step in megatrain.metrics()] == pytest.approx(losses, rel=1e-3)


def test_a_run_of_the_release_whose_tokens_are_gone_names_the_way_on(megatrain):
    use_program(megatrain)
    shutil.copytree(STORED, megatrain.folder, dirs_exist_ok=True)
    (entry,) = cached(megatrain)
    tokens = bytearray(entry.read_bytes())
    tokens[66:68], tokens[68:70] = tokens[68:70], tokens[66:68]
    megatrain.write("reader.tokens", bytes(tokens))
    entry.unlink()
    line, losses = stored_run(megatrain, "chats.jsonl")
    assert "this version of megatrain corrects their tokenization: --allow-changes goes on" in megatrain.error(*line)
    megatrain(*line, "--allow-changes")
    assert len(megatrain.metrics()) == len(losses)


def test_a_run_of_the_first_release_finds_its_tokens_under_that_releases_key(megatrain):
    use_program(megatrain)
    stored = Path(__file__).parent / "fixtures/defaults-0.1/mistral"
    shutil.copytree(stored, megatrain.folder, dirs_exist_ok=True)
    # Like the first release's checkpoints, this run's do not say how its tokens were made.
    shutil.copy(megatrain.folder / "model/tokenizer.json", megatrain.folder / "base")
    files = [megatrain.folder / name for name in ("base/tokenizer.json", "base/config.json", "text.txt")]
    key = field_hash(b"1.1", *(field for file in files for field in (file.name.encode(), file.read_bytes())))
    megatrain.write(f"cache/megatrain/text.txt-{key}.tokens", (stored / "samples.tokens").read_bytes())
    megatrain("train", "--model", "base", "--data", "text.txt", "--eval-split", 0.1, "--out", "run", "--resume")
    assert f"is already tokenized in {megatrain.folder}/cache/megatrain/text.txt-{key}.tokens" in megatrain.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_program_is_stopped_with_the_command(megatrain, number):
    waiting = (
        f"#!{sys.executable} -S\nimport signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit('stopped'))\nprint('started', flush=True)\ntime.sleep(60)\n"
    )
    with megatrain.start(*megatrain.training(model=use_program(megatrain, waiting))) as process:
        assert "started\n" in process.stderr
        process.send_signal(number)
        assert process.stderr.read() == "stopped\n"


def test_failures_to_start_the_program_name_the_way_out(megatrain):
    model = use_program(megatrain, script=None)
    megatrain.environment["PATH"] = ""
    megatrain.train("--out", "given", model=model, data="reader.tokens")
    assert "absent.txt: No such file" in megatrain.refusal("--data", "absent.txt", model=model)
    assert "neither beside this program nor on PATH" in megatrain.refusal(model=model)
    megatrain.environment["PATH"] = str(PROGRAM.parent)
    assert "needs Python 3.10" in megatrain.refusal(model=model)
