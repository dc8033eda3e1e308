// The file that `megatrain generate --out` writes. Its lines are in the order of the prompts, although the
// completions end in any order, and a kill loses none that had ended.
//
//     FILE          the lines so far, each of which is final
//     FILE.resume   exists until FILE is complete. Its first line has the notes on how the completions are
//                   drawn. Each other one is a line that waits for an earlier one, behind its number in FILE
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "app/folder/file_lock.hpp"
#include "training/options/options.hpp"
#include "training/support/notes.hpp"
#include "training/support/output_file.hpp"

namespace command {

/// What the finished file will have.
struct ExpectedLines {
  Index count = 0;
  /// Returns what the line with this number begins with. Numbers count from 0.
  std::function<std::string(Index)> start_of{};
  /// Returns the notes on all that decides the completions. It may take long, and is called only for a file.
  std::function<Notes()> identity{};
};

/// Takes the lines in any order, and writes them in their own. Without --out, it prints them. It changes no
/// file before `begin`, so a run that cannot start replaces nothing.
///
///     GeneratedFile file(options);
///     file.expect(lines);
///     file.begin();
///     for (...) if (!file.has(number)) file.add(number, line);
///     file.finish();
class GeneratedFile {
 public:
  /// Throws if the file cannot be written, is in use, or has content that may be neither resumed nor
  /// replaced.
  explicit GeneratedFile(const Options& options);

  /// Under --resume, this finds the lines that are there already, and throws if they belong to other prompts
  /// or were drawn in another way.
  void expect(ExpectedLines lines);

  /// Whether the lines go to a file that --resume can go on with, and not to a pipe or a terminal.
  [[nodiscard]] bool is_resumable() const { return is_resumable_; }
  [[nodiscard]] bool has(Index number) const { return number < written_ || waiting_.contains(number); }
  /// Returns the number of lines that `has` is true of.
  [[nodiscard]] Index lines() const { return written_ + std::ssize(waiting_); }

  void begin();
  /// `line` ends with its line break.
  void add(Index number, std::string line);
  /// Makes the lines durable. If all are there, it also removes FILE.resume.
  void finish();

 private:
  [[nodiscard]] std::filesystem::path journal_path() const { return path_.string() + ".resume"; }
  void take_lock();
  [[nodiscard]] std::string read_earlier_lines();
  [[nodiscard]] std::string read_journal();
  void write_due_lines();
  void rewrite_journal();

  std::filesystem::path path_;  // It is empty for standard output.
  GeneratedFileOptions options_;
  bool overwrites_;
  bool is_resumable_ = false;
  std::optional<FileLock> lock_;

  ExpectedLines expected_;
  Notes identity_;
  Index written_ = 0;
  Index kept_bytes_ = 0;                  // So much of the earlier content stays.
  std::map<Index, std::string> waiting_;  // These have ended before the line number `written_`.
  Index journal_lines_ = 0;               // It counts those too that FILE has by now.

  std::optional<OutputFile> file_;
  std::optional<OutputFile> journal_;
};

}  // namespace command
