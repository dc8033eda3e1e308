"""The runs that run.py can time, and their goals."""

from dataclasses import dataclass, replace

from report import BASELINE, KIMI_LAYERS

Options = dict[str, str]
"""The command's options, without their dashes. A flag has the empty string as its value, and a list has spaces."""

SEQ_LEN = 2048
COMMON = {"seq-len": str(SEQ_LEN), "batch-size": "32", "optimizer": "adamw", "clip": "1", "dtype": "bf16"}
"""Every run has these options, unless it has its own."""


@dataclass(frozen=True)
class Run:
    name: str
    group: str
    options: Options
    peer: str | None = None
    """This script in peers/ trains in place of megatrain."""
    goal: tuple[float, float] | None = None
    """The run must reach the first figure, and aims for the second. They are tokens/s, or multiples of `against`."""
    against: str | None = None
    """The goal is relative to the run of this name. BASELINE means this same run by the last release."""
    steps: tuple[int, int] = (2, 3)
    """So many steps warm up, and then so many are timed."""
    vocabulary: int = 151_936
    chats: bool = False
    """The data is packed samples, in place of plain text."""

    @property
    def compared_with(self) -> str | None:
        return self.name + BASELINE if self.against == BASELINE else self.against

    def for_baseline(self) -> "Run":
        """Returns the run as another build repeats it. That build keeps frozen weights in bf16."""
        options = {name: value for name, value in self.options.items() if name != "frozen-format"}
        return replace(self, name=self.name + BASELINE, options=options, goal=None)


def beating(run: Run, must: float, aim: float) -> Run:
    """Gives a run a goal in multiples of the last release's speed."""
    return replace(run, goal=(must, aim), against=BASELINE)


def holding(run: Run) -> Run:
    return beating(run, 0.97, 1)


# These models have another vocabulary than Qwen2.5 and Qwen3.
GPT2_VOCABULARY = 50_257
GPT_OSS_VOCABULARY = 201_088
QWEN35_VOCABULARY = 248_320
MINIMAX_VOCABULARY = 200_064
KIMI_VOCABULARY = 163_840

QWEN_3B = {"preset": "qwen2.5-3b"}
QWEN_7B = {"preset": "qwen2.5-7b"}
MIXTURE = {"preset": "qwen3-30b-a3b"}
HYBRID = {"preset": "qwen3.5-9b"}
IN_24_GIB = {"gpu-memory": "24GiB"}
UNCLIPPED = {"clip": "0"}
ADAPTERS = {"lora": "16"}
EVERYDAY_BATCH = {"batch-size": "8"}  # It has 16,384 tokens.

TARGETS = [
    holding(Run("3b-24gib", "targets", QWEN_3B | IN_24_GIB)),
    holding(Run("7b-16gib", "targets", QWEN_7B | {"gpu-memory": "16GiB"})),
    beating(Run("7b", "targets", QWEN_7B), 0.97, 1.1),
    holding(Run("7b-unclipped", "targets", QWEN_7B | IN_24_GIB | UNCLIPPED | {"batch-size": "16"})),
]

LARGE_BATCH = QWEN_7B | {"seq-len": "1024", "batch-size": "512"}
GPT2 = {"preset": "gpt2", "seq-len": "1024", "batch-size": "64"}
PADDED = QWEN_3B | {"padded-attention": ""}
SPEED = [
    holding(Run("7b-large-batch", "speed", LARGE_BATCH)),
    beating(Run("7b-fp8", "speed", LARGE_BATCH | {"matmul": "fp8"}), 1.07, 1.15),
    holding(Run("7b-small-batch", "speed", QWEN_7B | {"batch-size": "4"})),
    holding(Run("gpt2", "speed", GPT2, vocabulary=GPT2_VOCABULARY)),
    holding(Run("3b", "speed", QWEN_3B)),
    Run("3b-chats", "speed", QWEN_3B, goal=(1.05, 1.12), against="3b", chats=True),
    Run("3b-padded-chats", "speed", PADDED, goal=(0.8, 0.9), against="3b-chats", chats=True),
]

# These need an H200 and 125 GiB of RAM.
GPT_120B = {"preset": "gpt-120b", "batch-size": "2"} | UNCLIPPED
LONG_SEQUENCE = QWEN_7B | UNCLIPPED | {"batch-size": "1", "seq-len": "524288"}
ADAFACTOR = {"optimizer": "adafactor"}
LARGE = [
    holding(Run("14b", "large", {"preset": "qwen2.5-14b"})),
    holding(Run("120b-adafactor", "large", GPT_120B | ADAFACTOR, steps=(2, 10), vocabulary=GPT2_VOCABULARY)),
    holding(Run("120b-10-layers", "large", GPT_120B | {"layers": "10"}, vocabulary=GPT2_VOCABULARY)),
    Run("7b-long-2-layers", "large", LONG_SEQUENCE | {"layers": "2", "save-level": "0"}, steps=(0, 1)),
    holding(Run("7b-long", "large", LONG_SEQUENCE, steps=(0, 1))),
]

