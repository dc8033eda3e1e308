import os
import re

import pytest
from command_support import TEXT, TINY, column, save_llama

CONFIG = 'preset = "tiny"\nlayers = 1\nseq-len = 8\ndata = "text.txt"\nsteps = 2\nno-sample = true\nout = "run"\n'


def test_version_and_help(megatrain):
    assert re.fullmatch(r"megatrain \d+\.\d+\.\d+\nCUDA .+\n(.+\n)*MPI .+\nOpenBLAS .+\n", megatrain("--version"))
    assert all(verb in megatrain("--help") for verb in ("train", "eval", "plan"))
    assert "qwen2.5-7b" in megatrain("train", "--help")
    assert "name a verb" in megatrain.error()
    assert "see megatrain --help" in megatrain.error("trian")


def test_an_unknown_option_is_named_with_what_may_be_meant(megatrain):
    message = megatrain.refusal("--learning_rate", 0.1, "--num_train_epochs=2", "--bf16", "--epoch", 3, "--zzz")
    assert (megatrain.status, message.splitlines()) == (
        2,
        [
            "there is no option --learning-rate; its name here is --lr.",
            "there is no option --num-train-epochs; its name here is --epochs.",
            "there is no option --bf16; megatrain does that by itself, so leave it out.",
            "there is no option --epoch; perhaps you mean --epochs.",
            "there is no option --zzz; see megatrain train --help",
        ],
    )
    assert "belong to no option: one two" in megatrain.error("plan", "one", "two", *TINY)


def test_underscores_and_lists_with_commas_are_taken(megatrain):
    assert megatrain.plan(*TINY, "--batch_size", 3, "--seq_len=5")["tokens_per_step"] == 15
    spaced = megatrain.plan(*TINY, "--lora", 2, "--lora-targets", "q_proj", "v_proj")["trainable_params"]
    assert megatrain.plan(*TINY, "--lora", 2, "--lora_targets", "q_proj, v_proj")["trainable_params"] == spaced


def test_the_recorded_options_repeat_the_run_from_another_folder(megatrain):
    awkward = megatrain.write("a \"b\" 'c' #d, [e] \\f\té.txt", TEXT[3:])
    options = ["--data", awkward, "--beta2", 1 / 3, "--seed", 2**62, "--no-shuffle", "--gpu-memory", "1 GiB"]
    first = megatrain.train(*options, "--eval-data", awkward, "--epochs", 1, "--batch-size", 99, steps=None)
    elsewhere = megatrain.folder / "elsewhere"
    elsewhere.mkdir()
    megatrain("train", "--config", "../run/options.toml", "--out", "../again", cwd=elsewhere)

    def recorded(out):
        return re.sub("(?m)^out = .*", "", (megatrain.folder / out / "options.toml").read_text())

    assert megatrain.metrics("again")[-1]["eval_loss"] == first[-1]["eval_loss"]
    assert megatrain.weights("again") == megatrain.weights()
    assert recorded("again") == recorded("run")
    assert "\nlr = 0.0035\n" in recorded("run")
    assert "holds an earlier run" in megatrain.error("train", "--config", "run/options.toml")
    assert megatrain.plan("--config", "run/options.toml")["batch_size"] == 99


def test_the_command_line_wins_over_the_file(megatrain):
    config = megatrain.write("job.toml", CONFIG + "batch-size = 8")
    megatrain("train", "--config", config, "--epochs", 1, "--seq-len", 4, "--data", megatrain.write("b", TEXT[:97]))
    assert column(megatrain.metrics(), "tokens") == [32, 32, 32]


def test_a_file_as_people_write_it(megatrain):
    megatrain.write("é€😀.txt", TEXT)
    lines = [
        "\ufeff# A comment",
        "preset='tiny'  # another",
        "",
        "seq_len = 1_0",
        "data = [",
        '  "\\u00e9\\u20ac\\U0001F600.txt",  # escapes',
        "  'text.txt',",
        "]",
        "no_shuffle = false",
        "steps = 1",
    ]
    megatrain("train", "--config", megatrain.write("job.toml", "\r\n".join(lines)), "--out", "run", "--no-sample")
    recorded = (megatrain.folder / "run/options.toml").read_text()
    assert f'data = ["{megatrain.folder}/é€😀.txt", "{megatrain.folder}/text.txt"]\nseq-len = 10\n' in recorded
    assert "no-shuffle" not in recorded


