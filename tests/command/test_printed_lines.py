"""The command lines in messages and in the manual work as they are printed."""

import re
import shlex
import shutil
from fnmatch import fnmatch
from itertools import pairwise
from pathlib import Path

import pytest
from command_support import TEXT, TINY, llmc_tokens, sample_tokens, save_llama

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
NEEDED = ["config.json", "tokenizer.json", "tokenizer.model", "merges.txt", "chat_template.jinja"]
NEEDED += ["additional_chat_templates/tools.jinja", "model.safetensors.index.json", "model-00001-of-00002.safetensors"]
NEEDLESS = ["pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "original/consolidated.00.pth"]
PROMPTS = "".join(f'{{"input_ids": [{token}, 7], "answer": "even"}}\n' for token in range(80))


def lines_of(page, program):
    """The arguments of each call of `program` in the page's blocks of shell."""
    blocks = "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
    calls = re.findall(rf"(?:^|[ /]){program} (.*)", blocks.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(call, comments=True) for call in calls]


def cache_model(megatrain, name):
    entry = megatrain.folder / "hub" / f"models--{name.replace('/', '--')}"
    if not entry.exists():
        save_llama(entry / "snapshots/main")
        megatrain.write(entry / "refs/main", "main")
    return entry / "snapshots/main"


def stand_in_model(megatrain, name):
    """A name with a slash is one of the hub's, and any other a folder's."""
    return cache_model(megatrain, name) if "/" in name else save_llama(megatrain.folder / name)


def stand_in_for(file):
    """The stand-in models have no tokenizer, so records are samples of tokens, whose lengths differ by file."""
    if file.endswith(".jsonl"):
        return sample_tokens([[False] + [True] * len(file)] * 80, pairs="pairs" in file or "feedback" in file)
    return llmc_tokens(TEXT, 16) if file.endswith(".bin") else TEXT


def test_the_line_that_resumes(megatrain):
    megatrain.train("--out", "whole")
    awkward = "-it's a $run"
    megatrain.train("--stop-after", 1, "--out", awkward)
    megatrain.follow(megatrain.stdout)
    assert megatrain.outcome(awkward) == megatrain.outcome("whole")

    megatrain.train("--stop-after", 1)
    megatrain.train("--stop-after", 1, "--resume", "--allow-changes", "--lr", 0)
    megatrain.follow(megatrain.stdout)
    assert megatrain.metrics()[-1]["lr"] == 0


@pytest.mark.parametrize(
    ("options", "model"),
    [(["--resume", "--optimizer", "adafactor"], TINY), (["--out", "next"], ["--model", "run"])],
    ids=["another optimizer", "a run as the model"],
)
def test_the_line_that_exports_for_a_new_run(megatrain, options, model):
    megatrain.train("--stop-after", 1)
    megatrain.follow(megatrain.error(*megatrain.training(*options, model=model)))
    assert len(megatrain.train("--out", "next", model=["--model", "run/model-step-00000001"])) == 3


def test_the_lines_that_download_fetch_what_is_needed_and_no_more(megatrain):
    def fetched(arguments):
        # Versions of `hf` disagree on --include, and agree on patterns in the place of file names.
        assert not any(argument.startswith("-") for argument in arguments)
        return [file for file in NEEDED + NEEDLESS if any(fnmatch(file, pattern) for pattern in arguments[1:])]

    def advised(*arguments):
        words = shlex.split(megatrain.error(*arguments, "--model", "some/model").splitlines()[-1])
        assert words[:3] == ["hf", "download", "some/model"]
        return fetched(words[2:])

    assert advised("train", "--data", "text.txt") == NEEDED
    assert advised("train", "--data", "text.txt", "--from-scratch") == NEEDED[:-1]
    patterns = shlex.split(megatrain.stderr.splitlines()[-1])[3:]
    assert all(any(fnmatch(file, each) for each in patterns) for file in ("tiktoken.model", "tokenization_kimi.py"))
    assert advised("plan") == ["config.json"]
    printed = [fetched(line) for page in PAGES for line in lines_of(page, "hf download")]
    assert printed == [NEEDED] * max(len(printed), 1)

    (cache_model(megatrain, "some/model") / "model.safetensors").unlink()
    assert megatrain.plan("--model", "some/model")["fits"]
    assert advised("train", "--data", "text.txt") == NEEDED


@pytest.mark.parametrize("page", [page for page in PAGES if lines_of(page, "megatrain")], ids=lambda page: page.stem)
def test_the_lines_of_the_manual(megatrain, page):
    """Named models are small stand-ins, runs are cut to one step, and runs of the large presets are only planned."""
    shutil.copy(ROOT / "README.md", megatrain.folder)
    shutil.copytree(ROOT / "bench", megatrain.folder / "bench")
    megatrain.write("rewards.py", "def is_short(completion_ids):\n    return [ids[0] for ids in completion_ids]\n")
    for verb, *arguments in lines_of(page, "megatrain"):
        if verb not in ("train", "eval", "plan", "export"):
            continue  # The word is the name of the repository's folder.
        value = dict(pairwise(arguments))
        for model in filter(None, map(value.get, ("--model", "--teacher"))):
            if not (megatrain.folder / model).exists():
                stand_in_model(megatrain, model)
        answers = value.get("--objective") == "grpo" or "--on-policy" in arguments
        for file in (word for word in arguments if word.endswith((".jsonl", ".txt", ".bin"))):
            megatrain.write(file, PROMPTS if answers else stand_in_for(file))
        if verb == "train" and value.get("--preset", "tiny") != "tiny":
            verb = "plan"
        shorter = ["--epochs", 0.1] if "--epochs" in value else ["--steps", 1]
        megatrain(verb, *arguments, *([*shorter, "--no-sample"] if verb == "train" else []))
