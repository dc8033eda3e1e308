import json
import os
import re
import resource

import pytest
from command_support import SMALL, TINY, column, save_llama

GIB = 2**30
QWEN = ["--preset", "qwen2.5-7b", "--backend", "cuda"]


@pytest.mark.parametrize(
    ("preset", "parameters"), [("gpt2", 124_439_808), ("qwen2.5-7b", 7_615_616_512), ("llama3.1-8b", 8_030_261_248)]
)
def test_a_plan_needs_no_gpu_and_adds_up(megatrain, preset, parameters):
    plan = megatrain.plan("--preset", preset, "--backend", "cuda", "--gpu-memory", "24GiB", "--host-memory", "200GiB")
    assert (plan["params"], plan["fits"], plan["problem"], plan["disk_bytes"]) == (parameters, True, None, 0)
    assert sum(column(plan["gpu_allocations"], "bytes")) == plan["gpu_bytes"] <= plan["gpu_budget"] == 24 * GIB
    assert sum(column(plan["host_allocations"], "bytes")) == plan["host_bytes"] <= plan["host_budget"] == 200 * GIB
    assert plan["gpu_bytes"] + plan["host_bytes"] > 12 * parameters
    assert plan["predicted_tokens_per_s"] == pytest.approx(plan["tokens_per_step"] / plan["predicted_step_seconds"])


def test_the_text_labels_its_speed_and_its_attention(megatrain):
    output = megatrain("plan", *QWEN)
    assert "an assumed H100" in output
    assert re.search(r"^predicted .* a step, [\d,]+ tokens/s$", output, re.MULTILINE)
    assert re.search("^attention +fused", output, re.MULTILINE)
    for option in (["--dtype", "fp32"], ["--no-fused-attention"]):
        assert re.search("^attention +tiled", megatrain("plan", *QWEN, "--layers", 2, *option), re.MULTILINE)


def test_a_gpu_budget_plans_for_a_gpu_where_there_is_none(megatrain):
    output = megatrain("plan", "--preset", "gpt-120b", "--clip", 0, "--gpu-memory", "139GiB", "--host-memory", "1500GB")
    for line in ("backend +an assumed H100", "predicted .* tokens/s", "fits +yes"):
        assert re.search(f"^{line}", output, re.MULTILINE)


def test_a_gpu_budget_alone_says_whose_speed_it_predicts(megatrain):
    assert re.search(
        "^predicted .*\n +that assumes an H100's speed", megatrain("plan", *TINY, "--gpu-memory", "11GiB"), re.MULTILINE
    )
    assert "H100" not in megatrain("plan", *TINY, "--gpu-memory", "11GiB", "--gpu", "rtx3060")


def test_adapters_for_a_mixture_fit_a_desktop(megatrain):
    plan = megatrain.plan("--preset", "gpt-oss-20b", "--lora", 16, "--gpu", "rtx4090", "--host-memory", "28GiB")
    assert plan["fits"]
    assert plan["waves"] > 1  # Which the router loss of pretraining would rule out.


def test_a_model_with_512_experts_in_each_of_60_layers_is_planned(megatrain):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "head_dim": 8}
    config = {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 60, "num_experts": 512, **sizes}
    megatrain.write("model/config.json", json.dumps(config))
    plan = megatrain.plan("--model", "model", "--lora", 8, "--gpu", "h100", "--batch-size", 1)
    assert plan["fits"]
    assert plan["params"] - plan["active_params"] == 60 * (512 - 8) * 3 * 16 * 8


def remedies(plan):
    """The predicted tokens a second, by each remedy's text."""
    lines = re.findall(r"^  (.*): ([\d,]+) tokens/s$", plan["problem"], re.MULTILINE)
    return {change: int(speed.replace(",", "")) for change, speed in lines}


def test_each_remedy_fits_and_has_the_speed_of_its_own_plan(megatrain):
    run = ["--preset", "qwen2.5-7b", "--layers", 8, "--gpu", "rtx3060", "--host-memory", "38GiB"]
    options_by_pattern = {
        r"(\d+GiB) of host memory": "--host-memory",
        r"(\d+.iB) on disk": "--disk-space",
        r"a batch size of (\d+)": "--batch-size",
        r"--lora (16),": "--lora",
        r"--optimizer (\S+),": "--optimizer",
    }
    values = {}  # The first that is offered for each option, which for a size is the least.
    for change, speed in remedies(megatrain.plan(*run)).items():
        ((option, value),) = [
            (o, m[1]) for pattern, o in options_by_pattern.items() if (m := re.match(pattern, change))
        ]
        values.setdefault(option, value)
        assert megatrain.plan(*run, option, value)["predicted_tokens_per_s"] == pytest.approx(speed, abs=0.5)
    assert values.keys() == set(options_by_pattern.values())

    # The needs are true ones: a little less does not do.
    for option, share in (("--host-memory", 0.97), ("--disk-space", 0.9)):
        number, unit = int(values[option][:-3]), values[option][-3:]
        assert not megatrain.plan(*run, option, f"{share * number}{unit}")["fits"]


