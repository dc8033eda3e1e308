"""DeepSeek, Kimi, GLM, MiniMax and Mistral Small 4. MEGATRAIN_BACKEND=cuda runs them on the GPU.

The first tests also take the families of hybrid_configs.py.
"""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import command_line
import pytorch_training
from command_line import Sample
from comparisons import check_bf16_training, check_evaluation, check_fp32_training, check_same_logits, check_same_steps
from experiment import STREAMED, Case, Experiment
from hybrid_configs import HYBRID
from large_configs import EXPERTS, GROUPS, LATENT, MISTRAL, ONE_GROUP, PUBLISHED, QUANTIZED_SIZES, SIZES, YARN
from quantized_models import config_in, load_expanded, tensors_in, write_folder
from random_models import VOCABULARY, stream_rows, write_model

DEEPSEEK = PUBLISHED["deepseek_v3"].config
MODELS = PUBLISHED | HYBRID
LORA = {"lora": {"lora": 3}, "clip": 0.02}


def case_of(model, **more):
    return Case(model.config, edit=model.edit, unused=model.unused, **more)


def biases_in(folder):
    tensors = {name.replace(".blocks.", ".layers."): tensor for name, tensor in tensors_in(folder).items()}
    return {name: tensor for name, tensor in tensors.items() if name.endswith("e_score_correction_bias")}


