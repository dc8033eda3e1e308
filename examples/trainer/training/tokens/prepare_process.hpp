// Runs megatrain-prepare. Each call starts one process, however many files there are, and waits for its end.
// If this process ends first, that one is told to stop. A call throws a `megatrain::Error` unless it
// succeeds.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace command {

using Paths = std::vector<std::filesystem::path>;

struct PrepareJob {
  Paths files;
  /// NAME.tokens, which only its owner may read. If the files mix text, samples or pairs, each form goes to a
  /// file of its own instead, such as NAME.1of2.tokens. It is empty if the files are only to be shown.
  std::filesystem::path out;
};

/// The program's standard output joins standard error, since ours may be JSON.
void run_prepare(const std::vector<PrepareJob>& jobs, std::vector<std::string> arguments);

struct FileQuery {
  /// `excluded` gives the same files as `held_out`, but does not tell the user of them.
  enum class Wanted : std::uint8_t { training, held_out, excluded };

  std::string name;  ///< A folder, a glob or a data set.
  Wanted wanted = Wanted::training;
};

/// The files behind each name. Those in the folders `outputs` are no data.
std::vector<Paths> find_files(const std::vector<FileQuery>& queries, const Paths& outputs,
                              bool as_version_0_1);

}  // namespace command
