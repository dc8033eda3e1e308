"""Runs the megatrain command as a user does, and writes the token files that it reads."""

import json
import os
import struct
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

BACKEND = os.environ.get("MEGATRAIN_BACKEND", "cpu")
PROGRAM = Path(os.environ.get("MEGATRAIN_BIN", "megatrain"))
# The same code without CUDA's libraries starts many times faster. A CUDA build makes it for the tests.
if BACKEND == "cpu" and PROGRAM.with_name("megatrain-cpu").exists():
    PROGRAM = PROGRAM.with_name("megatrain-cpu")


@dataclass(frozen=True)
class Sample:
    tokens: list[int]
    supervised: list[bool]  # Whether each token is a target.


@dataclass(frozen=True)
class Run:
    metrics: list[dict[str, Any]]
    model: Path
    output: str

    @property
    def adapter(self) -> Path:
        return self.model.with_name("adapter")


def megatrain(verb: str, *arguments: object, **options: object) -> subprocess.CompletedProcess[str]:
    """`seq_len=8` becomes `--seq-len 8`, `no_shuffle=True` a flag, and a list several values."""
    command = [str(PROGRAM), verb, *map(str, arguments)]
    for name, value in (options if verb == "export" else {"backend": BACKEND, **options}).items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        command += ["--" + name.replace("_", "-"), *map(str, values)]
    # megatrain-prepare then starts under this Python, which has its packages.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=os.environ | {"PATH": path})
    if result.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} ended with status {result.returncode}:\n{result.stderr}")
    return result


def train(out: Path, **options: object) -> Run:
    result = megatrain("train", out=out, **options)
    lines = (out / "metrics.jsonl").read_text().splitlines()
    return Run([json.loads(line) for line in lines], out / "model", result.stdout + result.stderr)


def evaluate(**options: object) -> dict[str, float]:
    return dict(json.loads(megatrain("eval", **options).stdout))


def export(*run: Path, out: Path, **options: object) -> Path:
    megatrain("export", *run, out=out, **options)
    return out


def write_stream(path: Path, tokens: Sequence[int]) -> Path:
    """In llm.c's format."""
    wide = max(tokens) >= 2**16
    header = struct.pack("<3i1012x", *((20240801, 7) if wide else (20240520, 1)), len(tokens))
    path.write_bytes(header + np.asarray(tokens, "<u4" if wide else "<u2").tobytes())
    return path


def read_stream(path: Path) -> list[int]:
    """The tokens of an llm.c or nanoGPT file, or else the file's bytes."""
    content = path.read_bytes()
    width = {20240520: "<u2", 20240801: "<u4"}.get(int.from_bytes(content[:4], "little"))
    if width:
        return list(np.frombuffer(content, width, offset=1024).tolist())
    return list(np.frombuffer(content, "<u2").tolist() if path.suffix == ".bin" else content)


def write_samples(path: Path, samples: Sequence[Sample], vocabulary: int, **form: bool) -> Path:
    """In the project's format: see docs/formats.md. `form` may be `pairs=True` or `labels=True`."""
    tokens = np.concatenate([sample.tokens for sample in samples]).astype("<u4")
    mask = np.packbits(np.concatenate([sample.supervised for sample in samples]), bitorder="little")
    bounds = np.cumsum([0] + [len(sample.tokens) for sample in samples]).astype("<u8")
    empty = {"vocabulary": "", "added_tokens": {}, "stop_tokens": [], "chat_templates": {}, "warnings": []}
    notes = json.dumps(empty | form).encode() if form else b""
    header = struct.pack(
        "<8s2I4Q16x", b"\x89MTTOK\r\n", 2 if form else 1, 4, vocabulary, len(tokens), len(samples), len(notes)
    )
    sections = [header, tokens.tobytes(), mask.tobytes(), bounds.tobytes()]
    path.write_bytes(b"".join(section + bytes(-len(section) % 8) for section in sections) + notes)
    return path
