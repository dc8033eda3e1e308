#include "training/model/tokenizer_folder.hpp"

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "megatrain/io/models/adapter_companions.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

/// Returns whether a tokenizer is the one that a byte-level export gets. Such a model reads text as it did
/// before its export, with no need of Python.
bool is_byte_tokenizer(const std::filesystem::path& file) {
  using Json = nlohmann::json;
  std::error_code missing;
  if (std::filesystem::file_size(file, missing) > 16 * megatrain::KiB) return false;
  const Json tokenizer = Json::parse(std::ifstream(file), nullptr, false);
  const auto at = [&](const char* path) {
    const Json::json_pointer pointer(path);
    return tokenizer.contains(pointer) ? tokenizer[pointer] : Json();
  };
  const bool splits_into_bytes = at("/pre_tokenizer/type") == "ByteLevel" &&
                                 at("/pre_tokenizer/add_prefix_space") == false &&
                                 at("/normalizer").is_null();
  // Such a vocabulary spells the byte 0 as U+0100.
  const bool ids_are_bytes =
      at("/model/vocab").size() == 256 && at("/model/vocab/A") == 'A' && at("/model/vocab/\u0100") == 0;
  return splits_into_bytes && ids_are_bytes && at("/model/merges").empty() && at("/added_tokens").empty();
}

}  // namespace

/// Makes a folder that only this user can read, and removes it with all that it holds.
class TokenizerFolder::Temporary {
 public:
  Temporary() {
    std::error_code error;
    const std::filesystem::path parent = std::filesystem::temp_directory_path(error);
    std::string name = parent / "megatrain-adapter-tokenizer-XXXXXX";
    if (error || ::mkdtemp(name.data()) == nullptr) {
      throw megatrain::IoError(
          "cannot make a temporary folder for the adapter's tokenizer; set TMPDIR to a writable folder");
    }
    path_ = name;
  }
  Temporary(const Temporary&) = delete;
  Temporary& operator=(const Temporary&) = delete;
  ~Temporary() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

TokenizerFolder::TokenizerFolder(std::filesystem::path model, const std::filesystem::path& adapter)
    : path_(std::move(model)) {
  if (adapter.empty()) return;
  const auto files = megatrain::adapted_companions(path_, adapter);
  if (files.empty()) return;
  temporary_ = std::make_shared<Temporary>();
  path_ = temporary_->path();
  for (const auto& [name, content] : files) {
    std::error_code ignored;  // If this fails, so does the write.
    std::filesystem::create_directories((path_ / name).parent_path(), ignored);
    std::ofstream file(path_ / name, std::ios::binary);
    file << content << std::flush;
    if (file) continue;
    throw megatrain::IoError(text("cannot write the adapter's tokenizer to ", path_.string(),
                                  "; set TMPDIR to a folder with room"));
  }
}

bool TokenizerFolder::tokenizes() const {
  return !path_.empty() && megatrain::holds_tokenizer(path_) && !is_byte_tokenizer(path_ / "tokenizer.json");
}

}  // namespace command
