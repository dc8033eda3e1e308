// All that can be asked of a device and its trainer. A call is a value, and its struct is its only
// definition:
//
//     struct Evaluate {
//       using Result = megatrain::Evaluation;
//       static constexpr Target target = Target::trainer;
//       megatrain::Batch batch{};                                              // The arguments.
//       Result run(auto& trainer) const { return trainer.evaluate(batch); }    // The work of one rank.
//     };
//
//     const megatrain::Evaluation sums = engine.run(calls::Evaluate{batch});
//
// To add a call, write such a struct and name it in `AnyCall`, at the end of this file. A process that is
// alone then runs it directly. In a team, rank 0 first sends the members to the followers, all ranks run it,
// and the caller gets rank 0's result.
//
// Each member needs a default value. It may be any value that team/message.hpp can write. A few types cannot
// be sent, such as an objective or a source of weights, and ranks/call_arguments.hpp says how the followers
// get each of those.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "megatrain/engine/generation/prompts.hpp"
#include "megatrain/engine/trainer.hpp"
#include "megatrain/memory/encoded_source.hpp"
#include "training/engine/engine_options.hpp"

namespace megatrain {
class Checkpoint;
}  // namespace megatrain

namespace command {

/// Where the values of a model's weights come from.
struct WeightSource {
  megatrain::TensorSource values{};
  /// If this is set, it gives the published bytes of encoded tensors, which are then not rounded from
  /// `values`.
  megatrain::EncodedSource encoded{};
  megatrain::ByteProgress progress{};  ///< Only rank 0 has one.
};

/// Where the values of a student's copy of its teacher's head come from.
struct TeacherHeadSource {
  megatrain::TensorSource values{};
};

/// An existing folder on the disk that takes what does not fit the RAM. It is empty if the run uses no disk.
struct DiskFolder {
  std::filesystem::path path{};
};

/// Looks at the whole model, for example to save it.
using ParameterReader = std::function<void(const megatrain::ParameterStore&)>;

/// The memory that a run has taken.
struct Usage {
  megatrain::Index gpu_bytes = 0;        ///< The most on any rank's GPU.
  megatrain::Index peak_host_bytes = 0;  ///< The sum over the ranks on rank 0's machine.
};

namespace calls {

/// What a call's `run` is given. In a team, this also decides which of its failures the caller can catch. Any
/// other failure ends all ranks, because some of them may be waiting for the one that failed.
enum class Target : std::uint8_t {
  /// The rank's `BackendDevice`. No failure can be caught.
  device,
  /// The rank's `megatrain::Trainer`. A `NumericError` can be caught, since all ranks find it alike. So can
  /// an `OutOfMemory` of `Generate`, for which all ranks plan together, and its `ImageFailure`.
  trainer,
  /// The trainer's `ParameterStore`, with all updates finished, and a number of threads. Every failure can be
  /// caught, so a rank must not fail while another one waits for it.
  parameters
};

// Calls on the trainer.

/// Takes one optimizer step.
struct Step {
  using Result = megatrain::StepResult;
  static constexpr Target target = Target::trainer;

  megatrain::Batch batch{};
  double learning_rate = 0;
  megatrain::AnyObjective objective{};  ///< An empty one is the cross-entropy.

  Result run(auto& trainer) const { return trainer.step(batch, learning_rate, objective); }
};

/// Sums a batch's losses, and counts the targets that the model predicts.
struct Evaluate {
  using Result = megatrain::Evaluation;
  static constexpr Target target = Target::trainer;

  megatrain::Batch batch{};

  Result run(auto& trainer) const { return trainer.evaluate(batch); }
};

/// Gives each sample's log-probability, which is the sum over its targets.
struct ScoreSamples {
  using Result = std::vector<double>;
  static constexpr Target target = Target::trainer;

  megatrain::Batch batch{};

  Result run(auto& trainer) const { return trainer.log_probabilities(batch); }
};

/// Gives the log-probability of each token's target, and 0 where there is none.
struct ScoreTokens {
  using Result = std::vector<float>;
  static constexpr Target target = Target::trainer;

  megatrain::Batch batch{};

  Result run(auto& trainer) const { return trainer.token_log_probabilities(batch); }
};

/// Gives the logits of the token that follows `context`.
struct Predict {
  using Result = std::vector<float>;
  static constexpr Target target = Target::trainer;

  std::vector<megatrain::Token> context{};

  Result run(auto& trainer) const { return trainer.predict(context); }
};

/// Gives the completions of all prompts, ordered by prompt and then by sample. Ranks share the prompts out.
struct Generate {
  using Result = std::vector<megatrain::Completion>;
  static constexpr Target target = Target::trainer;

  std::vector<megatrain::Prompt> prompts{};
  megatrain::Sampling sampling{};
  /// They are called on rank 0, for the completions of all ranks.
  megatrain::GenerationCallbacks callbacks{};
  /// If this is set, the decoder is planned for it, and not for the work that the engine was planned for.
  std::optional<megatrain::GenerationOptions> work{};

