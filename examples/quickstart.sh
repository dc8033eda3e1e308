#!/usr/bin/env bash
# Sets the machine up, installs megatrain into the virtual environment .venv/, fine-tunes SmolLM2-135M on
# examples/chats.jsonl, and asks the result a question: on the GPU if there is one, and else on the CPU. Its arguments
# are further options for the training run, which gets a new folder under runs/.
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

# The question goes to the run's folder and to its backend, and the arguments may name either.
run=runs/quickstart backend=auto previous=
for ((number = 2; ; number++)); do
  [[ -e $run ]] || break
  run=runs/quickstart-$number
done
for word; do
  [[ $word != --*=* ]] || previous=${word%%=*} word=${word#*=}
  [[ $previous != --out ]] || run=$word
  [[ $previous != --backend ]] || backend=$word
  previous=$word
done
.venv/bin/megatrain train --model "$model" --data examples/chats.jsonl --out "$run" --eval-split 0.15 "$@"
.venv/bin/megatrain generate --model "$run" --backend "$backend" --prompt "What is a GPU?"
echo "For runs of your own, first: source $PWD/.venv/bin/activate"
