"""Small random models of every family, against transformers. MEGATRAIN_BACKEND=cuda runs them on the GPU."""

import numpy as np
import pytest
import torch

import command_line
import pytorch_training
from random_models import Case, Experiment, gpt2, llama, stream_rows, write_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 7, "num_hidden_layers": 3}
ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]
STREAMED = {"pure_streaming": True, "micro_batch": 2}

FP32_CASES = {
    "gpt2": Case(gpt2()),
    "adamw-bf16": Case(llama(), optimizer="adamw-bf16", options=STREAMED),
    "adafactor": Case(llama(), optimizer="adafactor", options={"resident_tiles": 2}),
    "adafactor-tied-unclipped": Case(
        llama(tie_word_embeddings=True), clip=0, optimizer="adafactor", options={"resident_tiles": 1}
    ),
    "gpt2-untied-packed": Case(gpt2(tie_word_embeddings=False, n_inner=53), packed=True, options=STREAMED),
    "llama2-f16-sharded": Case(llama(num_key_value_heads=6), stored=torch.float16, shard_size="30KB"),
    "llama3-bf16-packed": Case(
        llama(rope_theta=500.0, rope_scaling={"rope_type": "llama3"} | LLAMA3), packed=True, stored=torch.bfloat16
    ),
    "llama-biases-linear": Case(
        llama(
            attention_bias=True,
            mlp_bias=True,
            head_dim=14,
            pad_token_id=1,
            rope_scaling={"type": "linear", "factor": 3.0},
        ),
        options=STREAMED,
    ),
    "smollm2-tied": Case(
        llama(tie_word_embeddings=True, rope_theta=100000, pad_token_id=0), options=STREAMED | {"waves": 2}
    ),
    "smollm2-unclipped": Case(llama(tie_word_embeddings=True), clip=0, options=STREAMED),
    "mistral-window-packed": Case(llama("mistral", sliding_window=5, num_key_value_heads=1), packed=True),
    "qwen2-window-yarn": Case(
        llama("qwen2", **SLIDING, max_window_layers=1, rope_parameters={"rope_type": "yarn", "rope_theta": 90.0} | YARN)
    ),
    "qwen2.5-tied-packed": Case(
        llama("qwen2", tie_word_embeddings=True, sliding_window=4, max_window_layers=0), packed=True, options=STREAMED
    ),
    "qwen3-layer-types": Case(llama("qwen3", **SLIDING, layer_types=ALTERNATING, head_dim=18)),
    "qwen3-tied-packed": Case(llama("qwen3", head_dim=6, tie_word_embeddings=True, attention_bias=True), packed=True),
}


@pytest.mark.parametrize("name", FP32_CASES)
def test_fp32_training(name, tmp_path, report):
    case = FP32_CASES[name]
    experiment = Experiment(tmp_path, case, steps=5, batch_size=3, seq_len=37, lr=3e-3)
    theirs = experiment.theirs()
    ours, exported, _ = experiment.ours("fp32")
    assert min(theirs.grad_norms) > 1, "a clip of 0.5, or the default one, must bite at every step"

    loss_error = np.abs(np.subtract(ours.losses, theirs.losses)).max()
    norm_error = np.abs(np.divide(ours.grad_norms, theirs.grad_norms) - 1).max()
    changes = experiment.change_errors(ours, theirs)
    report(f"loss {loss_error:.1e}, gradient norm {norm_error:.1e}, worst tensor's change {max(changes.values()):.1e}")
    assert loss_error <= 1e-4
    assert norm_error <= 1e-3
    assert {name: error for name, error in changes.items() if not error <= 0.01} == {}

    # The exported config.json describes the same function as the original one.
    exported.load_state_dict(experiment.model.state_dict())
    assert pytorch_training.mean_loss(exported, experiment.batches[0]).item() == pytest.approx(
        theirs.losses[0], abs=1e-6
    )


def wide(model_type, head_dim, **keys):
    sizes = {"hidden_size": 136, "num_attention_heads": 4, "intermediate_size": 200, "head_dim": head_dim}
    return llama(model_type, **sizes, **keys)


