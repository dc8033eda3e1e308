"""What --seq-len and --batch-size are when they are not typed, and what an epoch is."""

import re
import shutil
from pathlib import Path

import pytest
from command_support import TEXT, TINY, column, save_llama, strict_json
from token_files import documents_file, pairs_file, random_texts, samples_file

LARGE = ["--preset", "qwen2.5-7b", "--gpu", "h100"]


@pytest.fixture
def model(megatrain):
    """Its usual batch is 8 sequences of 1,024 tokens."""
    return save_llama(megatrain.folder / "model", max_position_embeddings=8192)


@pytest.fixture
def short_model(megatrain):
    """It has 64 positions."""
    return save_llama(megatrain.folder / "short")


def samples(megatrain, lengths, name="samples.tokens", seed=0):
    return megatrain.write(name, samples_file(random_texts(lengths, seed)))


def train(megatrain, *options, out="run"):
    megatrain("train", "--backend", "cpu", "--no-sample", "--out", out, *options)
    return megatrain.metrics(out)


def planned(megatrain, *options):
    plan = megatrain.plan(*options)
    assert "warning" not in megatrain.stderr
    return plan["seq_len"], plan["batch_size"], plan["steps"]


def test_long_samples_are_trained_on_and_evaluated_whole(megatrain, model):
    """Two lie beyond the usual length, and one of those has its whole answer there."""
    long, other, short = random_texts([1100, 1040, 30])
    data = megatrain.write("long.tokens", samples_file([(long[:900], long[900:]), (other, b"yes"), (b"?", short)]))
    assert "3 samples, 0 truncated, 0 dropped; 233 targets" in megatrain("plan", *model, "--data", data)
    result = strict_json(megatrain("eval", "--backend", "cpu", *model, "--data", data))
    assert [result[name] for name in ("tokens", "truncated", "dropped", "cut_tokens")] == [233, 0, 0, 0]
    assert "warning" not in megatrain.stderr


def test_the_batch_shrinks_as_the_length_grows(megatrain, model):
    plenty = samples(megatrain, [1000] * 500, "plenty.tokens")
    long = samples(megatrain, [4000], "long.tokens", seed=1)
    assert planned(megatrain, *model, "--data", plenty)[:2] == (1024, 8)
    assert planned(megatrain, *model, "--data", plenty, long)[:2] == (4032, 2)
    assert planned(megatrain, *model, "--data", plenty, "--eval-data", long)[:2] == (4032, 2)
    assert planned(megatrain, *model, "--data", plenty, "--seq-len", 2048)[:2] == (2048, 4)
    assert planned(megatrain, *model, "--data", plenty, long, "--batch-size", 5)[:2] == (4032, 5)
    assert planned(megatrain, *model, "--data", plenty, long, "--gpu", "h100", "--gpus", 4)[:2] == (4032, 4)


def test_samples_beyond_the_positions_are_refused_with_the_ways_out(megatrain, short_model):
    fitting, beyond = samples(megatrain, [65, 9]), samples(megatrain, [100, 9], "beyond.tokens", seed=1)
    assert planned(megatrain, *short_model, "--data", fitting)[0] == 64
    for line in (
        ["train", "--data", beyond],
        ["eval", "--data", beyond],
        ["train", "--data", fitting, "--eval-data", beyond],
    ):
        message = megatrain.error(*line, *short_model, "--backend", "cpu")
        assert re.search("has 100 tokens.* only 64 positions.*--seq-len 64 cuts.*--yarn 2 stretches", message)
    assert not (megatrain.folder / "runs").exists()
    assert planned(megatrain, *short_model, "--data", beyond, "--yarn", 2)[0] == 104


def test_a_typed_length_that_cuts_says_which_is_needed(megatrain, short_model):
    data = megatrain.write("cut.tokens", samples_file([(b"a" * 9, b"b" * 12), (b"c" * 30, b"d" * 5), (b"e", b"fg")]))
    result = megatrain.evaluate(*short_model, "--data", data)
    assert [result[name] for name in ("tokens", "truncated", "dropped", "cut_tokens")] == [10, 1, 1, 9]
    assert "truncates 1 sample of cut.tokens and drops 1, which loses 9 targets" in megatrain.stderr
    megatrain.train(model=short_model, data=data, steps=1)
    assert "needs --seq-len 34" in megatrain.stderr
    assert megatrain.evaluate(*short_model, "--data", data, "--seq-len", 34)["cut_tokens"] == 0


