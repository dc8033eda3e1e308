#include "training/ranks/orders.hpp"

#include <algorithm>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cli/process/signals.hpp"
#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "training/ranks/agreement.hpp"
#include "training/support/text.hpp"
#include "training/team/team.hpp"
#include "training/workload/workload.hpp"

namespace command {
namespace {

using megatrain::Batch;

enum class Order : std::uint8_t {
  open,
  compare,
  describe,
  measure,
  usage,
  allocate,
  fill,
  load,
  read,
  finish,
  step,
  score,
  evaluate,
  predict,
  release,
  end
};

/// All ranks call it, and get rank 0's value.
template <class T>
T leaders(const T& own) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    return team()->exchange(std::vector{own}).front().front();
  } else {
    return std::move(team()->exchange(own).front());
  }
}

Batch leaders(const Batch& own) {
  const auto sizes = leaders(std::vector{own.sequences, own.length, own.padding});
  return {sizes[0],
          sizes[1],
          leaders(own.tokens),
          leaders(own.targets),
          leaders(own.positions),
          sizes[2],
          leaders(own.weights)};
}

/// What rank 0 has learnt from the data and the checkpoint, in place of the rank's own.
EngineOptions leaders(EngineOptions own) {
  megatrain::TrainerOptions& trainer = own.trainer;
  trainer.batch_size = leaders(trainer.batch_size);
  trainer.seq_len = leaders(trainer.seq_len);
  trainer.budgets = leaders(trainer.budgets);
  trainer.makeup = leaders(trainer.makeup);
  trainer.trace = trainer.trace && !follows();
  megatrain::TokenRows& rows = own.model.tuning.token_rows;
  rows.embedding = leaders(rows.embedding);
  rows.head = leaders(rows.head);
  return own;
}

/// Rank 0 gives an order. Every order carries a signal of any rank back to it.
Order pass(Order order) {
  const auto all = team()->exchange(std::vector{static_cast<int>(order), stop_signal()});
  for (const std::vector<int>& each : all) {
    if (!follows() && each[1] != 0) confirm_signal(each[1]);
  }
  return static_cast<Order>(all.front()[0]);
}

/// All ranks do `work`, and an exception of the kind `Shared` is one that all get. After any other, the
/// rest may be waiting for this rank, so it ends them.
template <class Shared, class Work>
auto carry_out(Order order, Work work) {
  try {
    if (!follows()) pass(order);
    return work();
  } catch (const std::exception& error) {
    if (dynamic_cast<const Shared*>(&error) == nullptr) fail_team();
    if (!follows()) throw;
    return decltype(work())();
  }
}

struct NoneShared : std::exception {};

/// A follower makes the same calls as rank 0, with empty arguments.
class TeamEngine final : public Engine {
 public:
  explicit TeamEngine(std::unique_ptr<Engine> own) : own_(std::move(own)) {}
  ~TeamEngine() override {
    carry_out<NoneShared>(Order::release, [&] { own_.reset(); });
  }

  megatrain::StepResult step(const Batch& batch, double learning_rate, const megatrain::Dpo& dpo) override {
    return carry_out<megatrain::NumericError>(Order::step, [&] {
      const double rate = leaders(learning_rate);
      const megatrain::Dpo objective{leaders(dpo.beta), leaders(dpo.pairs)};
      return own_->step(leaders(batch), rate, objective);
    });
  }
  std::vector<double> log_probabilities(const Batch& batch) override {
    return carry_out<NoneShared>(Order::score, [&] { return own_->log_probabilities(leaders(batch)); });
  }
  megatrain::Evaluation evaluate(const Batch& batch) override {
    return carry_out<NoneShared>(Order::evaluate, [&] { return own_->evaluate(leaders(batch)); });
  }
  std::vector<float> predict(const std::vector<megatrain::Token>& tokens) override {
    return carry_out<NoneShared>(Order::predict, [&] { return own_->predict(leaders(tokens)); });
  }

  void fill(const megatrain::TensorSource& weights) override {
    carry_out<std::exception>(Order::fill, [&] { team()->together([&] { own_->fill(weights); }); });
  }
  void load(const megatrain::Checkpoint& checkpoint) override { load(&checkpoint); }
  void load(const megatrain::Checkpoint* opened) {
    carry_out<std::exception>(Order::load, [&] {
      const std::string path = leaders(opened != nullptr ? opened->path().string() : "");
      std::optional<megatrain::Checkpoint> own;
      team()->together([&] { opened = opened != nullptr ? opened : &own.emplace(path); });
      const std::string difference = compare_checkpoints_of_ranks(path);
      if (!difference.empty()) throw megatrain::InvalidArgument(difference);
      own_->load(*opened);
    });
  }
  void read(const Reader& reader) override {
    if (!follows()) finish_updates();  // A failure there is not shared.
    carry_out<std::exception>(Order::read, [&] { own_->read(reader); });
  }
  void finish_updates() override {
    carry_out<NoneShared>(Order::finish, [&] { own_->finish_updates(); });
  }

