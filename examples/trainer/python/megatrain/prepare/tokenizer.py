"""A model's own tokenizer, applied to documents, samples and text of any length."""

import json
import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from operator import itemgetter
from typing import Any

from . import limits
from .images.picture import Picture, PlacedPicture
from .loading import load
from .report import RecordError

PIECE_CHARS = 1 << 15
"""Long text is tokenized in pieces of about this size, in parallel."""
_CONTEXT_CHARS = 256
AS_TEXT = f"t{secrets.token_hex(8)}t"
"""The guard. Within the spelling of an added token, it makes that spelling plain text. It gets no tokens itself."""

Span = tuple[int, int]


@dataclass
class Encoded:
    """The tokens of a document or a sample, or of one part of a long one."""

    ids: list[int]
    mask: list[bool] | None = None
    """Which tokens are trained on. It is None in a stream of text, where all are."""
    losses: list[str] = field(default_factory=list)
    """Descriptions of the places where the tokens do not decode to their text."""
    is_last: bool = True
    """Whether its document or sample ends here. A long one comes in parts."""
    label: bool | None = None
    """Whether the sample's answer is desirable, if the data is read for KTO."""
    pictures: list[PlacedPicture] = field(default_factory=list)

    def marker_ids(self, added: Mapping[int, str]) -> set[int]:
        """Returns those of the `added` tokens whose embeddings the sample reads. An image's token is not one."""
        return (added.keys() & self.ids) - {self.ids[each.first_tokens[0]] for each in self.pictures}


@dataclass(frozen=True)
class Rendered:
    """Text that is ready to tokenize."""

    text: str
    spans: list[Span] | None = None
    """The spans of characters to train on, in order. It is None for a document."""
    framed: bool = True
    """Whether it still needs the tokenizer's BOS and EOS. A chat template writes its own."""
    images: tuple["Future[Picture]", ...] = ()
    """The pictures whose places the text marks, in order. Other threads may still be reading them."""


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches and captures any of the texts. It prefers the longest, as the tokenizer does."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len, reverse=True))) or '(?!)'})")


