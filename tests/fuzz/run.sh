#!/usr/bin/env bash
# tests/fuzz/run.sh [SECONDS [TARGET...]]
# Runs libFuzzer on the file readers under AddressSanitizer and UndefinedBehaviorSanitizer, each for that much CPU
# time. The corpus stays in build/fuzz/TARGET, so a later run goes on from it. See docs/internals.md.
set -euo pipefail
# shellcheck source=cmake/setup.sh
source "$(dirname "$(realpath "$0")")/../../cmake/setup.sh"

seconds=${1:-600}
mapfile -t targets < <(basename --suffix=_target.hpp tests/fuzz/*_target.hpp)
for target in "${@:2}"; do
  if [[ ! -f tests/fuzz/${target}_target.hpp ]]; then
    echo "There is no target '$target'. The targets are: ${targets[*]}" >&2
    exit 2
  fi
done
if [[ ! $seconds =~ ^[1-9][0-9]*$ ]]; then
  echo "'$seconds' is no number of seconds. Usage: tests/fuzz/run.sh [SECONDS [TARGET...]]" >&2
  exit 2
fi
(($# < 2)) || targets=("${@:2}")

need_clang
need_system_packages nlohmann-json3-dev ccache
export UBSAN_OPTIONS=print_stacktrace=1

for target in "${targets[@]}"; do
  echo "=== $target"
  folder=$build/fuzz/$target
  mkdir -p "$folder"
  options=("-fsanitize=fuzzer,address,undefined" -fno-sanitize-recover=all -pthread)
  ccache "clang++-$clang_version" "${options[@]}" -std=c++20 -O1 -gline-tables-only -Wall -Wextra -D_GLIBCXX_ASSERTIONS \
    -Iinclude -Itests "-DFUZZ_HEADER=\"fuzz/${target}_target.hpp\"" "-DFUZZ_TARGET=${target^}Target" \
    -c tests/fuzz/fuzzer.cpp -o "$folder/fuzzer.o"
  "clang++-$clang_version" "${options[@]}" -Wl,--wrap=mmap,--wrap=munmap "$folder/fuzzer.o" -o "$folder/fuzzer"
  # The time-out, which finds hangs, counts wall time.
  MEGATRAIN_FUZZ_SEEDS=$folder MEGATRAIN_FUZZ_SECONDS=$seconds "$folder/fuzzer" "$folder/corpus" \
    -dict="$folder/words" -artifact_prefix="$folder/" -max_len=8192 -timeout=300 -malloc_limit_mb=512 \
    -print_final_stats=1 -print_funcs=0
  echo "$target survived $seconds s of CPU time"
done
