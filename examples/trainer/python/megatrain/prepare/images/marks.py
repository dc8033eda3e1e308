"""How the text of a message holds its images on the way to the chat template."""

import re
import secrets
from typing import Any

IMAGE = f"i{secrets.token_hex(8)}i"
"""This stands in a message's text for one image."""
BREAK = f"b{secrets.token_hex(8)}b"
"""This divides two parts of text in a message with images, since a template may trim each part."""
ANY_MARK = re.compile(f"({IMAGE}|{BREAK})")

LITERAL = f"l{secrets.token_hex(8)}l"
"""Within the spelling of an image's token, this says that the user has written it. It is as long as `AS_TEXT`, which
takes its place once the images have been counted.
"""


def as_parts(content: str) -> list[dict[str, Any]]:
    """Returns a message's text as the list of parts that the templates of vision-language models take."""
    pieces = [piece for piece in ANY_MARK.split(content) if piece not in ("", BREAK)] or [""]
    return [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]


def as_one_text(content: str, image: str) -> str:
    """Returns a message's text with `image` in the place of each image."""
    return content.replace(BREAK, "").replace(IMAGE, image)


def as_literal(text: str, tokens: re.Pattern[str]) -> str:
    """Returns a user's text in which nothing can be taken for one of the `tokens`."""
    return tokens.sub(lambda match: match[0][0] + LITERAL + match[0][1:], text)
