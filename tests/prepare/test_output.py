"""The token file, and the program as a process."""

import gzip
import shutil
import signal
import subprocess
import sys
import time

import pytest

from helpers import FIXTURES, PROGRAM, TokenFile, chat, jsonl, words
from megatrain.prepare import packages


def test_output_is_the_file_that_the_library_is_tested_on(prepare):
    prepare.use(words(["<s>", "</s>", "one", "two", "three", "four", "five", "six"]))
    prepare(
        jsonl(
            {"prompt": "one two", "completion": " three"}, {"prompt": "four five six", "completion": " one two three"}
        )
    )
    assert prepare.out.read_bytes() == (FIXTURES / "samples-2.tokens").read_bytes()
    assert TokenFile.read(prepare.out) == TokenFile.read(FIXTURES / "samples.tokens")


def test_large_vocabulary_takes_32_bits(prepare):
    prepare.use(words(["<s>", "</s>", *(f"w{index}" for index in range(2, 65537))]))
    result = prepare("w65536 w2", name="a.txt")
    assert (result.vocabulary, result.ids) == (65537, [65536, 2, 1])


def test_inputs_are_joined_in_order(prepare):
    assert prepare.run("--out", prepare.out, prepare.write("a.txt", "a"), prepare.write("b.csv", "text\nb")) == 0
    assert prepare.tokenizer.decode(TokenFile.read(prepare.out).ids) == "a<|im_end|>b<|im_end|>"


def test_failure_keeps_the_earlier_output_and_leaves_nothing_behind(prepare):
    earlier = prepare(jsonl(chat("a", "b")))
    files = set(prepare.folder.iterdir())
    assert prepare.run("--out", prepare.out, prepare.write("data.jsonl", jsonl(chat("c", "d")) * 1100 + "{")) == 1
    assert TokenFile.read(prepare.out) == earlier
    assert set(prepare.folder.iterdir()) == files


def test_only_a_token_file_is_replaced(prepare):
    data = prepare.write("a.txt", "precious")
    assert prepare.run("--out", data, data) == 1
    assert "a.txt exists and is not a token file" in prepare.stderr
    assert data.read_text() == "precious"


def test_missing_input_and_tokenizer_are_named(prepare):
    assert prepare.run("--show", prepare.folder / "absent.txt") == 1
    assert "absent.txt: No such file" in prepare.stderr
    (prepare.model / "tokenizer.json").write_text("{")
    assert "cannot load the tokenizer of" in prepare.error("a", name="a.txt")
    (prepare.model / "tokenizer.json").unlink()
    assert "has no tokenizer" in prepare.error("a", name="a.txt")


@pytest.mark.parametrize("fault", ["transformers is missing", "tokenizers 1.0.1 is too new"])
def test_unusable_packages_get_the_install_command(prepare, fault):
    newer = prepare.folder / "tokenizers-1.0.1.dist-info"
    newer.mkdir()
    (newer / "METADATA").write_text("Name: tokenizers\nVersion: 1.0.1\n")
    hide_packages = ["-S"] if "missing" in fault else []
    command = [sys.executable, *hide_packages, PROGRAM, "--model", prepare.model, "--show", prepare.write("a.txt", "a")]
    environment = {"PYTHONPATH": str(prepare.folder)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    cause, remedy = result.stderr.splitlines()
    assert fault in cause
    assert remedy.startswith(f"  {sys.executable} -m pip install 'transformers>=4.57' 'tokenizers<1' jinja2")


def test_an_optional_package_is_asked_for_only_by_the_files_that_need_it(prepare, monkeypatch):
    optional = ("datasets", "filetype", "ijson", "pyarrow", "xopen")
    find_spec = packages.find_spec
    monkeypatch.setattr(packages, "find_spec", lambda name: None if name in optional else find_spec(name))
    expected = prepare("a", name="a.txt")
    for name, content in {"a.jsonl": '{"text": "a"}\n', "a.json": '[{"text": "a"}]', "a.csv": "text\na\n"}.items():
        assert prepare(content, name=name) == expected
    cause, remedy = prepare.error(gzip.compress(b"a"), name="a.txt.gz").splitlines()
    assert "xopen is missing" in cause
    assert set(optional) <= set(remedy.split())


def test_installed_program_finds_its_package_and_cleans_up_when_stopped(prepare):
    (prepare.folder / "bin").mkdir()
    program = shutil.copy(PROGRAM, prepare.folder / "bin")
    shutil.copytree(PROGRAM.parent / "megatrain", prepare.folder / "share/megatrain/megatrain")
    data = prepare.write("a.jsonl", jsonl(chat("a", "b")) * 200000)
    out = prepare.folder / "out"
    command = [sys.executable, program, "--model", prepare.model, "--out", out / "a.tokens", data]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not any(file.stat().st_size for file in out.glob(".*.partial")):
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert "interrupted" in process.stderr.read()
    assert process.returncode == 1
    assert list(out.iterdir()) == []
