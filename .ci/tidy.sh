#!/usr/bin/env bash
# clang-tidy on the library, the programs and the tests. It parses and matches the library anew for every translation
# unit, so the files are joined into one for the host and one for CUDA. Names must not clash within one.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"
need_build_packages
need_python_packages lint
need_nanobind

folder=$(fresh_folder tidy)
units=()

# unit NAME PATTERN [FIRST LINE]: all sources whose path matches.
unit() {
  local files
  mapfile -t files < <(sources 'hpp|cpp|cu' | grep -P "$2")
  units+=("$folder/$1")
  { echo "${3:-}" && joined "${files[@]}"; } > "$folder/$1"
}

flags=(-std=c++20 -I"$PWD"/{.,include,tests,examples/trainer,examples/tutorial} -DDOCTEST_CONFIG_SUPER_FAST_ASSERTS
  '-DMEGATRAIN_COMMAND_VERSION="0"' -DMEGATRAIN_MPI)
mapfile -t -O ${#flags[@]} flags < <(mpi_flags)
flags+=(-isystem"$nanobind/include" -isystem"$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')")
host_sources='^include/(?!.*/cuda/).*hpp$|^tests/(support/.*|package/.*|.*_test)\.cpp$|^examples/(?!tutorial/|gpt_120b/).*cpp$'
unit host.cpp "$host_sources" '#define MEGATRAIN_OPENBLAS'
if with_nvcc "clang-tidy on the CUDA code"; then
  need_cudnn_frontend
  need_cutlass
  flags+=(-isystem"$(cuda_root)/include" -isystem"$cudnn_frontend/include" -isystem"$cutlass_headers")
  mkdir "$folder/cuda"
  # clang cannot read nvcc's options, so it gets its own.
  printf '%s\n' "${flags[@]}" -xcuda --cuda-host-only --cuda-gpu-arch=sm_90 --cuda-path="$(cuda_root)" \
    -Wno-unknown-cuda-version -isystem"$(cuda_root)/include/cccl" -DMEGATRAIN_{CUDNN,CUTLASS,NCCL,TEST_CUDA} \
    > "$folder/cuda/compile_flags.txt"
  unit cuda/device.cu 'cu$|^include/.*cpp$'
fi
unit main.cpp '^tests/main.cpp$' # It has doctest's own implementation, which the tests should not see.

printf '%s\n' "${flags[@]}" > "$folder/compile_flags.txt"
printf '%s\n' "${units[@]}" | in_parallel clang-tidy --quiet --experimental-custom-checks --config-file=.clang-tidy
