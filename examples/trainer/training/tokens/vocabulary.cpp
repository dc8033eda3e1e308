#include "training/tokens/vocabulary.hpp"

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/io/mapped_file.hpp"
#include "training/support/field_hash.hpp"
#include "training/tokens/json_file.hpp"

namespace command {
namespace {

/// Hashes "ID TOKEN" for each token, in the order of the ids.
std::string fingerprint_of_tokens(const TokenIds& ids) {
  std::vector<std::pair<Index, std::string_view>> by_id;
  for (const auto& [token, id] : ids) by_id.emplace_back(id, token);
  std::ranges::sort(by_id);
  FieldHash hash;
  for (const auto& [id, token] : by_id) hash.add(std::to_string(id).append(" ").append(token));
  return hash.hex();
}

Vocabulary parse_tokenizer_json(const nlohmann::json& root) {
  Vocabulary vocabulary;
  // Most tokenizers map each token to its id. A Unigram tokenizer lists [token, score] in the order of the
  // ids.
  const nlohmann::json& tokens = root.at("model").at("vocab");
  if (tokens.is_object()) {
    vocabulary.ids = tokens.get<TokenIds>();
  } else if (tokens.is_array()) {
    for (Index id = 0; id < std::ssize(tokens); ++id) vocabulary.ids[tokens[id].at(0)] = id;
  }
  vocabulary.fingerprint = fingerprint_of_tokens(vocabulary.ids);
  if (root.contains("added_tokens")) {
    for (const auto& token : root["added_tokens"]) vocabulary.ids[token.at("content")] = token.at("id");
  }
  return vocabulary;
}

megatrain::MappedFile map_tokenizer_file(const std::filesystem::path& path) {
  megatrain::MappedFile file(path);
  if (file.size() <= 256 * megatrain::MiB) return file;
  throw megatrain::InvalidArgument(file.name() +
                                   " has more than 256 MiB, so it is damaged or not what its name says");
}

/// Adds the tokens that only tokenizer_config.json has. That file seldom has any, and may hold what only
/// Python takes for JSON, such as `Infinity`. So a file that does not parse is passed over.
void add_tokens_of_config(const std::filesystem::path& config, TokenIds& ids) {
  if (!std::filesystem::exists(config)) return;
  const megatrain::MappedFile file = map_tokenizer_file(config);
  if (!nlohmann::json::accept(file.text())) return;
  read_json_of_file(config, file.text(), [&](const nlohmann::json& root) {
    if (!root.contains("added_tokens_decoder")) return;
    for (const auto& token : root["added_tokens_decoder"].items())
      ids.emplace(token.value().at("content"), nlohmann::json::parse(token.key()));
  });
}

}  // namespace

Index Vocabulary::size() const {
  Index size = 0;
  for (const auto& [token, id] : ids) size = std::max(size, id + 1);
  return size;
}

std::optional<Vocabulary> read_vocabulary(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "tokenizer.json";
  if (folder.empty() || !std::filesystem::exists(file)) return std::nullopt;
  Vocabulary vocabulary = read_json_of_file(file, map_tokenizer_file(file).text(), parse_tokenizer_json);
  add_tokens_of_config(folder / "tokenizer_config.json", vocabulary.ids);
  return vocabulary;
}

}  // namespace command
