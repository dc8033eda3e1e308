#include "training/options/distill_options.hpp"

#include "megatrain/io/models/architecture.hpp"
#include "training/options/declarations.hpp"

namespace command {

void declare_teacher(OptionSet& set, DistillOptions& distill) {
  // A resume compares the teacher's weights and settings, so its folder may move.
  set.section("Distillation");
  declare_model_name(set, "teacher", distill.teacher,
                     "The model whose distribution of next tokens is the target; it has the same tokenizer");
  set.one_of("teacher-preset", distill.teacher_preset, megatrain::architecture_names(),
             "A built-in shape with random weights as the teacher, for plans and measurements");
  set.choice("teacher-format", distill.teacher_format, frozen_format_choices,
             "How the teacher's matrices are held, as for --frozen-format")
      .on_resume(OnResume::asks);
  set.real("distill-beta", distill.beta, {0, 1, "from 0 to 1"},
           "0 is the forward KL divergence, 1 the reverse one, and others mix them (default: 0, or on-policy "
           "1)")
      .on_resume(OnResume::asks);
  set.real("distill-temperature", distill.temperature, above_zero, "Divides both models' logits in the loss")
      .on_resume(OnResume::asks);
}

void declare_distillation(OptionSet& set, DistillOptions& distill) {
  declare_teacher(set, distill);
  set.flag("on-policy", distill.on_policy, "Take --data as prompts, and learn on the student's own answers")
      .on_resume(OnResume::asks);
}

void check_distill_options(const DistillOptions& distill, std::optional<ObjectiveKind> objective) {
  if (!distill.teacher.empty() && !distill.teacher_preset.empty())
    throw UsageError("give --teacher or --teacher-preset, not both");
  if (objective == ObjectiveKind::distill && !distill.has_teacher())
    throw UsageError("--objective distill needs a model to learn from; add --teacher DIR");
  if (distill == DistillOptions()) return;
  if (objective && objective != ObjectiveKind::distill)
    throw UsageError("--teacher and the other options of distillation need --objective distill");
  if (!distill.has_teacher())
    throw UsageError(
        "--teacher-format, --distill-beta and --distill-temperature need a teacher; add --teacher DIR");
}

}  // namespace command
