// Where a run's first weights come from, and which of them it trains. A checkpoint leaves the frozen weights
// out, and stores this record as origin.json instead, so that they can be found again.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "megatrain/io/models/adapter_extras.hpp"
#include "megatrain/memory/tuning.hpp"
#include "training/options/choices.hpp"

namespace command {

/// How a model's frozen matrices are held. frozen_matrices.hpp decides it.
struct FrozenMatrices {
  /// This is the typed --frozen-format, or the one that an adapter or a stored run brings.
  FrozenFormat format = FrozenFormat::automatic;
  DType rounded_type = DType::bf16;  ///< If `format` rounds, its values are numbers of this type.
  /// If a preset stands for a quantized model, this is the JSON of that model's `quantization_config`.
  std::string preset_quantization{};
};

/// Throws `InvalidArgument` unless --frozen-format takes the name.
FrozenFormat frozen_format_named(const std::string& name);

struct ModelOrigin {
  static constexpr const char* file_name = "origin.json";

  std::filesystem::path model{};  ///< The base's folder. It is empty if the weights are drawn from the seed.
  std::string name{};             ///< What an exported adapter calls its base. It is empty in that case too.
  std::uint64_t seed = 0;
  /// Whether the experts' matrices are drawn from pools: see megatrain/memory/pooled_experts.hpp.
  bool pools_experts = false;
  /// The folder of the adapter that the run starts from, if any. An adapter may lie in the base's own folder.
  std::filesystem::path adapter{};
  megatrain::Tuning tuning{};
  megatrain::AdapterExtras extras{};  ///< What that adapter brings besides its LoRA matrices.
  FrozenMatrices frozen{};
  bool has_tower = false;  ///< Whether the model has its tower, which may be frozen.

  /// Returns what tells drawn weights from all others, as a fingerprint does for those of a folder.
  [[nodiscard]] std::string describe_drawn_weights() const;
  /// Returns whether such a description is that of weights with pooled experts.
  static bool describes_pooled_experts(const std::string& description);

  [[nodiscard]] std::string to_json() const;
  /// Throws `InvalidArgument` for a damaged text. `checkpoint` says in that error where the text came from.
  static ModelOrigin from_json(const std::string& json, const std::string& checkpoint);
};

}  // namespace command
