"""Published models on real text, which is this project's own manual."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HfHubHTTPError
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import command_line
import pytorch_training

pytestmark = pytest.mark.download

SEQ_LEN = 64
GPT2 = "openai-community/gpt2"


@pytest.fixture(scope="module", params=[GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def name(request):
    try:
        snapshot_download(
            request.param, allow_patterns=["*.json", "*.txt", "*.jinja", "model.safetensors"], ignore_patterns="*/*"
        )
    except HfHubHTTPError as error:
        if request.param == GPT2 or error.response.status_code not in (403, 404):
            raise
        pytest.skip(f"this mirror of the hub lacks {request.param}")
    return request.param


@pytest.fixture(scope="module")
def tokenizer(name):
    return AutoTokenizer.from_pretrained(name, local_files_only=True)


@pytest.fixture(scope="module")
def texts():
    """For training and held out: alternate paragraphs, so that both are on the same subjects."""
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    paragraphs = [paragraph for page in pages for paragraph in page.read_text().split("\n\n")]
    return "\n\n".join(paragraphs[::2])[:20_000], "\n\n".join(paragraphs[1::2])[:20_000]


@pytest.fixture(scope="module")
def held_out(tokenizer, texts):
    return tokenizer(texts[1], verbose=False).input_ids[: 4 * SEQ_LEN + 1]


@pytest.fixture(scope="module")
def original_loss(name, held_out):
    return loss_of(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, local_files_only=True), held_out)


def loss_of(model, tokens):
    with torch.no_grad():
        return pytorch_training.mean_loss(model, pytorch_training.windows(tokens, SEQ_LEN)).item()


def test_evaluation(name, held_out, original_loss, tmp_path, report):
    data = command_line.write_stream(tmp_path / "held-out.tokens", held_out)
    result = command_line.evaluate(model=name, data=data, seq_len=SEQ_LEN, batch_size=3, dtype="fp32")
    report(f"loss {result['loss']:.6f} (transformers {original_loss:.6f})")
    assert result["tokens"] == 4 * SEQ_LEN
    assert result["loss"] == pytest.approx(original_loss, abs=1e-3)


def test_fine_tuning(name, tokenizer, texts, held_out, original_loss, tmp_path, monkeypatch, report):
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # For the tokenized text.
    (tmp_path / "train.txt").write_text(texts[0])
    run = command_line.train(
        tmp_path / "run",
        model=name,
        data=tmp_path / "train.txt",
        eval_data=command_line.write_stream(tmp_path / "held-out.tokens", held_out),
        seq_len=SEQ_LEN,
        batch_size=2,
        steps=3,
        lr=5e-5,
        lr_schedule="constant",
        warmup=0,
        no_shuffle=True,
        dtype="fp32",
        export="fp32",
    )
    tuned_loss = run.metrics[-1]["eval_loss"]
    report(f"held-out loss {original_loss:.4f} before, {tuned_loss:.4f} after")
    assert tuned_loss < original_loss - 0.01

    model = pytorch_training.load(run.model)
    assert loss_of(model, held_out) == pytest.approx(tuned_loss, abs=1e-3)
    exported = AutoTokenizer.from_pretrained(run.model)
    assert exported.chat_template == tokenizer.chat_template
    assert (
        model.generation_config.eos_token_id
        == GenerationConfig.from_pretrained(name, local_files_only=True).eos_token_id
    )
    prompt = exported("The days of the week are Monday, Tuesday,", return_tensors="pt")
    assert "Wednesday" in exported.decode(model.generate(**prompt, max_new_tokens=4, do_sample=False)[0])
    shutil.rmtree(run.model)  # pytest keeps its temporary folders, and this one has 500 MB.
