"""How closely the command must agree with PyTorch. Every family and every way to train meets the same tolerances."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import command_line
import pytorch_training
from experiment import Experiment
from random_models import stream_rows, write_model


def check_same_trajectory(experiment, ours, theirs, report):
    """Compares the losses, the gradients' norms and each tensor's change of two runs in fp32."""
    loss_error = np.abs(np.subtract(ours.losses, theirs.losses)).max()
    norm_error = np.abs(np.divide(ours.grad_norms, theirs.grad_norms) - 1).max()
    changes = experiment.change_errors(ours, theirs)
    report(f"loss {loss_error:.1e}, gradient norm {norm_error:.1e}, worst tensor's change {max(changes.values()):.1e}")
    assert loss_error <= 1e-4
    assert norm_error <= 1e-3
    assert {name: error for name, error in changes.items() if not error <= 0.01} == {}


def check_same_steps(experiment, report):
    """Trains on both sides in fp32, and compares the runs."""
    case = experiment.case
    if case.generates:
        experiment.check_generation(report)
    theirs = experiment.theirs()
    ours, run = experiment.ours("fp32")
    assert min(theirs.grad_norms) > (2 * case.clip or 1), "the clip, or the default one, must bite at every step"
    check_same_trajectory(experiment, ours, theirs, report)
    return run


def check_fp32_training(folder, case, report):
    experiment = Experiment(folder, case, steps=5, batch_size=3, seq_len=37, lr=3e-3)
    run = check_same_steps(experiment, report)

    exported = experiment.merged_result_of(run)
    check_frozen(experiment, exported)
    if case.has_adapter:
        check_same_logits(exported, experiment.result_of(run), experiment.batches[0])

    # The exported config.json describes the same function as the original one.
    source = pytorch_training.load(experiment.source) if case.has_adapter else experiment.model
    exported.load_state_dict(source.state_dict())
    before, after = (pytorch_training.mean_loss(model, experiment.batches[0]).item() for model in (source, exported))
    assert after == pytest.approx(before, abs=1e-6)
    return experiment, run


def check_frozen(experiment, exported):
    """A tensor that is not trained, and has no adapter, keeps its bits."""
    start, weights = pytorch_training.parameters_of(experiment.model), pytorch_training.weights_of(exported)
    adapted = {name.replace(".lora_A.", ".") for name in start if ".lora_A." in name}
    adapted |= {name for name in weights if name.endswith("_proj") and f"{name.rpartition('.')[0]}.weight" in adapted}
    adapted |= {name.replace("trainable_tokens_delta", "weight") for name in start if "trainable_tokens" in name}
    frozen = [name for name in weights if not start[name].requires_grad and name not in adapted]
    assert [name for name in frozen if not torch.equal(weights[name], start[name])] == []


@torch.no_grad()
def check_same_logits(model, other, batch):
    tokens = torch.tensor([max((sample.tokens for sample in batch), key=len)])
    torch.testing.assert_close(model(tokens).logits, other(tokens).logits, rtol=0, atol=1e-4)


def rms(values):
    return float(np.sqrt(np.mean(np.square(list(values)))))


def gpu_paths(model):
    """The options that make any GPU take the kernels of other cards, and of a build without CUTLASS."""
    paths = [{}, {"padded_attention": True}]
    if any(".experts." in name for name, _ in model.named_parameters()):
        paths += [{"grouped_gemm": "ampere"}, {"grouped_gemm": "loop"}]
    return paths


def check_bf16_training(folder, case, report, kind=Experiment):
    # One step's rounding error may be near zero by luck, so errors are root mean squares over many steps.
    experiment = kind(folder, case, steps=32, batch_size=3, seq_len=48, lr=2e-4)
    exact = experiment.theirs()
    on_gpu = command_line.BACKEND == "cuda"

    def errors(trajectory):
        changes = experiment.change_errors(trajectory, exact)
        return {
            "loss": rms(np.subtract(trajectory.losses, exact.losses)),
            "gradient norm": rms(np.divide(trajectory.grad_norms, exact.grad_norms) - 1),
            "mean tensor's change": np.mean(list(changes.values())),
            "worst matrix's change": max(changes[name] for name in changes if exact.weights[name].ndim == 2),
        }

    their_errors = errors(experiment.theirs("bf16"))
    assert their_errors["worst matrix's change"] < 0.2, "in a chaotic model, any result would pass"
    for path in gpu_paths(experiment.model) if on_gpu else [{}]:
        ours, run = experiment.ours("bf16", **path)
        if on_gpu:
            assert "fused, by cuDNN" in run.output
            assert "tiled" not in run.output
            assert ("one by one" in run.output) == (path.get("grouped_gemm") == "loop")
        our_errors = errors(ours)
        figures = (f"{key} {our_errors[key]:.1e} (transformers {their_errors[key]:.1e})" for key in our_errors)
        report(", ".join([*(f"{option} {value}" for option, value in path.items()), *figures]))
        assert [key for key in our_errors if not our_errors[key] <= 2 * their_errors[key]] == []
        check_frozen(experiment, experiment.merged_result_of(run))


def check_evaluation(folder, config, near_miss):
    """`near_miss` is what a reader would make of the config if it got it slightly wrong."""
    batch = [window for (window,) in stream_rows(folder / "data.tokens", 5, 61)]
    right, wrong = write_model(folder / "right", config), write_model(folder / "wrong", near_miss)
    expected, missed = (pytorch_training.mean_loss(pytorch_training.load(m), batch).item() for m in (right, wrong))
    assert abs(missed - expected) > 2e-4, "the comparison must be able to tell the two apart"
    result = command_line.evaluate(model=right, data=folder / "data.tokens", seq_len=61, batch_size=2, dtype="fp32")
    assert result["tokens"] == 5 * 61
    assert result["loss"] == pytest.approx(expected, abs=1e-4)


def check_parameter_count(preset, model_type, keys):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **keys))
    roomy = {"gpu_memory": "4000GB", "host_memory": "4000GB", "batch_size": 1}  # To say what would fit takes seconds.
    plan = json.loads(command_line.megatrain("plan", preset=preset, backend="cuda", json=True, **roomy).stdout)
    assert plan["params"] == model.num_parameters()
