"""Images that lie within a data file, or in a program's memory."""

import base64
import gzip
import io
import json

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from helpers import TokenFile, chat, jsonl
from image_support import IMAGE, pixels_of, requests_of, use_family
from megatrain._records import as_files, as_in_a_file
from megatrain.prepare.cli import parse_options
from megatrain.prepare.hub_datasets import import_datasets
from megatrain.prepare.images.worker import answer_with_pixels
from megatrain.prepare.prompt_server import PromptServer
from megatrain.prepare.report import PrepareError
from processor_files import picture

NAMES = [[0], [1, 2], [], [3], [0], [4, 5], [6], [7]]
"""The pictures of each record."""
FIELDS = {"images", "image"}


def record(images):
    return chat("<image>" * len(images) + "What?", "Noise.") | {"images": images}


@pytest.fixture
def contents(prepare):
    """Returns the bytes of the pictures. Their stripes make Snappy write copies, as well as literals."""
    use_family(prepare)
    for number in range(8):
        image = picture(100 + number, 150)
        image.paste((number, 0, 0), (0, 30, 150, 40))
        image.save(prepare.folder / f"{number}.bmp")
    return [(prepare.folder / f"{number}.bmp").read_bytes() for number in range(8)]


@pytest.fixture
def expected(prepare, contents):
    return prepare(jsonl(*(record([f"{number}.bmp" for number in names]) for names in NAMES)))


def embedded(contents):
    return [record([{"bytes": contents[number], "path": "unused.bmp"} for number in names]) for names in NAMES]


def parquet(records, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file, **options)
    return file.getvalue()


def references_of(result):
    return [json.loads(request["reference"]) for request in requests_of(result)]


def assert_same(result, expected):
    assert result.ids == expected.ids
    for got, wanted in zip(pixels_of(result), pixels_of(expected), strict=True):
        numpy.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("options", "reads"),
    [
        ({}, "blocks"),
        ({"use_dictionary": False, "row_group_size": 3}, "blocks"),
        ({"use_dictionary": False, "data_page_version": "2.0"}, "blocks"),
        ({"compression": "none", "dictionary_pagesize_limit": 1000, "write_batch_size": 2}, "itself"),
        ({"compression": "zstd", "row_group_size": 5}, "page"),
        ({"compression": "lz4", "use_dictionary": False, "data_page_version": "2.0"}, "page"),
        ({"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY", "row_group_size": 5}, "row group"),
    ],
)
def test_an_image_in_parquet_is_read_from_a_short_range(prepare, contents, expected, options, reads):
    result = prepare(parquet(embedded(contents), **options), name="data.parquet")
    assert result == expected
    assert_same(result, expected)
    assert prepare.out.stat().st_size < len(contents[0]) / 4
    most = {"itself": len(contents[-1]), "blocks": 2 << 16, "page": 10 * len(contents[-1])}
    for reference in references_of(result):
        assert "row_group" in reference if reads == "row group" else reference["length"] <= most[reads]

    prepare.write("data.parquet", parquet(embedded([content[::-1] for content in contents]), **options))
    with pytest.raises(PrepareError, match=r"data\.parquet, row 2 has changed since"):
        answer_with_pixels(requests_of(result)[1])
    assert "data.parquet, row 1: its image is no image" in prepare.error(
        (prepare.folder / "data.parquet").read_bytes(), name="data.parquet"
    )


def test_data_uris_are_read_where_they_stand(prepare, contents, expected):
    uris = [f"data:image/bmp;base64,{base64.b64encode(content).decode()}" for content in contents]
    records = [record([uris[number] for number in names]) for names in NAMES]
    assert_same(prepare(jsonl(*records)), expected)
    assert_same(prepare(parquet(records), name="data.parquet"), expected)
    assert "unpack the file" in prepare.error(gzip.compress(jsonl(records[0]).encode()), name="data.jsonl.gz")


def test_prompts_hold_no_pixels(prepare, contents):
    file = prepare.write("data.parquet", parquet(embedded(contents)))
    prompts = PromptServer(str(prepare.model), parse_options([]), 1000).read([list(bytes(file))], [])["prompts"]
    assert json.loads(prompts[0]["record"])["images"] == [{"bytes": None, "path": "unused.bmp"}]
    assert [len(prompt.get("pictures", [])) for prompt in prompts] == list(map(len, NAMES))


def stored(prepare, records):
    (file,) = as_files(records, "data", FIELDS)
    assert prepare.run("--out", prepare.out, file) == 0, prepare.stderr
    return TokenFile.read(prepare.out), sorted(path.suffix for path in file.parent.iterdir())


def test_a_data_set_is_never_copied(prepare, contents, expected, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(prepare.folder / "cache"))
    datasets = import_datasets()
    in_memory = datasets.Dataset.from_list(embedded(contents)).cast_column("images", datasets.List(datasets.Image()))
    in_memory.save_to_disk(prepare.folder / "saved")
    assert prepare.run("--out", prepare.out, prepare.folder / "saved") == 0
    assert_same(TokenFile.read(prepare.out), expected)

    backwards = datasets.load_from_disk(prepare.folder / "saved").select(range(7, -1, -1))
    result, files = stored(prepare, backwards.select(range(7, -1, -1)))
    assert (result, files) == (expected, [".jsonl"])
    assert_same(result, expected)
    assert stored(prepare, in_memory) == (expected, [""] * 8 + [".jsonl"])


def test_records_in_memory_may_have_paths_and_pil_images(prepare, contents, expected, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(prepare.folder / "cache"))
    monkeypatch.chdir(prepare.folder)
    with Image.open("2.bmp") as unread, Image.open("4.bmp") as edited, Image.open("3.bmp") as other:
        edited.paste(other.resize(edited.size))
        edited.save("4-edited.bmp")
        images = ["0.bmp", prepare.folder / "1.bmp", unread, contents[3], edited, other.copy()]
        records = [record(images[:3]), chat([IMAGE | {"image": image} for image in images[3:]], "Noise.")]
        result, files = stored(prepare, records)
    assert files == ["", ".jsonl", ".png", ".png"]
    names = ["0.bmp", "1.bmp", "2.bmp", "3.bmp", "4-edited.bmp", "3.bmp"]
    assert_same(result, prepare(jsonl(record(names[:3]), chat([IMAGE] * 3, "Noise.") | {"images": names[3:]})))

    first, second = as_in_a_file(records, "records", FIELDS)
    assert first["images"][:2] == ["0.bmp", str(prepare.folder / "1.bmp")]
    assert second["messages"][0]["content"][1]["image"] is edited
