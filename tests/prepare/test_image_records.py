"""The layouts of records with images, and the faults for which they are refused."""

import io
import json
import os
import struct
import zlib

import pytest

import styles
from helpers import CHATML, chat, jsonl, said, with_tokens
from image_support import IMAGE, requests_of, runs_of, text, use_family
from megatrain.prepare.cli import parse_options
from megatrain.prepare.images.worker import answer_with_pixels
from megatrain.prepare.prompt_server import PromptServer
from megatrain.prepare.report import PrepareError
from megatrain.rewards.judge import Judge
from processor_files import picture, token_keys

TOKEN = token_keys("qwen3_5")["image_token_id"]
MARK = "<|vision_start|><|image_pad|><|vision_end|>"
BOTH = {"images": ["a.png", "b.png"]}
QUESTION = [IMAGE, IMAGE, text("Which?")]
ONE = chat([IMAGE, text("What?")], "Noise.")


@pytest.fixture(autouse=True)
def _qwen(prepare):
    use_family(prepare)


def spelled(prepare, ids):
    """Returns the text of some tokens, with one image token for each run of them."""
    return prepare.tokenizer.decode([id_ for at, id_ in enumerate(ids) if id_ != TOKEN or ids[at - 1] != TOKEN])


def files_of(result):
    return [os.path.basename(reference[0]).decode() for reference in result.references if reference]


def test_all_layouts_give_the_same_sample(prepare, monkeypatch):
    expected = prepare(jsonl(chat(QUESTION, "This.") | BOTH))
    assert spelled(prepare, expected.ids).startswith(f"<|im_start|>user\n{MARK}{MARK}Which?<|im_end|>")
    named = [IMAGE | {"image": "a.png"}, IMAGE | {"path": str(prepare.folder / "b.png")}, text("Which?")]
    uri = {"type": "image_url", "image_url": {"url": (prepare.folder / "b.png").as_uri()}}
    records = [
        chat("<image><image>Which?", "This.") | BOTH,
        chat(f"{MARK}{MARK}Which?", "This.") | BOTH,
        chat("Which?", "This.") | {"Image": [{"bytes": None, "path": "a.png"}, "b.png"]},
        chat(named, "This."),
        chat([{"image": "a.png"}, uri, {"text": "Which?"}], "This."),
        chat([IMAGE | {"text": None}, *named[1:]], "This.") | {"image": "a.png"},
        chat([named[0], IMAGE | {"image": "b.png"}, named[2]], "This.") | BOTH,
        {"conversations": [{"from": "human", "value": "<image><image>Which?"}, {"from": "gpt", "value": "This."}]}
        | BOTH,
        {"prompt": [said("user", QUESTION)], "completion": [said("assistant", [text("This.")])]} | BOTH,
        {"instruction": "<image><image>Which?", "output": "This."} | BOTH,
    ]
    monkeypatch.chdir("/")
    for record in records:
        assert prepare(jsonl(record)) == expected, record
    table = "question,answer,photos\nWhich?,This.,\"['a.png', 'b.png']\"\n"
    assert prepare(table, "--field", "images=photos", name="data.csv") == expected


def test_a_plain_prompt_and_a_template_without_parts_get_the_familys_mark(prepare):
    result = prepare(jsonl({"prompt": "See <image>:", "completion": " <image>", "image": "a.png"}))
    assert spelled(prepare, result.ids) == f"See {MARK}: <image><|im_end|>"
    assert result.trained(prepare.tokenizer) == [" <image><|im_end|>"]
    result = prepare(jsonl(ONE | {"image": "a.png"}), "--chat-template", prepare.write("text.jinja", CHATML))
    assert f"user\n{MARK}What?<|im_end|>" in spelled(prepare, result.ids)
    assert "has no place for images" in prepare.stderr


def test_pairs_and_labels_refer_to_their_images_in_each_sample(prepare):
    sides = {"chosen": [said("assistant", "This.")], "rejected": [said("assistant", "That one.")]}
    explicit = prepare(jsonl({"prompt": [said("user", QUESTION)], **sides, **BOTH}))
    assert files_of(explicit) == ["a.png", "b.png"] * 2
    assert [view[:2] for view in explicit.views] == runs_of(explicit.ids, TOKEN)
    assert explicit.trained(prepare.tokenizer) == ["This.<|im_end|>", "That one.<|im_end|>"]
    assert prepare(jsonl({name: [said("user", QUESTION), *side] for name, side in sides.items()} | BOTH)) == explicit
    assert (
        prepare(jsonl({"conversations": [{"from": "human", "value": "<image><image>Which?"}], **sides, **BOTH}))
        == explicit
    )

    labelled = prepare(
        jsonl(*(chat(QUESTION, side[0]["content"]) | BOTH | {"label": True} for side in sides.values())), "--labels"
    )
    assert [view[2:] for view in labelled.views] == [view[2:] for view in explicit.views]
    assert [view[:2] for view in labelled.views] == runs_of(labelled.ids, TOKEN)


