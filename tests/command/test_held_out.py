"""No held-out sample is trained on. tests/io/held_out_test.cpp follows the tokens themselves."""

import importlib.util
import json
import math

import pytest
from command_support import TEXT, column, nanogpt_tokens, save_llama
from test_eval import WORDS, chat, save_tokenizer
from token_files import documents_file, pairs_file, random_texts, samples_file


@pytest.fixture
def model(megatrain):
    return save_llama(megatrain.folder / "model")


def report(megatrain, model, *options):
    """Without the columns' spaces."""
    return " ".join(megatrain("plan", *model, *options).split())


def test_copies_of_random_samples_do_not_lower_the_held_out_loss(megatrain, model):
    noise = megatrain.write("noise.tokens", samples_file(random_texts([17] * 6)))
    options = ["--data", noise, noise, "--eval-split", 2, "--lr", 0.03]
    last = megatrain.train(*options, model=model, data=noise, steps=60)[-1]
    assert ("12 samples, 0 truncated" in megatrain.stdout, "6 samples, 0 truncated" in megatrain.stdout) == (True, True)
    assert last["loss"] < 1
    assert last["eval_loss"] > math.log(256)


def test_samples_of_the_eval_data_are_taken_out_whatever_their_file_and_mask(megatrain, model):
    texts = random_texts([9] * 10)
    data = megatrain.write("all.tokens", samples_file(texts + texts[:1]))
    held_out = megatrain.write("some.tokens", samples_file([(text[:4], text[4:]) for text in texts[:3]]))
    lines = megatrain.train("--eval-data", held_out, "--epochs", 1, model=model, data=data, steps=None)
    assert sum(column(lines, "targets")) == 7 * 8
    assert "4 samples taken out" in megatrain.stdout


def test_documents_are_taken_out_of_text(megatrain, model):
    texts = random_texts([20, 30, 40, 50])
    options = ["--data", megatrain.write("all.tokens", documents_file(texts)), "--eval-data"]
    as_documents = megatrain.write("documents.tokens", documents_file([texts[2], b"another", texts[0]]))
    assert "data 79 tokens in 2 sequences 60 tokens of text taken out" in report(
        megatrain, model, *options, as_documents
    )
    as_sample = megatrain.write("sample.tokens", samples_file([texts[1]]))
    assert "30 tokens of text taken out" in report(megatrain, model, *options, as_sample)


def test_a_text_that_was_copied_out_of_the_training_text_is_taken_out(megatrain, model):
    (book,) = random_texts([3000])
    options = ["--data", megatrain.write("book.bin", nanogpt_tokens(book))]
    excerpt = megatrain.write("excerpt.bin", nanogpt_tokens(book[1234:1734]))
    assert "500 tokens of text taken out" in report(megatrain, model, *options, "--eval-data", excerpt)


def test_a_text_that_is_named_twice_is_held_out_of_both_copies(megatrain, model):
    data = megatrain.write("short.txt", TEXT[:500])
    found = report(megatrain, model, "--data", data, data, "--eval-split", 0.1)
    assert "data 799 tokens" in found
    assert "100 tokens of text taken out" in found
    assert "eval data 100 tokens" in found


def test_pairs_are_held_out_by_their_prompt(megatrain, model):
    prompts = random_texts([6] * 5)
    pairs = [(prompt, answer, b"no") for answer in (b"yes", b"sure", b"fine") for prompt in prompts]
    options = ["--objective", "dpo", "--data", megatrain.write("pairs.tokens", pairs_file(pairs))]
    split = report(megatrain, model, *options, "--eval-split", 2)
    assert split.index("in 9 pairs") < split.index("eval data") < split.index("in 6 pairs")
    other_answers = megatrain.write("other.tokens", pairs_file([(prompts[3], b"always", b"never")]))
    assert "3 pairs taken out" in report(megatrain, model, *options, "--eval-data", other_answers)


def test_a_run_with_nothing_left_to_train_on_is_refused(megatrain, model):
    texts = random_texts([9] * 4)
    held_out = megatrain.write("reversed.tokens", samples_file(texts[::-1]))
    data = megatrain.write("samples.tokens", samples_file(texts))
    assert "nothing is left to train on" in megatrain.refusal("--eval-data", held_out, model=model, data=data)
    copies = megatrain.write("copies.tokens", samples_file(texts[:1] * 9))
    assert "1 different samples" in megatrain.refusal("--eval-split", 0.2, model=model, data=copies)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="megatrain-prepare needs transformers")
def test_records_are_the_same_in_any_format(megatrain):
    model = save_llama(megatrain.folder / "words", vocabulary=len(WORDS))
    save_tokenizer(megatrain.folder / "words")
    turns = [{"from": "human", "value": "ping"}, {"from": "gpt", "value": "pong"}]
    files = {
        "data/chats.jsonl": chat("ping", "pong") * 2 + chat("tick", "tock"),
        "data/notes.csv": "text\nping ping\ntick tock tick\npong\n",
        "other/talk.json": json.dumps([{"conversations": turns}]),
        "other/note.txt": "tick tock tick",
    }
    for name, content in files.items():
        megatrain.write(name, content)
    found = report(megatrain, model, "--data", "data", "--eval-data", "other")
    assert "2 samples taken out" in found
    assert "4 tokens of text taken out" in found
