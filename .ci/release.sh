#!/usr/bin/env bash
# What was written against the last release keeps working. Its programs come from git, unchanged, and meet today's
# headers. They are compiled as far as their templates' instances. Status 77 says that the commit is missing.
set -euo pipefail
# shellcheck source=.ci/common.sh
source "$(dirname "$0")/common.sh"
need_build_packages
need_system_packages git

release=832625985fecd8970cf9627b171527652cf9f2c2
if ! git cat-file -e "$release^{commit}" 2> /dev/null; then
  echo "SKIPPED the release's programs: this copy lacks its commit, ${release:0:7}. In a shallow clone, run" \
    "'git fetch --unshallow'. In place of an unpacked archive, use a clone of the repository."
  exit 77
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git archive "$release" examples/tutorial examples/gpt_120b tests/package | tar -x -C "$work"

read -ra cxx <<< "${CXX:-c++} -std=c++20 -Iinclude -Wall -Wextra -Wpedantic -Werror -pthread ${CXXFLAGS:-}"

mapfile -t mpi < <(mpi_flags)
joined "$work/tests/package/all_examples.cpp" "$work"/examples/gpt_120b/{main,mixture}.cpp > "$work/programs.cpp"
"${cxx[@]}" "${mpi[@]}" -fsyntax-only -I"$work/examples/tutorial" "$work/programs.cpp"
echo "The release's programs build against today's headers."