QWEN_32B = {"preset": "qwen2.5-32b", "batch-size": "16"}
SMALL_MACHINE = {"preset": "qwen3-32b", "gpu-memory": "23GiB", "host-memory": "58GiB", "batch-size": "8"}
LORA = [
    Run("7b-lora", "lora", QWEN_7B | ADAPTERS, goal=(1.0, 1.2), against="peft"),
    Run("peft", "lora", QWEN_7B | ADAPTERS, peer="compiled.py"),
    Run("32b-lora", "lora", QWEN_32B | ADAPTERS | IN_24_GIB, goal=(2800, 3300)),
    # This one is there for its memory, which must stay within the plan's.
    Run("32b-lora-small-machine", "lora", SMALL_MACHINE | ADAPTERS, steps=(1, 2)),
]

LEAN_MIXTURE = MIXTURE | UNCLIPPED | {"optimizer": "adamw-bf16", "batch-size": "64"}
LEAN_GPT_OSS = {"preset": "gpt-oss-120b", "batch-size": "16"} | ADAFACTOR | UNCLIPPED
LARGE_GPT_OSS = LEAN_GPT_OSS | {"batch-size": "48"}
# Releases differ in whether a preset with adapters has a router loss, so the runs say that it has none.
MIXTURE_ADAPTERS = ADAPTERS | {"router-loss": "0"}
# The peer's 16 bytes a parameter leave room for no more layers.
SIX_LAYERS = MIXTURE | IN_24_GIB | {"layers": "6", "router-loss": "0"}
EXPERTS = [
    # The first three need an H200.
    beating(Run("mixture", "experts", LEAN_MIXTURE), 1.1, 1.25),
    beating(Run("gpt-oss", "experts", LEAN_GPT_OSS, vocabulary=GPT_OSS_VOCABULARY), 1.1, 1.3),
    holding(Run("gpt-oss-large-batch", "experts", LARGE_GPT_OSS, steps=(2, 6), vocabulary=GPT_OSS_VOCABULARY)),
    Run("mixture-lora", "experts", MIXTURE | MIXTURE_ADAPTERS | IN_24_GIB, goal=(12_000, 17_000)),
    Run("mixture-6-layers", "experts", SIX_LAYERS, goal=(2, 3), against="mixture-fsdp2"),
    Run("mixture-fsdp2", "experts", SIX_LAYERS, peer="fsdp2.py"),
]

# With adapters, the preset has its experts in MXFP4, as they were published. In bf16 it does not fit.
GPT_OSS_MXFP4 = {"preset": "gpt-oss-120b", "gpu-memory": "23GiB", "host-memory": "64GiB", "batch-size": "16"}
HYBRID_MIXTURE_NF4 = {"preset": "qwen3.5-35b-a3b", "frozen-format": "nf4", "batch-size": "8"} | IN_24_GIB
QWEN_8B_NF4 = {"preset": "qwen3-8b", "frozen-format": "nf4", "gpu-memory": "11GiB", "batch-size": "2"}
MIXTURE_LOSSLESS = MIXTURE | IN_24_GIB | {"frozen-format": "lossless", "batch-size": "8"}
ENCODINGS = [
    Run(
        "gpt-oss-mxfp4",
        "encodings",
        GPT_OSS_MXFP4 | MIXTURE_ADAPTERS,
        goal=(7000, 11_000),
        vocabulary=GPT_OSS_VOCABULARY,
    ),
    Run(
        "hybrid-mixture-nf4",
        "encodings",
        HYBRID_MIXTURE_NF4 | MIXTURE_ADAPTERS,
        goal=(2, 3),
        against=BASELINE,
        vocabulary=QWEN35_VOCABULARY,
    ),
    Run("8b-nf4", "encodings", QWEN_8B_NF4 | ADAPTERS, goal=(1.3, 1.8), against=BASELINE),
    Run("mixture-lossless", "encodings", MIXTURE_LOSSLESS | MIXTURE_ADAPTERS, goal=(1.15, 1.35), against=BASELINE),
]

