// Distillation: a student learns a teacher's whole distribution of next tokens. docs/distillation.md is the
// guide.
//
//   batch --teacher's layers--> hidden states --teacher's head--> logits --+
//     |                            (a column)                              +--> divergence
//     +-----student's layers--> hidden states --student's head--> logits --+
//
// The teacher is a frozen trainer, which ends before its head. A copy of that head lies beside the student's,
// so both sets of logits exist only on the device, and only for a chunk of tokens. `Distiller` does all of
// this. The functions before it are its steps, for a program that owns the two trainers itself.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/engine/trainer.hpp"
#include "megatrain/io/models/merging.hpp"
#include "megatrain/models/language_model.hpp"

namespace megatrain {

/// This is what a teacher is to `plan_with_frozen_model`.
inline FrozenRole teacher_role() { return {.name = "teacher", .gives_hidden_states = true}; }

/// Returns the student with a head whose loss is its divergence from the teacher, which computes in `type`.
///
/// A token id must mean the same to both models. Their tables may be padded to different sizes: both
/// softmaxes then cover the ids that both have.
inline LanguageModel with_teacher(LanguageModel student, const LanguageModel& teacher, DType type,
                                  Divergence divergence = {}) {
  student.head.teacher = TeacherHead{.vocabulary = std::min(student.head.vocabulary, teacher.head.vocabulary),
                                     .width = teacher.head.width,
                                     .norm = teacher.head.norm,
                                     .logit_shape = teacher.head.logit_shape,
                                     .type = type,
                                     .divergence = divergence};
  return student;
}

/// Returns the values of a student's `ParameterStore::teacher_tensors`, given the weights of the teacher's
/// model. An adapter on the teacher's head, and its trained token rows, are merged in.
inline TensorSource teacher_head_weights(const LanguageModel& teacher, TensorSource weights) {
  const std::vector<Param> tensors = tensors_of(teacher.layouts());
  const auto named = [&](const std::string& name) {
    const auto found = std::ranges::find(tensors, name, &Param::name);
    return found == tensors.end() ? Param{.name = name, .shape = {0}} : *found;
  };
  const LossHead& head = teacher.head;
  return [gain = named(head.norm_name + ".weight"), bias = named(head.norm_name + ".bias"),
          projection = head.tied ? tensors.front() : named(head.name),
          source = merged(tensors, std::move(weights))](const Param& copy, Index offset,
                                                        HostView<float> values) {
    // The copy of the projection may have fewer rows, which are then the first ones.
    const Param& of_norm = copy.name.ends_with(".bias") ? bias : gain;
    source(copy.name.starts_with(TeacherHead::projection_name) ? projection : of_norm, offset, values);
  };
}

/// Sets the student's copy of its teacher's head, from `teacher_head_weights`.
inline void fill_teacher_head(ParameterStore& student, const TensorSource& head_weights, int threads = 0) {
  const auto store = [&](const Param& tensor, Index offset, HostView<float> piece) {
    student.write(tensor.name, offset, piece);
  };
  const TensorSource own_shard = [&](const Param& tensor, Index offset, HostView<float> piece) {
    if (student.keeps_any(tensor.name, offset, piece.size)) head_weights(tensor, offset, piece);
  };
  detail::for_each_piece(student.teacher_tensors(), own_shard, threads, store);
}

/// Takes batches through a teacher, which runs in its student's idle memory, and then through that student.
///
/// It owns the host memory for the teacher's hidden states, and uses it again for each batch, because mapping
/// a few hundred megabytes anew would cost some percent of a step.
class TaughtBatches {
 public:
  /// The result's `time` includes the teacher's.
  template <class Student, class Teacher>
  StepResult step(Student& student, Teacher& teacher, const Batch& batch, double learning_rate) {
    const TimeSplit teacher_time = ask(student, teacher, batch);
    StepResult result = student.step(taught_, learning_rate);
    result.time += teacher_time;
    return result;
  }

  template <class Student, class Teacher>
  Evaluation evaluate(Student& student, Teacher& teacher, const Batch& batch) {
    ask(student, teacher, batch);
    return student.evaluate(taught_);
  }

 private:
  /// Makes `taught_` a copy of the batch that has the teacher's hidden states too.
  template <class Student, class Teacher>
  TimeSplit ask(Student& student, Teacher& teacher, const Batch& batch) {
    const std::string column(TeacherHead::column);
    ColumnValues states = std::move(taught_.columns[column]);
    const IdleMemoryLoan loan = student.lend_idle_memory();
    const TimeSplit time = teacher.hidden_states(batch, states);
    taught_ = batch;
    taught_.columns[column] = std::move(states);
    return time;
  }

