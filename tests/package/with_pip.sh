#!/usr/bin/env bash
# Installs the programs with pip into a new virtual environment, from a git URL or from a wheel, and fine-tunes
# SmolLM2 on the example file, outside the checkout, by the command and from Python.
# SKBUILD_CMAKE_DEFINE reaches the build.
set -euo pipefail
case $* in
  git | wheel) ;;
  *) echo "usage: tests/package/with_pip.sh git|wheel" >&2 && exit 2 ;;
esac
# shellcheck source=tests/package/scratch.sh
source "$(dirname "$0")/scratch.sh"
need_python_headers
cp megatrain/examples/chats.jsonl .
export SKBUILD_BUILD_DIR=build CCACHE_BASEDIR=$work/megatrain # To ccache, the copy then looks like the checkout.

python -m venv --without-pip environment
install=(python -m pip --python environment/bin/python install --quiet --disable-pip-version-check --no-compile)
if [[ $1 == git ]]; then
  commit_the_copy
  "${install[@]}" "git+file://$work/megatrain"
else
  python -m pip wheel --quiet --disable-pip-version-check --no-deps ./megatrain
  "${install[@]}" megatrain-*-linux_*.whl
fi
rm -rf megatrain
libraries=(environment/lib/python*/site-packages/megatrain/lib)

# The environment is not activated: each program must find its own Python.
unset PYTHONPATH
PATH=/usr/bin:/bin

environment/bin/megatrain --version | tee version
if grep -q '^CUDA  *no' version; then
  compgen -G 'environment/lib/python*/site-packages/megatrain-*+cpu.dist-info' || fail "pip did not say that it is for the CPU"
fi
if ldd "${libraries[0]}/megatrain" | grep libmpi; then fail "one rank needs MPI"; fi
# Two ranks load the wheel's library for MPI.
environment/bin/megatrain train --preset tiny --layers 1 --data version --backend cpu --gpus 2 --out ranks \
  --seq-len 16 --batch-size 2 --steps 1 --export none --no-sample

download() { environment/bin/hf download "$1" '*.json' '*.txt' '*.jinja' tokenizer.model 'model*.safetensors'; }
model=(--model HuggingFaceTB/SmolLM2-135M-Instruct)
if ! download "${model[1]}" > log 2>&1; then
  grep -qE "'40[34] " log || { cat log && fail "downloading ${model[1]}"; }
  echo "SKIPPED ${model[1]}, which this mirror of the hub lacks. GPT-2 stands in."
  model=(--model openai-community/gpt2 --chat-template plain)
  quietly download "${model[1]}"
fi
environment/bin/megatrain train "${model[@]}" --data chats.jsonl --out run \
  --seq-len 128 --batch-size 1 --steps 3 --warmup 1 --eval-split 2
environment/bin/megatrain-prepare --model run/model --out chats.tokens chats.jsonl
environment/bin/megatrain-plot run --out run.svg --tensorboard events
environment/bin/python - "${model[@]}" << 'PYTHON'
import json
import sys

import megatrain

first, *_, last = map(json.loads, open("run/metrics.jsonl"))
assert last["eval_loss"] < first["initial_eval_loss"] - 0.1, (first, last)

# The tokens are in the cache by now, and one step is enough to show that it is the same run.
options = {name.removeprefix("--"): value for name, value in zip(sys.argv[1::2], sys.argv[2::2])}
options |= {"data": "chats.jsonl", "seq_len": 128, "batch_size": 1, "steps": 1, "eval_split": 2, "export": "none"}
(same,) = megatrain.train(out="from-python", **options).metrics
assert [same[name] for name in ("loss", "grad_norm")] == [first[name] for name in ("loss", "grad_norm")], (same, first)
PYTHON
echo "The programs and the package that pip installed fine-tuned a model."
