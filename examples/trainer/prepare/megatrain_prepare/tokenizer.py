"""A model's own tokenizer, applied to documents, samples and text of any length."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from . import limits, packages
from .report import PrepareError, RecordError

PIECE_CHARS = 1 << 15
"""Long text is tokenized in pieces of about this size, in parallel."""
_CONTEXT_CHARS = 256
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_PARSED_FILES = (
    *_VOCABULARY_FILES,
    *("merges.txt", "tekken.json", "added_tokens.json", "special_tokens_map.json", "tokenizer_config.json"),
    *("config.json", "chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)

Span = tuple[int, int]


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    mask: list[bool] | None = None
    """Which tokens are trained on. None in a stream, where all are."""


@dataclass(frozen=True)
class Rendered:
    """Text that is ready to tokenize."""

    text: str
    spans: list[Span] | None = None
    """The characters to train on, in order. None for a document."""
    framed: bool = True
    """Whether it still needs the tokenizer's BOS and EOS. A chat template writes its own."""


def _check_sizes(folder: Path) -> None:
    for path in chain.from_iterable(map(folder.glob, _PARSED_FILES)):
        most = limits.TEMPLATE_BYTES if path.suffix == ".jinja" else limits.TOKENIZER_FILE_BYTES
        if path.is_file() and path.stat().st_size > most:
            raise PrepareError(f"{path} has more than {most:,} bytes, so it is damaged or not what its name says")


def load_pretrained(model: str) -> Any:
    packages.require(*packages.TOKENIZER_MODULES)
    if Path(model).is_dir():
        # transformers 5 would build an empty tokenizer from config.json alone.
        if not any(Path(model, name).is_file() for name in _VOCABULARY_FILES):
            raise PrepareError(f"{model} has no tokenizer (tokenizer.json); copy the model's tokenizer files there")
        _check_sizes(Path(model))
    elif Path(model).exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise PrepareError(f"{model} is neither a model's folder nor a Hugging Face name such as ORG/NAME")
    try:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # The tokenizers package raises plain Exception.
        raise PrepareError(f"cannot load the tokenizer of {model}: {error}") from error


class Tokenizer:
    def __init__(self, model: str) -> None:
        self.pretrained = load_pretrained(model)
        if not hasattr(self.pretrained, "backend_tokenizer"):
            raise PrepareError(f"{model} has no tokenizer.json, which masks need; save it with a fast tokenizer")
        probe = self.pretrained("a", return_special_tokens_mask=True)
        marks = probe["special_tokens_mask"]
        self.prefix: list[int] = probe["input_ids"][: marks.index(0) if 0 in marks else 0]
        """What the tokenizer puts before a text: its BOS, or nothing."""
        self.eos: int | None = self.pretrained.eos_token_id
        self.eos_text: str = self.pretrained.eos_token or ""
        self.vocabulary: int = max(self.pretrained.get_vocab().values()) + 1
        self.markers = [text for text in self.pretrained.get_added_vocab() if text.strip()]
        unknown = self.pretrained.unk_token_id
        self.unknown: int | None = None if unknown in (self.eos, self.pretrained.bos_token_id) else unknown

        # Settings saved in tokenizer.json would cut or pad the data, and a post-processor would trim offsets.
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.post_processor = None

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _opening(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self.prefix)] == self.prefix else self.prefix

    def _closing(self, text: str) -> list[int]:
        return [] if self.eos is None or text.rstrip().endswith(self.eos_text) else [self.eos]

    def encode(self, batch: Sequence[Rendered]) -> Iterator[Encoded]:
        encodings = self._backend.encode_batch([item.text for item in batch], add_special_tokens=False)
        for item, encoding in zip(batch, encodings, strict=True):
            ids = encoding.ids
            opening, closing = (self._opening(ids), self._closing(item.text)) if item.framed else ([], [])
            mask = None
            if item.spans is not None:
                mask = [False] * len(opening) + _mask(encoding.offsets, item.spans) + [True] * len(closing)
            yield Encoded(opening + ids + closing, mask)

    def encode_long(self, blocks: Iterable[str]) -> Iterator[Encoded]:
        """One document, in bounded memory, with the tokens that it would get in one piece.

        Each piece is tokenized after the end of the one before it, whose tokens are then removed. So no piece looks
        like the start of a text, to which SentencePiece would add a space.
        """
        pieces = self._pieces(blocks)
        context = ""
        while batch := list(islice(pieces, 32)):
            first = not context
            contexts = []
            for piece in batch:
                contexts.append(context)
                context = piece[-_CONTEXT_CHARS:]
            joined = self._ids([before + piece for before, piece in zip(contexts, batch, strict=True)])
            ids = list(chain.from_iterable(a[len(b) :] for a, b in zip(joined, self._ids(contexts), strict=True)))
            yield Encoded(self._opening(ids) + ids if first else ids)
        yield Encoded(self._closing(context))

    def _pieces(self, blocks: Iterable[str]) -> Iterator[str]:
        text = ""
        at = PIECE_CHARS
        for block in blocks:
            text += block
            while len(text) >= at + 2 * _CONTEXT_CHARS:
                if cut := self._clean_cut(text, at):
                    yield text[:cut]
                    text, at = text[cut:], PIECE_CHARS
                elif (at := at + PIECE_CHARS) > limits.RECORD_CHARS:
                    raise RecordError(f"the tokenizer finds no end of a word in {limits.RECORD_CHARS:,} characters")
        if text:
            yield text

    def _clean_cut(self, text: str, near: int) -> int | None:
        """A position that no token spans: at the end of a word if possible, and anywhere in text without spaces."""
        word_ends = [near + match.end() for match in re.finditer(r"\w(?=\s)", text[near : near + _CONTEXT_CHARS])]
        for cut in (*word_ends[:8], *range(near, near + 32)):
            start = cut - _CONTEXT_CHARS
            before, around = self._ids([text[start:cut], text[start : cut + _CONTEXT_CHARS]])
            if around[: len(before)] == before:
                return cut
        return None


def _mask(offsets: Sequence[Span], spans: Sequence[Span]) -> list[bool]:
    """A token is trained on if it holds any character of a span."""
    mask = []
    current = 0
    for start, end in offsets:
        while current < len(spans) and spans[current][1] <= start:
            current += 1
        mask.append(current < len(spans) and end > spans[current][0])
    return mask
