"""Each limit of docs/file-limits.md on data and tokenizers. The large ones are lowered, to be reached quickly."""

import gzip
import io
import json
import os

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer, models

from helpers import CHATML, chat, jsonl
from megatrain.prepare import json_reader, limits, source, tokenizer


def parquet(columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file, store_schema=False)
    return file.getvalue()


def nested(depth):
    return json.loads("[" * depth + "1" + "]" * depth)


def test_limits_are_the_stated_ones():
    assert (limits.RECORD_CHARS, limits.COLUMNS) == (2**28, 65_536)
    assert (limits.PARQUET_STRING_BYTES, limits.PARQUET_LIST_ENTRIES) == (100_000_000, 1_000_000)


# Each makes a file whose longest record has the given number of characters.
RECORDS = {
    "a.jsonl": lambda size: '{"text":"' + "a" * (size - 11) + '"}\n',
    "a.json": lambda size: '{"text":\n"' + "a" * (size - 12) + '"}',
    "line.csv": lambda size: "text\n" + "a" * size + "\nb\n",
    "cells.csv": lambda size: 'text,b\n"' + "a\n" * 300 + '","' + "a" * (size - 605) + '"\nb,c\n',
    "a.parquet": lambda size: parquet({"text": ["a" * size]}),
}


@pytest.mark.parametrize("block", [7, 65_536])
@pytest.mark.parametrize("name", RECORDS)
def test_record_length(prepare, monkeypatch, name, block):
    monkeypatch.setattr(limits, "RECORD_CHARS", 1000)
    monkeypatch.setattr(source, "BLOCK_CHARS", block)
    assert len(prepare(RECORDS[name](1000), name=name).ids) > 600
    assert "longer than 1,000 characters" in prepare.error(RECORDS[name](1001), name=name)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl.gz", '{"text": "'), ("a.json.gz", '["'), ("a.csv.gz", "text\n")])
def test_endless_record_is_refused_before_its_end_is_read(prepare, monkeypatch, name, start):
    monkeypatch.setattr(limits, "RECORD_CHARS", 1000)
    monkeypatch.setattr(json_reader, "WHOLE_ARRAY_CHARS", 100)
    damaged_at_the_end = gzip.compress((start + "a" * 500_000).encode())[:-9]
    assert "longer than 1,000 characters" in prepare.error(damaged_at_the_end, name=name)


def test_text_that_cannot_be_cut(prepare, monkeypatch):
    monkeypatch.setattr(limits, "RECORD_CHARS", 2000)
    monkeypatch.setattr(tokenizer, "PIECE_CHARS", 500)
    assert len(prepare("a" * 5000, name="a.txt").ids) == 5001
    # To this tokenizer, any stretch of the file is one word of its own.
    prepare.use(Tokenizer(models.WordLevel({"?": 0, "a" * 256: 1, "a" * 512: 2}, unk_token="?")))
    assert "a.txt: the tokenizer finds no end of a word in 2,000" in prepare.error("a" * 5000, name="a.txt")


def test_depth(prepare, monkeypatch):
    prepare(jsonl({"text": "[{" * 200, "other": nested(127)}))
    assert "line 1: the JSON is nested more than 128 deep" in prepare.error(jsonl({"text": "a", "other": nested(128)}))
    monkeypatch.setattr(limits, "DEPTH", 4)
    prepare(parquet({"text": ["a"], "other": [nested(3)]}), name="a.parquet")
    too_deep = parquet({"text": ["a"], "other": [nested(4)]})
    assert "row 1: it is nested more than 4 deep" in prepare.error(too_deep, name="a.parquet")


def test_columns(prepare, monkeypatch):
    def table(columns):
        return "text" + "".join(f",c{i}" for i in range(1, columns)) + "\na\n"

    assert prepare(table(65_536), name="a.csv") == prepare(table(2), name="a.csv")
    assert "line 1: 65,537 columns are more than 65,536" in prepare.error(table(65_537), name="a.csv")
    monkeypatch.setattr(limits, "COLUMNS", 1)
    assert "2 columns are more than 1" in prepare.error(parquet({"text": ["a"], "b": [1]}), name="a.parquet")


@pytest.mark.parametrize("limit", ["PARQUET_STRING_BYTES", "PARQUET_LIST_ENTRIES"])
def test_parquet_metadata(prepare, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    assert "size limit" in prepare.error(parquet({"text": ["a"]}), name="a.parquet")


def test_template_size(prepare):
    data = jsonl(chat("a", "b"))
    template = prepare.write("own.jinja", CHATML + "{#" + " " * (4 * 2**20 - len(CHATML) - 4) + "#}")
    assert prepare(data, "--chat-template", template) == prepare(data)
    os.truncate(template, 4 * 2**20 + 1)
    assert "own.jinja has more than 4,194,304 bytes" in prepare.error(data, "--chat-template", template)


@pytest.mark.parametrize(
    ("name", "most"),
    [("tokenizer.json", 2**28), ("merges.txt", 2**28), ("additional_chat_templates/a.jinja", 4 * 2**20)],
)
def test_tokenizer_file_size(prepare, name, most):
    path = prepare.model / name
    path.parent.mkdir(exist_ok=True)
    path.touch()
    os.truncate(path, most + 1)
    assert f"{name} has more than {most:,} bytes" in prepare.error("a", name="a.txt")
