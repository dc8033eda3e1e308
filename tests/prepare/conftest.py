import os
from itertools import count

import pytest

from helpers import CHATML, TokenFile, byte_level, save_model
from megatrain.prepare.cli import main

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # As the program does in a process of its own.


class Session:
    """Runs the program in this process, on files in a temporary folder."""

    def __init__(self, folder, capsys):
        self.folder = folder
        self.out = folder / "out.tokens"
        self._capsys = capsys
        self._numbers = count()
        self.use_template(CHATML)

    def use_template(self, template):
        self.use(byte_level(), template, eos_token="<|im_end|>")

    def use(self, tokenizer, template=None, **config):
        self.model = save_model(self.folder / f"model{next(self._numbers)}", tokenizer, template, **config)

    @property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self.model)

    @property
    def notes(self):
        return TokenFile.read(self.out).notes

    def text(self, result):
        return self.tokenizer.decode(result.ids)

    def write(self, name, content):
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def run(self, *arguments):
        status = main(["--model", str(self.model), *map(str, arguments)])
        self.stdout, self.stderr = self._capsys.readouterr()
        return status

    def __call__(self, content, *options, name="data.jsonl"):
        assert self.run("--out", self.out, self.write(name, content), *options) == 0, self.stderr
        return TokenFile.read(self.out)

    def error(self, content, *options, name="data.jsonl"):
        self.out.unlink(missing_ok=True)
        assert self.run("--out", self.out, self.write(name, content), *options) == 1
        assert not self.out.exists()
        return self.stderr


@pytest.fixture
def prepare(tmp_path, capsys):
    return Session(tmp_path, capsys)