def test_a_remedy_is_offered_only_where_it_makes_sense(megatrain):
    mixture = [
        "--preset",
        "gpt-oss-20b",
        "--layers",
        4,
        "--gpu",
        "rtx3060",
        "--host-memory",
        "4GiB",
        "--batch-size",
        64,
    ]
    offered = "\n".join(remedies(megatrain.plan(*mixture, "--lora", 16, "--router-loss", 0.01)))
    assert "--router-loss 0" in offered
    assert "--lora" not in offered
    assert "--lora 16" in "\n".join(remedies(megatrain.plan(*mixture)))


def formats_offered(plan):
    """What each --frozen-format is said to do, and its speed, by the options of its line."""
    lines = [(*change.partition(", which "), speed) for change, speed in remedies(plan).items()]
    return {options: (effect, speed) for options, _, effect, speed in lines if "--frozen-format" in options}


def test_each_frozen_format_that_fits_is_offered_with_its_speed_and_its_effect(megatrain):
    run = ["--preset", "qwen3-8b", "--layers", 8, "--gpu", "rtx3060", "--batch-size", 1, "--pure-streaming"]
    offered = formats_offered(megatrain.plan(*run, "--lora", 16, "--host-memory", "7GiB"))
    assert {options: effect for options, (effect, _) in offered.items()} == {
        "--frozen-format lossless": "changes no result",
        "--frozen-format fp8": "rounds the frozen matrices to 8 bits and so changes the results",
        "--frozen-format nf4": "rounds the frozen matrices to 4 bits and so changes the results",
    }
    for options, (_, speed) in offered.items():
        plan = megatrain.plan(*run, "--lora", 16, "--host-memory", "7GiB", *options.split())
        assert plan["predicted_tokens_per_s"] == pytest.approx(speed, abs=0.5)

    # With less memory only the smallest fits, and a run that trains all weights needs adapters too.
    run += ["--host-memory", "5.6GiB"]
    ((options, (_, speed)),) = formats_offered(megatrain.plan(*run)).items()
    assert options == "--lora 16 --frozen-format nf4"
    assert megatrain.plan(*run, *options.split())["predicted_tokens_per_s"] == pytest.approx(speed, abs=0.5)


def test_a_preset_in_bf16_is_offered_its_published_format(megatrain):
    run = ["--preset", "gpt-oss-20b", "--layers", 2, "--lora", 16, "--gpu", "rtx3060", "--batch-size", 1]
    run += ["--pure-streaming", "--host-memory", "5.6GiB"]
    effect, speed = formats_offered(megatrain.plan(*run, "--frozen-format", "bf16"))["--frozen-format auto"]
    assert "changes the results" in effect
    assert megatrain.plan(*run)["predicted_tokens_per_s"] == pytest.approx(speed, abs=0.5)


@pytest.mark.parametrize(("limit", "name"), [(resource.RLIMIT_AS, "ulimit -v"), (resource.RLIMIT_DATA, "ulimit -d")])
def test_the_budgets_heed_ulimit(megatrain, limit, name):
    def limited():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Each thread maps memory of its own.
        resource.setrlimit(limit, (3 * GIB, 3 * GIB))

    megatrain.run(*megatrain.training(model=["--preset", "qwen2.5-3b", "--layers", 1]), preexec_fn=limited)
    assert megatrain.status == 3
    assert "does not fit in memory" in megatrain.stderr
    assert f"({name}) allows" in megatrain.stderr
    megatrain(*megatrain.training(), preexec_fn=limited)
    assert len(megatrain.metrics("run")) == 3


def test_a_plan_that_does_not_fit_says_why(megatrain):
    plan = megatrain.plan(*QWEN, "--host-memory", "8GiB", "--gpu-memory", "16GiB")
    assert (plan["fits"], plan["predicted_step_seconds"]) == (False, None)
    assert "8.00 GiB" in plan["problem"]


def test_a_leaner_optimizer_is_suggested_and_never_chosen(megatrain):
    h200 = ["--preset", "gpt-120b", "--backend", "cuda", "--batch-size", 2, "--gpu-memory", "139GiB"]
    plan = megatrain.plan(*h200, "--host-memory", "122GiB")
    assert not plan["fits"]
    assert "--optimizer adafactor --clip 0, which keeps no fp32 master" in plan["problem"]
    assert "--optimizer muon" not in plan["problem"]
    assert megatrain.plan(*h200, "--host-memory", "122GiB", "--optimizer", "adafactor", "--clip", 0)["fits"]
    assert (
        "--optimizer adamw-bf16, which"
        in megatrain.plan(*QWEN, "--gpu-memory", "16GiB", "--host-memory", "70GiB")["problem"]
    )


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-bf16", "adafactor"])
def test_the_text_says_whether_there_is_an_fp32_master(megatrain, optimizer):
    output = megatrain("plan", *QWEN, "--layers", 2, "--optimizer", optimizer)
    assert re.search(f"^precision +{'an' if optimizer == 'adamw' else 'no'} fp32 master", output, re.MULTILINE)


