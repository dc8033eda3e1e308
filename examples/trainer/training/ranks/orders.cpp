#include "training/ranks/orders.hpp"

#include <any>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "training/ranks/agreement.hpp"
#include "training/ranks/call_arguments.hpp"
#include "training/support/image_failure.hpp"
#include "training/team/broadcast.hpp"
#include "training/team/team.hpp"

namespace command {
namespace {

/// What rank 0 asks of the followers next.
struct Order {
  enum class Kind : std::uint8_t { open, compare, call, end };

  Kind kind = Kind::end;
  std::size_t call = 0;  ///< For a call, its place in `calls::AnyCall`.
  ModelRole role = ModelRole::trained;
};

/// What each rank tells the others when an order is given.
struct RankMessage {
  Order order{};  ///< Only rank 0's counts.
  bool has_unsaved_work = false;
  int stop_cause = 0;
};

/// Rank 0's side of an order. It waits until all followers have finished the order before.
void give_order(const Order& order, StopRequest& stop) {
  const RankMessage own{
      .order = order, .has_unsaved_work = stop.has_unsaved_work(), .stop_cause = stop.cause()};
  for (const RankMessage& message : all_gather(*team(), own)) {
    if (message.stop_cause != 0) stop.confirm(message.stop_cause);
  }
}

/// A follower's side of an order.
Order await_order(StopRequest& stop) {
  const RankMessage from_rank_0 = all_gather(*team(), RankMessage{.stop_cause = stop.cause()}).front();
  // Rank 0 cannot save without this rank's shards, so this rank must now outlive an interruption too.
  if (from_rank_0.has_unsaved_work && !stop.has_unsaved_work()) stop.expect_unsaved_work();
  return from_rank_0.order;
}

/// Returns a call of the kind that has this place in `calls::AnyCall`, with empty arguments.
template <std::size_t Candidate = 0>
calls::AnyCall make_empty_call(std::size_t place) {
  if constexpr (Candidate + 1 < std::variant_size_v<calls::AnyCall>) {
    if (place != Candidate) return make_empty_call<Candidate + 1>(place);
  }
  return calls::AnyCall(std::in_place_index<Candidate>);
}

calls::Target target_of(const calls::AnyCall& call) {
  return std::visit([]<class Call>(const Call&) { return Call::target; }, call);
}

/// Whether all ranks get this failure of a call, so that none of them is left waiting. See `calls::Target`.
bool is_shared_failure(const std::exception& error, const calls::AnyCall& call) {
  const bool is_misfit = dynamic_cast<const megatrain::OutOfMemory*>(&error) != nullptr;
  // The followers hear of a picture that rank 0 cannot decode through `Ranks::together`, which names that
  // rank.
  const bool lacks_picture =
      dynamic_cast<const ImageFailure*>(&error) != nullptr ||
      (follows() && std::string_view(error.what()).starts_with(megatrain::Ranks::message_prefix(0)));
  if ((is_misfit || lacks_picture) && std::holds_alternative<calls::Generate>(call)) return true;
  const calls::Target target = target_of(call);
  const bool is_numeric = dynamic_cast<const megatrain::NumericError*>(&error) != nullptr;
  return target == calls::Target::parameters || (target == calls::Target::trainer && is_numeric);
}

/// All ranks run a call through this function, each on its `own` device. `follower` is null on rank 0. Rank 0
/// throws a failure that all ranks share, and the followers drop it. Any other failure ends the team.
std::any run_on_all_ranks(calls::AnyCall& call, ModelRole role, Device& own, FollowerSetup* follower) {
  const calls::Target target = target_of(call);
  std::any result;
  const auto share_and_run = [&] {
    CallArguments arguments(*team(), follower, role);
    arguments.share_all(call);
    result = own.run_any(call, role);
  };
  try {
    if (target == calls::Target::parameters) {
      team()->together(share_and_run);  // This throws on all ranks if any one of them fails.
    } else {
      share_and_run();
    }
  } catch (const std::exception& error) {
    if (!is_shared_failure(error, call)) fail_team();
    if (follower == nullptr) throw;
  }
  return result;
}

/// Rank 0's device in a team. It has the followers run each call too.
class LeadingDevice final : public Device {
 public:
  LeadingDevice(std::unique_ptr<Device> own, StopRequest& stop) : own_(std::move(own)), stop_(&stop) {}

  std::any run_any(calls::AnyCall& call, ModelRole role) override {
    // A call on the parameters would begin by finishing the updates. Ranks wait for each other in those, so a
    // failure there cannot be shared, and they get an order of their own.
    if (target_of(call) == calls::Target::parameters) run(calls::FinishUpdates{}, role);
    give_order({.kind = Order::Kind::call, .call = call.index(), .role = role}, *stop_);
    return run_on_all_ranks(call, role, *own_, nullptr);
  }

 private:
  std::unique_ptr<Device> own_;
  StopRequest* stop_;
};

/// Returns the result of `work`, or ends the team if it fails, since the followers are waiting for rank 0 in
/// it.
template <class Work>
auto run_or_fail_team(const Work& work) {
  try {
    return work();
  } catch (const std::exception&) {
    fail_team();
  }
}

}  // namespace

std::unique_ptr<Device> lead_ranks(const std::filesystem::path& checkpoint,
                                   const std::function<std::unique_ptr<Device>()>& open_device,
                                   StopRequest& stop) {
  give_order({.kind = Order::Kind::open}, stop);
  std::string folder = checkpoint.string();
  broadcast(*team(), folder);
  return std::make_unique<LeadingDevice>(run_or_fail_team(open_device), stop);
}

void require_same_on_all_ranks(const std::function<Notes()>& traits, StopRequest& stop) {
  give_order({.kind = Order::Kind::compare}, stop);
  const std::string difference = describe_difference_of_ranks(*team(), run_or_fail_team(traits));
  if (!difference.empty()) throw megatrain::InvalidArgument(difference);
}

void end_orders(StopRequest& stop) {
  if (team() != nullptr && !follows()) give_order({.kind = Order::Kind::end}, stop);
}

void follow_orders(const std::function<FollowerSetup(const std::filesystem::path& checkpoint)>& open,
                   std::optional<FollowerSetup>& setup, StopRequest& stop) {
  for (;;) {
    const Order order = await_order(stop);
    switch (order.kind) {
      case Order::Kind::open: {
        setup.reset();  // The earlier device gives its memory back before the next one is opened.
        std::string checkpoint;
        broadcast(*team(), checkpoint);
        setup.emplace(open(checkpoint));
        break;
      }
      case Order::Kind::compare:
        describe_difference_of_ranks(*team(), setup->traits());  // Rank 0 reports a difference.
        break;
      case Order::Kind::call: {
        calls::AnyCall call = make_empty_call(order.call);
        run_on_all_ranks(call, order.role, *setup->device, &*setup);
        break;
      }
      case Order::Kind::end:
        return;
    }
  }
}

}  // namespace command