@pytest.mark.parametrize("name", MODELS)
def test_all_weights(name, tmp_path, report):
    case = case_of(MODELS[name], packed=True, options=STREAMED, generates=True)
    experiment, run = check_fp32_training(tmp_path, case, report)
    torch.testing.assert_close(biases_in(run.model), biases_in(experiment.source), rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_adapters(name, tmp_path, report):
    experiment, _ = check_fp32_training(tmp_path, case_of(MODELS[name], **LORA), report)
    adapted = {name for name, weight in experiment.model.named_parameters() if weight.requires_grad}
    for name, module in experiment.model.named_modules():
        # Routers get no adapter by default, and PEFT refuses one on Mamba's last projection.
        others = ("vision", "indexer", "lora_", "base_layer", "router", "mixer.out_proj")
        is_in_block = ".layers." in name and not any(word in name for word in others)
        if is_in_block and isinstance(module, torch.nn.Linear):
            assert f"{name}.lora_A.default.weight" in adapted, "every linear layer of a block has an adapter"


@pytest.mark.parametrize(
    ("name", "lora"),
    [pytest.param(name, LORA, id=f"{name}-adapters") for name in MODELS]
    + [pytest.param(name, {}, id=f"{name}-all-weights") for name in MODELS],
)
def test_the_published_format(name, lora, tmp_path, report):
    model = MODELS[name].with_keys(QUANTIZED_SIZES)
    generates = name in ("kimi_k25", "nemotron_3") and not lora
    case = case_of(
        model, quantized=model.format, quantized_tensors=model.quantized_tensors, generates=generates, **lora
    )
    run = check_same_steps(Experiment(tmp_path, case, steps=3, batch_size=2, seq_len=16, lr=3e-3), report)
    assert ("as published" in run.output) == bool(lora)


def test_an_adapter_that_peft_made_for_all_linear_layers(tmp_path, report):
    check_fp32_training(tmp_path, Case(DEEPSEEK, adapter={}, clip=0.02, generates=True), report)


@pytest.mark.parametrize(
    ("name", "tuning"),
    [
        ("deepseek_v3", {"lora": {"lora": 3, "lora_targets": ["all-linear"]}}),
        ("glm4_moe_lite", {"lora": {"lora": 3, "lora_targets": ["q_a_proj", "down_proj"]}, "unfreeze": ["*.gate.*"]}),
        ("minimax_m2", {"lora": {"lora": 3, "lora_targets": ["q_proj", "gate", "w1", "w3"]}}),
    ],
)
def test_adapters_on_routers_and_experts(name, tuning, tmp_path, report):
    check_fp32_training(tmp_path, case_of(PUBLISHED[name], clip=0.02, **tuning), report)


def test_kimi_k25_as_transformers_and_peft_save_it(tmp_path, report):
    adapter = {"target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "shared_experts.down_proj"]}
    check_fp32_training(tmp_path, Case(PUBLISHED["kimi_k25"].config, adapter=adapter, clip=0.02), report)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize(("name", "held"), [("deepseek_v3", "fp8-whole-blocks"), ("kimi_k25", "compressed-int4")])
def test_transformers_loads_a_merged_model_whose_experts_stay_quantized(name, held, tmp_path):
    # Transformers cannot expand a partial block, so these sizes are whole ones.
    whole = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    whole |= {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}
    model = PUBLISHED[name].with_keys(whole)
    case = case_of(model, quantized=held, quantized_tensors=model.quantized_tensors, **LORA)
    experiment = Experiment(tmp_path, case, steps=2, batch_size=2, seq_len=16, lr=1e-2)
    _, run = experiment.ours("fp32")
    assert any("experts.0.up_proj.weight_scale" in name for name in tensors_in(run.model))
    exported = load_expanded(run.model)
    if held == "compressed-int4":  # For an fp32 model, transformers does not round the products to the scales' bf16.
        for tensor_name, weight in exported.named_parameters():
            if ".experts." in tensor_name:
                weight.data = weight.data.bfloat16().float()
    check_same_logits(exported, experiment.result_of(run), experiment.batches[0])


@pytest.mark.parametrize("name", MODELS)
def test_default_options(name, tmp_path):
    model = MODELS[name]
    folder = write_model(tmp_path / "model", model.config)
    batch = [window for (window,) in stream_rows(tmp_path / "data.tokens", 1, 60)]
    expected = pytorch_training.mean_loss(pytorch_training.load(folder), batch).item()
    if model.edit:
        model.edit(folder)
    run = command_line.train(tmp_path / "run", model=folder, data=tmp_path / "data.tokens")
    assert run.metrics[0]["loss"] == pytest.approx(expected, abs=0.05)
    assert pytorch_training.mean_loss(pytorch_training.load(run.model), batch).item() < expected
    torch.testing.assert_close(biases_in(run.model), biases_in(folder), rtol=0, atol=0)


# Only a GPU has other kernels for GLM's heads of 256.
@pytest.mark.parametrize(("front", "value"), [(128, 128), (192, 256)][: 2 if command_line.BACKEND == "cuda" else 1])
def test_bf16_training(front, value, tmp_path, report):
    # Every token takes every expert: near ties would else break differently on the two sides, and drown the rest.
    config = DEEPSEEK | ONE_GROUP | {"n_routed_experts": 3, "num_experts_per_tok": 3, "num_hidden_layers": 2}
    config |= {"qk_nope_head_dim": front, "qk_rope_head_dim": 64, "v_head_dim": value}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    check_bf16_training(tmp_path, Case(config, packed=True), report)


def test_a_bf16_run_keeps_every_bit_of_the_selection_bias(tmp_path):
    # Adding 128 changes no choice. Near that number bf16 has steps of 1, so rounding would lose the whole bias.
    stream_rows(tmp_path / "data.tokens", 4, 31)
    options = {"data": tmp_path / "data.tokens", "seq_len": 31, "batch_size": 2}
    plain = write_model(tmp_path / "plain", DEEPSEEK)
    losses = []
    for name, factor, shift in (("same", 1, 0), ("none", 0, 0), ("shifted", 1, 128)):
        biases = {name: factor * bias + shift for name, bias in biases_in(plain).items()}
        folder = write_folder(tmp_path / name, DEEPSEEK, tensors_in(plain) | biases)
        losses.append(command_line.evaluate(model=folder, **options)["loss"])
    assert losses[2] == losses[0] != losses[1]

    options |= {"model": folder, "steps": 2, "pure_streaming": True}
    command_line.train(tmp_path / "run", **options, stop_after=1)
    from_checkpoint = command_line.export(tmp_path / "run", out=tmp_path / "from-checkpoint")
    for export in (from_checkpoint, command_line.train(tmp_path / "run", **options, resume=True).model):
        torch.testing.assert_close(biases_in(export), biases, rtol=0, atol=0)


def sigmoid_balancing_loss(model, batch):
    """The loss of docs/models.md, in which an expert's probability is its share of the token's sigmoid scores."""
    routed = []
    routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
    hooks = [router.register_forward_hook(lambda _, __, result: routed.append(result)) for router in routers]
    for sample in batch:
        model(torch.tensor([sample.tokens[:-1]]), use_cache=False)
    for hook in hooks:
        hook.remove()
    scores = torch.cat([logits for logits, _, _ in routed]).sigmoid()
    choices = torch.cat([chosen for _, _, chosen in routed])
    tokens, experts = scores.shape
    frequencies = torch.bincount(choices.flatten(), minlength=experts) / tokens
    return experts * frequencies @ (scores / scores.sum(1, keepdim=True)).mean(0)


def test_the_router_loss_balances_the_shares_of_sigmoid_scores(tmp_path, report, monkeypatch):
    monkeypatch.setattr(pytorch_training, "balancing_loss", sigmoid_balancing_loss)
    experiment, run = check_fp32_training(tmp_path, Case(DEEPSEEK, packed=True, router_loss=2), report)
    expected = sigmoid_balancing_loss(experiment.model, experiment.batches[0]).item()
    assert run.metrics[0]["router_loss"] == pytest.approx(expected, rel=1e-5)


BARE = SIZES | LATENT | EXPERTS


@pytest.mark.parametrize(
    ("config", "mistake"),
    [
        (BARE | {"model_type": "deepseek_v3", "n_routed_experts": 16, "num_experts_per_tok": 5}, {"topk_group": 5}),
        (DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False}, {"rope_interleave": True}),
        (DEEPSEEK | {"attention_bias": True, "norm_topk_prob": False, "n_shared_experts": 2}, {"norm_topk_prob": True}),
        (DEEPSEEK | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}}, {"rope_scaling": YARN}),
        (BARE | {"model_type": "glm_moe_dsa", "mlp_layer_types": ["sparse", "dense", "sparse"]}, {"rms_norm_eps": 0.1}),
        (SIZES | EXPERTS | {"model_type": "glm4_moe"}, {"partial_rotary_factor": 1.0}),
        (BARE | GROUPS | {"model_type": "mistral4"}, {"rope_parameters": MISTRAL["rope_parameters"]}),
    ],
    ids=["defaults", "no-query-latent", "biases", "mscale", "listed-layers", "glm4-defaults", "mistral4-defaults"],
)
def test_rarer_keys_and_defaults(config, mistake, tmp_path):
    check_evaluation(tmp_path, config, near_miss=config | mistake)


