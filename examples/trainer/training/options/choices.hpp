// The options that take one of a few names: an enumeration for each, and the names by which users type its
// values. Stored runs have these names, so they never change.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "megatrain/core/bf16.hpp"
#include "megatrain/core/gemm.hpp"
#include "megatrain/optim/schedule.hpp"

namespace command {

using megatrain::DType;
using megatrain::GroupedGemmPath;
using megatrain::ScheduleKind;

enum class ObjectiveKind : std::uint8_t { sft, dpo, kto, grpo, distill };
enum class OptimizerKind : std::uint8_t { adamw, adamw_bf16, adafactor, muon };
/// The type to which the blocks' large matrix multiplications round their factors, under `DType::bf16`.
enum class MatmulType : std::uint8_t { bf16, fp8 };
/// How frozen matrices are held. `automatic` keeps those of a quantized folder as they were published.
enum class FrozenFormat : std::uint8_t { automatic, bf16, lossless, fp8, int4, nf4, mxfp4 };
enum class BackendKind : std::uint8_t { automatic, cpu, cuda };
enum class Interconnect : std::uint8_t { pcie, nvlink };
enum class ExportType : std::uint8_t { bf16, fp32, none };

/// One value of such an option.
template <class Value>
struct Choice {
  const char* name;
  Value value;
  const char* help = "";  ///< The rest of a sentence that begins with the name.
};

template <class Value, std::size_t Count>
using Choices = std::array<Choice<Value>, Count>;

inline constexpr Choices<ObjectiveKind, 5> objective_choices{{{"sft", ObjectiveKind::sft},
                                                              {"dpo", ObjectiveKind::dpo},
                                                              {"kto", ObjectiveKind::kto},
                                                              {"grpo", ObjectiveKind::grpo},
                                                              {"distill", ObjectiveKind::distill}}};

inline constexpr Choices<OptimizerKind, 4> optimizer_choices{
    {{"adamw", OptimizerKind::adamw, "keeps an fp32 master"},
     {"adamw-bf16", OptimizerKind::adamw_bf16, "stores half as much"},
     {"adafactor", OptimizerKind::adafactor, "stores little besides the weights"},
     {"muon", OptimizerKind::muon, "orthogonalises the steps of the blocks' matrices"}}};

inline constexpr Choices<ScheduleKind, 4> schedule_choices{{{"constant", ScheduleKind::constant},
                                                            {"cosine", ScheduleKind::cosine},
                                                            {"linear", ScheduleKind::linear},
                                                            {"wsd", ScheduleKind::wsd}}};

inline constexpr Choices<DType, 2> dtype_choices{{{"bf16", DType::bf16}, {"fp32", DType::fp32}}};

inline constexpr Choices<MatmulType, 2> matmul_choices{
    {{"bf16", MatmulType::bf16}, {"fp8", MatmulType::fp8}}};

inline constexpr Choices<FrozenFormat, 7> frozen_format_choices{{{"auto", FrozenFormat::automatic},
                                                                 {"bf16", FrozenFormat::bf16},
                                                                 {"lossless", FrozenFormat::lossless},
                                                                 {"fp8", FrozenFormat::fp8},
                                                                 {"int4", FrozenFormat::int4},
                                                                 {"nf4", FrozenFormat::nf4},
                                                                 {"mxfp4", FrozenFormat::mxfp4}}};

inline constexpr Choices<BackendKind, 3> backend_choices{
    {{"auto", BackendKind::automatic}, {"cpu", BackendKind::cpu}, {"cuda", BackendKind::cuda}}};

inline constexpr Choices<GroupedGemmPath, 3> grouped_gemm_choices{{{"auto", GroupedGemmPath::hopper},
                                                                   {"ampere", GroupedGemmPath::ampere},
                                                                   {"loop", GroupedGemmPath::loop}}};

inline constexpr Choices<Interconnect, 2> interconnect_choices{
    {{"pcie", Interconnect::pcie}, {"nvlink", Interconnect::nvlink}}};

inline constexpr Choices<ExportType, 3> export_choices{
    {{"bf16", ExportType::bf16}, {"fp32", ExportType::fp32}, {"none", ExportType::none}}};

/// Returns the name of `value`, or "" if it is an empty `std::optional`.
template <class Value, std::size_t Count, class ValueOrOptional>
const char* name_among(const Choices<Value, Count>& choices, const ValueOrOptional& value) {
  for (const Choice<Value>& choice : choices) {
    if (value == choice.value) return choice.name;
  }
  return "";
}

inline const char* name_of(ObjectiveKind kind) { return name_among(objective_choices, kind); }
inline const char* name_of(OptimizerKind kind) { return name_among(optimizer_choices, kind); }
inline const char* name_of(FrozenFormat format) { return name_among(frozen_format_choices, format); }

/// Returns whether a format changes the values of a plain model's weights.
inline bool rounds_values(FrozenFormat format) {
  return format != FrozenFormat::automatic && format != FrozenFormat::bf16 &&
         format != FrozenFormat::lossless;
}

/// Returns the type of the weights that `--export` names, which must not be `ExportType::none`.
inline DType weights_type(ExportType type) { return type == ExportType::fp32 ? DType::fp32 : DType::bf16; }

inline const char* dtype_name(DType type) { return name_among(dtype_choices, type); }

}  // namespace command
