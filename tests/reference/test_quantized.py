"""Quantized folders: their values, and training on them. MEGATRAIN_BACKEND=cuda runs them on the GPU."""

import json

import pytest
import torch

import command_line
from comparisons import check_same_steps
from experiment import STREAMED, Case, Experiment
from quantized_models import (
    DENSE,
    GPT_OSS,
    MIXTURE,
    MXFP4,
    config_in,
    quantize_folder,
    tensors_in,
    write_folder,
    write_quantized,
)
from quantizers import FORMATS, Format, bitsandbytes_nf4
from random_models import gpt2, stream_rows, write_model

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EXACTLY = {"rtol": 0, "atol": 0}


def short_data(folder):
    stream_rows(folder / "data.tokens", 8, 12)
    return {"data": folder / "data.tokens", "seq_len": 12, "batch_size": 2}


def check_values(folders, folder):
    """The host must expand to the twin's very values, and the device too."""
    plain = command_line.export(model=folders.quantized, out=folder / "plain", frozen_format="bf16", export="fp32")
    twin = command_line.export(model=folders.expanded, out=folder / "twin", frozen_format="bf16", export="fp32")
    torch.testing.assert_close(tensors_in(plain), tensors_in(twin), **EXACTLY)
    assert "quantization_config" not in config_in(plain)

    options = short_data(folder) | {"dtype": "fp32", "batch_size": 8}
    ours, expected = (command_line.evaluate(model=each, **options) for each in (folders.quantized, folders.expanded))
    assert ours["loss"] == pytest.approx(expected["loss"], abs=1e-6)


@pytest.mark.parametrize("name", [*FORMATS, MXFP4])
def test_a_folder_expands_to_the_values_of_its_own_library(name, tmp_path):
    check_values(write_quantized(tmp_path, GPT_OSS if name == MXFP4 else DENSE, name), tmp_path)


def test_a_folder_may_mix_formats_and_leave_layers_plain(tmp_path):
    # The queries, keys and values of layer 0 are multiplied as one matrix, and have three different formats.
    formats = {
        r"0\.self_attn\.[qo]_proj": FORMATS["compressed-fp8-row"],
        r"0\.self_attn\.k_proj|1\.mlp\.[a-z]+_proj|lm_head": FORMATS["compressed-int4"],
        r"0\.mlp\.[a-z]+_proj": FORMATS["compressed-nvfp4"],
    }
    groups = {
        f"group_{number}": each.config["config_groups"]["group_0"] | {"targets": [f"re:.*({pattern})"]}
        for number, (pattern, each) in enumerate(formats.items())
    }
    config = FORMATS["compressed-int4"].config | {"format": "mixed-precision", "config_groups": groups, "ignore": []}
    plain = write_model(tmp_path / "expanded", DENSE, torch.bfloat16)
    check_values(quantize_folder(plain, tmp_path / "quantized", formats, config), tmp_path)


