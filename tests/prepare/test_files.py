"""Files as people save them give the tokens of a clean file, or a message with file, line and cause."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from helpers import TOOLS, call, chat, jsonl, said
from megatrain.prepare import json_reader, source

RECORDS = [{"prompt": "Café, or tea?", "completion": ' "Tea";\nthanks'}, {"prompt": "2+2=", "completion": "4"}]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ROWS = '"Café, or tea?"|" ""Tea"";\nthanks"\n2+2=|4\n'
CSV = ("prompt|completion\n" + ROWS).replace("|", ",")


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


SAME = {
    "blank-lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "joined.jsonl": "".join("\ufeff" + line for line in JSONL.splitlines(keepends=True)),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "array.json": json.dumps(RECORDS),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({key: dict(enumerate(record[key] for record in RECORDS)) for key in RECORDS[0]}),
    "index.json": json.dumps(dict(enumerate(RECORDS))),
    "split.json": json.dumps({"columns": list(RECORDS[0]), "index": [0, 1], "data": [[*r.values()] for r in RECORDS]}),
    "pretty.jsonl": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "no-extension": JSONL,
    "array.txt": json.dumps(RECORDS),
    "misnamed.jsonl": gzip.compress(JSONL.encode()),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.csv.bz2": bz2.compress(CSV.encode()),
    "packed.JSONL.xz": lzma.compress(JSONL.encode()),
    "table.parquet": parquet(RECORDS),
    "semicolons.csv": ("sep=;\nPrompt|COMPLETION\n" + ROWS).replace("|", ";"),
    "title.csv": "Questions\nExported on Monday,\n,\n" + CSV + ",\n\n",
    "index-column.csv": ',prompt,completion,\n0,"Café, or tea?"," ""Tea"";\nthanks",\n1,2+2=,4,\n',
    "spaced.csv": ("prompt|completion\n" + ROWS).replace("|", ", "),
    "two-headers.csv": CSV.replace("2+2", "prompt,completion\n2+2"),
    "unicode-text.txt": ("prompt|completion\n" + ROWS).replace("|", "\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAME)
def test_layouts_give_the_same_tokens(prepare, name):
    assert prepare(SAME[name], name=name) == prepare(JSONL)


@pytest.mark.parametrize(("name", "content"), [("a.jsonl", JSONL), ("a.csv", CSV), ("a.txt", "Café\n\nopen\n")])
def test_encodings_and_line_ends_give_the_same_tokens(prepare, name, content):
    clean = prepare(content, name=name)
    for encoding in ("utf-8", "utf-16-be", "utf-16-le", "utf-32-be", "utf-32-le"):
        assert prepare(("\ufeff" + content.replace("\n", "\r\n")).encode(encoding), name=name) == clean
    assert "UTF-16 without a byte-order mark" in prepare.error(content.encode("utf-16-le"), name=name)
    assert prepare(content.encode("utf-16-le"), "--encoding", "utf-16-le", name=name) == clean
    assert prepare(content.replace("\n", "\r"), name=name) == clean
    assert prepare(content.encode("cp1252"), "--encoding", "cp1252", name=name) == clean


@pytest.mark.parametrize("block", [1, 7])
def test_values_that_span_blocks(prepare, monkeypatch, block):
    records = [{"prompt": "🙂\\", "completion": 1.5e-7, "seen": True}, chat("a" * 100, "b")] * 3
    clean = prepare(jsonl(*records))
    monkeypatch.setattr(source, "BLOCK_CHARS", block)
    assert prepare(json.dumps(records, indent=1), name="a.json") == clean
    assert prepare(CSV, name="a.csv") == prepare(JSONL)
    assert "line 8: not valid JSON" in prepare.error(jsonl(*records) + "\n{oops}\n")


def test_single_column_keeps_its_commas(prepare):
    assert prepare('text\na, b\n"c; d"\n', name="a.csv") == prepare(jsonl({"text": "a, b"}, {"text": "c; d"}))


def test_nul_is_text_once_the_encoding_is_given(prepare):
    assert prepare.tokenizer.decode(prepare("a\0b", "--encoding", "utf-8", name="a.txt").ids) == "a\0b<|im_end|>"


def test_parquet_holds_nested_chats(prepare):
    assert prepare(parquet([chat("a", "b")]), name="a.parquet") == prepare(jsonl(chat("a", "b")))


def test_single_column_may_have_a_title_and_an_empty_row(prepare):
    assert prepare("Stories\n\ntext\na, b\n", name="a.csv") == prepare(jsonl({"text": "a, b"}))


def test_long_array_is_read_record_by_record_like_a_short_one(prepare, monkeypatch):
    numbers = ", ".join(f'{{"prompt": "How much?", "completion": {number}}}' for number in ("2.50", "1.5e-07", "12"))
    content = f"[{numbers},\n{json.dumps(chat('Ä', 'b'))}]"
    short = prepare(content, name="a.json")
    assert "2.50<|im_end|>How much?1.5e-07" in prepare.text(short)
    monkeypatch.setattr(json_reader, "WHOLE_ARRAY_CHARS", 10)
    monkeypatch.setattr(source, "BLOCK_CHARS", 7)
    assert prepare(content, name="a.json") == short
    assert "record 5 or soon after: not valid JSON" in prepare.error(content[:-1], name="a.json")
    assert "is half of a character" in prepare.error('[{"text": "cut \\ud83d here"}]', name="a.json")
    assert "the key 'text' appears twice" in prepare.error('[{"text": "a", "text": "b"}]', name="a.json")
    assert "nested more than 128 deep" in prepare.error("[" * 1000, name="a.json")


def zipped():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.csv", CSV)
    return file.getvalue()


BAD = {
    "empty.txt": ("", " is empty"),
    "blank.txt": (" \n\n", " has nothing to train on"),
    "header.csv": ("prompt,completion\n", " has nothing to train on"),
    "latin.txt": (b"ok\n" * 50000 + b"caf\xe9\n", ", line 50001: not valid UTF-8"),
    "binary.txt": (b"some text\nand then\0", ", line 2: a NUL"),
    "cut.jsonl": (JSONL[:-9], ", line 2: not valid JSON"),
    "cut.json": (json.dumps(RECORDS)[:-1], ", line 1: not valid JSON: Expecting ',' delimiter at the line's end"),
    "named.json": ('{"text": {"first": "a"}}', ", line 1: each field holds an object, as when pandas saves a table"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', ", line 1: the key 'text' appears twice"),
    "deep.jsonl": ('{"text": ' + "[" * 200000, ", line 1: the JSON is nested more than 128 deep"),
    "cut.gz": (gzip.compress(JSONL.encode())[:-9], " is truncated or damaged"),
    "cut.parquet": (parquet(RECORDS)[:-9], " is truncated or not valid Parquet"),
    "comma.csv": (CSV + "a,b,c\n", ", line 5: 3 cells under a header of 2"),
    "quote.csv": (CSV + 'a,"b\nc,d\n', ", line 5: not valid CSV"),
    "twice.csv": ("text,text\na,b\n", ", line 1: two columns are named 'text'"),
    "other.csv": ("title,body\na,b\n", ", line 1: no header with known columns"),
    "details.csv": ("Exported by,Accounts\n" + CSV, ", line 1: no header with known columns in 'Exported by,Accounts'"),
    "title.csv": ("Text\n\n" + CSV, ", line 3: this could be the header, or line 1 could"),
    "data.zip": (zipped(), " is a file of the type ZIP"),
    "zipped.csv": (zipped(), " is a file of the type ZIP"),
    "letter.rtf": ("{\\rtf1\\ansi Dear all}", " is a file of the type RTF"),
    "large.txt": ("version https://git-lfs.github.com/spec/v1\n", " is a Git LFS pointer"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_file_is_named_with_line_and_cause(prepare, name):
    content, message = BAD[name]
    assert name + message in prepare.error(content, name=name)


def test_nulls_that_pad_parquet_go_and_those_of_json_stay(prepare):
    prepare.use_template(TOOLS)
    rows = [
        {"messages": [said("user", "a"), said("assistant", "", tool_calls=[call("f", **{key: {key: [{key: 1}]}})])]}
        | {"tools": [{"name": "f", "parameters": {key: "a number"}}]}
        for key in ("port", "bell")
    ]
    assert prepare(parquet(rows), name="a.parquet") == prepare(jsonl(*rows))
    rows[0]["messages"][1]["tool_calls"] = [call("f", port=None)]
    assert '{"port": null}' in prepare.text(prepare(jsonl(rows[0])))


def test_parquet_map_is_an_object(prepare):
    prepare.use_template(TOOLS)
    tools = pyarrow.array([[[("name", "f")]]], pyarrow.list_(pyarrow.map_(pyarrow.string(), pyarrow.string())))
    table = pyarrow.Table.from_pylist([chat("a", "b")]).append_column("tools", tools)
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    assert prepare(file.getvalue(), name="a.parquet") == prepare(jsonl({**chat("a", "b"), "tools": [{"name": "f"}]}))


def pairs_of(prepare, *rows):
    return prepare(jsonl(*({"prompt": prompt, "completion": completion} for prompt, completion in rows)))


@pytest.mark.parametrize(
    ("rows", "cells"),
    [
        ('a\t"Go"\nb\tc\n', ['"Go"', "c"]),
        ('a\t"Go," he said\nb\t"Yes, sir"\n', ['"Go," he said', '"Yes, sir"']),
        ('a\t"Go\nb\tc\n', ['"Go', "c"]),
        ('a\t"Say ""go"""\nb\t"Yes, sir"\n', ['Say "go"', "Yes, sir"]),
        ('a\t"first\nsecond"\nb\tc\n', ["first\nsecond", "c"]),
    ],
)
def test_tsv_cell_keeps_its_quotes_unless_a_spreadsheet_needed_them(prepare, rows, cells):
    expected = pairs_of(prepare, *zip("ab", cells, strict=True))
    assert prepare("prompt\tcompletion\n" + rows, name="a.tsv") == expected
    assert "warning" not in prepare.stderr


def test_tsv_whose_quotes_could_be_either_is_refused(prepare):
    table = 'prompt\tcompletion\na\t"Go\nb\tc\nd\t12"\n'
    cause = "these quotes could be part of the text, or could enclose cells"
    assert f"a.tsv, line 2: {cause}" in prepare.error(table, name="a.tsv")
    assert prepare(table, "--quotes", "none", name="a.tsv") == pairs_of(prepare, ("a", '"Go'), ("b", "c"), ("d", '12"'))
    assert prepare(table, "--quotes", "csv", name="a.tsv") == pairs_of(prepare, ("a", "Go\nb\tc\nd\t12"))
    assert cause in prepare.error('prompt\tcompletion\na\t"Yes, sir"\n', name="a.tsv")
    assert cause in prepare.error('prompt\tcompletion\na\t"Say ""go"""\nb\t"Go"\n', name="a.tsv")