  Batch taught_;
};

/// Trains a student on its divergence from a teacher, which may be of another family and width, and far
/// larger than the device.
///
///   Distiller distiller(backend, student, teacher, AdamW{}, {.batch_size = 8, .seq_len = 1024});
///   distiller.load_teacher(teacher_folder.weights());
///   for (const Batch& batch : batches) std::cout << distiller.step(batch, 1e-5).loss << '\n';
///
/// It owns two trainers of one type, which together keep to the budgets in the options. A step costs the
/// teacher's forward pass and the student's usual step. The backend and the collective must outlive it.
template <detail::CheckedBackend B, detail::CheckedOptimizer O, Scalar T = bf16>
class Distiller {
 public:
  using ModelTrainer = Trainer<B, LanguageModel, O, T>;

  /// Throws OutOfMemory, before it allocates, if the two models do not fit together.
  Distiller(B& backend, const LanguageModel& student, LanguageModel teacher, const O& optimizer,
            const TrainerOptions& options, Divergence divergence = {},
            const AnyCollective<typename B::Stream>& collective = {})
      : teacher_model_(frozen(std::move(teacher))),
        student_model_(with_teacher(student, teacher_model_, dtype_of<T>, divergence)),
        forecast_(plan_both(backend, optimizer, options, collective)),
        student_(backend, student_model_, optimizer, trained_model_options(options, forecast_), collective),
        teacher_(backend, teacher_model_, optimizer, teacher_options(options), collective),
        threads_(options.threads) {}

  /// Sets the teacher's weights, as `ParameterStore::fill` does. It must come before the first batch.
  void load_teacher(const TensorSource& weights, const EncodedSource& encoded = {}) {
    {
      const IdleMemoryLoan loan = student_.lend_idle_memory();
      teacher_.parameters().fill(weights, encoded, threads_);
    }
    fill_teacher_head(student_.parameters(), teacher_head_weights(teacher_model_, as_stored(weights)),
                      threads_);
    has_teacher_ = true;
  }

  /// Takes one optimizer step on the mean divergence at the batch's targets.
  StepResult step(const Batch& batch, double learning_rate) {
    require_teacher();
    return batches_.step(student_, teacher_, batch, learning_rate);
  }

  /// Sums that divergence, and changes no weight.
  Evaluation evaluate(const Batch& batch) {
    require_teacher();
    return batches_.evaluate(student_, teacher_, batch);
  }

  /// The student's trainer has its weights, and can score, predict and generate without the teacher.
  ModelTrainer& student() { return student_; }

  /// The plans of both models, and what they cost together.
  [[nodiscard]] const Forecast& forecast() const { return forecast_; }

 private:
  static LanguageModel frozen(LanguageModel model) {
    model.tuning.freeze = {"*"};
    model.tuning.unfreeze.clear();
    return model;
  }

  /// Among several ranks, rank 0 searches, and each rank then sizes its plans for its own card.
  Forecast plan_both(B& backend, const O& optimizer, TrainerOptions options,
                     const AnyCollective<typename B::Stream>& collective) const {
    const bool is_small =
        student_model_.parameters() + teacher_model_.parameters() < Machine::least_measured_parameters;
    const Machine machine =
        join_machines(backend, collective,
                      is_small ? describe_machine(backend, options.disk)
                               : measure_machine<T>(backend, optimizer, options.threads, options.disk));
    limit_budgets(options, machine);
    const auto plan_or_throw = [&, this] {
      Forecast both = plan_with_frozen_model(student_model_, optimizer, teacher_model_, teacher_role(),
                                             dtype_of<T>, options, machine);
      detail::require<OutOfMemory>(both.fits, both.problem);
      return both;
    };
    Ranks* const ranks = collective.others();
    if (ranks == nullptr) return plan_or_throw();

    Forecast both;
    ranks->together([&] {
      if (ranks->rank() == 0) both = plan_or_throw();
    });
    const Plan of_teacher =
        detail::broadcast_plan(*ranks, both.frozen_model ? both.frozen_model->plan : Plan{});
    options.plan = detail::broadcast_plan(*ranks, both.plan);
    options.plan->frozen_model = std::make_shared<const Plan>(of_teacher);
    ranks->together([&] { both = plan_or_throw(); });
    return both;
  }

  [[nodiscard]] TrainerOptions teacher_options(TrainerOptions options) const {
    options.initialize = false;
    return frozen_model_options(trained_model_options(options, forecast_), student_.idle_memory());
  }

  void require_teacher() const {
    detail::require(has_teacher_, "the teacher has no weights yet; call load_teacher first");
  }

  LanguageModel teacher_model_;
  LanguageModel student_model_;
  Forecast forecast_;
  ModelTrainer student_;
  ModelTrainer teacher_;  // It works in the student's memory, so it is destroyed first.
  TaughtBatches batches_;
  int threads_;
  bool has_teacher_ = false;
};

}  // namespace megatrain
