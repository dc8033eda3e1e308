#!/usr/bin/env bash
# Sets the machine up, installs megatrain into the virtual environment .venv/, and fine-tunes SmolLM2-135M on
# examples/chats.jsonl: on the GPU if there is one, and else on the CPU. Its arguments are further options for that
# run, which gets a new folder under runs/.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "$0")/../cmake/setup.sh"
unset PYTHONPYCACHEPREFIX # The environment is the user's, so its byte-code belongs in it.

python=${MEGATRAIN_PYTHON:-python3}
need_pip_build_packages "$python"
[[ -x .venv/bin/pip ]] || "$python" -m venv .venv
echo "Installing megatrain into .venv/. Compiling it takes some minutes."
.venv/bin/pip install --disable-pip-version-check .
.venv/bin/megatrain --version

model=HuggingFaceTB/SmolLM2-135M-Instruct
.venv/bin/hf download "$model" '*.json' '*.txt' '*.jinja' tokenizer.model 'model*.safetensors'
.venv/bin/megatrain train --model "$model" --data examples/chats.jsonl --eval-split 0.15 "$@"
echo "For runs of your own, first: source $PWD/.venv/bin/activate"
