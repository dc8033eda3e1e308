// Each call to the device, to the disk tier and for host memory fails in turn, over a whole tiny run.
#include <doctest/doctest.h>

#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "megatrain/megatrain.hpp"
#include "support/fault_case.hpp"
#include "support/faulty_backend.hpp"
#include "support/file_faults.hpp"
#include "support/guarded_backend.hpp"
#include "support/numbers.hpp"
#include "support/temp_dir.hpp"

namespace megatrain::test::faults {
namespace {

using Device = FaultyBackend<GuardedBackend>;
// The engine treats all layers alike, so these are the ones with the fewest kernels.
using PlainModel = Model<TokenEmbedding, LossHead, PositionEmbedding>;
using Rule = std::variant<AdamW, Adafactor>;
using FaultyTrainer = Trainer<Device, PlainModel, Rule>;
using Numbers = std::vector<double>;

struct Scenario {
  const char* name;
  Rule rule;
  double clip;
  bool tied;
  std::vector<TilePlan> tiles;
  Index waves = 1;
};

std::vector<Scenario> scenarios() {
  const AdamW adamw{.epsilon = 1e-2};
  const TilePlan host{.activations = Tier::host};
  const TilePlan through{.update = UpdateSite::device};
  const TilePlan shared{.update = UpdateSite::shared};
  const TilePlan device{.tier = Tier::device};
  const TilePlan disk{.tier = Tier::disk};
  return {{"AdamW, clipped", adamw, 0.5, false, {host, through, device, shared}},
          {"AdamW, unclipped", adamw, 0, true, {host, host, through, device}},
          {"AdamW, clipped, on disk in waves", adamw, 0.5, true, {disk, host, disk, device}, 2},
          {"AdamW, unclipped, on disk", adamw, 0, false, {host, disk, disk, shared}},
          {"Adafactor, clipped", Adafactor{}, 0.5, true, {device, host, disk, host}},
          {"Adafactor, unclipped", Adafactor{}, 0, false, {device, disk, device, host}}};
}

Numbers weights_in(const ParameterStore& store) {
  Numbers all;
  for (const Param& tensor : store.tensors()) {
    for (const float value : store.read(tensor.name)) all.push_back(value);
  }
  return all;
}

/// What a run does once it has a trainer. The last action is what saving and loading do.
std::vector<std::function<Numbers(FaultyTrainer&)>> actions() {
  const Batch batch{2, 3, {1, 4, 2, 7, 7, 0}, {4, 2, 5, 7, 0, 3}};
  const auto step = [=](FaultyTrainer& trainer) {
    const StepResult result = trainer.step(batch, 0.05);
    return Numbers{result.loss, result.grad_norm};
  };
  const auto evaluate = [=](FaultyTrainer& trainer) { return Numbers{trainer.evaluate(batch).loss_sum}; };
  const auto read_and_write = [](FaultyTrainer& trainer) {
    ParameterStore& store = trainer.parameters();
    for (const Param& tensor : store.tensors()) {
      std::vector<float> values = store.read(tensor.name);
      store.write(tensor.name, 0, view_of(values));
    }
    return weights_in(store);
  };
  return {step, evaluate, step, read_and_write};
}

class Sweep {
 public:
  explicit Sweep(Scenario scenario) : scenario_(std::move(scenario)) {
    const auto trainer = make_trainer();
    for (const auto& action : actions()) {
      weights_before_.push_back(weights_in(trainer->parameters()));
      results_.push_back(action(*trainer));
    }
    REQUIRE(relative_error(results_.back(), weights_before_[2]) > 100 * tolerance);
  }

  Device device{{.threads = 1}};
  TempDir disk{fast_folder()};

  /// Returns the first error. After one, the trainer may refuse all work; what it still gives must be right,
  /// or a checkpoint would keep a half-made step.
  std::optional<std::string> run() {
    std::optional<std::string> error;
    {
      std::unique_ptr<FaultyTrainer> trainer;
      error = error_of([&] { trainer = make_trainer(); });
      const auto all = actions();
      for (std::size_t i = 0; trainer && i < all.size(); ++i) {
        CAPTURE(i);
        const auto act = [&] { CHECK(relative_error(all[i](*trainer), results_[i]) <= tolerance); };
        const auto failure = error_of(act);
        if (!failure) continue;
        if (!error) error = failure;
        error_of([&] {
          CHECK(relative_error(weights_in(trainer->parameters()), weights_before_[i]) <= tolerance);
        });
        const bool refuses = error_of(act).has_value();
        CHECK((refuses || i + 1 == all.size()));  // Only a copy of the store may be tried again.
        if (refuses) break;
      }
    }
    CHECK(device.held_bytes() == 0);
    CHECK(device.held_pins() == 0);
    CHECK(std::filesystem::is_empty(disk.path()));
    return error;
  }

 private:
  /// A shared update is rounded as the host or as the device does it, whichever comes first.
  static constexpr double tolerance = 1e-4;

