"""Adapters as other trainers write them: each gives PEFT's loss, trains on, and goes back to PEFT."""

import json
import shutil
from dataclasses import dataclass, field

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import command_line
import peft_adapters
import pytorch_training
from comparisons import check_same_logits
from family_configs import DEFAULTS, PUBLISHED
from random_models import VOCABULARY, llama, stream_rows, write_model

# PEFT warns of what these tests do on purpose.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED = llama(tie_word_embeddings=True)
MIXTURE = llama("qwen3_moe", num_experts=3, num_experts_per_tok=2, moe_intermediate_size=19)
MIXTRAL = llama("mixtral", num_local_experts=3)
GPT_OSS = llama("gpt_oss", head_dim=14, num_local_experts=3, num_experts_per_tok=2, intermediate_size=19)
TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2, "out_hidden_size": 60}
WITH_TOWER = {"model_type": "qwen3_5", "text_config": PUBLISHED["qwen3_5_text"], "vision_config": TOWER}
TABLES = ["embed_tokens", "lm_head"]
SIZES = {"seq_len": 16, "batch_size": 2, "dtype": "fp32"}


@dataclass(frozen=True)
class Kind:
    config: dict
    keys: dict = field(default_factory=dict)  # Of the LoraConfig.
    vocabulary: int = 0  # The size that the model is resized to first.
    as_text_model: bool = False  # A vision-language folder is loaded by AutoModelForCausalLM.
    needed_again: bool = False  # It has frozen values that neither the base nor a checkpoint has.

    def base(self, source):
        if self.as_text_model:
            return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        model = pytorch_training.load(source)
        if self.vocabulary:
            model.resize_token_embeddings(self.vocabulary)
        return model

    def load(self, source, adapter):
        return PeftModel.from_pretrained(self.base(source), adapter, torch_device="cpu").eval()

    def write(self, source, folder):
        """An adapter that changes the model. Text gives a vision tower no gradient, so its Bs stay zero."""
        torch.manual_seed(3)
        keys = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | self.keys
        model = get_peft_model(self.base(source), LoraConfig(**keys))
        for name, weight in model.named_parameters():
            if weight.requires_grad and ".visual." not in name:
                weight.data += 0.1 * torch.randn_like(weight)
        model.save_pretrained(folder)
        return folder


KINDS = {
    "patterns": Kind(
        llama(),
        {
            "rank_pattern": {r"layers\.1\..*q_proj": 5, "v_proj": 2},
            "alpha_pattern": {r"^model\.layers\.\d+\.self_attn\.q_proj": 11},
            "use_rslora": True,
            "lora_dropout": 0.1,
        },
    ),
    "experts-all-linear": Kind(MIXTURE, {"target_modules": "all-linear"}),
    "mixtral-all-linear": Kind(MIXTRAL, {"target_modules": "all-linear"}),
    "biases": Kind(llama("qwen2"), {"bias": "all"}),
    "grown-and-saved": Kind(llama(), {"modules_to_save": TABLES}, VOCABULARY + 2),
    "shrunk-and-frozen": Kind(TIED, vocabulary=VOCABULARY - 4),
    "tied-but-saved-apart": Kind(TIED, {"modules_to_save": TABLES}, VOCABULARY + 2),
    "tied-embedding-saved": Kind(TIED, {"modules_to_save": TABLES[:1]}),
    "tied-and-kept-tied": Kind(TIED, {"modules_to_save": TABLES[:1], "ensure_weight_tying": True}),
    "tied-head-adapted": Kind(TIED, {"target_modules": ["q_proj", "lm_head"]}),
    "embedding-adapted": Kind(llama(), {"target_modules": ["q_proj", "embed_tokens"]}, needed_again=True),
    "tied-both-adapted": Kind(TIED, {"target_modules": ["q_proj", *TABLES]}, needed_again=True),
    "rows-of-both": Kind(llama(), {"trainable_token_indices": {"embed_tokens": [7, 1], "lm_head": [0]}}),
    "rows-tied-and-grown": Kind(TIED, {"trainable_token_indices": [1, VOCABULARY]}, VOCABULARY + 1, needed_again=True),
    "text-model-names": Kind(WITH_TOWER, as_text_model=True),
    "idle-tower-by-pattern": Kind(WITH_TOWER, {"target_modules": r"(?:.*?(?:visual|language).*?(?:qkv|q_proj))"}),
}


def write_data(folder):
    """The options of `eval` and `train`, and the batch that both read."""
    batch = [window for (window,) in stream_rows(folder / "data.tokens", 2, 16)]
    return SIZES | {"data": folder / "data.tokens"}, batch


def loss_of(model, batch):
    return pytest.approx(pytorch_training.mean_loss(model, batch).item(), abs=2e-5)


@pytest.mark.parametrize("name", KINDS)
def test_an_adapter_gives_pefts_loss_and_returns_to_peft_after_a_resume(name, tmp_path):
    kind = KINDS[name]
    source = write_model(tmp_path / "source", kind.config)
    adapter = kind.write(source, tmp_path / "adapter")
    data, batch = write_data(tmp_path)
    before = loss_of(kind.load(source, adapter), batch)
    assert loss_of(kind.base(source), batch) != before.expected
    assert command_line.evaluate(model=source, adapter=adapter, **data)["loss"] == before

    options = data | {"model": source, "adapter": adapter, "steps": 2, "lr": 1e-2, "export": "fp32"}
    command_line.train(tmp_path / "run", stop_after=1, **options)
    adapter.rename(tmp_path / "moved")
    if kind.needed_again:
        with pytest.raises(RuntimeError, match="lacks the frozen parts of an adapter"):
            command_line.train(tmp_path / "run", resume=True, **options)
        (tmp_path / "moved").rename(adapter)
    early = command_line.export(tmp_path / "run", out=tmp_path / "early", no_merge=True)
    run = command_line.train(tmp_path / "run", resume=True, **options)

    assert run.metrics[0]["loss"] == before
    assert run.metrics[1]["loss"] == loss_of(kind.load(source, early), batch)
    trained = kind.load(source, run.adapter)
    assert command_line.evaluate(model=source, adapter=run.adapter, **data)["loss"] == loss_of(trained, batch)
    check_same_logits(pytorch_training.load(run.model), trained, batch)


