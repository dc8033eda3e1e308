#!/usr/bin/env bash
# Sets the machine up, builds, and runs the tests. With --reference it also compares with PyTorch.
set -euo pipefail
case $* in
  "" | --reference) ;;
  *) echo "usage: tests/run.sh [--reference]" >&2 && exit 2 ;;
esac
# shellcheck source=cmake/setup.sh
source "$(dirname "$0")/../cmake/setup.sh"

configure_main
read -ra targets <<< "${MEGATRAIN_TEST_TARGETS:-all}"
compile "$build" --target "${targets[@]}"
need_python_packages test
export MEGATRAIN_BIN=$build/bin/megatrain

failed=()
run() { "$@" || failed+=("$*"); }

run "$build/bin/megatrain-tests"
if has_nvcc; then
  run "$build/bin/megatrain-tests-cuda"
else
  echo "Skipped the GPU tests: this build is without CUDA."
fi
run "$build/bin/gpt-120b-cpu" docs/architecture.md --small --steps 2
run "$build/bin/gpt-120b-cpu" docs/architecture.md --small --adafactor --steps 2
run "$build/bin/moe-120b-cpu" docs/architecture.md --small --adafactor --steps 2
# One folder at a time: each has helper modules of its own.
run python -m pytest -q tests/concepts tests/package tests/plot
run python -m pytest -q tests/prepare
run python -m pytest -q --durations=10 tests/command
if [[ $* == --reference ]]; then
  need_python_packages reference
  run python -m pytest -q --durations=10 tests/reference
fi

if ((${#failed[@]} > 0)); then
  printf 'FAILED: %s\n' "${failed[@]}" >&2
  exit 1
fi
echo "All tests passed."
