"""Quantized folders that cannot be read are refused by name, before anything is loaded."""

import math

import pytest
import torch

import command_line
from quantized_models import DENSE, GPT_OSS, MXFP4, config_in, tensors_in, write_folder, write_quantized
from quantizers import FORMATS

MODULE = "model.layers.1.mlp.down_proj"
SCALES = [
    ("fp8-block", f"{MODULE}.weight_scale_inv"),
    ("mxfp8", f"{MODULE}.weight_scale_inv"),
    ("compressed-fp8-row", f"{MODULE}.weight_scale"),
    ("compressed-int4", f"{MODULE}.weight_scale"),
    ("compressed-nvfp4", f"{MODULE}.weight_global_scale"),
    ("compressed-mxfp4", f"{MODULE}.weight_scale"),
    ("modelopt-nvfp4", f"{MODULE}.weight_scale"),
    ("modelopt-nvfp4", f"{MODULE}.weight_scale_2"),
    ("awq", f"{MODULE}.scales"),
    ("gptq", f"{MODULE}.scales"),
    ("nf4", f"{MODULE}.weight.absmax"),
    ("nf4-nested", f"{MODULE}.weight.nested_absmax"),
    (MXFP4, "model.layers.1.mlp.experts.down_proj_scales"),
]


def refusal(folder, config, tensors):
    """Gives the message. The run must not have begun."""
    write_folder(folder, config, tensors)
    with pytest.raises(RuntimeError) as error:
        command_line.train(folder.with_name("run"), model=folder, lora=2, steps=0)
    assert not folder.with_name("run").exists()
    return str(error.value).partition("\n")[2]


@pytest.mark.parametrize(("name", "scales"), SCALES)
def test_scales_that_are_missing_misshapen_or_not_finite(name, scales, tmp_path):
    folder = write_quantized(tmp_path, GPT_OSS if name == MXFP4 else DENSE, name).quantized
    config, tensors = config_in(folder), tensors_in(folder)
    right = tensors.pop(scales)
    assert f"'{scales}'" in refusal(folder, config, tensors)

    twice = torch.cat([torch.atleast_1d(right)] * 2)
    assert f"tensor '{scales}' has the shape" in refusal(folder, config, tensors | {scales: twice})

    right.view(-1)[-1] = 255 if right.dtype == torch.uint8 else math.nan
    assert f"tensor '{scales}' has a scale that is infinite or NaN" in refusal(
        folder, config, tensors | {scales: right}
    )


@pytest.mark.parametrize(
    ("name", "part", "change", "cause"),
    [
        ("gptq", "g_idx", lambda groups: groups.flip(0), "permutes the inputs"),
        ("compressed-int4", "weight_g_idx", lambda _: torch.arange(160, dtype=torch.int32) % 5, "permutes the inputs"),
        ("gptq", "qzeros", None, "has no tensor"),
        ("gptq", "bias", lambda bias: bias + 1, "has no place"),
        ("awq", "qweight", lambda codes: codes[:-8], "expands to the shape [192,152]"),
        ("compressed-int4-zeros", "weight_zero_point", None, "has no tensor"),
        ("compressed-int4", "weight_shape", lambda shape: shape * 2, "4-bit codes"),
        ("compressed-nvfp4", "weight_global_scale", torch.zeros_like, "is 0"),
        ("modelopt-nvfp4", "pre_quant_scale", lambda _: torch.ones(160), "has no place"),
        ("fp8-block", "weight_scale_inv", lambda scales: scales[:1, :1], "calls for [2,2]"),
        ("fp8-block", "weight", lambda codes: torch.full_like(codes, math.nan), "NaN"),
        ("fp8-block", "weight", lambda codes: codes.to(torch.float8_e5m2), "is F8_E5M2"),
        ("nf4", "weight.quant_map", lambda values: values.flip(0), "16 values of nf4"),
    ],
)
def test_other_parts_that_cannot_be_used(name, part, change, cause, tmp_path):
    folder = write_quantized(tmp_path, DENSE, name, r"down_proj\.weight").quantized
    tensors = tensors_in(folder)
    right = tensors.pop(f"{MODULE}.{part}", None)
    message = refusal(folder, config_in(folder), tensors | ({f"{MODULE}.{part}": change(right)} if change else {}))
    assert f"{MODULE}.{part}" in message
    assert cause in message


def compressed(**weights):
    return FORMATS["compressed-int4"].config | {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "aqlm"}, 'quant_method is "aqlm"; the supported ones are awq, bitsandbytes'),
        ({"bits": 4}, "names no quant_method"),
        (FORMATS["gptq"].config | {"bits": 8}, "bits is 8"),
        (FORMATS["gptq"].config | {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        (FORMATS["gptq"].config | {"dynamic": {"+:.*mlp.*": {"bits": 3}}}, "bits is 3"),
        (FORMATS["awq"].config | {"version": "gemv"}, 'version is "gemv"'),
        (FORMATS["fp8-block"].config | {"fmt": "e5m2"}, 'fmt is "e5m2"'),
        (FORMATS["nf4"].config | {"bnb_4bit_quant_type": "fp4"}, 'bnb_4bit_quant_type is "fp4"'),
        (FORMATS["nf4"].config | {"load_in_8bit": True}, "load_in_8bit is true"),
        (compressed(num_bits=8, type="int", strategy="channel"), "num_bits is 8"),
        (FORMATS["compressed-int4"].config | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, 'quant_algo is "W4A8_AWQ"'),
    ],
)
def test_a_scheme_that_is_not_implemented(quantization, cause, tmp_path):
    assert cause in refusal(tmp_path / "model", DENSE | {"quantization_config": quantization}, {"x": torch.ones(1)})
