// What an adapter brings beside the tensors that its `Tuning` trains. An adapter that is read, trained
// further and exported again must keep all of this, or the export would be another model.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "megatrain/core/bf16.hpp"
#include "megatrain/core/types.hpp"

namespace megatrain {

/// The arguments of `frozen_format`, which together decide the rounded values of a model's matrices.
struct BaseRounding {
  std::string format;
  DType type = DType::bf16;

  bool operator==(const BaseRounding&) const = default;
};

/// Tensors go by the model's names.
struct AdapterExtras {
  /// Tensors that are stored as PEFT's `modules_to_save`, even while they are frozen.
  std::set<std::string> saved{};
  /// Frozen tensors that PEFT loads over the base's own, such as a resized embedding.
  std::set<std::string> replaced{};
  /// The adapter of a vision-language model has the names that `AutoModelForCausalLM` gives the text model.
  /// An export keeps them unless the model has its tower.
  bool text_names = false;

  /// The rows of the adapter's embedding and head, or 0 if it leaves the base's vocabulary as it is.
  Index vocabulary = 0;
  /// The base ties its head to its embedding, and the adapter gives them different values.
  bool untied = false;
  /// The YaRN factor that the adapter was trained with, or 0 if it has the base's positions.
  double yarn = 0;
  /// How the base's matrices were rounded while the adapter was trained, if they were.
  std::optional<BaseRounding> rounding{};
};

}  // namespace megatrain
