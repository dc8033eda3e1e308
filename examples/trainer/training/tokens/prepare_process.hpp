// Runs megatrain-prepare, the Python program that finds and tokenizes data (python/megatrain/prepare/).
//
// Each function starts one process, however many files there are, and waits for its end. If this process ends
// first, the other one is told to stop. A function throws a `megatrain::Error` unless the program succeeds.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "training/support/files.hpp"

namespace command {

/// Files that are tokenized together.
struct PrepareJob {
  Paths files{};
  /// The token file to write, NAME.tokens, which only its owner may read. If the files mix text, samples and
  /// pairs, each form goes to a file of its own instead, such as NAME.1of2.tokens. The path is empty if the
  /// files are only to be shown.
  std::filesystem::path out{};
};

/// Runs the jobs. All that the program prints goes to standard error, since standard output may be carrying
/// JSON.
void run_prepare(const std::vector<PrepareJob>& jobs, std::vector<std::string> arguments);

/// A name whose files are wanted.
struct FileQuery {
  /// Which split is wanted. `excluded` gives the same files as `held_out`, but does not tell the user of
  /// them.
  enum class Wanted : std::uint8_t { training, held_out, excluded };

  std::string name{};  ///< A folder, a glob or a data set.
  Wanted wanted = Wanted::training;
};

/// Returns the files of each query, without any that are among `outputs` or lie in them. With
/// `as_version_0_1`, a name gives the files that it gave in that version.
std::vector<Paths> find_files(const std::vector<FileQuery>& queries, const Paths& outputs,
                              bool as_version_0_1);

}  // namespace command