@pytest.mark.parametrize(
    ("config", "module", "names"),
    [(MIXTURE, "mlp", ["gate_proj", "up_proj", "down_proj"]), (MIXTRAL, "block_sparse_moe", ["w1", "w3", "w2"])],
    ids=["qwen3_moe", "mixtral"],
)
def test_an_adapter_of_transformers_4_with_an_a_for_each_matrix_of_an_expert(config, module, names, tmp_path):
    source = write_model(tmp_path / "source", config)
    weights = load_file(source / "model.safetensors")
    torch.manual_seed(3)
    tensors = {}
    for name, weight in weights.items():
        if f".{module}." in name:
            a, b = 0.2 * torch.randn(3, weight.shape[1]), 0.2 * torch.randn(weight.shape[0], 3)
            stem = "base_model.model." + name.removesuffix("weight")
            tensors |= {stem + "lora_A.weight": a, stem + "lora_B.weight": b}
            weight += 5 / 3 * b @ a
    adapter = tmp_path / "adapter"
    LoraConfig(r=3, lora_alpha=5, target_modules=["gate", *names], task_type="CAUSAL_LM").save_pretrained(adapter)
    save_file(tensors, adapter / "adapter_model.safetensors")
    merged = shutil.copytree(source, tmp_path / "merged")
    save_file(weights, merged / "model.safetensors", {"format": "pt"})

    data, batch = write_data(tmp_path)
    expected = loss_of(pytorch_training.load(merged), batch)
    assert command_line.evaluate(model=source, adapter=adapter, **data)["loss"] == expected
    again = command_line.export(model=source, adapter=adapter, no_merge=True, out=tmp_path / "again")
    assert loss_of(peft_adapters.load(source, again), batch) == expected.expected


@pytest.mark.parametrize("config", [MIXTURE, GPT_OSS, DEFAULTS["qwen3_5_moe_text"]], ids=lambda c: c["model_type"])
def test_all_linear_means_what_it_does_in_peft(config, tmp_path):
    source = write_model(tmp_path / "source", config)
    ours = command_line.train(tmp_path / "run", model=source, lora=3, lora_targets="all-linear", steps=0).adapter
    theirs = peft_adapters.write(tmp_path / "theirs", source, lora_alpha=6)

    def adapters_in(folder):
        model = peft_adapters.load(source, folder)
        scales = {name: layer.scaling for name, layer in model.named_modules() if hasattr(layer, "lora_A")}
        return scales, {name: tensor.shape for name, tensor in peft_adapters.tensors_in(folder).items()}

    assert adapters_in(ours) == adapters_in(theirs)


@pytest.mark.parametrize(
    ("config", "glob"),
    [(GPT_OSS, "*sinks"), (DEFAULTS["qwen3_5_text"], "*A_log"), (MIXTRAL, "*.gate.weight")],
    ids=["sinks", "A_log", "router"],
)
def test_an_unfrozen_tensor_of_any_module_reaches_peft_and_transformers(config, glob, tmp_path):
    source = write_model(tmp_path / "source", config)
    data, batch = write_data(tmp_path)
    run = command_line.train(tmp_path / "run", model=source, lora=2, unfreeze=glob, steps=2, lr=0.05, **data)
    merged = pytorch_training.load(run.model)
    check_same_logits(Kind(config).load(source, run.adapter), merged, batch)
    if config is not MIXTRAL:  # A router is among modules_to_save, which transformers alone does not load.
        loaded = AutoModelForCausalLM.from_pretrained(run.adapter, dtype=torch.float32, experts_implementation="eager")
        check_same_logits(loaded, merged, batch)
    assert command_line.evaluate(model=source, adapter=run.adapter, **data)["loss"] == loss_of(merged, batch)


def test_an_adapter_beside_the_weights_is_applied_as_by_transformers(tmp_path):
    source = write_model(tmp_path / "source", llama())
    data, batch = write_data(tmp_path)
    without = loss_of(pytorch_training.load(source), batch)
    peft_adapters.write(source, source)
    loss = command_line.evaluate(model=source, **data)["loss"]
    assert loss == loss_of(AutoModelForCausalLM.from_pretrained(source), batch)
    assert loss != without


@pytest.mark.parametrize("config", [llama(), TIED], ids=["untied", "tied"])
def test_the_rows_of_a_token_that_was_just_added_are_trained_and_load_in_peft(config, tmp_path):
    source = write_model(tmp_path / "source", config)
    (source / "added_tokens.json").write_text(json.dumps({"<end>": VOCABULARY}))
    tokens = [5, 9, 2, VOCABULARY] * 8 + [5]
    data = SIZES | {"data": command_line.write_stream(tmp_path / "data.tokens", tokens)}
    run = command_line.train(tmp_path / "run", model=source, lora=2, steps=12, lr=0.03, **data)

    trained = Kind(config, vocabulary=VOCABULARY + 1).load(source, run.adapter)
    batch = pytorch_training.windows(tokens, 16)
    assert command_line.evaluate(model=source, adapter=run.adapter, **data)["loss"] == loss_of(trained, batch)
    check_same_logits(pytorch_training.load(run.model), trained, batch)
    assert trained(torch.tensor([tokens[:7]])).logits[0, -1].softmax(-1)[VOCABULARY] > 0.9