class Tokenizer:
    """Encodes rendered texts, gives them their masks, and notices where the tokens lose some of the text."""

    def __init__(self, model: str) -> None:
        self.model = model
        self.pretrained, self._backend, self.code = load(model)
        # Settings saved in tokenizer.json would cut or pad the data, and a post-processor would trim offsets.
        self._backend.no_truncation()
        self._backend.no_padding()
        probe = self._backend.encode("a")
        self._backend.post_processor = None

        marks = probe.special_tokens_mask
        self.prefix: list[int] = probe.ids[: marks.index(0) if 0 in marks else 0]
        """What the tokenizer puts before a text: its BOS, or nothing."""
        self.eos: int | None = self.pretrained.eos_token_id
        self.eos_text: str = self.pretrained.eos_token or ""
        self.vocabulary: int = max(self._backend.get_vocab().values()) + 1
        added = self._backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {id_: token.content for id_, token in added.items() if token.content.strip()}
        self.special: set[str] = {token.content for token in added.values() if token.special}
        unknown = self.pretrained.unk_token_id
        self.unknown: int | None = None if unknown in (self.eos, self.pretrained.bos_token_id) else unknown

    def fingerprint(self) -> str:
        """Returns an FNV-1a hash of the vocabulary without the tokens that were added to it: see docs/formats.md."""
        state = 0xCBF29CE484222325
        for token, id_ in sorted(self._backend.get_vocab(with_added_tokens=False).items(), key=lambda item: item[::-1]):
            spelling = f"{id_} {token}".encode()
            for byte in b"%d:%b" % (len(spelling), spelling):
                state = (state ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
        return f"{state:016x}"

    def decode(self, ids: Sequence[int], keeps_markers: bool = True) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=not keeps_markers))

    @cached_property
    def _literal_backend(self) -> Any:
        """A copy of the backend that leaves guarded markers as plain text.

        Added tokens are found before the normalizer runs. So AS_TEXT hides a marker from that search, and a first step
        of the normalizer then removes AS_TEXT.
        """
        settings = json.loads(self._backend.to_str())
        steps = [{"type": "Replace", "pattern": {"String": AS_TEXT}, "content": ""}, settings["normalizer"]]
        settings["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        for token in settings["added_tokens"]:
            token["normalized"] = False
        return type(self._backend).from_str(json.dumps(settings))

    def _losses(self, text: str, ids: list[int], decoded: str) -> list[str]:
        """Describes the first place where the tokens do not decode to their text, if there is one.

        What the normalizer does is no loss, and nor are the spaces that tokenizers add or strip beside added tokens.
        """
        if AS_TEXT in text:
            # A vocabulary of whole words may have no other spelling for a marker.
            for id_ in self.added.keys() & ids:
                if ids.count(id_) > text.count(self.added[id_]) and id_ != self.unknown:
                    return [f"the text {self.added[id_]!r} became that token"]
            text = text.replace(AS_TEXT, "")
        if text == decoded or (self.unknown is not None and self.unknown in ids):
            return []
        markers = any_of(self.added[id_] for id_ in self.added.keys() & ids)
        normalize = self._backend.normalizer.normalize_str if self._backend.normalizer else str
        given, got = ("".join(normalize(part.strip()) for part in markers.split(side)) for side in (text, decoded))
        if given == got:
            return []
        same = next((i for i, (a, b) in enumerate(zip(given, got, strict=False)) if a != b), len(got))
        at = max(min(same, len(given)) - 10, 0)
        return [f"{given[at : at + 30]!r} became {got[at : at + 30]!r}"]

    def _opening(self, ids: list[int]) -> list[int]:
        """Returns the BOS, unless the tokens begin with it already."""
        return [] if ids[: len(self.prefix)] == self.prefix else self.prefix

    def _closing(self, text: str) -> list[int]:
        """Returns the EOS, unless the text ends with it already."""
        return [] if self.eos is None or text.rstrip().endswith(self.eos_text) else [self.eos]

    def encode(self, batch: Sequence[Rendered]) -> Iterator[Encoded]:
        """Encodes texts in parallel. That takes about 200 bytes of memory for each character, so it is
        for short texts.
        """
        plain = iter(self._backend.encode_batch([item.text for item in batch if AS_TEXT not in item.text]))
        encodings = [self._literal_backend.encode(item.text) if AS_TEXT in item.text else next(plain) for item in batch]
        all_ids = [encoding.ids for encoding in encodings]
        texts = self._backend.decode_batch(all_ids, skip_special_tokens=False)
        for item, encoding, ids, decoded in zip(batch, encodings, all_ids, texts, strict=True):
            opening, closing = (self._opening(ids), self._closing(item.text)) if item.framed else ([], [])
            mask = None
            if item.spans is not None:
                mask = [False] * len(opening) + _mask(encoding.offsets, item.spans) + [True] * len(closing)
            yield Encoded(opening + ids + closing, mask, self._losses(item.text, ids, decoded))

    def encode_prompt(self, item: Rendered) -> Encoded:
        """Encodes a text of any length that the model is to go on with, and which therefore gets no EOS."""
        bare = Rendered(item.text, framed=False)
        parts = list(self.encode_long(bare) if len(item.text) > PIECE_CHARS else self.encode([bare]))
        ids = [id_ for part in parts for id_ in part.ids]
        opening = self._opening(ids) if item.framed else []
        return Encoded(opening + ids, losses=[loss for part in parts for loss in part.losses])

    def encode_long(self, item: Rendered, blocks: Iterable[str] | None = None) -> Iterator[Encoded]:
        """Encodes one text, or `blocks` in its place, in bounded memory.

        It yields parts, which together have the tokens that the text would get in one piece.

        Each piece is tokenized after the end of the one before it, whose tokens are then removed. So no piece looks
        like the start of a text, to which SentencePiece would add a space.
        """
        backend = self._literal_backend if AS_TEXT in item.text else self._backend
        encode = backend.encode_batch_fast if item.spans is None else backend.encode_batch
        slices = (item.text[at : at + PIECE_CHARS] for at in range(0, len(item.text), PIECE_CHARS))
        pieces = _pieces(backend, slices if blocks is None else blocks)
        context, done = "", 0
        while batch := list(islice(pieces, 16)):
            contexts = [context, *(piece[-_CONTEXT_CHARS:] for piece in batch)]
            context = contexts.pop()
            texts = [before + piece for before, piece in zip(contexts, batch, strict=True)]
            encodings = encode(texts)
            all_ids = [encoding.ids for encoding in encodings]
            decoded = self._backend.decode_batch(all_ids, skip_special_tokens=False)
            part = Encoded(list(self._opening(all_ids[0])) if item.framed and not done else [], is_last=False)
            mask = [False] * len(part.ids)
            for index, overlap in enumerate(map(len, backend.encode_batch_fast(contexts))):
                part.ids += all_ids[index][overlap:]
                part.losses += self._losses(texts[index], all_ids[index], decoded[index])
                if item.spans is not None:
                    mask += _mask(encodings[index].offsets[overlap:], item.spans, done - len(contexts[index]))
                done += len(batch[index])
            part.mask = None if item.spans is None else mask
            yield part
        closing = self._closing(context) if item.framed else []
        yield Encoded(closing, None if item.spans is None else [True] * len(closing))


def _pieces(backend: Any, blocks: Iterable[str]) -> Iterator[str]:
    """Cuts a text into pieces of about PIECE_CHARS, at positions that no token spans."""
    text = ""
    at = PIECE_CHARS
    for block in blocks:
        text += block
        while len(text) >= at + 2 * _CONTEXT_CHARS:
            if cut := _clean_cut(backend, text, at):
                yield text[:cut]
                text, at = text[cut:], PIECE_CHARS
            elif (at := at + PIECE_CHARS) > limits.RECORD_CHARS:
                raise RecordError(f"the tokenizer finds no end of a word in {limits.RECORD_CHARS:,} characters")
    if text:
        yield text


def _clean_cut(backend: Any, text: str, near: int) -> int | None:
    """Returns a position near `near` that no token spans, or None.

    It tries the ends of words first, and then any position, which text without spaces needs.
    """
    word_ends = [near + match.end() for match in re.finditer(r"\w(?=\s)", text[near : near + _CONTEXT_CHARS])]
    for cut in (*word_ends[:8], *range(near, near + 32)):
        start = cut - _CONTEXT_CHARS
        before, around = backend.encode_batch_fast([text[start:cut], text[start : cut + _CONTEXT_CHARS]])
        if around.ids[: len(before)] == before.ids:
            return cut
    return None


def _mask(offsets: Sequence[Span], spans: Sequence[Span], origin: int = 0) -> list[bool]:
    """Returns whether each token is trained on, which it is if it holds any character of a span.

    The offsets count from `origin`. They are in order, so each span's tokens are found by bisection.
    """
    mask = [False] * len(offsets)
    for start, end in spans:
        first = bisect_right(offsets, start - origin, key=itemgetter(1))
        last = bisect_left(offsets, end - origin, key=itemgetter(0))
        mask[first:last] = [True] * (last - first)
    return mask
