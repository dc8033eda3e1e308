#!/usr/bin/env bash
# Takes the library in each of the four ways, outside the checkout, and trains a model with it. The programs are
# the tutorial's, which check their own results. Compiling is what takes the time, so nothing is optimised, the ways
# share the programs out between them, and those that need a whole trainer are compiled as one.
set -euo pipefail
# shellcheck source=tests/package/scratch.sh
source "$(dirname "$0")/scratch.sh"
cp megatrain/examples/tutorial/*pp megatrain/tests/package/{CMakeLists.txt,settings.cmake,all_examples.cpp} .
cp 1_streaming.cpp on_gpu.cpp
cp -r megatrain/tests/command/fixtures/defaults-0.1/mistral/base pretrained
# With megatrain::cuda this must not compile. Left to itself, nvcc only warns.
printf '#include <algorithm>\n__host__ __device__ float relu(float x) { return std::max(x, 0.0F); }\n' > host_call.cu

read -ra warnings <<< "-Wall -Wextra ${CXXFLAGS:-}"
[[ ${MEGATRAIN_WERROR:-OFF} == OFF ]] || warnings+=(-Werror)

echo "--- -I include, with ${CXX:-g++}"
for example in [124]_*.cpp; do # CMake builds the others.
  "${CXX:-g++}" -std=c++20 "${warnings[@]}" -Wpedantic -I megatrain/include "$example" -o example
  ./example
done

gpu=OFF
has_gpu=false
if has_nvcc; then
  gpu=ON
  # A binary for sm_80 holds PTX too, which every later GPU runs.
  export CUDAARCHS=80
  if nvidia-smi > /dev/null 2>&1 || [[ -v MEGATRAIN_REQUIRE_GPU ]]; then
    echo "--- -I include, with nvcc"
    nvcc -std=c++20 -arch=sm_80 -Werror all-warnings "${warnings[@]/#/-Xcompiler=}" -I megatrain/include \
      -ccbin mpicxx -x cu all_examples.cpp -lcublasLt -lnccl -o all_examples
    ./all_examples pretrained tuned-on-gpu || fail "the examples on the GPU"
    has_gpu=true
  else
    echo "SKIPPED without a GPU: running the examples on it. CI's stage 'kernels' compiles them."
  fi
else
  echo "SKIPPED without nvcc: the examples for the GPU, and megatrain::cuda"
fi

arguments=()
# use NAME WAY GPU [CMAKE OPTION...]
use() {
  echo "--- $1"
  quietly cmake -S . -B "$1" -G Ninja -DWAY="$2" -DGPU="$3" -DCMAKE_CXX_FLAGS="${warnings[*]} -Wpedantic" \
    --trace --trace-redirect=trace "${@:4}"
  if grep -E '/megatrain(-src)?/.*\): +(execute_process|file\(DOWNLOAD|FetchContent|ExternalProject)' trace; then
    fail "megatrain ran a program or downloaded something"
  fi
  if grep -- "-isystem[ =]$work" "$1/build.ninja"; then fail "as system headers, they would hide nvcc's warnings"; fi
  quietly cmake --build "$1" --parallel 1
  "$1/train" "${arguments[@]}" | tail -n 1
  [[ $3 == ON ]] || return 0
  if $has_gpu; then "$1/on-gpu"; fi
  cmake --build "$1" --target host-call > log 2>&1 || true
  grep -q 'error: calling a constexpr __host__ function' log || { cat log && fail "a host call in a kernel passed"; }
}

cp 3_optimizer.cpp train.cpp
use subdirectory add_subdirectory "$gpu"

cp 4_own_loop.cpp train.cpp
commit_the_copy
use fetched FetchContent OFF -DMEGATRAIN_URL="file://$work/megatrain" -DMEGATRAIN_COMMIT="$(git_in_copy rev-parse HEAD)"

quietly cmake -S megatrain -B library -G Ninja -DMEGATRAIN_{CUDA,COMMAND,RANKS,TESTS}=OFF
quietly cmake --install library --prefix prefix
quietly cpack --config library/CPackConfig.cmake -B archive
mkdir unpacked
tar -xf archive/megatrain-*.tar.gz -C unpacked --strip-components=1
rm -rf megatrain library
cp all_examples.cpp train.cpp
arguments=(pretrained tuned)
use installed find_package OFF -DCMAKE_PREFIX_PATH="$work/prefix" -DRANKS=ON
mpirun --allow-run-as-root --oversubscribe --mca btl self,vader --mca oob_tcp_if_include lo -np 3 installed/train
arguments=()
cp 2_layer.cpp train.cpp
rm -rf prefix
use archived find_package "$gpu" -DCMAKE_PREFIX_PATH="$work/unpacked"

echo "--- a request for any earlier version is met, and none for a later one"
quietly cmake -B archived -DVERSION=0.0.1
cmake -B archived -DVERSION=999 > log 2>&1 || true
grep -q 'requested version "999"' log || { cat log && fail "a request for a later version was met"; }
echo "All four ways in trained a model."
