// Reads and writes the arrays of groups that are sharded over ranks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/ranks.hpp"
#include "megatrain/memory/tile_access.hpp"

namespace megatrain {

/// Says how a store's groups are divided among ranks. Without `ranks`, the groups are whole.
struct Sharding {
  Ranks* ranks = nullptr;
  std::vector<Shares> groups{};  ///< Each counts elements of its group's `Layout::Group::stored_size`.
};

namespace detail {

/// Addresses each group's arrays as if they were whole, although a rank has only its shard of them.
///
/// A write stores what falls into this rank's shard, and skips the rest. A rank can read its own shard at any
/// time. Rank 0 can read the others' too, while those answer it in `on_first_rank`.
class ShardedArrays {
 public:
  // A stretch names its array by the number of one of the optimizer's moments, or by one of these.
  static constexpr Index weights = -1;
  static constexpr Index encoded_bytes = -2;

  /// Consecutive items of one of a group's arrays. An item is a byte of an encoded group, and otherwise an
  /// element, which the caller has as a float.
  struct Stretch {
    std::size_t group = 0;
    Index array = weights;
    Index at = 0;
    Index size = 0;
  };

  template <Backend B>
  ShardedArrays(B& backend, std::vector<TileStorage> groups, Sharding sharding)
      : groups_(std::move(groups)),
        sharding_(std::move(sharding)),
        access_(backend),
        request_locks_(static_cast<std::size_t>(ranks() != nullptr ? ranks()->size() : 0)) {
    if (ranks() == nullptr) {
      sharding_.groups.clear();
      for (const TileStorage& group : groups_) sharding_.groups.push_back(Shares::even(group.size(), 1));
    }
    require(sharding_.groups.size() == groups_.size(), "a parameter store needs shares for each group");
  }

  [[nodiscard]] const std::vector<TileStorage>& groups() const { return groups_; }
  [[nodiscard]] Ranks* ranks() const { return sharding_.ranks; }
  [[nodiscard]] DeviceCopier& device() const { return access_.device(); }

  /// Whether any of the stretch lies in this rank's shard.
  [[nodiscard]] bool keeps_any(const Stretch& stretch) const { return overlap(stretch, rank()).size > 0; }

  /// `items` are the bytes of the caller's floats, or the encoded bytes themselves.
  void read(const Stretch& stretch, HostView<std::byte> items) const {
    for (int owner = 0; owner < sharding_.groups[stretch.group].ranks(); ++owner) {
      const Stretch owned = overlap(stretch, owner);
      if (owned.size == 0) continue;
      if (owner == rank()) {
        read_own(owned, items_of(owned, stretch, items));
      } else {
        request(owner, owned, items_of(owned, stretch, items));
      }
    }
  }

  void write(const Stretch& stretch, HostView<const std::byte> items) const {
    const Stretch own = overlap(stretch, rank());
    if (own.size == 0) return;
    const TileStorage& storage = groups_[own.group];
    const HostView<const std::byte> from = items_of(own, stretch, items);
    if (own.array == encoded_bytes) {
      access_.write_bytes(storage, locate(own).data, from.data, from.size);
    } else {
      access_.write(storage, locate(own), from.as<const float>());
    }
  }

  /// All ranks call it. Rank 0 calls `work`, and the others answer its reads meanwhile.
  void on_first_rank(const std::function<void()>& work) const {
    if (ranks() == nullptr || others_are_serving_) {
      work();
      return;
    }
    ranks()->together([&, this] {
      if (rank() > 0) {
        serve();
        return;
      }
      others_are_serving_ = true;
      try {
        work();
      } catch (...) {
        dismiss_others();
        throw;
      }
      dismiss_others();
    });
  }

 private:
  [[nodiscard]] int rank() const { return ranks() != nullptr ? ranks()->rank() : 0; }

  static Index item_bytes(const Stretch& stretch) {
    return stretch.array == encoded_bytes ? 1 : Index{sizeof(float)};
  }

