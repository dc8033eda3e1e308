"""--frozen-format, which rounds a plain folder as it loads. MEGATRAIN_BACKEND=cuda runs them on the GPU."""

import json

import pytest
import torch

import command_line
import peft_adapters
import pytorch_training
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
from quantizers import bitsandbytes_nf4
from random_models import stream_rows, write_model

ROUNDING = ["fp8", "int4", "nf4", "mxfp4"]


def rounded(source, out, name, dtype):
    """A run of no steps exports the values that it would train on."""
    options = {"lora": 2, "steps": 0, "frozen_format": name, "dtype": dtype, "export": "fp32"}
    return command_line.train(out, model=source, **options).model


def training(folder, config=DENSE):
    stream_rows(folder / "data.tokens", 8, 12)
    options = {"model": write_model(folder / "source", config, torch.bfloat16), "data": folder / "data.tokens"}
    return options | {"seq_len": 12, "batch_size": 2}


@pytest.mark.parametrize(("dtype", "stored"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_nf4_gives_the_codes_of_bitsandbytes(dtype, stored, tmp_path):
    source = write_model(tmp_path / "source", DENSE, stored)
    ours = rounded(source, tmp_path / "run", "nf4", dtype)
    nf4 = bitsandbytes_nf4(nested=False, stored=stored)
    theirs = quantize_folder(source, tmp_path / "quantized", {r"_proj\.weight": nf4}, nf4.config).expanded
    torch.testing.assert_close(tensors_in(ours), tensors_in(theirs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "config"), [*((name, DENSE) for name in ROUNDING), ("nf4", MIXTURE), ("int4", GPT_OSS)]
)
def test_training_and_merging_use_the_rounded_values(name, config, tmp_path, report):
    case = Case(config, adapter={"target_modules": ["q_proj", "v_proj"]}, clip=0.05, options=STREAMED)
    experiment = Experiment(tmp_path, case, steps=3, batch_size=2, seq_len=16, lr=3e-3)
    exact = tensors_in(experiment.source)
    experiment.source = rounded(experiment.source, tmp_path / "rounded", name, "fp32")
    experiment.model = peft_adapters.load(experiment.source, experiment.options["adapter"])
    for tensor, values in tensors_in(experiment.source).items():
        error = ((values - exact[tensor]).norm() / exact[tensor].norm()).item()
        is_rounded = tensor.removesuffix(".weight").endswith("_proj")
        assert (0.01 < error < 0.14) if is_rounded else (error == 0), tensor

    experiment.options["frozen_format"] = name
    run = check_same_steps(experiment, report)
    assert f"rounded to {name}" in run.output
    merged = pytorch_training.weights_of(experiment.result_of(run).merge_and_unload())
    torch.testing.assert_close(pytorch_training.weights_of(pytorch_training.load(run.model)), merged, rtol=0, atol=1e-6)


def test_an_adapter_and_a_checkpoint_remember_the_format(tmp_path):
    options = training(tmp_path)
    run = command_line.train(tmp_path / "run", **options, lora=2, steps=2, lr=1e-2, frozen_format="int4", save_every=2)
    assert json.loads((run.adapter / "adapter_config.json").read_text())["auto_mapping"]["frozen_format"] == "int4"
    checkpoint = next((tmp_path / "run/checkpoints").iterdir())

    def loss(**more):
        return command_line.evaluate(**options | more)["loss"]

    expected = loss(adapter=run.adapter, frozen_format="int4")
    assert loss(adapter=run.adapter) == loss(model=checkpoint) == expected
    assert loss(adapter=run.adapter, frozen_format="bf16") != expected
    for number, source in enumerate([{"model": options["model"], "adapter": run.adapter}, {}]):
        merged = command_line.export(*([] if source else [checkpoint]), **source, out=tmp_path / f"merged-{number}")
        assert (merged / "model.safetensors").read_bytes() == (run.model / "model.safetensors").read_bytes()

    further = command_line.train(tmp_path / "further", **options, adapter=run.adapter, steps=0)
    assert "rounded to int4" in further.output
    assert (further.model / "model.safetensors").read_bytes() == (run.model / "model.safetensors").read_bytes()
    assert "int4" in (further.adapter / "adapter_config.json").read_text()


@pytest.mark.parametrize("name", ["nf4", "lossless"])
def test_a_resume_is_bit_exact_and_keeps_its_format(name, tmp_path):
    options = training(tmp_path, MIXTURE) | {"lora": 2, "steps": 4, "lr": 1e-2, "deterministic": True}
    whole = command_line.train(tmp_path / "whole", **options, frozen_format=name)
    command_line.train(tmp_path / "run", **options, frozen_format=name, stop_after=2)
    with pytest.raises(RuntimeError, match="--frozen-format"):
        command_line.train(tmp_path / "run", **options, frozen_format="fp8", resume=True)
    resumed = command_line.train(tmp_path / "run", **options, frozen_format=name, resume=True)
    assert [line["loss"] for line in resumed.metrics] == [line["loss"] for line in whole.metrics]
    assert (resumed.model / "model.safetensors").read_bytes() == (whole.model / "model.safetensors").read_bytes()


def test_lossless_changes_no_bit_even_where_a_matrix_overflows_it(tmp_path):
    options = training(tmp_path) | {"lora": 2, "steps": 2, "lr": 1e-2, "deterministic": True}
    tensors = tensors_in(options["model"])
    wide = tensors["model.layers.0.self_attn.k_proj.weight"]
    wide *= torch.exp2(-torch.randint(60, wide.shape, generator=torch.Generator().manual_seed(0)))
    write_folder(options["model"], config_in(options["model"]), tensors)
    plain = command_line.train(tmp_path / "plain", **options)
    lossless = command_line.train(tmp_path / "lossless", **options, frozen_format="lossless")
    assert [line["loss"] for line in lossless.metrics] == [line["loss"] for line in plain.metrics]
    assert (lossless.model / "model.safetensors").read_bytes() == (plain.model / "model.safetensors").read_bytes()
    assert "auto_mapping" not in (lossless.adapter / "adapter_config.json").read_text()


def test_published_weights_are_never_rounded_again(tmp_path):
    folder = write_quantized(tmp_path, GPT_OSS, MXFP4).quantized
    with pytest.raises(RuntimeError, match=r"is published in mxfp4.*leave out --frozen-format"):
        command_line.train(tmp_path / "run", model=folder, lora=2, steps=0, frozen_format="nf4")
    run = command_line.train(tmp_path / "run", model=folder, lora=2, steps=0, frozen_format="mxfp4")
    assert "as published" in run.output
    assert "rounded" not in run.output


def test_rounding_needs_frozen_matrices(tmp_path):
    with pytest.raises(RuntimeError, match=r"--frozen-format nf4 .* add --lora"):
        command_line.train(tmp_path / "run", **training(tmp_path), steps=1, frozen_format="nf4")


def test_with_adapters_a_preset_has_its_published_format():
    def memory(**more):
        options = {
            "preset": "gpt-oss-20b",
            "layers": 4,
            "lora": 8,
            "backend": "cuda",
            "gpu": "rtx4090",
            "batch_size": 1,
        }
        return json.loads(command_line.megatrain("plan", **options, **more, pure_streaming=True, json=True).stdout)[
            "host_bytes"
        ]

    experts = 4 * 32 * 3 * 2880 * 2880
    assert memory(frozen_format="bf16") - memory() == pytest.approx(experts * (2 - 17 / 32), rel=0.01)
    assert memory(frozen_format="mxfp4") == memory()