@pytest.mark.parametrize(
    ("size", "more"), [(60, []), (1000, []), (1000, ["--eval-split", 0.5]), (6000, ["--no-shuffle"])], ids=str
)
def test_a_small_data_set_has_about_fifty_steps_an_epoch(megatrain, size, more):
    data = samples(megatrain, [50 + 7 * i % 20 for i in range(size)])
    assert 42 <= planned(megatrain, *LARGE, "--data", data, *more)[2] <= 60


def test_each_rank_keeps_a_row_and_a_typed_size_stays(megatrain, model):
    data = samples(megatrain, [50 + 7 * i % 20 for i in range(1000)])
    for options in (["--gpu", "h100", "--gpus", 4], ["--batch-size", 4]):
        _, batch_size, steps = planned(megatrain, *model, "--data", data, *options)
        assert (batch_size, 45 <= steps <= 55) == (4, True)
    assert planned(megatrain, *model, "--data", data, "--seq-len", 256)[:2] == (256, 5)


def test_text_gives_up_rows_and_keeps_room_for_its_documents(megatrain, model):
    assert planned(megatrain, *model, "--data", megatrain.write("book.txt", "a" * 102_401)) == (1024, 2, 50)
    assert planned(megatrain, *model, "--data", megatrain.write("story.txt", "a" * 5000)) == (1024, 1, 5)
    notes = megatrain.write("notes.tokens", documents_file(random_texts([40] * 320)))
    assert planned(megatrain, *model, "--data", notes) == (256, 1, 50)
    assert planned(megatrain, *TINY, "--data", "text.txt") == (128, 8, 300)


def test_pairs_get_their_length_and_their_steps(megatrain, model):
    pairs = [(prompt, b"yes", b"no") for prompt in random_texts([20] * 149 + [1500])]
    options = [*model, "--objective", "dpo", "--data", megatrain.write("pairs.tokens", pairs_file(pairs))]
    assert planned(megatrain, *options) == (1536, 3, 50)
    report = megatrain("plan", *options, "--seq-len", 64)
    assert ("0 truncated, 1 dropped\n" in report, "equal" in report) == (True, False)
    assert "needs --seq-len 1502" in megatrain.stderr


@pytest.mark.parametrize("size", [2, 30, 150])
def test_no_token_of_a_text_is_left_over(megatrain, short_model, size):
    data = megatrain.write("short.txt", TEXT[:size])
    lines = train(megatrain, *short_model, "--data", data, "--lr", 0, "--dtype", "fp32")
    assert sum(column(lines, "targets")) == sum(column(lines, "tokens")) == size - 1
    result = strict_json(megatrain("eval", "--backend", "cpu", *short_model, "--data", data, "--dtype", "fp32"))
    assert result["tokens"] == size - 1
    assert sum(line["loss"] * line["targets"] for line in lines) / (size - 1) == pytest.approx(result["loss"])


def test_the_padding_of_a_tail_changes_no_loss(megatrain, short_model):
    options = [*short_model, "--data", megatrain.write("short.txt", TEXT[:12]), "--dtype", "fp32"]
    padded, exact = megatrain.evaluate(*options, "--keep-tail"), megatrain.evaluate(*options, "--seq-len", 11)
    assert padded == pytest.approx(exact)


def test_an_epoch_is_one_pass_also_after_a_resume_that_counts_in_steps(megatrain):
    data = megatrain.write("nine.txt", TEXT[: 9 * 16 + 1])
    whole = megatrain.train("--epochs", 2.5, "--out", "whole", data=data, steps=None)
    assert column(whole, "targets") == [64, 64, 16, 64, 64, 16, 64, 64]
    assert megatrain.stderr == ""
    megatrain.train("--epochs", 2.5, "--stop-after", 2, data=data, steps=None)
    megatrain(*megatrain.training("--resume", data=data, steps=8))
    assert column(megatrain.metrics(), "targets") == column(whole, "targets")


