# What the scripts of CI share. They source it.
# shellcheck shell=bash source=cmake/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cmake/setup.sh"

sources() { (shopt -s globstar && printf '%s\n' {bench,cmake,examples,include,tests}/**) | grep -E "\.($1)$"; }
headers() { sources "$1" | sed -n 's|^include/||p'; }
in_parallel() { xargs --no-run-if-empty --delimiter='\n' --max-args=1 --max-procs="$jobs" "$@"; }
cuda_root() { nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^#\$ TOP=//p'; }
mpi_flags() { mpicc --showme:compile | sed 's/-I/-isystem/g' | tr ' ' '\n'; }
with_nvcc() { has_nvcc || ! echo "SKIPPED without nvcc: $1"; }
# Prints one translation unit that includes the files. Each `main` gets another name.
joined() {
  local file number=0
  for file; do printf '#define main main_%d // NOLINT\n#include "%s"\n#undef main\n' $((number++)) "$file"; done
}
fresh_folder() { rm -rf "${build:?}/$1" && mkdir -p "$build/$1" && echo "$build/$1"; }