def test_a_chat_in_several_samples_has_in_each_the_images_so_far(prepare):
    template = prepare.model / "chat_template.jinja"
    forgetful = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    template.write_text(template.read_text().replace("{{ m.content }}", forgetful))
    result = prepare(jsonl(chat("<image>", "<think>Hm.</think>One.", "<image>", "<think>So.</think>Two.") | BOTH))
    assert (len(result.samples()), files_of(result)) == (2, ["a.png", "a.png", "b.png"])
    assert [view[:2] for view in result.views] == runs_of(result.ids, TOKEN)


@pytest.mark.parametrize("style", [styles.QWEN3, styles.QWEN3_8, styles.GEMMA4, styles.MISTRAL])
def test_questions_that_are_only_images_leave_the_answers_as_they_are(prepare, style):
    folder = prepare.model
    special = [*style.special.split(), "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    prepare.use(with_tokens(special, style.tags.split()), style.template, eos_token=style.eos)
    for name in ("config.json", "preprocessor_config.json"):
        (folder / name).rename(prepare.model / name)
    for answers in (["One.", "Two."], ["<think>Hm.</think>One.", "<think>So.</think>Two."]):
        expected = prepare(jsonl(chat("A", answers[0], "B", answers[1])))
        result = prepare(jsonl(chat("<image>", answers[0], "<image>", answers[1]) | BOTH))
        assert result.trained(prepare.tokenizer) == expected.trained(prepare.tokenizer)
        assert (len(result.samples()), files_of(result)[-2:]) == (len(expected.samples()), BOTH["images"])


@pytest.mark.parametrize("options", [[], ["--real-markers"]])
def test_a_users_text_is_never_taken_for_an_image(prepare, options):
    plain = chat("What are <image> and <|image_pad|>?", "Marks.")
    alone = prepare(jsonl(plain), *options)
    assert (alone.views, "image_processor" in alone.notes) == ([], False)
    assert "What are <image> and <|image_pad|>?" in prepare.text(alone)

    quoting = chat([text("Is <image> or <|image_pad|> this?"), IMAGE], "No <|image_pad|>.") | {"image": "a.png"}
    mixed = prepare(jsonl(plain, quoting, plain), *options)
    first, second, third = mixed.samples()
    assert first == third == alone.ids
    assert [(first + len(alone.ids), count) for first, count in runs_of(second, TOKEN)] == [mixed.views[0][:2]]
    assert f"Is <image> or <|image_pad|> this?{MARK}" in spelled(prepare, second)
    assert mixed.trained(prepare.tokenizer)[1] == "No <|image_pad|>.<|im_end|>"


def encoded(file_format):
    content = io.BytesIO()
    picture(64, 64).save(content, file_format)
    return content.getvalue()


def png_of_size(width, height):
    """Returns a file that claims this size, and has no such pixels to decode."""
    header = b"IHDR" + struct.pack(">II", width, height) + encoded("PNG")[24:29]
    return encoded("PNG")[:12] + header + struct.pack(">I", zlib.crc32(header)) + encoded("PNG")[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_file_is_refused_by_line_or_skipped_on_request(prepare):
    picture(1, 300).save(prepare.folder / "thin.png")
    os.mkfifo(prepare.folder / "pipe.png")
    contents = {
        "cut.jpg": (encoded("JPEG")[:-400], "is truncated or damaged"),
        "cut.png": (encoded("PNG")[:-400], "is truncated or damaged"),
        "cut.webp": (encoded("WEBP")[:-400], "damaged"),
        "empty.png": (b"", "is empty"),
        "page.jpg": (b"<html>Not found</html>", "is no image"),
        "pointer.png": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        "film.mp4": (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", "video is not supported"),
        "drawing.eps": (encoded("EPS"), "cannot be read; save it as JPEG or PNG"),
        "large.png": (png_of_size(12_000, 10_001), "more than 120,000,000 pixels"),
        "huge.png": (png_of_size(100_000, 100_000), "more than 120,000,000 pixels"),
    }
    causes = {prepare.write(name, content).name: cause for name, (content, cause) in contents.items()}
    causes |= {"gone.png": "is missing", "pipe.png": "a pipe", "thin.png": "aspect ratio"}
    good = jsonl(ONE | {"image": "a.png"})
    for name, cause in causes.items():
        message = prepare.error(good + jsonl(ONE | {"image": name}) + good)
        assert all(part in message for part in ("data.jsonl, line 2: ", str(prepare.folder / name), cause)), message
    assert "skipped_pictures" not in prepare(good).notes
    result = prepare(good + jsonl(*(ONE | {"image": name} for name in causes)) + good, "--skip-invalid")
    assert (files_of(result), result.notes["skipped_pictures"]) == (["a.png"] * 2, True)


def test_a_bad_record_is_refused_by_line(prepare):
    cases = [
        (ONE, "0 images, but 1 mark"),
        (ONE | BOTH, "2 images, but 1 mark"),
        (chat("<image><image>", "b") | {"image": "a.png"}, "1 image, but 2 marks"),
        (chat([text("a")], "b") | {"image": "a.png"}, "1 image, but 0 marks"),
        ({"prompt": "<image>", "completion": "b"} | BOTH, "2 images, but 1 mark"),
        (ONE | {"image": "https://example.invalid/a.png"}, "is a URL, and nothing is fetched"),
        (chat([{"type": "image_url", "image_url": {"url": "http://example.invalid/a"}}], "b"), "is a URL"),
        (ONE | {"images": [None]}, "an image must be a path"),
        (ONE | {"image": 7}, "an image must be a path"),
        (ONE | {"image": {"path": "a.png", "offset": -1, "length": 5}}, "do not lie within"),
        (chat("a", [IMAGE]) | {"image": "a.png"}, "message 2 (assistant) has an image"),
        (chat([{"type": "video", "video": "a.mp4"}], "b"), "has video, which is not supported"),
        (chat([{"type": "input_audio"}], "b"), "has audio, which is not supported"),
        (chat("<video>", "b") | {"videos": ["a.mp4"]}, "video is not supported"),
        (chat("<audio>", "b") | {"audios": ["a.wav"]}, "audio is not supported"),
        ({"input_ids": [1, 2], "image": "a.png"}, "has 'image'"),
    ]
    for record, cause in cases:
        message = prepare.error(jsonl(chat("a", "b"), record))
        assert "data.jsonl, line 2: " in message
        assert cause in message
    assert prepare(jsonl(ONE | {"images": ["a.png"]}), "--ignore-field", "images") == prepare(
        jsonl(chat("What?", "Noise."))
    )


def test_an_image_that_the_template_drops_is_refused(prepare):
    template = prepare.model / "chat_template.jinja"
    template.write_text(template.read_text().replace("part.type == 'image'", "part.type == 'image' and loop.first"))
    assert "leaves out an image" in prepare.error(jsonl(chat(QUESTION, "b") | BOTH))


def test_a_changed_image_is_noticed(prepare):
    data = jsonl(ONE | {"image": "a.png"})
    before = prepare(data)
    (request,) = requests_of(before)
    with pytest.raises(PrepareError, match="other sizes"):
        answer_with_pixels(request | {"views": [[8, 8]]})
    picture(37, 50, seed=1).save(prepare.folder / "a.png")
    after = prepare(data)
    assert (after.ids, after.views[0][:5]) == (before.ids, before.views[0][:5])
    assert after.views[0][5] != before.views[0][5]
    with pytest.raises(PrepareError, match=r"a\.png has changed since"):
        answer_with_pixels(request)
    (prepare.folder / "a.png").unlink()
    with pytest.raises(PrepareError, match=r"a\.png cannot be read"):
        answer_with_pixels(request)


def test_show_marks_the_images(prepare):
    assert prepare.run("--show", prepare.write("data.jsonl", jsonl(chat(QUESTION, "This.") | BOTH))) == 0
    _, masked, _, _, first, _ = prepare.stdout.splitlines()
    assert "<|vision_start|>[image 1: 20 tokens]<|vision_end|><|vision_start|>[image 2: 16 tokens]<" in masked
    assert first == f"  (image 1 is {prepare.folder / 'a.png'}, 50 x 37, seen as 40 x 32)"


def test_rewards_get_the_images_as_in_trl(prepare):
    def reward(prompts, images, image, **_):
        given.extend(zip(prompts, images, image, strict=True))
        return [0] * len(prompts)

    records = [
        {"prompt": [said("user", "Which?")]} | BOTH,
        {"prompt": "See <image>", "image": "b.png"},
        {"prompt": "No"},
    ]
    answer = PromptServer(str(prepare.model), parse_options([]), 1000).read(
        [list(bytes(prepare.write("p.jsonl", jsonl(*records))))], []
    )
    assert [json.loads(prompt["record"]) for prompt in answer["prompts"]] == records
    groups = [prompt | {"prompt": prompt["given"], "texts": ["a"], "ids": [[1]]} for prompt in answer["prompts"]]
    judge, given = Judge({0: reward}), []
    judge.answer({"do": "load", "rewards": [[]]})
    judge.answer({"do": "score", "groups": groups, "columns": ["images", "image"], "steps": 1, "steps_taken": 0})
    a, b = picture(37, 50), picture(61, 19)
    chat_prompt = [said("user", [IMAGE | {"image": a}, IMAGE | {"image": b}, text("Which?")])]
    assert given == [(chat_prompt, [a, b], None), ("See <image>", None, b), ("No", None, None)]
