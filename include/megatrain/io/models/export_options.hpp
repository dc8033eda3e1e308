// The settings of a `ModelExport`. This header needs nlohmann/json.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "megatrain/io/models/adapter_extras.hpp"
#include "megatrain/io/models/chat_settings.hpp"
#include "megatrain/memory/layout.hpp"

namespace megatrain {
namespace detail {
class ModelWeights;
}  // namespace detail

struct ExportOptions {
  DType type = DType::bf16;
  /// The folder that the model came from, if any. Its tokenizer, chat templates, generation config and the
  /// rest of its config.json come along.
  std::filesystem::path source{};
  /// The model's tokens are bytes, so it gets a tokenizer that says so. A vocabulary of 256 implies it. The
  /// source's own tokenizer comes first.
  bool byte_level = false;
  Index shard_bytes = 5'000'000'000;
  int threads = 0;
  /// The chat template and the stop tokens that the model was trained with, where the source's may differ.
  ChatSettings chat{};
  /// The folder with the tensors that are carried along. For a vision-language model it defaults to `source`.
  std::filesystem::path base{};
  /// The tensors that training leaves as `base` has them, which `unchanged_tensors` finds. They lose no bit.
  /// A quantized one keeps its bytes if the folder's format can say that others are plain, and in a bf16
  /// export a plain one keeps its type.
  std::set<std::string> unchanged{};
  /// For the export of an adapter that was read by `AdapterFolder`: its `extras()`.
  AdapterExtras extras{};
  /// All tensors are written plain, even those that `base` has quantized and that are `unchanged`.
  bool all_plain = false;
  /// The weights of `base`, if an opened `ModelFolder` holds them. Otherwise the export opens them itself.
  std::shared_ptr<const detail::ModelWeights> opened_base{};
  /// The weights were drawn, so no tensor is carried along, although `source` is a vision-language folder.
  bool from_scratch = false;
};

/// Whether a store holds the tensor rounded to an encoding, and so not with the values that it was given.
inline bool is_rounded(const Param& tensor) {
  return tensor.group.encoding.can_encode() && !tensor.group.encoding.is_lossless();
}

/// The tensors that neither a step, nor a merge, nor rounding changes. `layouts` are those of the tuned
/// model, and `extras` those of the adapter that it starts from.
inline std::set<std::string> unchanged_tensors(const std::vector<Layout>& layouts,
                                               const AdapterExtras& extras = {}) {
  std::set<std::string> names;
  const TensorList tensors = tensors_in(layouts);
  for (const Param& tensor : tensors) {
    const bool is_adapted = tensor.projection && tensor.projection->adapter;
    if (tensor.group.frozen && !tensor.is_adapter && !is_adapted && !is_rounded(tensor))
      names.insert(tensor.name);
  }
  for (const Param& tensor : tensors) {
    if (tensor.rows_of) names.erase(tensor.rows_of->table);
  }
  for (const std::string& name : extras.saved) names.erase(name);
  for (const std::string& name : extras.replaced) names.erase(name);
  return names;
}

}  // namespace megatrain
