// The device that runs calls in this process. Including this file compiles two trainers for a backend, which
// takes long, so only engine_cpu.cpp and engine_cuda.cu include it.
#pragma once

#include <any>
#include <filesystem>
#include <memory>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "megatrain/encodings/builtin.hpp"
#include "megatrain/megatrain.hpp"
#include "training/engine/device.hpp"
#include "training/team/links.hpp"

namespace command {

/// Owns one rank's backend, its links to the other ranks, and its trainers. The public members besides
/// `run_any` are for the calls whose target is the device.
template <megatrain::Backend Backend>
class BackendDevice final : public Device {
 public:
  /// `link(backend)` returns the `Links` of the new backend.
  template <class BackendOptions, class Link>
  BackendDevice(const BackendOptions& options, Link link) : backend_(options), links_(link(backend_)) {}

  std::any run_any(calls::AnyCall& any_call, ModelRole role) override {
    return std::visit([this, role](const auto& call) { return this->run_to_any(call, role); }, any_call);
  }

  Backend& backend() { return backend_; }
  /// Returns null in a process that is alone.
  [[nodiscard]] megatrain::Ranks* ranks() const { return links_.collective.others(); }

  /// Combines the descriptions that all ranks have made of their machines.
  megatrain::Machine join_machines(const megatrain::Machine& own) {
    return megatrain::join_machines(backend_, links_.collective, own);
  }

  /// Does the same for measured machines. The links between the GPUs are measured only the first time, while
  /// the GPU still has room for that.
  megatrain::Machine join_measured_machines(megatrain::Machine own) {
    own.peer_bandwidth = peer_bandwidth_;
    megatrain::Machine joined = join_machines(own);
    peer_bandwidth_ = joined.peer_bandwidth;
    return joined;
  }

  /// Returns the forecast of the trained model alone.
  megatrain::Forecast create_trainer(const EngineOptions& options) {
    if (fp32_trainers_ || bf16_trainers_)
      throw megatrain::Error("a device can have only one engine at a time");
    if (!options.trainer.disk.empty()) std::filesystem::create_directories(options.trainer.disk);
    threads_ = options.trainer.threads;
    if (options.dtype == megatrain::DType::fp32) {
      fp32_trainers_ = make_trainers<float>(options);
      return fp32_trainers_->trained->forecast();
    }
    bf16_trainers_ = make_trainers<megatrain::bf16>(options);
    return bf16_trainers_->trained->forecast();
  }

  void keep_weights() {
    kept_weights_ = std::make_unique<megatrain::WeightSnapshot>(backend_, trained_store());
  }
  void swap_kept_weights() {
    if (!kept_weights_) throw megatrain::Error("the device has kept no weights");
    kept_weights_->exchange(trained_store());
  }

  void destroy_trainer() {
    kept_weights_.reset();
    fp32_trainers_.reset();
    bf16_trainers_.reset();
  }

 private:
  template <class T>
  using TrainerOf = megatrain::Trainer<Backend, megatrain::LanguageModel, std::vector<Optimizer>, T>;

  /// The trainers of one engine.
  template <class T>
  struct Trainers {
    std::unique_ptr<TrainerOf<T>> trained{};
    std::unique_ptr<TrainerOf<T>> frozen{};  // It may be null. It works in the memory of `trained`.
    bool distills = false;                   // The frozen model is a teacher.
    megatrain::TaughtBatches batches{};

    // These two take the place of the trained model's own, if it has a teacher.
    megatrain::StepResult step(const megatrain::Batch& batch, double learning_rate,
                               const megatrain::AnyObjective& objective) {
      if (!objective.empty()) throw megatrain::Error("a step with a teacher takes no other objective");
      return batches.step(*trained, *frozen, batch, learning_rate);
    }
    megatrain::Evaluation evaluate(const megatrain::Batch& batch) {
      return batches.evaluate(*trained, *frozen, batch);
    }
  };

  template <class T>
  std::unique_ptr<Trainers<T>> make_trainers(const EngineOptions& options) {
    auto trainers = std::make_unique<Trainers<T>>();
    trainers->trained = make_trainer<T>(options.model, options.optimizers, options.trainer);
    if (!options.frozen) return trainers;
    trainers->frozen =
        make_trainer<T>(options.frozen->model, {megatrain::Frozen{}},
                        megatrain::frozen_model_options(options.trainer, trainers->trained->idle_memory()));
    trainers->distills = options.model.head.teacher.has_value();
    return trainers;
  }

  template <class T>
  std::unique_ptr<TrainerOf<T>> make_trainer(megatrain::LanguageModel model,
                                             const std::vector<Optimizer>& optimizers,
                                             const megatrain::TrainerOptions& options) {
    // The kernels that expand encoded weights depend on the backend and the scalar type, which only this
    // knows.
    model.tuning.expanders = megatrain::builtin_expanders<Backend, T>();
    return std::make_unique<TrainerOf<T>>(backend_, std::move(model), optimizers, options, links_.collective);
  }

  megatrain::ParameterStore& trained_store() {
    if (!fp32_trainers_ && !bf16_trainers_) throw megatrain::Error("this call needs an engine");
    return fp32_trainers_ ? fp32_trainers_->trained->parameters() : bf16_trainers_->trained->parameters();
  }

  template <class Call>
  std::any run_to_any(const Call& call, ModelRole role) {
    if constexpr (std::is_void_v<typename Call::Result>) {
      run_on_target(call, role);
      return {};
    } else {
      return run_on_target(call, role);
    }
  }

  template <class Call>
  typename Call::Result run_on_target(const Call& call, [[maybe_unused]] ModelRole role) {
    if constexpr (Call::target == calls::Target::device) {
      return call.run(*this);
    } else {
      if (!fp32_trainers_ && !bf16_trainers_) throw megatrain::Error("this call needs an engine");
      return fp32_trainers_ ? run_on_model(call, *fp32_trainers_, role)
                            : run_on_model(call, *bf16_trainers_, role);
    }
  }

  template <class Call, class T>
  typename Call::Result run_on_model(const Call& call, Trainers<T>& trainers, ModelRole role) {
    if (role == ModelRole::frozen) {
      if (!trainers.frozen) throw megatrain::Error("this call needs a frozen model");
      const megatrain::IdleMemoryLoan loan = trainers.trained->lend_idle_memory();
      return run_on_trainer(call, *trainers.frozen);
    }
    if constexpr (std::is_same_v<Call, calls::Step> || std::is_same_v<Call, calls::Evaluate>) {
      if (trainers.distills) return call.run(trainers);
    }
    return run_on_trainer(call, *trainers.trained);
  }

  template <class Call, class Trainer>
  typename Call::Result run_on_trainer(const Call& call, Trainer& trainer) {
    if constexpr (Call::target == calls::Target::parameters) {
      return call.run(trainer.parameters(), threads_);
    } else {
      return call.run(trainer);
    }
  }

  // The trainers use the links and the backend, so they are declared last and destroyed first.
  Backend backend_;
  Links<typename Backend::Stream> links_;
  double peer_bandwidth_ = 0;  // In bytes a second, or 0 until it is measured.
  int threads_ = 0;
  std::unique_ptr<Trainers<float>> fp32_trainers_;  // At most one of the two exists.
  std::unique_ptr<Trainers<megatrain::bf16>> bf16_trainers_;
  std::unique_ptr<megatrain::WeightSnapshot> kept_weights_;
};

}  // namespace command
