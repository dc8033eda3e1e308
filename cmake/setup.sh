# The set-up that examples/quickstart.sh, tests/run.sh, .ci/run and build_wheel.sh share. They source it. It installs
# only what is missing: system packages with apt, and all else under .cache/.
# shellcheck shell=bash

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
build=$(realpath -m "${MEGATRAIN_BUILD_DIR:-build}")
cache=$(realpath -m "${MEGATRAIN_CACHE_DIR:-.cache}")
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
# Importing transformers takes more than twice as long without byte-code, which has a place outside the sources.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$cache/pycache
if ! command -v nvcc > /dev/null && [[ -x ${CUDA_PATH:-/usr/local/cuda}/bin/nvcc ]]; then
  PATH=$PATH:${CUDA_PATH:-/usr/local/cuda}/bin
fi

has_nvcc() { [[ ${MEGATRAIN_CUDA:-ON} != OFF ]] && command -v nvcc > /dev/null; }

need_system_packages() {
  if ! command -v apt-get > /dev/null; then
    echo "This system has no apt. Going on in the hope that it has the equivalents of: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2> /dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    as_root=(sudo)
    if ! command -v sudo > /dev/null; then
      echo "Packages are missing, and there is no sudo. As root, run: apt-get install ${missing[*]}" >&2
      exit 1
    fi
  fi
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq || echo "Some package lists could not be updated; trying with the rest." >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

need_build_packages() {
  need_system_packages g++ cmake ninja-build libopenblas-dev libcli11-dev nlohmann-json3-dev \
    libtomlplusplus-dev doctest-dev libopenmpi-dev openmpi-bin
}

# Debian 12's default clang cannot read the standard library's ranges.
clang_version=${MEGATRAIN_CLANG_VERSION:-19}

need_clang() {
  need_system_packages "clang-$clang_version" "libclang-rt-$clang_version-dev" binutils
  ASAN_SYMBOLIZER_PATH=$(command -v addr2line)
  export ASAN_SYMBOLIZER_PATH
}

# Makes the virtual environment if need be, and puts it first on PATH.
need_python() {
  if ! "$cache/venv/bin/python" -c 'import pip' 2> /dev/null; then
    local python=${MEGATRAIN_PYTHON:-python3}
    "$python" -c 'import ensurepip' 2> /dev/null || need_system_packages python3 python3-venv ca-certificates
    "$python" -m venv --clear "$cache/venv"
  fi
  [[ $PATH == "$cache/venv/bin:"* ]] || PATH=$cache/venv/bin:$PATH
}

pip_install() { python -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

# uv unpacks PyTorch several times faster. It does not read pip's settings, so not where those name an index.
quick_install() {
  [[ $(python -m pip config list) != *index* ]] && pip_install uv==0.13.15 &&
    uv pip install --quiet --no-cache --python "$cache/venv/bin/python" -r "$1"
}

# Installs one of the pinned lists in tests/requirements/, unless the environment has this version of it.
need_python_packages() {
  need_python
  local list=tests/requirements/$1.txt installed=$cache/venv/$1.txt
  cmp -s "$list" "$installed" && return
  {
    flock 9 # The stages of CI ask at the same time.
    cmp -s "$list" "$installed" && return
    echo "Installing $list into $cache/venv"
    quick_install "$list" || pip_install -r "$list" || return
    cp "$list" "$installed"
  } 9> "$cache/packages.lock"
}

cudnn_frontend_version=1.23.0
cudnn_frontend=$cache/cudnn-frontend-$cudnn_frontend_version
cutlass_version=4.2.0.0
cutlass=$cache/cutlass-$cutlass_version
cutlass_headers=$cutlass/cutlass_library/source/include

# need_headers FOLDER HEADER PACKAGE LOSS: unpacks a Python package of which only the headers are used, unless the
# header is there. Without it the build goes on.
need_headers() {
  [[ -f $2 ]] && return
  need_python
  {
    flock 9
    [[ -f $2 ]] || pip_install --no-deps --upgrade --target "$1" "$3" || echo "$3 could not be installed, so $4." >&2
  } 9> "$cache/headers.lock"
}

need_cudnn_frontend() {
  need_headers "$cudnn_frontend" "$cudnn_frontend/include/cudnn_frontend.h" \
    "nvidia-cudnn-frontend==$cudnn_frontend_version" "attention will run tiled"
}

need_cutlass() {
  need_headers "$cutlass" "$cutlass_headers/cutlass/version.h" "nvidia-cutlass==$cutlass_version" \
    "experts will be multiplied one by one"
}

nanobind_version=3.1.0
nanobind=$cache/nanobind-$nanobind_version/nanobind

has_python_headers() {
  "$1" -c 'import os, sys, sysconfig; sys.exit(not os.path.isfile(sysconfig.get_path("include") + "/Python.h"))'
}

need_python_headers() {
  need_python
  has_python_headers python || need_system_packages python3-dev
}

# need_pip_build_packages PYTHON: what pip needs from the system to build megatrain in a virtual environment of that
# Python. With the three parsers installed, the build downloads nothing but packages of PyPI.
need_pip_build_packages() {
  local packages=(g++ libcli11-dev nlohmann-json3-dev libtomlplusplus-dev)
  "$1" -c 'import ensurepip' 2> /dev/null || packages+=(python3 python3-venv ca-certificates)
  has_python_headers "$1" 2> /dev/null || packages+=(python3-dev)
  need_system_packages "${packages[@]}"
}

need_nanobind() {
  need_python_headers
  need_headers "$(dirname "$nanobind")" "$nanobind/include/nanobind/nanobind.h" "nanobind==$nanobind_version" \
    "there will be no module for Python"
}

# configure FOLDER [CMAKE OPTION...]
configure() {
  need_build_packages
  local generator=(-G Ninja)
  [[ ! -f $1/CMakeCache.txt ]] || generator=()
  # A warning that a newer compiler invents should not stop a user. CI turns this on.
  cmake -S . -B "$1" "${generator[@]}" -DMEGATRAIN_WERROR="${MEGATRAIN_WERROR:-OFF}" "${@:2}"
}

# Runs a command that starts compilers. They are faster with mimalloc, or failing that with huge pages.
with_fast_malloc() {
  local mimalloc=(/usr/lib/*/libmimalloc.so.[0-9])
  if [[ -f ${mimalloc[0]} ]]; then
    LD_PRELOAD=${mimalloc[0]} MIMALLOC_LARGE_OS_PAGES=1 "$@"
  else
    GLIBC_TUNABLES=glibc.malloc.hugetlb=1 "$@"
  fi
}

compile() { with_fast_malloc cmake --build "$1" --parallel "$jobs" "${@:2}"; }

# configure_main [CMAKE OPTION...]: the main build, with CUDA where nvcc is found.
configure_main() {
  if has_nvcc; then
    need_cudnn_frontend
    need_cutlass
    configure "$build" -DMEGATRAIN_CUDA=ON -DCMAKE_INCLUDE_PATH="$cudnn_frontend/include;$cutlass_headers" \
      -DCMAKE_CUDA_FLAGS_RELEASE="${MEGATRAIN_CUDA_HOST_FLAGS:--O3} -DNDEBUG" "$@"
  else
    configure "$build" -DMEGATRAIN_CUDA=OFF "$@"
  fi
}