  [[nodiscard]] const megatrain::Forecast& forecast() const override { return own_->forecast(); }
  std::vector<megatrain::TimelineSpan> take_timeline() override { return own_->take_timeline(); }

 private:
  std::unique_ptr<Engine> own_;
};

class TeamDevice final : public Device {
 public:
  explicit TeamDevice(std::unique_ptr<Device> own) : own_(std::move(own)) {}

  [[nodiscard]] megatrain::Machine machine(const std::filesystem::path& disk) override {
    return carry_out<NoneShared>(Order::describe, [&] { return own_->machine(disk); });
  }
  megatrain::Machine measure(const EngineOptions& options, const std::filesystem::path& disk) override {
    return carry_out<NoneShared>(Order::measure, [&] { return own_->measure(options, disk); });
  }
  [[nodiscard]] std::string attention_refusal() const override { return own_->attention_refusal(); }

  /// The most of any GPU, and the sum over rank 0's machine.
  [[nodiscard]] Usage usage() const override {
    return carry_out<NoneShared>(Order::usage, [&] {
      const auto all = team()->exchange(std::vector{own_->usage()});
      Usage total;
      for (const auto& each : all) total.gpu_bytes = std::max(total.gpu_bytes, each[0].gpu_bytes);
      for (const int rank : team()->neighbours())
        total.peak_host_bytes += megatrain::view_of(all)[rank][0].peak_host_bytes;
      return total;
    });
  }

  std::unique_ptr<Engine> make_engine(const EngineOptions& options) override { return make(options); }
  std::unique_ptr<TeamEngine> make(const EngineOptions& options) {
    return carry_out<NoneShared>(
        Order::allocate, [&] { return std::make_unique<TeamEngine>(own_->make_engine(leaders(options))); });
  }

 private:
  std::unique_ptr<Device> own_;
};

/// A rank other than 0, from one `open` to the next.
class Follower {
 public:
  Follower(const Options& options, const std::string& checkpoint)
      : checkpoint_path_(checkpoint),
        checkpoint_(checkpoint.empty() ? nullptr : std::make_unique<megatrain::Checkpoint>(checkpoint)),
        job_(options, checkpoint_.get()),
        device_(job_.open_device()) {}

  void obey(Order order) {
    // From the first step or DPO's reference pass on, rank 0 has work to save before all stop.
    if (order == Order::step || (order == Order::score && job_.options.verb == Verb::train))
      defer_signals(Notice::none);
    if (order == Order::compare) compare_jobs_of_ranks(job_, checkpoint_path_);
    if (order == Order::describe) static_cast<void>(device_.machine(job_.disk_folder()));
    if (order == Order::measure) device_.measure(job_.engine_options(), job_.disk_folder());
    if (order == Order::usage) static_cast<void>(device_.usage());
    if (order == Order::allocate) engine_ = device_.make(job_.engine_options());
    if (order == Order::fill) engine_->fill(job_.model.weights());
    if (order == Order::load) engine_->load(nullptr);
    if (order == Order::read) engine_->read({});
    if (order == Order::finish) engine_->finish_updates();
    if (order == Order::step) engine_->step({}, 0, {});
    if (order == Order::score) engine_->log_probabilities({});
    if (order == Order::evaluate) engine_->evaluate({});
    if (order == Order::predict) engine_->predict({});
    if (order == Order::release) engine_.reset();
  }

 private:
  std::filesystem::path checkpoint_path_;
  std::unique_ptr<megatrain::Checkpoint> checkpoint_;
  Job job_;
  TeamDevice device_;
  std::unique_ptr<TeamEngine> engine_;
};

}  // namespace

void lead(Job& job, const std::filesystem::path& checkpoint) {
  doubt_sigterm();
  job.device = carry_out<NoneShared>(Order::open, [&] {
    leaders(checkpoint.string());
    return std::make_unique<TeamDevice>(job.open_device());
  });
  if (job.options.verb == Verb::plan) return;  // It reads no weights, and they need not be there.
  const std::string difference =
      carry_out<NoneShared>(Order::compare, [&] { return compare_jobs_of_ranks(job, checkpoint); });
  if (!difference.empty()) throw megatrain::InvalidArgument(difference);
}

void end_orders() {
  if (team() != nullptr && !follows()) pass(Order::end);
}

int follow_orders(int argc, const char* const* argv) {
  std::unique_ptr<Follower> follower;
  for (Order order{}; (order = pass(Order::end)) != Order::end;) {
    if (order != Order::open) {
      follower->obey(order);
      continue;
    }
    follower.reset();
    const std::string checkpoint = leaders(std::string());
    // Only now, when rank 0 has found no fault with them.
    if (const auto options = parse_options(argc, argv))
      follower = std::make_unique<Follower>(*options, checkpoint);
  }
  return 0;
}

}  // namespace command