def test_a_plan_needs_no_weights_and_writes_nothing(megatrain):
    model = save_llama(megatrain.folder / "model")
    (megatrain.folder / "model/model.safetensors").unlink()
    plan = megatrain.plan(*model, "--data", "absent.txt", "--out", "run")
    assert plan["params"] == 256 * 16 + 4 * 16 * 16 + 3 * 16 * 24 + 3 * 16
    assert not (megatrain.folder / "run").exists()


@pytest.mark.parametrize(
    ("size", "expected"), [("1.5GiB", 3 * GIB // 2), ("2 gb", 2 * 10**9), ("64M", 2**26), ("123456789", 123456789)]
)
def test_sizes(megatrain, size, expected):
    assert megatrain.plan(*TINY, "--gpu-memory", size)["gpu_budget"] == expected


def test_overrides_reach_the_plan(megatrain):
    options = ["--micro-batch", 1, "--waves", 2, "--ring-depth", 3, "--save-level", 1, "--activations", "host"]
    plan = megatrain.plan(*TINY, *SMALL, *options, "--resident-tiles", 1, "--update", "shared")
    tiles = plan["placements"]
    assert (plan["micro_batch"], plan["waves"], plan["ring_depth"]) == (1, 2, 3)
    assert column(tiles, "weights") == ["gpu", "host", "host", "host"]
    assert column(tiles, "update") == ["gpu", "shared", "shared", "shared"]
    assert [(tile["save_level"], tile["activations"]) for tile in tiles[1:3]] == [(1, "host")] * 2
    assert set(column(megatrain.plan(*QWEN, "--pure-streaming")["placements"], "weights")) == {"host"}


@pytest.mark.parametrize(
    "options",
    [
        "--micro-batch 3",
        "--micro-batch 1 --waves 3 --ring-depth 1",
        "--activations host --save-level 0",
        "--micro-batch 1 --waves 4 --hold yes --resident-tiles 1",
        "--resident-tiles 4",
        "--resident-tiles 0 --update gpu",
        "--resident-tiles 1 --update shared --deterministic",
        "--pure-streaming --no-update-overlap",
    ],
)
def test_no_override_changes_the_mathematics(megatrain, options):
    expected = megatrain.train("--dtype", "fp32")
    metrics = megatrain.train("--dtype", "fp32", *options.split())
    for name in ("loss", "grad_norm"):
        assert column(metrics, name) == pytest.approx(column(expected, name), rel=1e-4)


def test_the_metrics_have_the_plan_that_ran(megatrain):
    options = ["--micro-batch", 1, "--waves", 2, "--hold", "yes"]
    (line,) = megatrain.train(*options, steps=1)
    assert "2 waves, holding all weights" in megatrain.stdout
    plan = megatrain.plan(*TINY, *SMALL, *options)
    assert plan["holds"]
    assert (line["planned_gpu_bytes"], line["planned_host_bytes"]) == (plan["gpu_bytes"], plan["host_bytes"])
    assert line["predicted_s"] == pytest.approx(plan["predicted_step_seconds"], rel=1e-3)


@pytest.mark.parametrize("size", [["--layers", 4096, "--batch-size", 1], ["--layers", 2, "--batch-size", 1_000_000]])
def test_the_largest_runs_are_planned(megatrain, size):
    assert megatrain.plan(*QWEN, *size, "--seq-len", 1024, "--host-memory", "20000GiB")["fits"]


def test_a_budget_is_kept(megatrain):
    batch = ["--batch-size", 64]
    budget = megatrain.train(*batch, steps=1)[0]["gpu_bytes"] // 2
    assert megatrain.train(*batch, "--gpu-memory", budget, steps=1)[0]["gpu_bytes"] <= budget


@pytest.mark.parametrize(("option", "place"), [("--gpu-memory", "GPU"), ("--host-memory", "host")])
def test_a_refusal_names_the_limit_and_a_budget_that_works(megatrain, option, place):
    message = megatrain.refusal(option, "100KiB")
    assert megatrain.status == 3
    assert "100.0 KiB" in message
    assert option in message
    assert len(megatrain.train(option, re.search(rf"(\d+[KMG]iB) of {place} memory", message)[1])) == 3


def test_a_model_too_large_for_memory_is_refused_whatever_the_budget_claims(megatrain):
    huge = ["--preset", "gpt-120b", "--layers", 1000]
    assert "does not fit in memory" in megatrain.refusal("--host-memory", "900TiB", "--gpu-memory", "1GiB", model=huge)
    assert "--host-memory is 900.0 TiB, but only" in megatrain.stderr
