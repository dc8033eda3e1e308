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
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
export MEGATRAIN_BIN=$build/bin/megatrain
# The tests' matrices are small, and the idle threads of these libraries would spin.
export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1

# Many tests mostly wait for other processes, so the suites run side by side. Each prints its output when it ends.
start() {
  local log
  log=$(mktemp "$logs/XXXXXX.log")
  {
    local TIMEFORMAT="--- $*: %0R s, %0U + %0S s of CPU time"
    { time "$@"; } > "$log" 2>&1 || echo "FAILED: $*" >> "$logs/failed"
    flock "$logs" cat "$log"
  } &
}
# One process for each folder that has helper modules of its own.
start_pytest() { start python -m pytest -q -p no:cacheprovider --basetemp "$(mktemp -d "$logs/XXXXXX")" --durations=5 "$@"; }

compile "$build" --target megatrain
need_python_packages test
[[ $* != --reference ]] || need_python_packages reference
read -ra targets <<< "${MEGATRAIN_TEST_TARGETS:-all}"
! has_nvcc || compile "$build" --target megatrain-cpu
start_pytest tests/command
[[ $* != --reference ]] || start_pytest tests/reference

compile "$build" --target "${targets[@]}" || echo "FAILED: the build" >> "$logs/failed"
start_pytest tests/prepare
start_pytest tests/concepts tests/package tests/plot
start "$build/bin/megatrain-tests" ${MEGATRAIN_TEST_FILES:+"--source-file=$MEGATRAIN_TEST_FILES"}
if has_nvcc; then
  start "$build/bin/megatrain-tests-cuda"
else
  echo "Skipped the GPU tests: this build is without CUDA."
fi
start "$build/bin/gpt-120b-cpu" docs/architecture.md --small --steps 2
start "$build/bin/gpt-120b-cpu" docs/architecture.md --small --adafactor --steps 2
start "$build/bin/moe-120b-cpu" docs/architecture.md --small --adafactor --steps 2
wait

if [[ -f $logs/failed ]]; then
  cat "$logs/failed" >&2
  exit 1
fi
echo "All tests passed."