  Result run(auto& trainer) const {
    if (work) return trainer.decoder(*work).generate(prompts, sampling, callbacks);
    return trainer.generate(prompts, sampling, callbacks);
  }
};

/// Waits for the last step's updates, which would otherwise overlap the next step.
struct FinishUpdates {
  using Result = void;
  static constexpr Target target = Target::trainer;

  void run(auto& trainer) const { trainer.parameters(); }
};

/// Gives what the streams and the optimizer's threads have done since the last such call, if the run is
/// traced.
struct TakeTimeline {
  using Result = std::vector<megatrain::TimelineSpan>;
  static constexpr Target target = Target::trainer;

  Result run(auto& trainer) const { return trainer.take_timeline(); }
};

// Calls on the parameters. They are the same for all backends, so calls.cpp compiles them once.

/// Sets all weights.
struct FillWeights {
  using Result = void;
  static constexpr Target target = Target::parameters;

  WeightSource weights{};

  void run(megatrain::ParameterStore& store, int threads) const;
};

/// Sets a student's copy of its teacher's head, which neither the call above nor a checkpoint touches.
struct FillTeacherHead {
  using Result = void;
  static constexpr Target target = Target::parameters;

  TeacherHeadSource head{};

  void run(megatrain::ParameterStore& store, int threads) const;
};

/// Restores the trained weights and the optimizer's state.
struct LoadCheckpoint {
  using Result = void;
  static constexpr Target target = Target::parameters;

  const megatrain::Checkpoint* checkpoint = nullptr;

  void run(megatrain::ParameterStore& store, int threads) const;
};

/// Calls `reader` on rank 0, while the other ranks send it the shards that it reads.
struct ReadParameters {
  using Result = void;
  static constexpr Target target = Target::parameters;

  ParameterReader reader{};

  void run(megatrain::ParameterStore& store, int threads) const;
};

// Calls on the device.

/// Gives the memory that is free now, with assumed rates. In a team, each figure is the least of any rank.
struct DescribeMachine {
  using Result = megatrain::Machine;
  static constexpr Target target = Target::device;

  DiskFolder disk{};

  Result run(auto& device) const {
    return device.join_machines(megatrain::describe_machine(device.backend(), disk.path));
  }
};

/// Does the same with measured rates, as a trainer with these options will. It takes about a second.
struct MeasureMachine {
  using Result = megatrain::Machine;
  static constexpr Target target = Target::device;

  const EngineOptions* options = nullptr;
  DiskFolder disk{};

  Result run(auto& device) const {
    const auto measure = [&]<class T>(T) {
      return megatrain::measure_machine<T>(device.backend(), options->optimizers, options->trainer.threads,
                                           disk.path);
    };
    return device.join_measured_machines(megatrain::with_dtype(options->dtype, measure));
  }
};

struct GetUsage {
  using Result = Usage;
  static constexpr Target target = Target::device;

  Result run(auto& device) const {
    const Usage own{.gpu_bytes = device.backend().memory().used,
                    .peak_host_bytes = megatrain::peak_host_bytes()};
    return device.ranks() == nullptr ? own : total_usage(*device.ranks(), own);
  }

  static Usage total_usage(megatrain::Ranks& ranks, const Usage& own);
};

/// Gives the reason why the fused kernels have turned down a call of attention, or an empty string.
struct GetAttentionRefusal {
  using Result = std::string;
  static constexpr Target target = Target::device;

  Result run([[maybe_unused]] auto& device) const {
    if constexpr (requires { device.backend().attention_refusal(); }) {
      return device.backend().attention_refusal();
    } else {
      return "";
    }
  }
};

/// Has the device keep a copy of the trained weights as they are now, until its trainer is destroyed.
struct KeepWeights {
  using Result = void;
  static constexpr Target target = Target::device;

  void run(auto& device) const { device.keep_weights(); }
};

/// Exchanges the trained weights with that copy. No step may be taken before they are exchanged again.
struct SwapKeptWeights {
  using Result = void;
  static constexpr Target target = Target::device;

  void run(auto& device) const { device.swap_kept_weights(); }
};

/// Plans, makes the run's large allocations, and gives the plan. Only `Engine` makes this call and the next.
struct CreateTrainer {
  using Result = megatrain::Forecast;
  static constexpr Target target = Target::device;

  const EngineOptions* options = nullptr;

  Result run(auto& device) const { return device.create_trainer(*options); }
};

struct DestroyTrainer {
  using Result = void;
  static constexpr Target target = Target::device;

  void run(auto& device) const { device.destroy_trainer(); }
};

/// Any one call. Ranks name a call to each other by its place in this list.
using AnyCall = std::variant<Step, Evaluate, ScoreSamples, ScoreTokens, Predict, Generate, FinishUpdates,
                             TakeTimeline, FillWeights, FillTeacherHead, LoadCheckpoint, ReadParameters,
                             DescribeMachine, MeasureMachine, GetUsage, GetAttentionRefusal, KeepWeights,
                             SwapKeptWeights, CreateTrainer, DestroyTrainer>;

}  // namespace calls
}  // namespace command