def test_numbers_keep_their_spelling_and_paths_their_bytes(megatrain):
    latin = megatrain.write(os.fsdecode(b"caf\xe9.txt"), TEXT)
    lines = [b"# Caf\xe9", b"preset = 'tiny'", b"layers=1", b"gpu-memory = '1GiB' # half", b"lr = 0.5", b"clip = 2.0"]
    lines += [b"data = ['caf\xe9.txt', 'text.txt',", b"  './text.txt']", b"out = 1.10", b"no-shuffle = true"]
    lines += [b"steps = 0"]
    megatrain("train", "--config", megatrain.write("job.toml", b"\n".join(lines)))
    recorded = os.fsdecode((megatrain.folder / "1.10/options.toml").read_bytes())
    files = ", ".join(f'"{megatrain.folder}/{name}"' for name in (latin, "text.txt", "./text.txt"))
    expected = ['preset = "tiny"', "layers = 1", 'gpu-memory = "1GiB"', "lr = 0.5", "clip = 2", "no-shuffle = true"]
    assert {*expected, f"data = [{files}]"} <= set(recorded.splitlines())
    assert "nothing is left to do" in megatrain("train", "--config", "1.10/options.toml", "--resume")


def test_a_tilde_is_the_home_folder(megatrain):
    megatrain.environment["HOME"] = str(megatrain.folder / "home")
    save_llama(megatrain.folder / "home/source")
    megatrain.write("home/job.toml", 'model = "~/source"\ndata = ["~/../text.txt"]\nout = "~/run"\nsteps = 1')
    megatrain("train", "--config=~/job.toml", "--trace=~/trace.json", "--no-sample")
    assert sorted(os.listdir(megatrain.folder / "home")) == ["job.toml", "run", "source", "trace.json"]
    assert not (megatrain.folder / "~").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("learning-rate = 1", "has no option 'learning-rate'; its name here is --lr"),
        ("lr = -1", "--lr: '-1' is not a number of 0 or more"),
        ("lr = [1, 2]", "takes one value"),
        ("lr =\n", "expected value"),
        ("lr 1", "expected '=', saw '1'; write lines such as"),
        ("steps = 3", "cannot redefine existing integer 'steps'"),
        ("seq_len = 3", "set twice"),
        ("no-shuffle = 'perhaps'", "perhaps"),
        ("[train]", "no table"),
        ("train.lr = 1", "no table"),
        ('trace = "open', "end-of-file"),
        ("trace = word", "strings in quotes"),
        ('trace = "C:\\Data"', "unknown escape"),
        ('trace = "\\u12"', "expected hex digit"),
        ('eval-data = ["a" "b"]', "expected comma or closing ']'"),
        ("# Old line ends\rlr = 1\r", "LF or CRLF"),
    ],
)
def test_a_wrong_line_is_named(megatrain, line, cause):
    message = megatrain.error("train", "--config", megatrain.write("job.toml", CONFIG + line))
    assert message.startswith("job.toml, line 8: ")
    assert cause in message


def test_runs_without_a_folder_get_one_each(megatrain):
    for _ in range(2):
        megatrain("train", *TINY, "--steps", 0)
    assert megatrain.weights("runs/tiny") == megatrain.weights("runs/tiny-2")


def test_an_earlier_run_is_replaced_only_on_request(megatrain):
    metrics, weights = megatrain.train(), megatrain.weights()
    assert "--overwrite" in megatrain.error(*megatrain.training())
    assert "absent.txt" in megatrain.error(*megatrain.training("--overwrite", data="absent.txt"))
    assert "its own data" in megatrain.error(*megatrain.training("--overwrite", data="run/metrics.jsonl"))
    assert (megatrain.metrics(), megatrain.weights()) == (metrics, weights)

    (further,) = megatrain.train(model=["--model", "run/model"], steps=1)
    assert "the export will replace run/model, which this run starts from" in megatrain.stderr
    assert further["loss"] < metrics[0]["loss"]
    assert megatrain.weights() != weights


def test_files_that_are_not_a_run_are_never_replaced(megatrain):
    assert "is not a trace" in megatrain.refusal("--trace", "text.txt")
    assert "is not a folder" in megatrain.refusal("--out", "text.txt/run")
    assert (megatrain.folder / "text.txt").read_bytes() == TEXT

    (megatrain.folder / "run/model").mkdir(parents=True)
    megatrain.write("run/model/notes.txt", "mine")
    assert "--export none" in megatrain.error(*megatrain.training("--overwrite"))
    assert not (megatrain.folder / "run/metrics.jsonl").exists()


def test_a_full_disk_is_reported(megatrain):
    (megatrain.folder / "run").mkdir()
    (megatrain.folder / "run/options.toml").symlink_to("/dev/full")
    assert "cannot write run/options.toml: No space left" in megatrain.error(*megatrain.training())
