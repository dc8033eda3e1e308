// A second set of values for the trained weights, with which a model can stand in for its earlier self.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "megatrain/memory/parameter_store.hpp"
#include "megatrain/memory/tile_access.hpp"

namespace megatrain {

/// Keeps a copy of the weights that are trained, in host memory. With adapters those are few, so the model
/// that a run began with costs next to nothing to keep, and is the reference of an objective such as `Grpo`.
///
///   WeightSnapshot start(backend, trainer.parameters());  // Before any training.
///   ...
///   start.exchange(trainer.parameters());
///   const std::vector<float> reference = trainer.token_log_probabilities(batch);
///   start.exchange(trainer.parameters());
///
/// It copies the weights that kernels read, and not the rest of their fp32 masters. So a trainer must take no
/// step, and save nothing, between two exchanges. Among several ranks, each has only its own shard.
/// `TrainerOptions::keeps_snapshot` has a trainer's plan count this memory.
class WeightSnapshot {
 public:
  /// The backend must outlive the snapshot.
  template <Backend B>
  WeightSnapshot(B& backend, const ParameterStore& store) : access_(backend) {
    for (const TileStorage* group : trained_groups(store)) groups_.push_back(read(*group));
  }

  /// Exchanges the kept weights with those of the store from which they came. A second call undoes the first,
  /// bit for bit.
  void exchange(ParameterStore& store) {
    const std::vector<const TileStorage*> groups = trained_groups(store);
    bool has_same_sizes = groups.size() == groups_.size();
    for (std::size_t i = 0; has_same_sizes && i < groups.size(); ++i)
      has_same_sizes = groups[i]->weights.size == detail::count(groups_[i]);
    detail::require(has_same_sizes, "this snapshot was taken of another model");

    for (std::size_t i = 0; i < groups.size(); ++i) {
      const TileStorage& group = *groups[i];
      const std::vector<std::byte> kept = std::exchange(groups_[i], read(group));
      access_.write_bytes(group, group.weights.data, kept.data(), group.weights.size);
    }
  }

 private:
  static std::vector<const TileStorage*> trained_groups(const ParameterStore& store) {
    std::vector<const TileStorage*> groups;
    for (Index tile = 0; tile < store.tiles(); ++tile) {
      for (std::size_t group = 0; group < store.layout(tile).groups().size(); ++group) {
        if (!store.storage(tile, group).frozen) groups.push_back(&store.storage(tile, group));
      }
    }
    return groups;
  }

  [[nodiscard]] std::vector<std::byte> read(const TileStorage& group) const {
    std::vector<std::byte> bytes(static_cast<std::size_t>(group.weights.size));
    access_.read_bytes(group, bytes.data(), group.weights.data, group.weights.size);
    return bytes;
  }

  detail::TileAccess access_;
  std::vector<std::vector<std::byte>> groups_;
};

}  // namespace megatrain
