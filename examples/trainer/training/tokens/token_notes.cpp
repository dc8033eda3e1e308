#include "training/tokens/token_notes.hpp"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "megatrain/io/data/token_file.hpp"
#include "training/support/field_hash.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

using TokenIds = std::map<std::string, Index>;

/// The notes of one file: see docs/formats.md.
struct FileNotes {
  std::string vocabulary;
  TokenIds added_tokens;
  megatrain::ChatSettings chat;
  std::vector<std::string> warnings;
  bool pairs = false;
};

/// Calls `read` with the JSON of a file, and names the file if that fails.
template <class Read>
auto read_json(const std::filesystem::path& file, std::string_view content, Read read) {
  try {
    return read(nlohmann::json::parse(content));
  } catch (const nlohmann::json::exception& error) {
    throw megatrain::InvalidArgument(
        text(file.string(), " is damaged: ", printable(std::string_view(error.what()).substr(0, 200))));
  }
}

FileNotes notes_of(const megatrain::TokenFile& file) {
  if (file.notes().empty()) return {};
  return read_json(file.path(), file.notes(), [](const nlohmann::json& root) {
    return FileNotes{root.at("vocabulary"),
                     root.at("added_tokens"),
                     {root.at("chat_templates"), root.at("stop_tokens")},
                     root.at("warnings"),
                     root.value("pairs", false)};
  });
}

/// A model's tokenizer.json, as far as it says what each id means.
struct Vocabulary {
  std::string fingerprint;
  TokenIds ids;  ///< The added tokens too.

  [[nodiscard]] Index size() const {
    Index size = 0;
    for (const auto& token : ids) size = std::max(size, token.second + 1);
    return size;
  }
};

Vocabulary parse_vocabulary(const nlohmann::json& root) {
  Vocabulary result;
  const nlohmann::json& tokens = root.at("model").at("vocab");
  if (tokens.is_object()) result.ids = tokens.get<TokenIds>();
  for (Index id = 0; tokens.is_array() && id < std::ssize(tokens); ++id) result.ids[tokens[id].at(0)] = id;

  std::vector<std::pair<Index, std::string_view>> by_id;
  for (const auto& [token, id] : result.ids) by_id.emplace_back(id, token);
  std::ranges::sort(by_id);
  FieldHash hash;
  for (const auto& [id, token] : by_id) hash.add(std::to_string(id).append(" ").append(token));
  result.fingerprint = hash.hex();
  if (!root.contains("added_tokens")) return result;
  for (const auto& token : root["added_tokens"]) result.ids[token.at("content")] = token.at("id");
  return result;
}

megatrain::MappedFile map_tokenizer_file(const std::filesystem::path& path) {
  megatrain::MappedFile file(path);
  if (file.size() <= 256 * megatrain::MiB) return file;
  throw megatrain::InvalidArgument(file.name() +
                                   " has more than 256 MiB, so it is damaged or not what its name says");
}

std::optional<Vocabulary> read_vocabulary(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "tokenizer.json";
  if (folder.empty() || !std::filesystem::exists(file)) return std::nullopt;
  Vocabulary result = read_json(file, map_tokenizer_file(file).text(), parse_vocabulary);
  const std::filesystem::path config = folder / "tokenizer_config.json";
  // It seldom adds a token, and may hold what only Python takes for JSON.
  if (!std::filesystem::exists(config) || !nlohmann::json::accept(map_tokenizer_file(config).text()))
    return result;
  read_json(config, map_tokenizer_file(config).text(), [&](const nlohmann::json& root) {
    if (!root.contains("added_tokens_decoder")) return;
    for (const auto& token : root["added_tokens_decoder"].items())
      result.ids.emplace(token.value().at("content"), nlohmann::json::parse(token.key()));
  });
  return result;
}

void check_tokenizer(const megatrain::TokenFile& file, const FileNotes& notes, const ModelSource& model,
                     const std::optional<Vocabulary>& own) {
  const std::string way_out =
      "; give --data the text or the records themselves, or prepare them with this model";
  if (own && !notes.vocabulary.empty()) {
    std::string difference = notes.vocabulary == own->fingerprint ? "" : "their vocabularies differ";
    for (const auto& [token, id] : notes.added_tokens) {
      if (difference.empty() && (!own->ids.contains(token) || own->ids.at(token) != id))
        difference = text("the model's does not have ", printable(token), " as token ", id);
    }
    if (difference.empty()) return;
    throw megatrain::InvalidArgument(text(file.path().string(),
                                          " was made with another tokenizer than that of ", model.name(),
                                          ": ", difference, way_out));
  }
  // Models round their tables up, so only a tokenizer's own size tells exactly.
  const Index size = own ? own->size() : model.shape().vocabulary;
  const Index slack = own ? 0 : 1024;
  if ((own || model.pretrained()) && (file.vocabulary() > size || file.vocabulary() < size - slack)) {
    warn(text(file.path().string(), " was made with a vocabulary of ", grouped(file.vocabulary()), ", and ",
              model.name(), " has one of ", grouped(size), ", so their tokenizers seem to differ", way_out));
  }
}

}  // namespace

TokenNotes read_token_notes(const std::vector<PreparedFile>& files, const ModelSource& model,
                            bool needs_one_template) {
  TokenNotes all;
  std::optional<Vocabulary> vocabulary;       // Takes a while to read, and only given files need it.
  std::pair<std::string, std::string> first;  // The first file that names its vocabulary, and that name.
  for (const auto& [path, source, origin] : files) {
    if (origin != PreparedFile::Origin::given) all.cached.insert(path.filename());
    if (megatrain::data_format(path) != megatrain::DataFormat::megatrain) continue;
    const megatrain::TokenFile file(path);
    FileNotes notes = notes_of(file);
    if (origin == PreparedFile::Origin::given) {
      if (!vocabulary) vocabulary = read_vocabulary(model.folder());
      check_tokenizer(file, notes, model, vocabulary);
    }
    if (first.second.empty()) first = {source, notes.vocabulary};
    if (!notes.vocabulary.empty() && notes.vocabulary != first.second) {
      throw megatrain::InvalidArgument(text(first.first, " and ", source.string(),
                                            " were made with different tokenizers; prepare both with one"));
    }
    if (origin != PreparedFile::Origin::tokenized) {
      for (const std::string& warning : notes.warnings) warn(printable(warning));
    }

    if (notes.pairs) all.with_pairs.insert(path);
    for (const auto& [token, id] : notes.added_tokens) all.markers[id] = printable(token);
    all.chat.stop_tokens.merge(notes.chat.stop_tokens);
    if (all.chat.templates.empty()) all.chat.templates = notes.chat.templates;
    if (needs_one_template && !notes.chat.templates.empty() && notes.chat.templates != all.chat.templates) {
      throw megatrain::InvalidArgument(
          source.string() +
          " was made with another chat template than the files before it, and an export has only one; give "
          "--data the chats themselves, or prepare all of them with one template");
    }
  }
  return all;
}

std::string describe_chat(const TokenNotes& notes) {
  std::vector<std::string> stops;
  for (const auto& [id, token] : notes.markers) {
    if (notes.chat.stop_tokens.contains(id)) stops.push_back(text(token, " (", id, ')'));
  }
  if (stops.empty()) return "";
  return field("answers", text("end with ", join(stops, " or "), ", on which the export stops generation",
                               notes.chat.templates.empty() ? "" : "; it has the data's chat template"));
}

}  // namespace command
