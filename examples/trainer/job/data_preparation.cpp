#include "job/data_preparation.hpp"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>

#include "megatrain/core/error.hpp"
#include "megatrain/io/data/token_file.hpp"
#include "megatrain/io/mapped_file.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;
using megatrain::DataFormat;
using megatrain::MappedFile;

constexpr const char* program_name = "megatrain-prepare";

/// Raise it whenever megatrain-prepare gives other tokens or masks for the same input.
constexpr int preparation_revision = 1;

/// A larger file is known by its path, size and time, so that a cache hit need not read it.
constexpr megatrain::Index most_hashed_bytes = 256 * megatrain::MiB;

/// FNV-1a over fields, each with its length in front.
class CacheKey {
 public:
  void add(std::string_view field) {
    mix(std::to_string(field.size()) + ':');
    mix(field);
  }

  void add_file(const fs::path& path) {
    add(path.filename().native());
    const auto size = static_cast<megatrain::Index>(fs::file_size(path));
    if (size > most_hashed_bytes) {
      add(fs::canonical(path).native());
      add(std::to_string(size));
      add(std::to_string(fs::last_write_time(path).time_since_epoch().count()));
    } else if (size > 0) {
      add(MappedFile(path).text());
    }
  }

  [[nodiscard]] std::string hex() const {
    std::ostringstream text;
    text << std::hex << std::setfill('0') << std::setw(16) << hash_;
    return text.str();
  }

 private:
  void mix(std::string_view bytes) {
    for (const char byte : bytes) hash_ = (hash_ ^ static_cast<unsigned char>(byte)) * 0x100000001B3ULL;
  }

  std::uint64_t hash_ = 0xCBF29CE484222325ULL;
};

/// All that decides the tokens, apart from the data. config.json may choose the tokenizer's class.
CacheKey tokenizer_key(const fs::path& model_folder) {
  CacheKey key;
  key.add(std::to_string(megatrain::token_file_version) + '.' + std::to_string(preparation_revision));
  for (const char* name :
       {"tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt",
        "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json",
        "additional_chat_templates/tool_use.jinja", "config.json"}) {
    if (fs::is_regular_file(model_folder / name)) key.add_file(model_folder / name);
  }
  return key;
}

fs::path environment_path(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the command never sets a variable.
  return value == nullptr ? "" : value;
}

fs::path cache_folder() {
  fs::path root = environment_path("XDG_CACHE_HOME");
  if (!root.is_absolute()) {
    const fs::path home = environment_path("HOME");
    if (home.empty())
      throw megatrain::IoError("there is no cache folder for tokenized data; set XDG_CACHE_HOME");
    root = fs::absolute(home / ".cache");
  }
  return root / "megatrain";
}

void create_cache_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && ::access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
  if (error) {
    throw megatrain::IoError("cannot write to the cache folder " + folder.string() + ": " + error.message() +
                             "; set XDG_CACHE_HOME to a writable folder");
  }
}

std::optional<fs::path> find_on_path(const char* name) {
  std::istringstream folders(environment_path("PATH").string());
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path file = fs::path(folder) / name;
    if (::access(file.c_str(), X_OK) == 0 && !fs::is_directory(file)) return fs::absolute(file);
  }
  return std::nullopt;
}

fs::path find_program() {
  std::error_code error;
  fs::path beside = fs::read_symlink("/proc/self/exe", error).replace_filename(program_name);
  if (!error && ::access(beside.c_str(), X_OK) == 0) return beside;
  if (const auto found = find_on_path(program_name)) return *found;
  throw megatrain::IoError(std::string(program_name) +
                           ", which tokenizes the data, is neither beside this program nor on PATH; build or "
                           "install megatrain again");
}

/// Returns the status of `waitpid`. The child's standard output joins standard error, since ours may be JSON.
int run(std::vector<std::string> arguments) {
  std::vector<char*> argv;
  argv.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  int error = ::posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);

  int status = 0;
  while (error == 0 && ::waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) error = errno;
  }
  if (error != 0) {
    throw megatrain::IoError("cannot run " + arguments[0] + ": " + std::generic_category().message(error));
  }
  return status;
}

void tokenize(const fs::path& file, const fs::path& model_folder, const fs::path& out) {
  const int status =
      run({find_program().string(), "--model=" + fs::absolute(model_folder).string(), "--out=" + out.string(),
           file.native().starts_with('-') ? "./" + file.string() : file.string()});
  if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return;

  const std::string failure = "cannot tokenize " + file.string() + ": " + program_name;
  if (WIFSIGNALED(status)) {
    throw megatrain::IoError(failure + " was ended by signal " + std::to_string(WTERMSIG(status)));
  }
  if (!find_on_path("python3") && WEXITSTATUS(status) == 127) {
    throw megatrain::IoError(failure +
                             " needs Python 3.10 or newer, and python3 is not on PATH; on Debian and "
                             "Ubuntu: sudo apt-get install python3 python3-venv");
  }
  throw megatrain::InvalidArgument(failure +
                                   " gave the cause above. To pass it options, run it yourself with "
                                   "--out FILE, and give FILE to --data");
}

/// Removes an entry that is damaged, so that it is made again.
bool is_cached(const fs::path& entry) {
  std::error_code error;
  if (!fs::exists(entry, error)) return false;
  try {
    if (megatrain::TokenFile(entry).format() == DataFormat::megatrain) return true;
  } catch (const megatrain::Error& damage) {
    std::cerr << "megatrain: warning: " << damage.what() << '\n';
  }
  fs::remove(entry, error);
  return false;
}

/// Training on the bytes of a packed file would run, and learn nothing of its text.
void refuse_packed(const fs::path& file) {
  const MappedFile mapped(file);
  constexpr std::array<std::string_view, 6> magics{"PAR1\x15",         "\x1f\x8b\x08", "PK\x03\x04",
                                                   "\x28\xb5\x2f\xfd", "\3757zXZ",     "\x93NUMPY"};
  if (std::ranges::any_of(magics, [&](std::string_view magic) { return mapped.text().starts_with(magic); })) {
    throw megatrain::InvalidArgument(
        file.string() +
        " is compressed or binary, and a model without a tokenizer reads the bytes of "
        "plain text; unpack it, or use a model that has a tokenizer");
  }
}

}  // namespace

std::vector<fs::path> prepare_data(const std::vector<fs::path>& data, const fs::path& model_folder,
                                   bool has_tokenizer) {
  // Every file is opened first, so that a wrong name is reported before any long work.
  std::vector<fs::path> result = data;
  std::vector<fs::path*> texts;
  for (fs::path& file : result) {
    if (megatrain::data_format(file) != DataFormat::text) continue;
    if (has_tokenizer) {
      texts.push_back(&file);
    } else {
      refuse_packed(file);
    }
  }
  if (texts.empty()) return result;

  try {
    const CacheKey tokenizer = tokenizer_key(model_folder);
    for (fs::path* file : texts) {
      CacheKey key = tokenizer;
      key.add_file(*file);
      const fs::path entry =
          cache_folder() / (file->filename().string().substr(0, 64) + '-' + key.hex() + ".tokens");
      if (is_cached(entry)) {
        std::cerr << "megatrain: " << file->string() << " is already tokenized in " << entry.string() << '\n';
      } else {
        create_cache_folder(entry.parent_path());
        tokenize(*file, model_folder, entry);
      }
      *file = entry;
    }
  } catch (const fs::filesystem_error& error) {
    throw megatrain::IoError(error.what());
  }
  return result;
}

}  // namespace command