  std::unique_ptr<FaultyTrainer> make_trainer() {
    const PlainModel model{
        TokenEmbedding{.vocabulary = 8, .width = 4, .init_deviation = 0.3F},
        LossHead{.vocabulary = 8, .width = 4, .tied = scenario_.tied, .init_deviation = 0.3F},
        repeat("layer{}.", PositionEmbedding{3, 4, 0.3F}, 2)};
    const Plan plan{.micro_batch = 2 / scenario_.waves, .waves = scenario_.waves, .tiles = scenario_.tiles};
    return std::make_unique<FaultyTrainer>(device, model, scenario_.rule,
                                           TrainerOptions{.batch_size = 2,
                                                          .seq_len = 3,
                                                          .clip = scenario_.clip,
                                                          .threads = 1,
                                                          .disk = disk.path(),
                                                          .plan = plan});
  }

  Scenario scenario_;
  std::vector<Numbers> results_, weights_before_;
};

/// Every call is tried, except under ThreadSanitizer, where starting threads is slow.
Index stride() {
  const char* given = std::getenv("MEGATRAIN_TEST_FAULT_STRIDE");

#ifdef MEGATRAIN_TEST_TSAN
  return std::stoll(given != nullptr ? given : "17");
#else
  return std::stoll(given != nullptr ? given : "1");
#endif
}

/// Returns the kinds of call that failed.
std::set<DeviceCall> fail_device_calls(DeviceFaultOptions options, Index every = 1) {
  std::set<DeviceCall> failed;
  for (const Scenario& scenario : scenarios()) {
    Sweep sweep(scenario);
    for (options.nth = 1;; options.nth += every * stride()) {
      INFO(std::string(scenario.name), ", call ", options.nth);
      const FaultCase guard;
      sweep.device.fault.set(options);
      const std::string error = sweep.run().value_or("none");
      const std::optional<DeviceCall> call = sweep.device.fault.failed();
      CAPTURE(call.value_or(DeviceCall{}));
      CHECK(error == (call && call != DeviceCall::pin ? injected_fault : "none"));
      CHECK(guard.warnings().starts_with("megatrain: warning: the system refused to pin") ==
            (call == DeviceCall::pin));
      if (!call) break;
      failed.insert(*call);
    }
  }
  return failed;
}

}  // namespace

TEST_CASE(
    "faults: each allocation, stream and event is refused in turn, and refused pinning changes no result") {
  using enum DeviceCall;
  const auto failed = fail_device_calls({.calls = {allocate, pin, make_stream, make_event}});
  CHECK(failed.size() >= (stride() == 1 ? 4 : 2));
}

TEST_CASE("faults: each copy and kernel fails in turn, at its call") {
  using enum DeviceCall;
  CHECK(fail_device_calls({.calls = {copy, kernel}}) == std::set{copy, kernel});
}

TEST_CASE("faults: records and waits fail, of which there are too many to try each") {
  CHECK(fail_device_calls({.calls = {DeviceCall::order}}, 13) == std::set{DeviceCall::order});
}

TEST_CASE("faults: each copy and kernel fails in turn, later on its stream") {
  using enum DeviceCall;
  CHECK(fail_device_calls({.calls = {copy, kernel}, .late = true}) == std::set{copy, kernel});
}

TEST_CASE("faults: each call of the disk tier fails in turn") {
  std::set<FileCall> failed;
  for (const Scenario& scenario : scenarios()) {
    Sweep sweep(scenario);
    for (Index nth = 1;; nth += stride()) {
      INFO(std::string(scenario.name), ", call ", nth);
      const FaultCase guard;
      const FileFault fault({.nth = nth, .error = ENOSPC});
      const std::string error = sweep.run().value_or("none");
      // The third call may only be trying a direct write, whose failure selects the page cache.
      const bool harmless = !fault.failed() || (nth == 3 && error == "none");
      const std::string expected = sweep.disk.path().string() + ": No space left on device";
      CHECK_MESSAGE(error.ends_with(harmless ? "none" : expected), error);
      if (!fault.failed()) break;
      failed.insert(*fault.failed());
    }
  }
  CHECK((failed.contains(FileCall::open) && failed.contains(FileCall::read) &&
         failed.contains(FileCall::write)));
}

TEST_CASE("faults: each mapping of host memory is refused in turn") {
  Sweep sweep(scenarios()[2]);
  for (Index nth = 1;; ++nth) {
    CAPTURE(nth);
    const FaultCase guard;
    const FileFault fault({.calls = {FileCall::map}, .nth = nth, .error = ENOMEM});
    const std::string error = sweep.run().value_or("none");
    CHECK_MESSAGE((error.find(" arena") != std::string::npos) == fault.failed().has_value(), error);
    if (fault.failed()) continue;
    CHECK(nth > 3);
    break;
  }
}

}  // namespace megatrain::test::faults
