// How an adapter changes its base model beyond low-rank products: another vocabulary, a head that is no
// longer tied, and stretched positions. This header needs nlohmann/json.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <string>

#include "megatrain/io/models/adapter_config.hpp"
#include "megatrain/io/models/adapter_extras.hpp"
#include "megatrain/io/models/adapter_tensors.hpp"
#include "megatrain/io/models/longer_context.hpp"
#include "megatrain/memory/tensor_source.hpp"

namespace megatrain {

/// The model that an adapter with these extras makes of `base`.
inline Architecture adapted_architecture(const Architecture& base, const AdapterExtras& extras) {
  Architecture result = base;
  if (extras.vocabulary > 0) result = result.with({{"vocab_size", extras.vocabulary}});
  if (extras.untied) result = result.with({{"tie_word_embeddings", false}});
  return extras.yarn > 0 ? with_yarn(result, extras.yarn) : result;
}

namespace detail {

/// The tensors with a row for each token.
struct TableNames {
  explicit TableNames(const Architecture& architecture)
      : embedding(architecture.layouts().front().params().front().name),
        head(architecture.model().head.name),
        embedding_a(module_of(embedding) + ".lora_embedding_A"),
        embedding_b(module_of(embedding) + ".lora_embedding_B") {}

  std::string embedding, head;
  std::string embedding_a, embedding_b;  ///< Of an adapter on the embedding: [rank, tokens], [width, rank].
};

/// The number of tokens that the adapter's tensors are made for, or 0 if none of them tells.
inline Index stored_vocabulary(const AdapterTensors& tensors, const TableNames& names) {
  for (const std::string& name :
       {names.embedding, names.head, adapter_names(names.head).second, names.embedding_a}) {
    const AdapterTensor* tensor = tensors.find(name);
    if (tensor != nullptr && tensor->shape.size() == 2)
      return tensor->shape[name == names.embedding_a ? 1 : 0];
  }
  return 0;
}

inline bool have_equal_values(const AdapterTensor* first, const AdapterTensor* second) {
  const auto hash = [](const AdapterTensor& tensor) {
    return fingerprint(
        {Param{"table", tensor.shape}},
        [&](const Param&, Index offset, HostView<float> values) { tensor.read(offset, values); });
  };
  return first != nullptr && second != nullptr && first->shape == second->shape &&
         hash(*first) == hash(*second);
}

/// For a base that ties its head to its embedding. In PEFT the two stay one tensor, but a module of
/// `modules_to_save` is a copy of it, and an adapter acts on one of the two alone. Returns whether the head
/// then differs from the embedding. If it does not, `tensors` keeps one table, under the embedding's name.
inline bool settle_tie(AdapterTensors& tensors, const AdapterConfig& config, const TableNames& names,
                       const std::string& folder) {
  const AdapterTensor* embedding = tensors.find(names.embedding);
  const AdapterTensor* head = tensors.find(names.head);
  const bool saves_embedding = config.saves(names.embedding);
  const bool saves_head = config.saves(names.head);
  const bool equal = have_equal_values(embedding, head);
  require(equal || embedding == nullptr || head == nullptr || saves_embedding || saves_head, folder,
          " gives '", names.embedding, "' and '", names.head,
          "' different values, but the model ties them; is it an adapter of another model?");

  const bool has_adapter =
      tensors.find(adapter_names(names.head).first) != nullptr || tensors.find(names.embedding_a) != nullptr;
  const bool stays_one = equal || (config.keys().flag("ensure_weight_tying", false) &&
                                   (embedding == nullptr || head == nullptr));
  if (!has_adapter && (stays_one || !(saves_embedding || saves_head))) {
    if (embedding == nullptr && head != nullptr) tensors.set(names.embedding, *head);
    tensors.erase(names.head);
    tensors.erase(trained_rows_name(names.head));  // PEFT may store the embedding's rows twice.
    return false;
  }
  // A table that is no copy replaces the tensor that both share.
  if (embedding == nullptr && head != nullptr && !saves_head) tensors.set(names.embedding, *head);
  if (head == nullptr && embedding != nullptr && !saves_embedding) tensors.set(names.head, *embedding);
  return true;
}

/// The YaRN factor that an adapter was trained with, or 0 if that gives the base's positions or is unknown.
/// An export of ours notes it in adapter_config.json. Some trainers save the model's config.json beside it.
inline double adapter_yarn(const std::filesystem::path& folder, const AdapterConfig& config,
                           const Architecture& base) {
  double factor = 0;
  bool has_other_positions = false;
  if (const ConfigKeys note = config.keys().section("auto_mapping"); note.has(yarn_factor_key)) {
    factor = note.positive(yarn_factor_key);
    has_other_positions = note.integer(yarn_positions_key, 0, most_positions) != base.positions();
  } else if (is_present(folder / config_name)) {
    Json saved = read_config_file(folder);
    const ConfigKeys scaling(scaling_section(saved.contains("text_config") ? saved["text_config"] : saved),
                             (folder / config_name).string() + ": RoPE's ");
    if (scaling.text("rope_type", scaling.text("type", "")) == "yarn") factor = scaling.positive("factor", 0);
  }
  const bool has_other_factor = static_cast<float>(factor) != static_cast<float>(read_stretch(base).factor);
  return has_other_factor || has_other_positions ? factor : 0;
}

}  // namespace detail
}  // namespace megatrain