def test_fused_experts_in_fp8_are_read_as_single_ones_are(tmp_path):
    folders = write_quantized(tmp_path, MIXTURE, "fp8-whole-blocks")
    tensors = tensors_in(folders.quantized)
    for layer in range(2):
        prefix = f"model.layers.{layer}.mlp.experts."
        for fused, matrices in (("gate_up_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])):
            for suffix in ("", "_scale_inv"):
                experts = [[tensors.pop(f"{prefix}{i}.{each}.weight{suffix}") for each in matrices] for i in range(3)]
                tensors[prefix + fused + suffix] = torch.stack([torch.cat(expert) for expert in experts])
    write_folder(folders.quantized, config_in(folders.quantized), tensors)
    check_values(folders, tmp_path)


def test_bitsandbytes_stores_the_matrices_of_gpt2_transposed(tmp_path):
    nf4 = bitsandbytes_nf4(nested=True, stored=torch.float16)

    def transposed(weight):
        parts, values = nf4.quantize(weight.T.contiguous())
        return parts, values.T

    plain = write_model(tmp_path / "expanded", gpt2(n_inner=53), torch.float16)  # Rows start in the middle of a byte.
    formats = {r"\.c_[a-z]+\.weight": Format(nf4.config, transposed)}
    check_values(quantize_folder(plain, tmp_path / "quantized", formats, nf4.config), tmp_path)


# One of each way to expand. The test of values above has the other ways to store them.
TRAINED = ["fp8-block", "fp8-tensor", "compressed-fp8-row", "compressed-int4", "awq", "gptq", "modelopt-nvfp4"]
TRAINED += ["compressed-nvfp4", "nf4-nested"]
ON_EXPERTS = {"target_modules": ["q_proj", "v_proj"], "target_parameters": EXPERTS}
CASES = {
    **{f"dense-{name}": Case(DENSE, quantized=name, adapter={}, clip=0.05) for name in [*TRAINED, "compressed-mxfp4"]},
    **{
        f"mixture-{name}": Case(MIXTURE, quantized=name, adapter=ON_EXPERTS, clip=0.05, options=STREAMED)
        for name in TRAINED
    },
    "mixture-mxfp4": Case(GPT_OSS, quantized=MXFP4, adapter=ON_EXPERTS, clip=0.05, options=STREAMED),
    "all-weights-gptq-v2": Case(DENSE, quantized="gptq-v2"),
    "some-weights-fp8-block": Case(MIXTURE, quantized="fp8-block", freeze=["*.experts.*", "*.0.self_attn.*"]),
}


@pytest.mark.parametrize("name", CASES)
def test_fp32_training_is_that_of_the_expanded_model(name, tmp_path, report):
    case = CASES[name]
    experiment = Experiment(tmp_path, case, steps=3, batch_size=2, seq_len=16, lr=3e-3)
    # An export that keeps quantized weights needs the format's library to load. test_quantized_exports.py has those.
    if case.freeze:
        theirs, run = experiment.theirs(), command_line.train(tmp_path / "run", dtype="fp32", **experiment.options)
        assert [line["loss"] for line in run.metrics] == pytest.approx(theirs.losses, abs=1e-4)
        assert [line["grad_norm"] for line in run.metrics] == pytest.approx(theirs.grad_norms, rel=1e-3)
    else:
        check_same_steps(experiment, report)


@pytest.mark.parametrize(("config", "name"), [(DENSE, "nf4-nested"), (MIXTURE, "compressed-int4"), (GPT_OSS, MXFP4)])
def test_bf16_training_has_the_losses_of_the_expanded_model(config, name, tmp_path):
    """These formats expand to numbers that bf16 holds, so not a bit may differ."""
    folders = write_quantized(tmp_path, config, name)
    options = short_data(tmp_path) | {"lora": 2, "steps": 3, "lr": 1e-2, "deterministic": True, "export": "none"}
    runs = [
        command_line.train(tmp_path / out, model=model, **options | more)
        for out, model, more in (
            ("a", folders.expanded, {}),
            ("b", folders.quantized, {}),
            ("c", folders.quantized, {"frozen_format": "bf16"}),
            ("d", folders.quantized, {"frozen_format": "lossless"}),
        )
    ]
    losses = [[(line["loss"], line["grad_norm"]) for line in run.metrics] for run in runs]
    assert losses == [losses[0]] * 4
    assert ["as published" in run.output for run in runs] == [False, True, False, True]


@pytest.mark.parametrize(("config", "name"), [(DENSE, "awq"), (MIXTURE, "fp8-block"), (GPT_OSS, MXFP4)])
def test_a_resume_is_bit_exact_and_refuses_other_codes(config, name, tmp_path):
    folder = write_quantized(tmp_path, config, name).quantized
    options = short_data(tmp_path) | {"model": folder, "lora": 2, "steps": 4, "lr": 1e-2, "deterministic": True}
    whole = command_line.train(tmp_path / "whole", **options)
    command_line.train(tmp_path / "run", **options, stop_after=2)

    tensors = tensors_in(folder)
    codes = next(
        name
        for name, tensor in tensors.items()
        if "layers.1" in name and tensor.dtype.itemsize != 2 and tensor.ndim > 1 and "scale" not in name
    )
    changed = tensors[codes].clone()
    changed.view(torch.uint8).view(-1)[5] ^= 2
    write_folder(folder, config_in(folder), tensors | {codes: changed})
    with pytest.raises(RuntimeError, match="fingerprint"):
        command_line.train(tmp_path / "run", **options, resume=True)

    write_folder(folder, config_in(folder), tensors)
    resumed = command_line.train(tmp_path / "run", **options, resume=True)
    assert [line["loss"] for line in resumed.metrics] == [line["loss"] for line in whole.metrics]
    assert (resumed.model / "model.safetensors").read_bytes() == (whole.model / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["fp8-tensor", "modelopt-nvfp4", "fp8-block"])
def test_a_run_says_that_scales_for_activations_are_unused(name, tmp_path):
    folder = write_quantized(tmp_path, DENSE, name).quantized
    run = command_line.train(tmp_path / "run", model=folder, lora=2, steps=0, export="none")
    assert ("scales for activations" in run.output) == (name != "fp8-block")


@pytest.mark.parametrize("name", ["fp8-block", "gptq", "compressed-int4", "modelopt-nvfp4", "nf4-nested", MXFP4])
def test_a_plan_counts_the_published_bytes_from_the_config_alone(name, tmp_path):
    folders = write_quantized(tmp_path, GPT_OSS if name == MXFP4 else MIXTURE, name)

    def memory(model):
        options = {"lora": 2, "seq_len": 16, "batch_size": 1, "pure_streaming": True, "json": True}
        return json.loads(command_line.megatrain("plan", model=model, **options).stdout)["host_bytes"]

    with_weights = memory(folders.quantized)
    (folders.quantized / "model.safetensors").unlink()
    assert memory(folders.quantized) == with_weights < memory(folders.expanded)
