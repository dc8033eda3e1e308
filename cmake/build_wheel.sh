#!/usr/bin/env bash
# Builds the wheel that can be handed to others, into dist/. It has kernels for sm_80 to sm_120, and needs no CUDA
# Toolkit, MPI or OpenBLAS. The argument is the Python to build for; from 3.12 on, one wheel serves all later versions.
set -euo pipefail
python=$(command -v "${1:-python3}") || { echo "usage: cmake/build_wheel.sh [PYTHON]" >&2 && exit 2; }
python=$(realpath "$python")
# shellcheck source=cmake/setup.sh
source "$(dirname "$0")/setup.sh"
need_pip_build_packages "$python"

# The tools keep their paths from one build to the next, so a second build compiles only what has changed.
version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
tools=$cache/wheel-$version
folder=$build/wheel-$version
[[ -x $tools/bin/pip ]] || "$python" -m venv "$tools"
PATH=$tools/bin:$PATH
export MEGATRAIN_CUDA=PYPI
pip_install 'scikit-build-core>=1.2,<2' "nanobind==$nanobind_version" auditwheel patchelf cmake ninja
mapfile -t packages < <(cd cmake && python -c '
import build_backend as backend
print(*backend.Build({}).requirements(), backend.MPI_PACKAGE, sep="\n")')
pip_install "${packages[@]}"

# Machine code runs on all later cards of its major version, and the driver compiles the last PTX for cards to come.
export CUDAARCHS='80-real;90-real;100-real;120'
export NVCC_APPEND_FLAGS="-Xfatbin=-compress-all --compress-mode=size --threads=$jobs ${NVCC_APPEND_FLAGS:-}"
rm -rf "$folder/untagged"
with_fast_malloc python -m pip wheel --verbose --no-build-isolation --no-deps --wheel-dir "$folder/untagged" \
  --config-settings build-dir="$folder" --config-settings cmake.define.MEGATRAIN_OPENBLAS=OFF .

# This tags the wheel with the oldest glibc and libstdc++ that it runs on.
auditwheel repair --wheel-dir dist --exclude={libcublasLt,libcudnn,libnvrtc,libnccl,libmpi}'.so.*' "$folder"/untagged/*.whl
