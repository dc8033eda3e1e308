"""The data of the benchmarks. Frequencies fall as 1 / rank, so a step touches as many embedding rows as text does."""

import itertools
import json
import math
import random
import struct
from pathlib import Path

TOKENS = 2**20 + 1
MEDIAN_CHAT = 300
ANSWER_SHARE = 0.3
NO_TOKENIZER = {"vocabulary": "", "added_tokens": {}, "stop_tokens": [], "chat_templates": {}, "warnings": []}


def draw_tokens(count: int, vocabulary: int) -> bytes:
    draw = random.Random(0).random
    return struct.pack(f"<{count}I", *(int(vocabulary ** draw()) - 1 for _ in range(count)))


def write_tokens(path: Path, vocabulary: int, count: int = TOKENS) -> Path:
    """An llm.c token file: one stream, all of it targets."""
    path.write_bytes(struct.pack("<256i", 20240801, 7, count, *[0] * 253) + draw_tokens(count, vocabulary))
    return path


def write_prompts(path: Path, vocabulary: int, prompts: int, length: int) -> Path:
    """JSON lines with `input_ids`."""
    tokens = struct.unpack(f"<{prompts * length}I", draw_tokens(prompts * length, vocabulary))
    records = ({"input_ids": tokens[first : first + length]} for first in range(0, len(tokens), length))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_chats(path: Path, vocabulary: int, longest: int, pairs: bool = False) -> Path:
    """A token file of samples (docs/formats.md), whose lengths are log-normal and whose ends are the targets."""
    draw = random.Random(1).lognormvariate
    lengths = [min(max(round(draw(math.log(MEDIAN_CHAT), 0.8)), 8), longest) for _ in range(TOKENS // MEDIAN_CHAT)]
    if pairs:
        lengths = [length for length in lengths for _ in ("chosen", "rejected")]
    notes = json.dumps(NO_TOKENIZER | {"pairs": True}).encode() if pairs else b""
    bounds = [0, *itertools.accumulate(lengths)]
    bits = "".join(("1" * round(ANSWER_SHARE * length)).zfill(length) for length in lengths)
    sections = [
        # Only pairs need version 2, so that older builds can read all other files.
        struct.pack("<8sII4Q16x", b"\x89MTTOK\r\n", 1 + pairs, 4, vocabulary, bounds[-1], len(lengths), len(notes)),
        draw_tokens(bounds[-1], vocabulary),
        int(bits[::-1], 2).to_bytes(math.ceil(len(bits) / 8), "little"),
        struct.pack(f"<{len(bounds)}Q", *bounds),
    ]
    path.write_bytes(b"".join(section + bytes(-len(section) % 8) for section in sections) + notes)
    return path
