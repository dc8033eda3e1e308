// The library's trainer behind a plain interface, so that only one file for each backend compiles it.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "megatrain/engine/trainer.hpp"
#include "megatrain/models/language_model.hpp"
#include "megatrain/objectives/dpo.hpp"
#include "megatrain/optim/adafactor.hpp"
#include "megatrain/optim/adamw.hpp"
#include "megatrain/optim/frozen.hpp"
#include "megatrain/optim/muon.hpp"

namespace megatrain {
class Checkpoint;
}  // namespace megatrain

namespace command {

using Optimizer = std::variant<megatrain::Frozen, megatrain::AdamW, megatrain::AdamWBf16,
                               megatrain::Adafactor, megatrain::Muon>;

/// All that picks and configures one `megatrain::Trainer`.
struct EngineOptions {
  megatrain::LanguageModel model;
  megatrain::DType dtype = megatrain::DType::bf16;
  std::vector<Optimizer> optimizers;  ///< The model's `tuning.rule` picks among several.
  megatrain::TrainerOptions trainer;
};

/// The members of `megatrain::Trainer`, and what is done with its parameters.
class Engine {
 public:
  using Reader = std::function<void(const megatrain::ParameterStore&)>;

  virtual ~Engine() = default;

  /// Without pairs, it takes the cross-entropy.
  virtual megatrain::StepResult step(const megatrain::Batch& batch, double learning_rate,
                                     const megatrain::Dpo& dpo) = 0;
  virtual std::vector<double> log_probabilities(const megatrain::Batch& batch) = 0;
  virtual megatrain::Evaluation evaluate(const megatrain::Batch& batch) = 0;
  virtual std::vector<float> predict(const std::vector<megatrain::Token>& tokens) = 0;

  virtual void fill(const megatrain::TensorSource& weights) = 0;
  virtual void load(const megatrain::Checkpoint& checkpoint) = 0;
  /// Calls `reader` with the whole model, wherever its shares lie.
  virtual void read(const Reader& reader) = 0;
  virtual void finish_updates() = 0;

  [[nodiscard]] virtual const megatrain::Forecast& forecast() const = 0;
  virtual std::vector<megatrain::TimelineSpan> take_timeline() = 0;
};

struct Usage {
  megatrain::Index gpu_bytes = 0;
  megatrain::Index peak_host_bytes = 0;
};

/// A collective, or none for a rank that is alone.
template <class Stream>
struct Links {
  std::shared_ptr<void> owner;
  megatrain::AnyCollective<Stream> collective;

  template <class Collective>
  static Links through(const std::shared_ptr<Collective>& collective) {
    return {collective, *collective};
  }
};

/// A backend. It must outlive its engines.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual megatrain::Machine machine(const std::filesystem::path& disk) = 0;
  /// The machine as a trainer with these options will see it.
  virtual megatrain::Machine measure(const EngineOptions& options, const std::filesystem::path& disk) = 0;
  /// Why calls of attention ran tiled, if the fused kernels turned any down.
  [[nodiscard]] virtual std::string attention_refusal() const = 0;
  [[nodiscard]] virtual Usage usage() const = 0;
  /// Makes the run's large allocations.
  virtual std::unique_ptr<Engine> make_engine(const EngineOptions& options) = 0;
};

/// `megatrain::plan_training`. It allocates nothing, and needs no device.
megatrain::Forecast forecast(const EngineOptions& options, const megatrain::Machine& machine);

/// `Checkpoint::load`, so that the engines need not compile it.
void load_checkpoint(const megatrain::Checkpoint& checkpoint, megatrain::ParameterStore& store, int threads);

/// `device_bytes` bounds the stand-in device; 0 leaves it unbounded.
std::unique_ptr<Device> open_cpu(int threads, megatrain::Index device_bytes);

/// Empty if `open_gpu` can be called.
std::string why_no_gpu();
/// Of this rank's GPU.
std::string gpu_address();
std::unique_ptr<Device> open_gpu(megatrain::KernelChoices kernels);

}  // namespace command
