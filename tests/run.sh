#!/usr/bin/env bash
# Sets the machine up, builds, and runs the tests. With --reference it also compares with PyTorch.
set -euo pipefail
case $* in
  "" | --reference) ;;
  *) echo "usage: tests/run.sh [--reference]" >&2 && exit 2 ;;
esac
# shellcheck source=cmake/setup.sh
source "$(dirname "$0")/../cmake/setup.sh"

need_nanobind
configure_main -DPython_EXECUTABLE="$cache/venv/bin/python" -Dnanobind_DIR="$nanobind/cmake" \
  -DMEGATRAIN_TEST_FOLDERS="${MEGATRAIN_TEST_FOLDERS:-}" -DMEGATRAIN_QUICK_BUILD="${MEGATRAIN_QUICK_BUILD:-OFF}"
read -ra targets <<< "${MEGATRAIN_TEST_TARGETS:-all}"
compile "$build" --target "${targets[@]}"

logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
export MEGATRAIN_BIN=$build/bin/megatrain
# The tests' matrices are small, and the idle threads of these libraries would spin.
export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1

# Runs one suite, and then prints its output in one piece.
run() {
  local log TIMEFORMAT="--- ${*: -1}: %0R s, %0U + %0S s of CPU time"
  log=$(mktemp "$logs/XXXXXX.log")
  # Outside a subshell, `time` would also count a suite in the background that ends meanwhile.
  (time "$@") > "$log" 2>&1 || echo "FAILED: $*" >> "$logs/failed"
  flock "$logs" cat "$log"
}
# One process for each folder that has helper modules of its own.
run_pytest() { run python -m pytest -q -p no:cacheprovider --basetemp "$(mktemp -d "$logs/XXXXXX")" --durations=5 "$@"; }

need_python_packages test
[[ $* != --reference ]] || need_python_packages reference

# Many of these tests mostly wait for other processes, so they run beside all the others.
run_pytest tests/command &
run_pytest tests/prepare
run_pytest tests/concepts tests/package tests/plot
[[ $* != --reference ]] || run_pytest tests/reference
run "$build/bin/megatrain-tests"
if has_nvcc && [[ " ${targets[*]} " == *" "@(all|megatrain-tests-cuda)" "* ]]; then
  run "$build/bin/megatrain-tests-cuda"
else
  echo "Skipped the GPU tests, which this build does not have."
fi
wait

if [[ -f $logs/failed ]]; then
  cat "$logs/failed" >&2
  exit 1
fi
echo "All tests passed."
