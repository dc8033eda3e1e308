#include "training/ranks/call_arguments.hpp"

#include <exception>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "training/ranks/agreement.hpp"
#include "training/team/team.hpp"

namespace command {
namespace {

Index count_tower_layers(const EngineOptions& options) {
  return options.model.tower_layers() + (options.frozen ? options.frozen->model.tower_layers() : 0);
}

}  // namespace

void CallArguments::share_all(calls::AnyCall& call) {
  const auto share_argument = [this](auto& argument) { this->share(argument); };
  std::visit([&](auto& arguments) { for_each_member(arguments, share_argument); }, call);
}

void CallArguments::share(megatrain::AnyObjective& objective) {
  bool is_empty = objective.empty();
  broadcast(*ranks_, is_empty);
  if (is_empty) return;

  // The couples decide how many passes a step takes, so all ranks need them.
  std::optional<megatrain::Couples> couples = objective.couples();
  broadcast(*ranks_, couples);

  // All trainers call this function at the same points of a step, each with the whole batch's
  // log-probabilities.
  auto value_from_rank_0 = [ranks = ranks_, own = std::move(objective)](
                               const megatrain::Batch& batch, const std::vector<float>& log_probabilities) {
    megatrain::ObjectiveValue value;
    try {
      if (ranks->rank() == 0) value = own(batch, log_probabilities);
    } catch (const std::exception&) {
      fail_team();  // The followers are waiting for the value, in the middle of a step.
    }
    broadcast(*ranks, value);
    return value;
  };
  objective = megatrain::AnyObjective(std::move(value_from_rank_0), std::move(couples));
}

void CallArguments::share(const EngineOptions*& options) {
  Index tower_layers = follower_ == nullptr ? count_tower_layers(*options) : 0;
  broadcast(*ranks_, tower_layers);
  if (follower_ != nullptr && tower_layers > count_tower_layers(follower_->engine))
    *follower_ = follower_->with_towers();

  EngineOptions& own = own_options_.emplace(follower_ == nullptr ? *options : follower_->engine);
  broadcast(*ranks_, own.trainer.batch_size);
  broadcast(*ranks_, own.trainer.seq_len);
  broadcast(*ranks_, own.trainer.budgets);
  broadcast(*ranks_, own.trainer.idle_bytes);
  broadcast(*ranks_, own.trainer.makeup);
  broadcast(*ranks_, own.trainer.images);
  broadcast(*ranks_, own.trainer.generation);
  broadcast(*ranks_, own.model.tuning.token_rows);
  if (follower_ != nullptr) own.trainer.trace = false;  // Only rank 0 writes a trace.
  options = &own;
}

void CallArguments::share(const megatrain::Checkpoint*& checkpoint) {
  std::string folder = follower_ == nullptr ? checkpoint->path().string() : "";
  broadcast(*ranks_, folder);
  ranks_->together([&] {
    if (follower_ == nullptr) return;
    opened_checkpoint_ = std::make_shared<megatrain::Checkpoint>(folder);
    checkpoint = opened_checkpoint_.get();
  });
  const std::string difference = describe_difference_of_ranks(*ranks_, checkpoint_traits(folder));
  if (!difference.empty()) throw megatrain::InvalidArgument(difference);
}

void CallArguments::share(WeightSource& weights) {
  if (follower_ != nullptr)
    weights = role_ == ModelRole::frozen ? follower_->frozen_weights : follower_->weights;
}

void CallArguments::share(TeacherHeadSource& head) {
  if (follower_ != nullptr) head = follower_->teacher_head;
}

void CallArguments::share(DiskFolder& disk) {
  if (follower_ != nullptr) disk.path = follower_->disk_folder;
}

}  // namespace command
