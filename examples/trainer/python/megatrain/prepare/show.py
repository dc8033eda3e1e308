"""What --show prints."""

import json
import re
from itertools import groupby

from .images.picture import Picture
from .report import Place, counted
from .tokenizer import Encoded, Tokenizer

_STREAM_TOKENS = 200


def show(place: Place, encoded: Encoded, tokenizer: Tokenizer, markers: re.Pattern[str] | None) -> None:
    """Prints a sample, with one JSON string for each stretch that is trained on or masked.

    Text that only spells one of `markers` has its first character escaped, which tells it from the token.
    """
    ids = encoded.ids if encoded.mask else encoded.ids[:_STREAM_TOKENS]
    shown = "" if ids == encoded.ids else f", of which the first {len(ids)}"
    label = {None: "", True: ", desirable", False: ", undesirable"}[encoded.label]
    print(f"{place}: {'' if encoded.is_last else 'over '}{len(encoded.ids):,} tokens{shown}{label}")
    at = 0
    views = {first: number for number, each in enumerate(encoded.pictures, 1) for first in each.first_tokens}
    image_ids = {ids[first] for first in views}
    spelled: dict[str, str] = {}
    for trained, run in groupby(encoded.mask or [True] * len(ids)):
        line = ""
        stretch = ids[at : at + len(list(run))]
        for (is_added, _), tokens in groupby(stretch, key=lambda id_: (id_ in tokenizer.added, id_ in image_ids)):
            end = at + len(list(tokens))
            if at in views:
                text = f"[image {views[at]}: {counted(end - at, 'token')}]"
            else:
                text = json.dumps(_decode(tokenizer, ids, at, end), ensure_ascii=False)[1:-1]
            if markers and not is_added:
                text = markers.sub(lambda m: spelled.setdefault(m[0], f"\\u{ord(m[0][0]):04x}{m[0][1:]}"), text)
            line += text
            at = end
        print(f'  {"trained" if trained else "masked "} "{line}"')
    for marker, escaped in spelled.items():
        print(f"  ({escaped} is text, and not the token {marker})")
    for number, each in enumerate(encoded.pictures, 1):
        print(f"  (image {number} is {_describe(each.picture)})")


def _describe(picture: Picture) -> str:
    name = "embedded" if picture.stored.reference else picture.stored.path
    count, view = len(picture.views), picture.views[0]
    pieces = f"{count} pieces of " if count > 1 else ""
    return f"{name}, {picture.width} x {picture.height}, seen as {pieces}{view.width} x {view.height}"


def _decode(tokenizer: Tokenizer, ids: list[int], start: int, end: int) -> str:
    """Decodes `ids[start:end]` behind a few earlier tokens.

    Alone, they would lose their leading space under SentencePiece.
    """
    context = max(start - 8, 0)
    before, through = tokenizer.decode(ids[context:start]), tokenizer.decode(ids[context:end])
    return through[len(before) :] if through.startswith(before) else tokenizer.decode(ids[start:end])
