// One checkpoint, opened for reading. checkpoint_folder.hpp saves checkpoints and finds them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint_file.hpp"
#include "megatrain/io/checkpoints/checkpoint_updates.hpp"

namespace megatrain {

/// What a checkpoint holds besides the weights and the optimizer's state.
struct RunState {
  Index step = 0;  ///< The last step that was taken.
  /// Text that the caller wants back, in UTF-8, such as the seed, the schedule and the data's fingerprint.
  std::map<std::string, std::string> notes{};
  /// Contents by name, such as those of `ModelExport::files`. They become files in the checkpoint's folder.
  std::map<std::string, std::string> files{};
};

namespace detail {

/// Calls `read` on every rank. If any rank finds damage, all throw `DamagedCheckpoint`, so that all fall back
/// on the same older checkpoint.
template <class Read>
void read_together(Ranks* ranks, Read read) {
  if (ranks == nullptr) {
    read();
    return;
  }
  std::string damage;
  ranks->together([&] {
    try {
      read();
    } catch (const DamagedCheckpoint& error) {
      damage = error.what();
    }
  });
  for (const std::string& found : ranks->exchange(damage)) require<DamagedCheckpoint>(found.empty(), found);
}

}  // namespace detail

/// Loads a checkpoint into a trainer, or reads single weights from it:
///
///     const Checkpoint checkpoint("run/checkpoints/step-00000200");
///     checkpoint.load(trainer.parameters());
///     const Index next_step = checkpoint.state().step + 1;
///
/// No byte is used before its checksum has been verified. The object holds the files open, so it stays
/// readable if a running job removes the folder.
class Checkpoint {
 public:
  /// Reads the manifest, the attached files and the shard files' headers, but no tensor.
  explicit Checkpoint(std::filesystem::path path) : path_(std::move(path)) {
    // A folder that cannot be listed is not damaged, so this throws a plain `IoError`.
    static_cast<void>(detail::entries_of(path_));
    try {
      read_manifest();
      state_ = {.step = manifest_.step, .notes = manifest_.notes};
      for (const auto& [name, listed] : manifest_.files)
        state_.files[name] = open(name, listed).read(0, listed.bytes);
      for (const auto& [name, listed] : manifest_.shards) add_shard(open(name, listed));
    } catch (const detail::UnknownCheckpointVersion&) {
      throw;
    } catch (const InvalidArgument& error) {
      throw DamagedCheckpoint(error.what());
    }
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const RunState& state() const { return state_; }

  /// Sets the weights and the optimizer's state of a store, however its tensors are placed and grouped. Each
  /// of at most 16 threads holds 8 MiB at a time.
  ///
  /// - A store of another model or optimizer is refused, and stays as it was. After `DamagedCheckpoint`, some
  ///   of the store may have been set.
  /// - A partly frozen store must already hold the frozen weights that the run had. It may also have a
  ///   frozen tower that the run went without.
  /// - A wholly frozen store takes only the weights, whichever optimizer trained them.
  /// - With several ranks, all call it, however many saved the checkpoint. Each reads its own elements, and
  ///   all throw if one does.
  void load(ParameterStore& store, int threads = 0) const {
    // 1. Everything that can refuse the store comes before the first write.
    const bool weights_alone = detail::is_wholly_frozen(store);
    const std::vector<std::vector<detail::StateArray>> arrays = arrays_by_shard(store, weights_alone);
    const detail::UpdateCounts updates = weights_alone ? detail::UpdateCounts{} : update_counts(store);
    if (leaves_out_frozen()) {
      store.on_first_rank([&, this] {
        require_same_frozen(store.frozen_fingerprint(threads), store.tensors(), store.source(), threads);
      });
    }

    // 2. Threads read, verify and store one chunk after another.
    std::vector<Index> file_bytes;
    for (const Shard& shard : shards_) file_bytes.push_back(shard.file.bytes());
    const auto load_chunk = [&](std::size_t file, std::size_t /*number*/, detail::Chunk& chunk) {
      const Shard& shard = shards_[file];
      if (store.ranks() != nullptr && !chunk.is_needed_by(store, arrays[file], shard.data_at)) return;
      shard.file.read_uncached(chunk);
      chunk.scatter(store, arrays[file], shard.data_at);
    };
    detail::read_together(store.ranks(), [&] {
      detail::for_each_chunk(file_bytes, manifest_.chunk_bytes, threads, load_chunk);
    });

    // 3. The optimizer goes on counting where it stopped.
    if (!weights_alone) detail::restore_update_counts(store, updates);
  }

  /// Whether the checkpoint has a tensor's weights. It lacks the frozen ones of a partly frozen model.
  [[nodiscard]] bool holds(std::string_view tensor) const { return places_.contains(tensor); }

  /// Returns a source for the weights of all `tensors`. The checkpoint must outlive it.
  ///
  /// `base` gives the tensors that were frozen. It is read once now, and refused unless it has the weights
  /// that the run had. A trained tensor that is not among `tensors` is refused too, since the result would be
  /// another model.
  [[nodiscard]] TensorSource weights(const std::vector<Param>& tensors, TensorSource base = {},
                                     int threads = 0) const {
    std::vector<Param> frozen;
    for (const Param& tensor : tensors) {
      if (!holds(tensor.name) && (leaves_out_frozen() || (tensor.is_in_tower && base))) {
        frozen.push_back(tensor);
      } else {
        detail::require(shape(tensor.name) == tensor.shape, path_.string(), ": '", tensor.name,
                        "' does not fit its config.json");
      }
    }
    require_no_other_weights(tensors);
    if (leaves_out_frozen()) {
      detail::require(bool(base), path_.string(),
                      " holds no frozen weights, so it needs the model that the run started from");
      require_same_frozen(fingerprint(frozen, base, threads), frozen, base, threads);
    }
    return [this, base = std::move(base)](const Param& tensor, Index offset, HostView<float> values) {
      if (holds(tensor.name)) {
        read(tensor.name, offset, values);
      } else {
        base(tensor, offset, values);
      }
    };
  }

  [[nodiscard]] const std::vector<Index>& shape(std::string_view tensor) const {
    return find(tensor).tensor.shape;
  }

  /// Reads master weights from element `offset` of a tensor. It needs no store, and any thread may call it.
  void read(std::string_view name, Index offset, HostView<float> values) const {
    const Place& place = find(name);
    const StoredTensor& tensor = place.tensor;
    const Shard& shard = shards_[place.shard];
    detail::require(offset >= 0 && values.size <= tensor.size - offset, "tensor '", name, "' has ",
                    tensor.size, " elements, so not ", values.size, " from element ", offset);
    const Index element_bytes = detail::element_bytes(tensor.type);
    constexpr Index most_elements = detail::TensorPiece::most_elements;
    for (Index done = 0; done < values.size; done += most_elements) {
      const HostView<float> piece = values.slice(done, std::min(most_elements, values.size - done));
      const Index at = shard.data_at + tensor.offset + (offset + done) * element_bytes;
      const std::string bytes = shard.file.read(at, piece.size * element_bytes, *recent_chunks_);
      if (element_bytes == 4) {
        std::memcpy(piece.data, bytes.data(), bytes.size());
      } else {
        detail::widen_bf16(bytes.data(), piece);
      }
    }
  }

 private:
  struct Shard {
    detail::CheckpointFile file;
    Index data_at = 0;  // The byte from which its tensors' offsets count.
  };
  struct Place {
    std::size_t shard;
    StoredTensor tensor;
  };

  [[nodiscard]] bool leaves_out_frozen() const { return !manifest_.frozen.empty(); }

  void read_manifest() {
    const std::filesystem::path file = detail::checkpoint_file_path(path_, detail::manifest_name);
    const std::string text = detail::read_whole_file(file, detail::most_header_bytes);
    detail::check_manifest_seal(text, file.string());
    manifest_ = detail::parse_checkpoint_manifest(text, file.string());
  }

  [[nodiscard]] detail::CheckpointFile open(const std::string& name, const detail::ListedFile& listed) const {
    return {detail::checkpoint_file_path(path_, name), listed, manifest_.chunk_bytes};
  }

  void add_shard(detail::CheckpointFile file) {
    const detail::ShardHeader header = detail::read_shard_header(file);
    const std::string name = file.name();
    for (const StoredTensor& tensor : header.tensors) {
      const bool is_usable = (tensor.type == "F32" || tensor.type == "BF16") &&
                             (header.data_at + tensor.offset) % detail::element_bytes(tensor.type) == 0;
      const bool is_new = places_.emplace(tensor.name, Place{shards_.size(), tensor}).second;
      if (is_usable && is_new) continue;
      throw InvalidArgument(name + ": tensor " + detail::excerpt(tensor.name) +
                            " must be F32 or BF16, aligned, and unique");
    }
    shards_.push_back({std::move(file), header.data_at});
  }

  [[nodiscard]] const Place& find(std::string_view name) const {
    const auto place = places_.find(name);
    detail::require(place != places_.end(), path_.native(), " has no tensor '", name,
                    "', so it belongs to another model or optimizer");
    return place->second;
  }

  void require_no_other_weights(const std::vector<Param>& tensors) const {
    std::set<std::string_view> wanted;
    for (const Param& tensor : tensors) wanted.insert(tensor.name);
    for (const auto& place : places_) {
      const std::string& name = place.first;
      const bool is_optimizer_state = name.find(':') != std::string::npos;
      if (is_optimizer_state || wanted.contains(name)) continue;
      throw InvalidArgument(path_.string() + " holds the tensor " + detail::excerpt(name) +
                            ", for which the model has no place");
    }
  }

  /// `found` is the fingerprint of those among `tensors` that were frozen.
  void require_same_frozen(std::uint64_t found, const std::vector<Param>& tensors, const TensorSource& source,
                           int threads) const {
    if (detail::fingerprint_text(found) == manifest_.frozen) return;
    // A run on text went without the tower. A fingerprint is a sum, so the tower's terms can be taken away.
    std::vector<Param> of_tower;
    for (const Param& tensor : tensors) {
      if (tensor.is_in_tower && !holds(tensor.name)) of_tower.push_back(tensor);
    }
    const std::uint64_t of_text = found - fingerprint(of_tower, source, threads);
    detail::require(detail::fingerprint_text(of_text) == manifest_.frozen, path_.string(),
                    " was trained on other frozen weights: their fingerprint was ", manifest_.frozen,
                    " and is now ", detail::fingerprint_text(found),
                    "; use the model that the run started from");
  }

  /// Returns, for each shard file, the store's arrays that lie in it, sorted by offset. It throws unless the
  /// checkpoint has exactly the store's arrays, in their types and shapes.
  [[nodiscard]] std::vector<std::vector<detail::StateArray>> arrays_by_shard(const ParameterStore& store,
                                                                             bool weights_alone) const {
    const auto describe = [](const StoredTensor& tensor) {
      return tensor.type + ' ' + detail::Json(tensor.shape).dump();
    };
    if (weights_alone) require_no_other_weights(store.tensors());
    std::vector<std::vector<detail::StateArray>> arrays(shards_.size());
    std::size_t found = 0;
    for (detail::StateArray& array : detail::state_arrays(store)) {
      const auto& [shard, tensor] = find(array.stored.name);
      if (weights_alone) array.stored.type = tensor.type;
      if (tensor.type != array.stored.type || tensor.shape != array.stored.shape) {
        throw InvalidArgument(detail::concat(path_.string(), " holds '", tensor.name, "' as ",
                                             describe(tensor), " and not as ", describe(array.stored),
                                             ", so it belongs to another model or optimizer"));
      }
      array.stored = tensor;
      arrays[shard].push_back(std::move(array));
      ++found;
    }
    detail::require(weights_alone || found == places_.size(), path_.string(), " has ", places_.size(),
                    " tensors and not ", found, ", so it belongs to another model or optimizer");
    for (auto& list : arrays)
      std::ranges::sort(list, {}, [](const detail::StateArray& array) { return array.stored.offset; });
    return arrays;
  }

  [[nodiscard]] detail::UpdateCounts update_counts(const ParameterStore& store) const {
    if (!manifest_.updates_by_position) return manifest_.updates;
    const auto counts = detail::PositionalCounts(store, *manifest_.updates_by_position).by_tensor();
    detail::require(counts.has_value(), path_.string(), " counts the updates of ",
                    manifest_.updates_by_position->size(),
                    " groups, which cannot be matched with the model's; load it with the groups and segments "
                    "that the run had, and save it again");
    return *counts;
  }

  std::filesystem::path path_;
  detail::CheckpointManifest manifest_;
  RunState state_;
  std::vector<Shard> shards_;
  std::map<std::string, Place, std::less<>> places_;  // By the name of the stored tensor.
  // A thread that merges adapters goes through their As and their Bs side by side.
  std::unique_ptr<detail::RecentChunks> recent_chunks_ =
      std::make_unique<detail::RecentChunks>(static_cast<std::size_t>(2 * detail::io_threads(0)));
};

}  // namespace megatrain