  /// The first item of a rank's shard of the stretch's array.
  [[nodiscard]] Index shard_begin(const Stretch& stretch, int owner) const {
    const Index element = sharding_.groups[stretch.group].begin(owner);
    return stretch.array == encoded_bytes ? element * size_of(groups_[stretch.group].type) : element;
  }

  /// What lies of the stretch in a rank's shard.
  [[nodiscard]] Stretch overlap(const Stretch& stretch, int owner) const {
    const Index lowest = shard_begin(stretch, owner);
    const Index highest = shard_begin(stretch, owner + 1);
    const Index begin = std::clamp(stretch.at, lowest, highest);
    const Index end = std::clamp(stretch.at + stretch.size, lowest, highest);
    return {.group = stretch.group, .array = stretch.array, .at = begin, .size = end - begin};
  }

  /// `items` belong to `whole`. The result has those of `piece`.
  template <class Byte>
  static HostView<Byte> items_of(const Stretch& piece, const Stretch& whole, HostView<Byte> items) {
    return items.slice((piece.at - whole.at) * item_bytes(whole), piece.size * item_bytes(whole));
  }

  /// Where a stretch of this rank's shard is stored.
  [[nodiscard]] StoredArray locate(const Stretch& own) const {
    const TileStorage& storage = groups_[own.group];
    const Index at = own.at - shard_begin(own, rank());
    if (own.array == encoded_bytes) return {storage.type, &storage.weights[at]};
    if (own.array == weights) return weights_at(storage, at);
    return moment_at(storage, static_cast<int>(own.array), at);
  }

  void read_own(const Stretch& own, HostView<std::byte> items) const {
    const TileStorage& storage = groups_[own.group];
    if (own.array == encoded_bytes) {
      access_.read_bytes(storage, items.data, locate(own).data, items.size);
    } else {
      access_.read(storage, locate(own), items.as<float>());
    }
  }

  template <class T>
  static HostView<std::byte> bytes_of(T& plain) {
    return HostView<T>(&plain, 1).template as<std::byte>();
  }
  static HostView<std::byte> characters_of(std::string& text) {
    return HostView<char>(text.data(), count(text)).as<std::byte>();
  }

  /// Rank 0 sends the stretch. The owner answers with the length of an error's message, and then with that
  /// message, or with the items if the length is 0.
  void request(int owner, Stretch stretch, HostView<std::byte> items) const {
    require(others_are_serving_, "rank ", owner, " keeps these weights; read them within on_first_rank");
    const std::scoped_lock lock(request_locks_[static_cast<std::size_t>(owner)]);
    ranks()->send(owner, bytes_of(stretch));
    Index length = 0;
    ranks()->receive(owner, bytes_of(length));
    if (length == 0) {
      ranks()->receive(owner, items);
      return;
    }
    std::string message(static_cast<std::size_t>(length), ' ');
    ranks()->receive(owner, characters_of(message));
    throw IoError(concat("rank ", owner, ": ", message));
  }

  /// Answers the requests of rank 0, until that sends an empty one.
  void serve() const {
    std::vector<std::byte> items;
    while (true) {
      Stretch requested;
      ranks()->receive(0, bytes_of(requested));
      if (requested.size == 0) return;
      std::string message;
      try {
        items.resize(static_cast<std::size_t>(requested.size * item_bytes(requested)));
        read(requested, view_of(items));
      } catch (const std::exception& error) {
        message = concat("cannot read its share: ", error.what());
      }
      Index length = count(message);
      ranks()->send(0, bytes_of(length));
      ranks()->send(0, length == 0 ? view_of(items) : characters_of(message));
    }
  }

  void dismiss_others() const {
    others_are_serving_ = false;
    Stretch nothing;
    for (int other = 1; other < ranks()->size(); ++other) ranks()->send(other, bytes_of(nothing));
  }

  std::vector<TileStorage> groups_;
  Sharding sharding_;
  TileAccess access_;
  mutable std::vector<std::mutex> request_locks_;  // Only one request at a time goes to each rank.
  mutable bool others_are_serving_ = false;
};

}  // namespace detail
}  // namespace megatrain