def test_exports_carry_the_indexers_and_the_layer_that_predicts_several_tokens(tmp_path):
    folder = write_model(tmp_path / "model", PUBLISHED["glm_moe_dsa"].config)
    tensors = tensors_in(folder) | {"model.layers.3.eh_proj.weight": torch.arange(6.0).view(2, 3)}
    write_folder(folder, config_in(folder), tensors)
    carried = {name: tensor for name, tensor in tensors.items() if "indexer" in name or "layers.3" in name}
    assert len(carried) == 11, "the last layer shares the indexer of the one before it"
    stream_rows(tmp_path / "data.tokens", 4, 31)
    run = command_line.train(tmp_path / "run", model=folder, data=tmp_path / "data.tokens", steps=1, save_every=1)
    for export in (run.model, command_line.export(tmp_path / "run", out=tmp_path / "from-checkpoint")):
        exported = tensors_in(export)
        torch.testing.assert_close({name: exported[name] for name in carried}, carried, rtol=0, atol=0)


def test_samples_beyond_index_topk_are_refused(tmp_path):
    folder = write_model(tmp_path / "model", PUBLISHED["deepseek_v32"].config)
    fitting, longer = (
        command_line.write_samples(tmp_path / f"{size}.tokens", [Sample([5] * size, [True] * size)], VOCABULARY)
        for size in (65, 66)
    )
    assert command_line.evaluate(model=folder, data=fitting)["tokens"] == 64
    with pytest.raises(RuntimeError, match=r"has 66 tokens, and the index_topk of .* is 64"):
        command_line.train(tmp_path / "run", model=folder, data=longer)
    with pytest.raises(RuntimeError, match="--seq-len 65 is more than the index_topk"):
        command_line.evaluate(model=folder, data=fitting, seq_len=65)


KIMI_SIZES = {"vocab_size": 163840, "num_attention_heads": 64, "n_routed_experts": 384, "first_k_dense_replace": 1}


@pytest.mark.parametrize(
    ("preset", "model_type", "keys", "billions", "held"),
    [
        ("deepseek-v3", "deepseek_v3", {}, 671.0, 1),
        ("kimi-k2.5", "deepseek_v3", KIMI_SIZES, 1026.4, 0.56),
        ("glm-5", "glm_moe_dsa", {}, 743.2, 1),
        ("minimax-m2", "minimax_m2", {}, 228.7, 1),
    ],
)
def test_presets_have_the_parameters_and_the_format_of_the_published_models(preset, model_type, keys, billions, held):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **keys))
    expected = sum(tensor.numel() for name, tensor in model.state_dict().items() if "indexer" not in name)
    roomy = {"gpu_memory": "80GiB", "host_memory": "4000GB", "batch_size": 1, "pure_streaming": True}
    plan = json.loads(command_line.megatrain("plan", preset=preset, lora=16, backend="cuda", json=True, **roomy).stdout)
    assert plan["params"] == expected
    assert round(expected / 1e9, 1) == billions
    assert plan["host_bytes"] / expected == pytest.approx(held, abs=0.06), "the bytes that a weight takes"
