"""Token files whose content a test chooses. `command_support.sample_tokens` makes them of random bytes."""

import json
import random
import struct
from array import array
from itertools import accumulate

NOTES = {"vocabulary": "", "added_tokens": {}, "stop_tokens": [], "chat_templates": {}, "warnings": []}


def random_texts(lengths, seed=0):
    draw = random.Random(seed)
    return [draw.randbytes(length) for length in lengths]


def token_file(tokens, samples, sections, notes):
    ending = json.dumps(NOTES | notes).encode()
    header = struct.pack("<8s2I4Q16x", b"\x89MTTOK\r\n", 2, 2, 256, len(tokens), samples, len(ending))
    body = [array("H", list(tokens)).tobytes(), *sections]
    return header + b"".join(part + bytes(-len(part) % 8 if samples else 0) for part in body) + ending


def samples_file(samples, **notes):
    """Each sample is the bytes of a prompt and of an answer, or bytes that are all trained on."""
    samples = [(b"", sample) if isinstance(sample, bytes) else sample for sample in samples]
    flags = "".join("0" * len(prompt) + "1" * len(answer) for prompt, answer in samples)
    mask = int(flags[::-1], 2).to_bytes((len(flags) + 7) // 8, "little")
    bounds = array("Q", accumulate((len(prompt + answer) for prompt, answer in samples), initial=0)).tobytes()
    return token_file(b"".join(prompt + answer for prompt, answer in samples), len(samples), [mask, bounds], notes)


def pairs_file(pairs):
    """Each pair is the bytes of a prompt, a chosen answer and a rejected one."""
    return samples_file([(prompt, answer) for prompt, *answers in pairs for answer in answers], pairs=True)


def documents_file(documents):
    lengths = " ".join(str(len(document)) for document in documents)
    return token_file(b"".join(documents), 0, [], {"document_lengths": lengths})