# The mixtures have a whole H200.
TUNED_MIXTURE = MIXTURE | MIXTURE_ADAPTERS | EVERYDAY_BATCH
TUNED_HYBRID_MIXTURE = TUNED_MIXTURE | {"preset": "qwen3.5-35b-a3b"}
TUNED_EXPERTS = TUNED_MIXTURE | {"lora-targets": "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"}
TUNED_14B = {"preset": "qwen2.5-14b"} | ADAPTERS | IN_24_GIB | EVERYDAY_BATCH
EVERYDAY = [
    beating(Run("hybrid-mixture-everyday", "everyday", TUNED_HYBRID_MIXTURE, vocabulary=QWEN35_VOCABULARY), 1.5, 2),
    Run("mixture-everyday", "everyday", TUNED_MIXTURE, goal=(1.3, 1.5), against="mixture-peft"),
    Run("mixture-peft", "everyday", TUNED_MIXTURE, peer="compiled.py"),
    beating(Run("expert-adapters", "everyday", TUNED_EXPERTS), 2.2, 2.8),
    Run("14b-lora", "everyday", TUNED_14B, goal=(1, 1), against="unsloth"),
    Run("unsloth", "everyday", TUNED_14B, peer="offloaded_unsloth.py"),
    holding(Run("7b-lora-everyday", "everyday", QWEN_7B | ADAPTERS | EVERYDAY_BATCH)),
    holding(Run("7b-everyday", "everyday", QWEN_7B | EVERYDAY_BATCH)),
]

# These need an H200 and 125 GiB of RAM. With adapters, MiniMax M2 is in fp8 and Kimi's experts in int4, as published.
QWEN_397B = {"preset": "qwen3.5-397b-a17b", "frozen-format": "int4", "batch-size": "16"} | MIXTURE_ADAPTERS
MINIMAX = {"preset": "minimax-m2", "batch-size": "16"} | MIXTURE_ADAPTERS
# All 61 layers need 640 GiB of RAM. These few are placed as the whole model's plan places its layers, so their time
# gives that of the whole model.
AS_ALL_LAYERS = {"resident-tiles": "0", "save-level": "2", "activations": "host"}
KIMI = {"preset": "kimi-k2.5", "gpu-memory": "79GiB"} | AS_ALL_LAYERS | MIXTURE_ADAPTERS
LARGEST = [
    Run("397b", "largest", QWEN_397B, goal=(2500, 4500), steps=(2, 4), vocabulary=QWEN35_VOCABULARY),
    Run("minimax", "largest", MINIMAX, goal=(3000, 5500), vocabulary=MINIMAX_VOCABULARY),
    *(Run(f"kimi-{n}-layers", "largest", KIMI | {"layers": str(n)}, vocabulary=KIMI_VOCABULARY) for n in KIMI_LAYERS),
]

ONE_SEQUENCE = UNCLIPPED | {"seq-len": "131072", "batch-size": "1"}
FAMILIES = [
    Run("hybrid", "families", HYBRID, goal=(7500, 9500), vocabulary=QWEN35_VOCABULARY),
    Run("hybrid-long", "families", HYBRID | ONE_SEQUENCE, steps=(0, 1), vocabulary=QWEN35_VOCABULARY),
]

# 80 pairs have about the tokens of 32 full sequences.
DPO = QWEN_7B | {"objective": "dpo", "batch-size": "80"}
METHODS = [
    Run("sft", "methods", QWEN_7B, chats=True),
    Run("dpo", "methods", DPO, goal=(0.9, 0.9), against="sft", chats=True),
    Run("adamw", "methods", QWEN_7B | {"batch-size": "64"}),
    Run("muon", "methods", QWEN_7B | {"batch-size": "64", "optimizer": "muon"}, goal=(0.8, 0.8), against="adamw"),
]

PEERS = [Run(name, "peers", QWEN_3B, peer=f"{name}.py") for name in ("zero3", "fsdp2", "compiled")]

ABLATIONS = {
    "ring-1": {"ring-depth": "1"},
    "no-overlap": {"no-update-overlap": ""},
    "recompute": {"save-level": "0"},
}


def variants_of(base: Run) -> list[Run]:
    """Returns the runs of the groups ablation, sweep and scaling, each of which changes one option of `base`."""

    def variant(suffix: str, group: str, change: Options) -> Run:
        return Run(f"{base.name}-{suffix}", group, base.options | change)

    step_tokens = [4096 << doublings for doublings in range(8)]
    return [
        *(variant(name, "ablation", change) for name, change in ABLATIONS.items()),
        *(variant(f"{tokens}-tokens", "sweep", {"batch-size": str(tokens // SEQ_LEN)}) for tokens in step_tokens),
        *(variant(f"{layers}-layers", "scaling", {"layers": str(layers)}) for layers in (4, 40)),
    ]


def all_runs(base: Run) -> list[Run]:
    groups = [TARGETS, EVERYDAY, SPEED, LARGE, LORA, EXPERTS, ENCODINGS, LARGEST, FAMILIES, METHODS]
    return [run for group in (*groups, variants_of(base), PEERS) for run in group]