# Heads of 64 and 128, as real models have and as cuDNN fuses.
BF16_CASES = {
    "gpt2": Case(gpt2(n_embd=128, n_head=2, n_inner=200)),
    "llama3-packed": Case(wide("llama", 64, rope_scaling={"rope_type": "llama3"} | LLAMA3), packed=True),
    "mistral-window": Case(wide("mistral", 64, sliding_window=9), options=STREAMED),
    "qwen2-tied-window-packed": Case(
        wide("qwen2", 64, tie_word_embeddings=True, use_sliding_window=True, sliding_window=9, max_window_layers=1),
        packed=True,
        options=STREAMED,
    ),
    "qwen3": Case(wide("qwen3", 128)),
}


def rms(values):
    return float(np.sqrt(np.mean(np.square(list(values)))))


@pytest.mark.parametrize("name", BF16_CASES)
def test_bf16_training(name, tmp_path, report):
    # One step's rounding error may be near zero by luck, so errors are root mean squares over many steps.
    experiment = Experiment(tmp_path, BF16_CASES[name], steps=32, batch_size=3, seq_len=48, lr=2e-4)
    exact = experiment.theirs()
    ours, _, output = experiment.ours("bf16")
    if command_line.BACKEND == "cuda":
        assert "fused, by cuDNN" in output
        assert "tiled" not in output

    def errors(trajectory):
        changes = experiment.change_errors(trajectory, exact)
        return {
            "loss": rms(np.subtract(trajectory.losses, exact.losses)),
            "gradient norm": rms(np.divide(trajectory.grad_norms, exact.grad_norms) - 1),
            "mean tensor's change": np.mean(list(changes.values())),
            "worst matrix's change": max(changes[name] for name in changes if exact.weights[name].ndim == 2),
        }

    our_errors, their_errors = errors(ours), errors(experiment.theirs("bf16"))
    report(", ".join(f"{key} {our_errors[key]:.1e} (transformers {their_errors[key]:.1e})" for key in our_errors))
    assert [key for key in our_errors if not our_errors[key] <= 2 * their_errors[key]] == []


ROPES = {
    "default": ("default", {}),
    "linear": ("linear", {"factor": 2.5}),
    "llama3": ("llama3", LLAMA3),
    "yarn": ("yarn", YARN),
    "yarn-tuned": ("yarn", YARN | {"beta_fast": 3, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3}),
    "yarn-mscale": ("yarn", {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5}),
}


def check_evaluation(folder, config, near_miss):
    """`near_miss` is what a reader would make of the config if it got it slightly wrong."""
    batch = [window for (window,) in stream_rows(folder / "data.tokens", 5, 61)]
    right, wrong = write_model(folder / "right", config), write_model(folder / "wrong", near_miss)
    expected, missed = (pytorch_training.mean_loss(pytorch_training.load(m), batch).item() for m in (right, wrong))
    assert abs(missed - expected) > 2e-4, "the comparison must be able to tell the two apart"
    result = command_line.evaluate(model=right, data=folder / "data.tokens", seq_len=61, batch_size=2, dtype="fp32")
    assert result["tokens"] == 5 * 61
    assert result["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("name", ROPES)
def test_rope_in_both_spellings(name, spelling, tmp_path):
    kind, keys = ROPES[name]
    if spelling == "rope_parameters":
        config = llama(rope_parameters={"rope_type": kind, "rope_theta": 300.0} | keys)
    else:
        config = llama(rope_theta=300.0, rope_scaling={"rope_type" if kind == "llama3" else "type": kind} | keys)
    check_evaluation(tmp_path, config, near_miss=llama() if kind == "default" else llama(rope_theta=300.0))


@pytest.mark.parametrize(
    ("config", "mistake"),
    [
        (llama("mistral", sliding_window=6), {"sliding_window": 7}),
        (llama("mistral", sliding_window=None), {"sliding_window": 16}),
        (
            llama("mistral", sliding_window=6, num_hidden_layers=3, head_dim=10, layer_types=ALTERNATING),
            {"layer_types": ["sliding_attention"] * 3},
        ),
        (llama("qwen2", **SLIDING, max_window_layers=2), {"max_window_layers": 1}),
    ],
    ids=["includes-the-token", "null", "mistral-layer-types", "max-window-layers"],
)
def test_sliding_window(config, mistake, tmp_path):
    check_evaluation(tmp_path, config, near_miss=config | mistake)