def test_steps_that_repeat_the_data_are_told_with_a_size_that_fits(megatrain):
    (line,) = megatrain.train(data=megatrain.write("two.txt", TEXT[: 2 * 16 + 1]), steps=1)
    assert line["targets"] == 64
    assert "each step makes 2.00 passes over it; --batch-size 2 fits" in megatrain.stderr


def test_the_recorded_options_and_a_resume_repeat_a_run_with_defaults(megatrain, short_model):
    data = [samples(megatrain, [9, 30, 14, 22, 11]), megatrain.write("short.txt", TEXT[:150])]
    options = [*short_model, "--data", *data, "--eval-split", 0.2]
    train(megatrain, *options, out="whole")
    train(megatrain, "--config", "whole/options.toml", out="again")
    train(megatrain, *options, "--stop-after", 1)
    train(megatrain, *options, "--resume")
    assert megatrain.outcome("whole") == megatrain.outcome("again") == megatrain.outcome()


def test_a_resume_keeps_the_stored_length_unless_it_would_cut_other_data(megatrain, short_model):
    first = [*short_model, "--steps", 4, "--data", samples(megatrain, [20, 9, 9])]
    train(megatrain, *first, "--seq-len", 12, "--batch-size", 2, "--stop-after", 1)
    train(megatrain, *first, "--resume", "--allow-changes", "--stop-after", 2)
    assert "2 sequences of 12 " in megatrain.stdout
    other = samples(megatrain, [25, 9, 9], "other.tokens", seed=1)
    train(megatrain, *short_model, "--steps", 4, "--data", other, "--resume", "--allow-changes")
    assert ("1 sequence of 24 " in megatrain.stdout, "0 truncated" in megatrain.stdout) == (True, True)


def test_longer_held_out_samples_are_not_cut_by_the_length_that_a_resumed_run_chose(megatrain, short_model):
    first = [*short_model, "--steps", 2, "--data", samples(megatrain, [9, 9, 9])]
    train(megatrain, *first, "--stop-after", 1)
    longer = [*first, "--eval-data", samples(megatrain, [25], "longer.tokens", seed=1), "--resume"]
    assert "has a sample of 25 tokens" in megatrain.error("train", "--backend", "cpu", "--out", "run", *longer)
    train(megatrain, *longer, "--allow-changes")
    assert "1 sample, 0 truncated, 0 dropped; 24 targets" in megatrain.stdout


def test_a_run_of_version_0_1_keeps_its_copies_on_both_sides_and_its_full_batches(megatrain, short_model):
    """The fixture never changes. The numbers are those of the same run, unbroken, in version 0.1.0."""
    shutil.copytree(Path(__file__).with_name("fixtures") / "run-copies-0.1", megatrain.folder / "run")
    data = [samples(megatrain, [9, 80, 40, 22, 50, 31]), megatrain.write("short.txt", TEXT[:300])]
    options = ["--data", *data, data[0], "--eval-split", 0.3, "--epochs", 3, "--dtype", "fp32", "--lr", 0.01]
    lines = train(megatrain, *short_model, *options, "--optimizer", "adafactor", "--resume")
    assert column(lines, "targets") == [446, 504]
    assert column(lines, "loss") == pytest.approx([5.574608, 5.564851], abs=1e-5)


def test_a_warm_up_below_one_is_a_share_of_the_run(megatrain):
    """As in transformers, the steps are rounded up."""
    options = ["--lr", 0.03, "--lr-schedule", "constant", "--stop-after", 4]
    assert column(megatrain.train(*options, "--warmup", 0.03, steps=100), "lr") == pytest.approx(
        [0.01, 0.02, 0.03, 0.03]
    )
    assert column(megatrain.train(*options, "--warmup", 0.03, steps=40), "lr")[:2] == pytest.approx([0.015, 0.03])
    assert column(megatrain.train(*options, "--warmup", 0.1, steps=30), "lr")[:3] == pytest.approx([0.01, 0.02, 0.03])
