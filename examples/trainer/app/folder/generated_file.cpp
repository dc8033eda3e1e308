#include "app/folder/generated_file.hpp"

#include <charconv>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <nlohmann/json.hpp>
#include <utility>

#include "app/reports/json_line.hpp"
#include "app/reports/terminal.hpp"
#include "training/run/run_identity.hpp"
#include "training/support/files.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

/// The first line of FILE.resume is an object with this one key. A later format would take another.
constexpr const char* journal_key = "megatrain generate";

/// Returns false at the end of the file, and for a last line that a kill has cut short.
bool read_whole_line(std::istream& in, std::string& line) { return std::getline(in, line) && !in.eof(); }

std::optional<Notes> read_journal_notes(std::istream& in) {
  std::string line;
  if (!read_whole_line(in, line)) return std::nullopt;
  try {
    return nlohmann::json::parse(line).at(journal_key).get<Notes>();
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

}  // namespace

GeneratedFile::GeneratedFile(const Options& options)
    : path_(options.generated.file), options_(options.generated), overwrites_(options.output.overwrite) {
  if (path_.empty()) return;
  if (fs::is_directory(path_) || !path_.has_filename())
    throw UsageError("--out " + path_.string() + " is a folder; name a file, such as answers.jsonl");
  is_resumable_ =
      !fs::exists(path_) || (fs::is_regular_file(path_) && !path_.string().starts_with("/dev/std"));
  if (!is_resumable_) return;

  require_writable(fs::absolute(path_).parent_path(), "--out");
  if (fs::exists(path_)) take_lock();
  std::ifstream journal(journal_path(), std::ios::binary);
  if (journal.is_open() && !read_journal_notes(journal)) {
    throw megatrain::IoError(
        journal_path().string() +
        " is in the way, and megatrain has not written it; move it, or choose another --out");
  }
  const bool has_waiting_lines = journal.is_open() && journal.peek() != std::ifstream::traits_type::eof();
  const bool has_lines = fs::exists(path_) && !fs::is_empty(path_);
  if ((has_lines || has_waiting_lines) && !options_.resume && !overwrites_) {
    throw megatrain::IoError((has_lines ? path_ : journal_path()).string() +
                             " exists already; choose another --out, or add --resume to go on with it or "
                             "--overwrite to replace it");
  }
}

void GeneratedFile::expect(ExpectedLines lines) {
  expected_ = std::move(lines);
  if (!is_resumable_) return;
  identity_ = expected_.identity();
  if (!options_.resume) return;

  std::string obstacle = read_earlier_lines();
  if (obstacle.empty()) obstacle = read_journal();
  if (obstacle.empty()) return;
  if (!overwrites_) {
    throw UsageError(text("cannot go on with ", path_.string(), ": ", obstacle,
                          ", or choose another --out, or add --overwrite to replace it"));
  }
  written_ = 0;
  kept_bytes_ = 0;
  waiting_.clear();
}

void GeneratedFile::begin() {
  if (path_.empty()) return;
  if (is_resumable_) {
    if (!lock_) {
      fs::create_directories(fs::absolute(path_).parent_path());
      take_lock();
      if (!fs::is_empty(path_))
        throw megatrain::IoError("another program has written to " + path_.string() +
                                 " while this one started");
    }
    // After a kill between these steps, no earlier line must pass for one that was drawn in the new way.
    if (lines() == 0) fs::remove(journal_path());
    fs::resize_file(path_, static_cast<std::uintmax_t>(kept_bytes_));
  }
  file_.emplace(path_, std::ios::app);
  write_due_lines();
  if (is_resumable_) rewrite_journal();
}

void GeneratedFile::add(Index number, std::string line) {
  if (journal_ && number > written_) {
    journal_->write(text(number, ' ', line));
    ++journal_lines_;
  }
  waiting_.emplace(number, std::move(line));
  write_due_lines();
  // Most lines pass through the journal, which would otherwise grow as large as the file.
  constexpr Index spare_lines = 4096;
  if (journal_lines_ > 2 * std::ssize(waiting_) + spare_lines) rewrite_journal();
}

void GeneratedFile::finish() {
  if (!is_resumable_) return;
  file_->sync();
  if (written_ == expected_.count) {
    fs::remove(journal_path());
  } else {
    journal_->sync();
  }
}

void GeneratedFile::take_lock() {
  if (lock_.emplace(path_).state() == FileLock::State::busy)
    throw megatrain::IoError("another megatrain is writing to " + path_.string() + "; choose another --out");
}

/// Counts the whole lines of FILE. It returns why the file is no start of the expected one, or an empty text.
std::string GeneratedFile::read_earlier_lines() {
  const auto describe_stranger = [this] {
    return text("its line ", written_ + 1,
                " does not answer the prompt that comes there; give the same --data and --samples");
  };
  std::ifstream in(path_, std::ios::binary);
  std::string line;
  while (read_whole_line(in, line)) {
    if (written_ == expected_.count || !line.starts_with(expected_.start_of(written_)))
      return describe_stranger();
    ++written_;
    kept_bytes_ += std::ssize(line) + 1;
  }
  if (in.bad()) throw megatrain::IoError("cannot read " + path_.string());
  // What is left is thrown away, so it must be the start of the next line.
  if (line.empty()) return "";
  if (written_ == expected_.count) return describe_stranger();
  const std::string start = expected_.start_of(written_);
  return line.starts_with(start) || start.starts_with(line) ? "" : describe_stranger();
}

/// Takes the lines that wait in FILE.resume. It returns why the run cannot go on with them, or an empty text.
std::string GeneratedFile::read_journal() {
  std::ifstream in(journal_path(), std::ios::binary);
  const std::optional<Notes> before = read_journal_notes(in);
  if (!before) return "";
  for (std::string line; read_whole_line(in, line);) {
    Index number = -1;
    std::from_chars(line.data(), line.data() + line.size(), number);
    line.erase(0, line.find(' ') + 1);
    const bool is_wanted = number >= written_ && number < expected_.count;
    if (is_wanted && line.starts_with(expected_.start_of(number))) waiting_.emplace(number, line + '\n');
  }

  const std::string changes = describe_changes(*before, identity_);
  if (changes.empty() || lines() == 0) return "";
  if (!options_.allow_changes)
    return changes + ". Give what it had, or add --allow-changes to go on with the new";
  warn("the lines of " + path_.string() + " so far were drawn in another way: " + changes);
  return "";
}

void GeneratedFile::write_due_lines() {
  std::string due;
  for (; waiting_.contains(written_); ++written_) due += waiting_.extract(written_).mapped();
  if (due.empty()) return;
  if (file_) {
    file_->write(due);
  } else {
    print(due);
  }
}

void GeneratedFile::rewrite_journal() {
  file_->sync();  // The journal is about to lose the lines that the file has.
  std::string content = json_line({{journal_key, identity_}}) + '\n';
  for (const auto& [number, line] : waiting_) content += text(number, ' ', line);
  replace_file(journal_path(), content);
  journal_.emplace(journal_path(), std::ios::app);
  journal_lines_ = std::ssize(waiting_);
}

}  // namespace command
