#include "training/tokens/token_notes.hpp"

#include <optional>

#include "megatrain/io/data/token_file.hpp"
#include "training/support/text.hpp"
#include "training/tokens/json_file.hpp"
#include "training/tokens/picture_files.hpp"
#include "training/tokens/vocabulary.hpp"

namespace command {
namespace {

/// The notes of one file. A file of the first format has none, and then all members are empty.
struct FileNotes {
  std::string vocabulary{};  ///< The `Vocabulary::fingerprint` of the tokenizer that made the file.
  TokenIds added_tokens{};
  megatrain::ChatSettings chat{};
  std::vector<std::string> warnings{};
  bool has_pairs = false;
  bool has_labels = false;
  std::string image_processor{};
};

FileNotes notes_of_file(const megatrain::TokenFile& file) {
  if (file.notes().empty() && !file.has_pictures()) return {};
  return read_json_of_file(file.path(), file.notes(), [&](const nlohmann::json& root) {
    return FileNotes{.vocabulary = root.at("vocabulary"),
                     .added_tokens = root.at("added_tokens"),
                     .chat = megatrain::ChatSettings{.templates = root.at("chat_templates"),
                                                     .stop_tokens = root.at("stop_tokens")},
                     .warnings = root.at("warnings"),
                     .has_pairs = root.value("pairs", false),
                     .has_labels = root.value("labels", false),
                     .image_processor = file.has_pictures() ? root.at("image_processor").dump() : ""};
  });
}

/// Returns how the tokenizer that made a file differs from the model's, or an empty string if it does not.
std::string difference_of_tokenizers(const FileNotes& notes, const Vocabulary& of_model) {
  if (notes.vocabulary != of_model.fingerprint) return "their vocabularies differ";
  for (const auto& [token, id] : notes.added_tokens) {
    if (!of_model.ids.contains(token) || of_model.ids.at(token) != id)
      return text("the model's does not have ", printable(token), " as token ", id);
  }
  return "";
}

/// Checks a token file that the user has brought. `of_model` is empty if the model has no tokenizer.json.
void check_tokenizer(const megatrain::TokenFile& file, const FileNotes& notes, const ModelSource& model,
                     const std::optional<Vocabulary>& of_model, Listener& listener) {
  const std::string way_out =
      "; give --data the text or the records themselves, or prepare them with this model";
  if (of_model && !notes.vocabulary.empty()) {
    const std::string difference = difference_of_tokenizers(notes, *of_model);
    if (difference.empty()) return;
    throw megatrain::InvalidArgument(text(file.path().string(),
                                          " was made with another tokenizer than that of ", model.name(),
                                          ": ", difference, way_out));
  }

  // Without a fingerprint on both sides, only the sizes can be compared. A model that is neither pretrained
  // nor has a tokenizer can learn any tokens. Models round their tables up, so a table's size is only an
  // upper bound.
  if (!of_model && !model.pretrained()) return;
  const Index size = of_model ? of_model->size() : model.shape().vocabulary;
  const Index most_padding = of_model ? 0 : 1024;
  if (file.vocabulary() > size || file.vocabulary() < size - most_padding) {
    listener.on_warning(text(file.path().string(), " was made with a vocabulary of ",
                             grouped(file.vocabulary()), ", and ", model.name(), " has one of ",
                             grouped(size), ", so their tokenizers seem to differ", way_out));
  }
}

/// Refuses files that were made with different tokenizers. Files that do not name theirs pass.
class SameTokenizerCheck {
 public:
  void add(const std::filesystem::path& source, const std::string& fingerprint) {
    if (fingerprint.empty()) return;
    if (first_fingerprint_.empty()) {
      first_source_ = source;
      first_fingerprint_ = fingerprint;
    }
    if (fingerprint == first_fingerprint_) return;
    throw megatrain::InvalidArgument(text(first_source_.string(), " and ", source.string(),
                                          " were made with different tokenizers; prepare both with one"));
  }

 private:
  std::filesystem::path first_source_;
  std::string first_fingerprint_;
};

/// The workers get one image processor for all files.
void add_image_processor(TokenNotes& all, const FileNotes& notes, const std::filesystem::path& source) {
  if (all.image_processor.empty()) all.image_processor = notes.image_processor;
  if (all.image_processor == notes.image_processor) return;
  throw megatrain::InvalidArgument(
      "the images of " + source.string() +
      " were prepared in another way than those of the files before it; prepare all of them with one model, "
      "and with the same --max-pixels");
}

}  // namespace

std::string changed_image_settings(const std::string& image_processor) {
  const auto root = nlohmann::json::parse(image_processor, nullptr, false);
  const auto changed = root.find("changed");
  return changed != root.end() && changed->is_object() ? changed->dump() : "";
}

TokenNotes read_token_notes(const std::vector<PreparedFile>& files, const ModelSource& model,
                            bool needs_one_template, Listener& listener) {
  TokenNotes all;
  SameTokenizerCheck same_tokenizer;
  std::optional<Vocabulary> vocabulary;  // It takes a while to read, so it is read only if a file needs it.
  for (const PreparedFile& prepared : files) {
    const bool is_given = prepared.origin == PreparedFile::Origin::given;
    if (!is_given) all.cached.insert(prepared.path.filename());
    if (megatrain::data_format(prepared.path) != megatrain::DataFormat::megatrain) continue;
    const megatrain::TokenFile file(prepared.path);
    FileNotes notes = notes_of_file(file);

    // 1. Check the tokenizer. A file of the cache needs no check against the model, as its key covers that.
    if (is_given) {
      if (!vocabulary) vocabulary = read_vocabulary(model.folder());
      check_tokenizer(file, notes, model, vocabulary, listener);
    }
    same_tokenizer.add(prepared.source, notes.vocabulary);
    if (prepared.origin != PreparedFile::Origin::tokenized) {
      for (const std::string& warning : notes.warnings) listener.on_warning(printable(warning));
    }

    // 2. Gather what the run needs. The first chat template is the run's.
    if (file.has_pictures()) {
      require_usable_pictures(file, prepared.source, model);
      add_image_processor(all, notes, prepared.source);
    }
    if (notes.has_pairs) all.with_pairs.insert(prepared.path);
    if (notes.has_labels) all.with_labels.insert(prepared.path);
    for (const auto& [token, id] : notes.added_tokens) all.markers[id] = printable(token);
    all.chat.stop_tokens.merge(notes.chat.stop_tokens);
    if (all.chat.templates.empty()) all.chat.templates = notes.chat.templates;
    if (needs_one_template && !notes.chat.templates.empty() && notes.chat.templates != all.chat.templates) {
      throw megatrain::InvalidArgument(
          prepared.source.string() +
          " was made with another chat template than the files before it, and an export has only one; give "
          "--data the chats themselves, or prepare all of them with one template");
    }
  }
  return all;
}

std::string describe_chat(const TokenNotes& notes) {
  std::vector<std::string> stop_tokens;
  for (const auto& [id, token] : notes.markers) {
    if (notes.chat.stop_tokens.contains(id)) stop_tokens.push_back(text(token, " (", id, ')'));
  }
  if (stop_tokens.empty()) return "";
  return text("end with ", join(stop_tokens, " or "), ", on which the export stops generation",
              notes.chat.templates.empty() ? "" : "; it has the data's chat template");
}

}  // namespace command
