#include "training/tokens/prepare_process.hpp"

#include <sys/mman.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <fstream>
#include <system_error>
#include <utility>

#include "megatrain/core/error.hpp"
#include "training/support/child_process.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;

constexpr const char* program_name = "megatrain-prepare";

fs::path find_program() {
  std::error_code error;
  fs::path beside = fs::read_symlink("/proc/self/exe", error).replace_filename(program_name);
  if (!error && ::access(beside.c_str(), X_OK) == 0) return beside;
  if (const auto found = find_on_path(program_name)) return *found;
  throw megatrain::IoError(std::string(program_name) +
                           ", which tokenizes the data, is neither beside this program nor on PATH; build or "
                           "install megatrain again");
}

/// A file in memory that a child inherits. It carries lists that could be too long for arguments.
class SharedList {
 public:
  SharedList() : id_(::memfd_create("megatrain", 0)) {
    if (id_ < 0) throw std::system_error(errno, std::generic_category(), "cannot make a list of files");
  }
  ~SharedList() { ::close(id_); }
  SharedList(const SharedList&) = delete;
  SharedList& operator=(const SharedList&) = delete;

  [[nodiscard]] int id() const { return id_; }
  /// It is the same in the child.
  [[nodiscard]] std::string path() const { return "/proc/self/fd/" + std::to_string(id_); }

  /// A NUL ends each word, and another one each group.
  void write(const std::vector<Paths>& groups) const {
    std::ofstream file(path());
    for (const Paths& group : groups) {
      for (const fs::path& word : group) file << word.native() << '\0';
      file << '\0';
    }
    if (!file.flush()) throw megatrain::IoError("cannot pass the list of files to megatrain-prepare");
  }

  [[nodiscard]] std::vector<Paths> read() const {
    std::ifstream file(path());
    std::vector<Paths> groups(1);
    for (std::string word; std::getline(file, word, '\0');) {
      if (word.empty()) {
        groups.emplace_back();
      } else {
        groups.back().emplace_back(word);
      }
    }
    groups.pop_back();
    return groups;
  }

 private:
  int id_;
};

void run_program(const std::string& task, std::vector<std::string> arguments, int output) {
  arguments.insert(arguments.begin(), find_program());
  const int status = wait_for_child(start_child(arguments, {.output = output}));
  if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return;

  const std::string failure = "cannot " + task + ": " + program_name;
  if (WIFSIGNALED(status)) {
    throw megatrain::IoError(failure + " was ended by signal " + std::to_string(WTERMSIG(status)));
  }
  if (WEXITSTATUS(status) != status_not_started)
    throw megatrain::InvalidArgument(failure + " gave the cause above");
  if (find_on_path("python3")) throw megatrain::IoError(failure + " cannot be started; install it again");
  throw megatrain::IoError(failure +
                           " needs Python 3.10 or newer, and python3 is not on PATH; on Debian and "
                           "Ubuntu: sudo apt-get install python3 python3-venv");
}

}  // namespace

void run_prepare(const std::vector<PrepareJob>& jobs, std::vector<std::string> arguments) {
  std::vector<Paths> groups;
  for (const PrepareJob& job : jobs) {
    Paths& group = groups.emplace_back(1, job.out.empty() ? "-" : job.out);
    group.insert(group.end(), job.files.begin(), job.files.end());
  }
  const SharedList list;
  list.write(groups);
  arguments.push_back("--jobs=" + list.path());
  const bool is_one = jobs.size() == 1 && jobs.front().files.size() == 1;
  run_program("tokenize " + (is_one ? jobs.front().files.front().string() : "the data"), std::move(arguments),
              STDERR_FILENO);
}

std::vector<Paths> find_files(const std::vector<FileQuery>& queries, const Paths& outputs,
                              bool as_version_0_1) {
  constexpr std::array roles{"train", "held-out", "excluded"};
  std::vector<Paths> groups;
  for (const FileQuery& query : queries)
    groups.push_back({roles.at(static_cast<std::size_t>(query.wanted)), query.name});
  const SharedList asked;
  const SharedList found;
  asked.write(groups);
  std::vector<std::string> arguments{"--find=" + asked.path()};
  for (const fs::path& output : outputs) arguments.push_back("--output=" + output.string());
  if (as_version_0_1) arguments.emplace_back("--as-version-0-1");
  run_program("find the data" + (queries.size() == 1 ? " of " + queries.front().name : ""),
              std::move(arguments), found.id());
  groups = found.read();
  if (groups.size() != queries.size())
    throw megatrain::IoError(std::string(program_name) + " is of another version; install megatrain again");
  return groups;
}

}  // namespace command
