// Where the weights that a run starts from come from, and which of them it trains. A checkpoint leaves frozen
// weights out, so it keeps this instead.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "megatrain/io/models/adapter_extras.hpp"
#include "megatrain/memory/tuning.hpp"

namespace command {

struct ModelOrigin {
  static constexpr const char* file_name = "origin.json";

  std::filesystem::path model{};  ///< Empty if the weights are drawn from the seed.
  std::string name{};  ///< What an exported adapter calls its base. Empty if the weights are drawn.
  std::uint64_t seed = 0;
  std::filesystem::path adapter{};  ///< Equal to `model` if the adapter lies beside the weights.
  megatrain::Tuning tuning{};
  megatrain::AdapterExtras extras{};  ///< Of that adapter.

  [[nodiscard]] std::string to_json() const;
  /// `where` says in an error where the text came from.
  static ModelOrigin from_json(const std::string& json, const std::string& where);
};

}  // namespace command
