"""The messages that docs/troubleshooting.md quotes are the programs' own, so that a search for one finds the page."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE_SUFFIXES = (".hpp", ".cpp", ".cuh", ".cu", ".py")


def quoted_messages():
    """Each table whose first column is named Message has one quotation in each row."""
    page = (ROOT / "docs/troubleshooting.md").read_text()
    tables = re.findall(r"^\| Message \|.*?\n\n", page, re.MULTILINE | re.DOTALL)
    return re.findall(r"^\| `([^`]+)` \|", "".join(tables), re.MULTILINE)


def source_with_joined_literals():
    files = [file for folder in ("include", "examples/trainer") for file in (ROOT / folder).rglob("*")]
    source = "\n".join(file.read_text() for file in files if file.suffix in SOURCE_SUFFIXES)
    return re.sub(r'"\s+f?"', "", source)


def test_the_quoted_messages_are_in_the_source():
    source = source_with_joined_literals()
    messages = quoted_messages()
    assert len(messages) > 20
    pieces = [piece.strip() for message in messages for piece in message.split("...")]
    assert [piece for piece in pieces if piece not in source] == []
