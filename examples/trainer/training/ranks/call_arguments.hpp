// Brings the arguments of a call from rank 0 to the followers.
#pragma once

#include <memory>
#include <optional>

#include "training/engine/calls.hpp"
#include "training/ranks/follower_setup.hpp"
#include "training/team/broadcast.hpp"

namespace command {

/// Gives all ranks the arguments of one call. It knows types of arguments, and no call: an ordinary value is
/// broadcast, and each type that cannot be sent has one overload here.
///
/// The object must live until the call has run, since an argument may refer to something that it has opened.
class CallArguments {
 public:
  /// `follower` is null on rank 0.
  CallArguments(megatrain::Ranks& ranks, FollowerSetup* follower, ModelRole role)
      : ranks_(&ranks), follower_(follower), role_(role) {}

  /// All ranks call it with the same kind of call. The followers' arguments are empty before it.
  void share_all(calls::AnyCall& call);

 private:
  template <class T>
  void share(T& value) {
    broadcast(*ranks_, value);
  }

  /// Only rank 0 has the objective, which may be any function. Each time that the trainers ask for its value,
  /// rank 0 computes that and broadcasts it. So no follower needs to know what kind of objective it is.
  void share(megatrain::AnyObjective& objective);

  /// A follower takes its own options, with what rank 0 has learnt from the data and the checkpoint. If that
  /// has given the models their towers, the follower's setup gets them too.
  void share(const EngineOptions*& options);

  /// Each follower opens the folder that rank 0 has opened. It throws on all ranks if one finds other files
  /// there.
  void share(const megatrain::Checkpoint*& checkpoint);

  /// A follower reads its shard of the weights from its own files.
  void share(WeightSource& weights);
  void share(TeacherHeadSource& head);

  /// A follower uses its own machine's disk.
  void share(DiskFolder& disk);

  /// Only rank 0 calls a reader.
  void share(ParameterReader& /*reader*/) {}

  /// Only rank 0 hears how generating goes.
  void share(megatrain::GenerationCallbacks& /*callbacks*/) {}

  megatrain::Ranks* ranks_;
  FollowerSetup* follower_;
  ModelRole role_;
  std::optional<EngineOptions> own_options_;
  std::shared_ptr<const megatrain::Checkpoint> opened_checkpoint_;
};

}  // namespace command
