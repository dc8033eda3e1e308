// Implements engine.hpp for any backend.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "megatrain/megatrain.hpp"
#include "training/engine/engine.hpp"

namespace command {

template <class Backend, class T>
class TrainerEngine final : public Engine {
 public:
  TrainerEngine(Backend& backend, const EngineOptions& options, const Links<typename Backend::Stream>& links)
      : trainer_(backend, options.model, options.optimizers, options.trainer, links.collective),
        threads_(options.trainer.threads) {}

  megatrain::StepResult step(const megatrain::Batch& batch, double learning_rate,
                             const megatrain::Dpo& dpo) override {
    return dpo.pairs.empty() ? trainer_.step(batch, learning_rate) : trainer_.step(batch, learning_rate, dpo);
  }
  std::vector<double> log_probabilities(const megatrain::Batch& batch) override {
    return trainer_.log_probabilities(batch);
  }
  megatrain::Evaluation evaluate(const megatrain::Batch& batch) override { return trainer_.evaluate(batch); }
  std::vector<float> predict(const std::vector<megatrain::Token>& tokens) override {
    return trainer_.predict(tokens);
  }

  void fill(const megatrain::TensorSource& weights) override {
    trainer_.parameters().fill(weights, threads_);
  }
  void load(const megatrain::Checkpoint& checkpoint) override {
    load_checkpoint(checkpoint, trainer_.parameters(), threads_);
  }
  void read(const Reader& reader) override {
    const megatrain::ParameterStore& store = trainer_.parameters();
    store.on_first_rank([&] { reader(store); });
  }
  void finish_updates() override { trainer_.parameters(); }

  [[nodiscard]] const megatrain::Forecast& forecast() const override { return trainer_.forecast(); }
  std::vector<megatrain::TimelineSpan> take_timeline() override { return trainer_.take_timeline(); }

 private:
  megatrain::Trainer<Backend, megatrain::LanguageModel, std::vector<Optimizer>, T> trainer_;
  int threads_;
};

template <megatrain::Backend Backend>
class BackendDevice final : public Device {
 public:
  /// `link(backend)` gives its `Links`.
  template <class BackendOptions, class Link>
  BackendDevice(const BackendOptions& options, Link link) : backend_(options), links_(link(backend_)) {}

  [[nodiscard]] megatrain::Machine machine(const std::filesystem::path& disk) override {
    return megatrain::join_machines(backend_, links_.collective, megatrain::describe_machine(backend_, disk));
  }
  megatrain::Machine measure(const EngineOptions& options, const std::filesystem::path& disk) override {
    megatrain::Machine own = megatrain::with_dtype(options.dtype, [&]<class T>(T) {
      return megatrain::measure_machine<T>(backend_, options.optimizers, options.trainer.threads, disk);
    });
    own.peer_bandwidth = peer_bandwidth_;
    own = megatrain::join_machines(backend_, links_.collective, own);
    peer_bandwidth_ = own.peer_bandwidth;
    return own;
  }
  [[nodiscard]] std::string attention_refusal() const override {
    if constexpr (requires { backend_.attention_refusal(); }) {
      return backend_.attention_refusal();
    } else {
      return "";
    }
  }
  [[nodiscard]] Usage usage() const override {
    return {backend_.memory().used, megatrain::peak_host_bytes()};
  }

  std::unique_ptr<Engine> make_engine(const EngineOptions& options) override {
    if (!options.trainer.disk.empty()) std::filesystem::create_directories(options.trainer.disk);
    if (options.dtype == megatrain::DType::fp32)
      return std::make_unique<TrainerEngine<Backend, float>>(backend_, options, links_);
    return std::make_unique<TrainerEngine<Backend, megatrain::bf16>>(backend_, options, links_);
  }

 private:
  Backend backend_;
  Links<typename Backend::Stream> links_;
  double peer_bandwidth_ = 0;  // Measured once, while the GPU has room for it.
};

}  // namespace command
