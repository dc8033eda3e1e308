"""Runs the megatrain command, and makes and reads its files with the standard library alone."""

import hashlib
import json
import math
import os
import random
import struct
import subprocess
import sys
from array import array
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

PROGRAM = Path(os.environ.get("MEGATRAIN_BIN", Path(__file__).parents[2] / "build/bin/megatrain")).resolve()
# The same code without CUDA's libraries starts many times faster. A CUDA build makes it for the tests.
QUICK_PROGRAM = PROGRAM.with_name("megatrain-cpu")
BACKEND = os.environ.get("MEGATRAIN_BACKEND", "cpu")
TEXT = b"The ferry leaves at nine, and the train leaves at ten.\n" * 40
# A run of a few milliseconds a step. Options that follow these replace them.
SMALL = ["--backend", "cpu", "--seq-len", 16, "--batch-size", 4]
TINY = ["--preset", "tiny", "--layers", 2]


class Command:
    """Runs in a folder of its own, which also holds the caches."""

    def __init__(self, folder):
        self.folder = folder
        self.program = QUICK_PROGRAM if QUICK_PROGRAM.exists() else PROGRAM
        self.environment = {
            **os.environ,
            # megatrain-prepare starts the python3 on PATH, and this one has its packages.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "XDG_CACHE_HOME": str(folder / "cache"),
            "HF_HUB_CACHE": str(folder / "hub"),
            "HF_HUB_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.write("text.txt", TEXT)

    def write(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def run(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.folder, **options}
        done = subprocess.run(
            [self.program, *map(str, arguments)], env=self.environment, text=True, timeout=120, **options
        )
        self.stdout, self.stderr, self.status = done.stdout, done.stderr, done.returncode

    @contextmanager
    def start(self, *arguments, **options):
        """The running process, which is killed on leaving."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": self.folder, "text": True, **options}
        with subprocess.Popen([self.program, *map(str, arguments)], env=self.environment, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def follow(self, message):
        """Gives the last line of a message to a shell."""
        line = message.splitlines()[-1]
        done = subprocess.run(line, shell=True, cwd=self.folder, env=self.environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"

    def files(self, folder):
        root = self.folder / folder
        return {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}

    def use_gpu(self):
        self.program = PROGRAM
        del self.environment["CUDA_VISIBLE_DEVICES"]
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            self.environment["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]

    def use_backend(self):
        """Makes the GPU visible if the tests were asked to run on it. A run then needs `--backend BACKEND`."""
        if BACKEND == "cuda":
            self.use_gpu()

    def __call__(self, *arguments, **options):
        self.run(*arguments, **options)
        assert self.status == 0, self.stderr
        return self.stdout

    def error(self, *arguments):
        self.run(*arguments)
        assert 1 <= self.status <= 125
        assert "megatrain: error: " in self.stderr
        return self.stderr.split("megatrain: error: ")[-1]

    @staticmethod
    def training(*options, model=TINY, data="text.txt", steps=3):
        length = [] if steps is None else ["--steps", steps]
        return ["train", *model, *SMALL, "--data", data, *length, "--no-sample", "--out", "run", *options]

    def train(self, *options, **parts):
        self(*self.training("--overwrite", *options, **parts))
        return self.metrics(options[options.index("--out") + 1] if "--out" in options else "run")

    def refusal(self, *options, **parts):
        """The error of a run that must end before it writes anything."""
        message = self.error(*self.training(*options, **parts))
        assert not (self.folder / "run").exists()
        return message

    def evaluate(self, *options):
        (line,) = self("eval", *SMALL, *options).splitlines()
        return strict_json(line)

    def plan(self, *options):
        return strict_json(self("plan", "--json", *options))

    def metrics(self, out="run"):
        return [strict_json(line) for line in (self.folder / out / "metrics.jsonl").read_text().splitlines()]

    def weights(self, out="run"):
        return (self.folder / out / "model/model.safetensors").read_bytes()

    def record(self, folder):
        """What an export says of itself."""
        return strict_json((self.folder / folder / "megatrain.json").read_text())["about"]

    def tensors(self, file):
        """The type and the bytes of each, by name."""
        content = (self.folder / file).read_bytes()
        data = content[8 + struct.unpack_from("<Q", content)[0] :]
        entries = tensor_entries(content)
        return {name: (entry["dtype"], data[slice(*entry["data_offsets"])]) for name, entry in entries.items()}

    def checkpoints(self):
        return sorted(int(path.name.removeprefix("step-")) for path in self.folder.glob("run/checkpoints/*"))

    def outcome(self, out="run"):
        """All that a resume must not change."""
        names = ("step", "loss", "grad_norm", "lr", "eval_loss")
        numbers = [[line.get(name) for name in names] for line in self.metrics(out)]
        return numbers, hashlib.sha256(self.weights(out)).hexdigest()


def read_until(stream, start):
    assert any(line.startswith(start) for line in stream)


def flip_byte(file, at):
    content = bytearray(file.read_bytes())
    content[at] ^= 1
    file.write_bytes(content)


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def column(metrics, name):
    return [line[name] for line in metrics]


def tensor_entries(safetensors):
    (length,) = struct.unpack_from("<Q", safetensors)
    return {name: entry for name, entry in json.loads(safetensors[8 : 8 + length]).items() if name != "__metadata__"}


def tensor_types(safetensors):
    return {entry["dtype"] for entry in tensor_entries(safetensors).values()}


def values_of(tensor):
    """The numbers of one of `Command.tensors`."""
    kind, data = tensor
    if kind == "BF16":
        return list(array("f", b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))))
    code = {"F32": "f", "F16": "e"}[kind]
    return list(struct.unpack(f"<{len(data) // struct.calcsize(code)}{code}", data))


def llmc_tokens(tokens, bits):
    magic, version = {16: (20240520, 1), 32: (20240801, 7)}[bits]
    header = struct.pack("<3i", magic, version, len(tokens)).ljust(1024, b"\0")
    return header + array("H" if bits == 16 else "I", list(tokens)).tobytes()


def sample_tokens(masks, **form):
    """A token file with a sample of random bytes for each mask. `form` may be `pairs=True` or `labels=True`."""
    flags = [flag for mask in masks for flag in mask]
    notes = {"vocabulary": "", "added_tokens": {}, "stop_tokens": [], "chat_templates": {}, "warnings": []}
    ending = json.dumps(notes | form).encode() if form else b""
    sections = [
        struct.pack("<8s2I4Q16x", b"\x89MTTOK\r\n", 2 if form else 1, 4, 256, len(flags), len(masks), len(ending)),
        array("I", list(random.Random(0).randbytes(len(flags)))).tobytes(),
        sum(flag << at for at, flag in enumerate(flags)).to_bytes((len(flags) + 7) // 8, "little"),
        array("Q", accumulate(map(len, masks), initial=0)).tobytes(),
    ]
    return b"".join(section + bytes(-len(section) % 8) for section in sections) + ending


def nanogpt_tokens(tokens):
    return array("H", list(tokens)).tobytes()


def save_llama(folder, vocabulary=256, spread=0.05, stored="F32", **changes):
    """One layer of width 16, tied. With a spread of 0 its logits are all equal."""
    config = {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
        "tie_word_embeddings": True,
    }
    shapes = {"model.embed_tokens": [vocabulary, 16], "model.norm": [16]}
    layer = {f"self_attn.{name}_proj": [16, 16] for name in "qkvo"}
    layer |= {"mlp.gate_proj": [24, 16], "mlp.up_proj": [24, 16], "mlp.down_proj": [16, 24]}
    layer |= {"input_layernorm": [16], "post_attention_layernorm": [16]}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}

    draw = random.Random(0)
    header, data = {}, b""
    for name, shape in shapes.items():
        start = len(data)
        values = [draw.gauss(len(shape) == 1, spread) for _ in range(math.prod(shape))]
        data += struct.pack(f"<{len(values)}{'e' if stored == 'F16' else 'f'}", *values)
        header[f"{name}.weight"] = {"dtype": stored, "shape": shape, "data_offsets": [start, len(data)]}
    encoded = json.dumps(header).encode()

    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)
    return ["--model", folder]
