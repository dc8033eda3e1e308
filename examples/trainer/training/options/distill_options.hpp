// The options of --objective distill. docs/distillation.md gives their meaning.
#pragma once

#include <optional>
#include <string>

#include "training/options/choices.hpp"

namespace command {

class OptionSet;

struct DistillOptions {
  std::string teacher{};  ///< A folder, a run, or a name in the Hugging Face cache.
  std::string teacher_preset{};
  FrozenFormat teacher_format = FrozenFormat::automatic;
  std::optional<double> beta{};  ///< --distill-beta.
  double temperature = 1;        ///< --distill-temperature.
  bool on_policy = false;

  bool operator==(const DistillOptions&) const = default;

  [[nodiscard]] bool has_teacher() const { return !teacher.empty() || !teacher_preset.empty(); }
  [[nodiscard]] double beta_or_default() const { return beta.value_or(on_policy ? 1 : 0); }
};

/// Declares the teacher and the divergence, which an evaluation takes too.
void declare_teacher(OptionSet& set, DistillOptions& distill);

/// Declares those, and the options that only training takes.
void declare_distillation(OptionSet& set, DistillOptions& distill);

/// Throws `UsageError` if these options contradict each other or the objective. An evaluation has no
/// objective, and passes nothing.
void check_distill_options(const DistillOptions& distill, std::optional<ObjectiveKind> objective);

}  // namespace command
