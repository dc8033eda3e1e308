"""What transformers makes of the folders that the command writes."""

import json

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

import command_line
import pytorch_training
from comparisons import check_parameter_count
from random_models import VOCABULARY, gpt2, llama, stream_rows, write_model

TEXT = "".join(map(chr, range(256))) + " Twice  spaced , naïve 字 🙂 <|endoftext|>\r\n"


def check_byte_tokenizer(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer(TEXT).input_ids == list(TEXT.encode())
    assert tokenizer.decode(list(TEXT.encode())) == TEXT
    assert len(tokenizer) == 256
    return tokenizer


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("the quick brown fox jumps over the lazy dog. " * 50)
    return path


def test_a_byte_level_preset_exports_what_it_has_learnt(tmp_path, text):
    run = command_line.train(
        tmp_path / "run", preset="tiny", layers=1, data=text, seq_len=32, batch_size=8, steps=80, lr=5e-3, export="bf16"
    )
    with safe_open(run.model / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
    model = AutoModelForCausalLM.from_pretrained(run.model)
    assert (model.dtype, len(model.model.layers)) == (torch.bfloat16, 1)
    tokenizer = check_byte_tokenizer(run.model)
    tokens = model.generate(**tokenizer("the quick brown ", return_tensors="pt"), max_new_tokens=14, do_sample=False)
    assert tokenizer.decode(tokens[0]) == "the quick brown fox jumps over"


@pytest.mark.parametrize(
    "config",
    [
        gpt2(vocab_size=256),
        llama("mistral", vocab_size=256, sliding_window=5),
        llama("qwen2", vocab_size=256, layer_types=["full_attention"] * 2),
        llama("qwen3", vocab_size=256, head_dim=8, use_sliding_window=True, sliding_window=5, max_window_layers=1),
    ],
    ids=lambda config: config["model_type"],
)
def test_a_shape_from_scratch_exports_with_another_depth(config, tmp_path, text):
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_text(json.dumps(config))
    data = {"data": text, "seq_len": 24, "batch_size": 4, "dtype": "fp32"}
    run = command_line.train(tmp_path / "run", model=source, from_scratch=True, layers=3, steps=8, lr=1e-2, **data)

    model = pytorch_training.load(run.model)
    assert model.config.num_hidden_layers == 3
    expected = pytorch_training.mean_loss(model, pytorch_training.windows(text.read_bytes(), 24)).item()
    assert expected < run.metrics[0]["loss"] - 0.5
    data["data"] = command_line.write_stream(tmp_path / "tokens", list(text.read_bytes()))
    assert command_line.evaluate(model=run.model, **data)["loss"] == pytest.approx(expected, abs=1e-4)
    check_byte_tokenizer(run.model)


@pytest.mark.parametrize("config", [gpt2(), llama(tie_word_embeddings=False)], ids=["tied", "untied"])
def test_tables_grow_as_transformers_resizes_them(config, tmp_path):
    source = write_model(tmp_path / "source", config)
    (source / "added_tokens.json").write_text(json.dumps({"<a>": VOCABULARY, "<b>": VOCABULARY + 1}))
    run = command_line.train(tmp_path / "run", model=source, steps=0, export="fp32")
    expected = pytorch_training.load(source)
    expected.resize_token_embeddings(VOCABULARY + 2)  # It draws around the mean, with 1e-9 of the covariance.
    torch.testing.assert_close(pytorch_training.load(run.model).state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 16}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
GEMMA = {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("family", "keys", "before", "after"),
    [
        ("qwen2", {}, PLAIN, PLAIN | YARN),
        (
            "gemma3_text",
            GEMMA,
            {"sliding_attention": PLAIN, "full_attention": PLAIN},
            {"sliding_attention": PLAIN, "full_attention": PLAIN | YARN},
        ),
    ],
    ids=["qwen2", "gemma3"],
)
def test_yarn_is_trained_and_exported_as_transformers_computes_it(family, keys, before, after, tmp_path):
    source = write_model(tmp_path / "source", llama(family, max_position_embeddings=16, rope_parameters=before, **keys))
    by_hand = write_model(tmp_path / "hand", llama(family, max_position_embeddings=48, rope_parameters=after, **keys))
    ((sample,),) = stream_rows(tmp_path / "tokens", 1, 48)
    data = {"data": tmp_path / "tokens", "seq_len": 48, "batch_size": 1, "dtype": "fp32"}
    run = command_line.train(tmp_path / "run", model=source, yarn=3, steps=1, lr=0, **data)

    plain, expected, exported = map(pytorch_training.load, (source, by_hand, run.model))
    tokens = torch.tensor([sample.tokens[:-1]])
    assert torch.equal(exported(tokens).logits, expected(tokens).logits)
    assert not torch.allclose(plain(tokens).logits, expected(tokens).logits, atol=0.01)
    assert run.metrics[0]["loss"] == pytest.approx(pytorch_training.mean_loss(expected, [sample]).item(), abs=1e-5)


def test_a_bf16_export_has_the_nearest_bf16_with_ties_away_from_zero(tmp_path):
    source = write_model(tmp_path / "source", llama())
    run = command_line.train(tmp_path / "run", model=source, steps=0, export="bf16")
    exported = pytorch_training.weights_of(pytorch_training.load(run.model))
    for name, weight in pytorch_training.load(source).named_parameters():
        assert torch.equal(exported[name].view(torch.int32), (weight.view(torch.int32) + 0x8000) & ~0xFFFF), name


QWEN3 = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


@pytest.mark.parametrize(
    ("preset", "model_type", "keys"),
    [
        ("gpt-120b", "gpt2", {"n_embd": 12288, "n_head": 96, "n_layer": 66, "n_positions": 2048}),
        (
            "qwen2.5-7b",
            "qwen2",
            {
                "hidden_size": 3584,
                "num_hidden_layers": 28,
                "num_attention_heads": 28,
                "num_key_value_heads": 4,
                "intermediate_size": 18944,
                "vocab_size": 152064,
            },
        ),
        ("llama3.1-8b", "llama", {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}),
        ("qwen3-8b", "qwen3", QWEN3 | {"num_hidden_layers": 36, "intermediate_size": 12288}),
        (
            "qwen3-32b",
            "qwen3",
            QWEN3
            | {"hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 64, "intermediate_size": 25600},
        ),
    ],
)
def test_a_preset_has_as_many_parameters_as_in_transformers(preset, model_type, keys):
    check_parameter_count(preset, model_type, keys)
