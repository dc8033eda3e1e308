// One checkpoint, opened for reading. checkpoint_folder.hpp saves and finds them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint_chunks.hpp"

namespace megatrain {

/// What a checkpoint holds besides the weights and the optimizer's state.
struct RunState {
  Index step = 0;  ///< The last one that was taken.
  /// Whatever the caller wants back, in UTF-8: the seed, the schedule, the data's fingerprint.
  std::map<std::string, std::string> notes{};
  /// Content by name, such as `ModelExport::files`. They become files in the checkpoint's folder.
  std::map<std::string, std::string> files{};
};

/// A file of a checkpoint is missing, or not as it was written.
struct DamagedCheckpoint : IoError {
  using IoError::IoError;
};

namespace detail {

/// `Ranks::together`, where damage that any rank finds is damage to all, so that all fall back alike.
template <class Read>
void read_together(Ranks* ranks, Read read) {
  if (ranks == nullptr) return read();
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

/// No byte is used before its checksum has been verified. It stays readable if its folder is removed.
class Checkpoint {
 public:
  /// Reads all but the tensors.
  explicit Checkpoint(std::filesystem::path path) : path_(std::move(path)) {
    static_cast<void>(detail::entries_of(path_));  // A folder that cannot be listed is not damaged.
    try {
      const std::filesystem::path name = locate(detail::manifest_name);
      const std::string text = detail::read_whole_file(name, detail::most_header_bytes);
      detail::check_manifest_seal(text, name.string());
      manifest_ = detail::parse_checkpoint_manifest(text, name.string());
      state_ = {manifest_.step, manifest_.notes};
      for (const auto& [file, listed] : manifest_.files)
        state_.files[file] = read_bytes(open(file, listed), 0, listed.bytes);
      for (const auto& [file, listed] : manifest_.shards) add_shard(open(file, listed));
    } catch (const detail::UnknownCheckpointVersion&) {
      throw;
    } catch (const InvalidArgument& error) {
      throw DamagedCheckpoint(error.what());
    }
  }

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const RunState& state() const { return state_; }

  /// Sets all of a store, wherever its tiles lie. One of another model or optimizer is refused unchanged;
  /// after `DamagedCheckpoint` it is set in part. Each of at most 16 threads holds 8 MiB at a time.
  ///
  /// A store that is partly frozen must hold its frozen weights already, and other ones are refused. One that
  /// is wholly frozen takes the weights alone, whatever trained them.
  ///
  /// Several ranks all call it, however many saved it. Each reads its share, and all throw if one does.
  void load(ParameterStore& store, int threads = 0) const {
    const std::vector<std::vector<detail::StateArray>> arrays = match(store);
    if (!manifest_.frozen.empty())
      store.on_first_rank([&] { require_base(store.frozen_fingerprint(threads)); });
    std::vector<Index> sizes;
    for (const Shard& shard : shards_) sizes.push_back(shard.listed.bytes);
    const auto load_chunk = [&](std::size_t shard, std::size_t /*number*/, detail::Chunk& chunk) {
      const Index data_at = shards_[shard].data_at;
      if (store.ranks() != nullptr && !chunk.concerns(store, arrays[shard], data_at)) return;
      fetch(shards_[shard], chunk, Cache::bypassed);
      chunk.scatter(store, arrays[shard], data_at);
    };
    detail::read_together(store.ranks(),
                          [&] { detail::for_each_chunk(sizes, manifest_.chunk_bytes, threads, load_chunk); });
    if (is_frozen(store)) return;
    auto updates = manifest_.updates.begin();
    detail::for_each_group(
        store, [&](Index tile, std::size_t group) { store.set_updates(tile, *updates++, group); });
  }

  /// False for a frozen tensor of a model that was otherwise trained.
  [[nodiscard]] bool holds(std::string_view tensor) const { return places_.contains(tensor); }

  /// The weights of all `tensors`, of which `base` gives those that were frozen. It is read once now, and
  /// refused unless it has the weights that the run had. Trained weights that are not among `tensors` are an
  /// error, since the result would be another model. The checkpoint must outlive the result.
  [[nodiscard]] TensorSource weights(const std::vector<Param>& tensors, TensorSource base = {},
                                     int threads = 0) const {
    std::vector<Param> frozen;
    for (const Param& tensor : tensors) {
      if (!holds(tensor.name) && !manifest_.frozen.empty()) {
        frozen.push_back(tensor);
      } else {
        detail::require(shape(tensor.name) == tensor.shape, path_.string(), ": '", tensor.name,
                        "' does not fit its config.json");
      }
    }
    require_all_read(tensors);
    if (!manifest_.frozen.empty()) {
      detail::require(bool(base), path_.string(),
                      " holds no frozen weights, so it needs the model that the run started from");
      require_base(fingerprint(frozen, base, threads));
    }
    return [this, base = std::move(base)](const Param& tensor, Index offset, HostView<float> values) {
      holds(tensor.name) ? read(tensor.name, offset, values) : base(tensor, offset, values);
    };
  }

  [[nodiscard]] const std::vector<Index>& shape(std::string_view tensor) const {
    return find(tensor).tensor.shape;
  }

  /// Reads master weights from element `offset` of a tensor, with no need of a store. Any thread may.
  void read(std::string_view name, Index offset, HostView<float> values) const {
    const auto& [shard, tensor] = find(name);
    detail::require(offset >= 0 && values.size <= tensor.size - offset, "tensor '", name, "' has ",
                    tensor.size, " elements, so not ", values.size, " from element ", offset);
    const Index width = detail::element_bytes(tensor.type);
    constexpr Index piece = detail::TensorPiece::most_elements;
    for (Index done = 0; done < values.size; done += piece) {
      const HostView<float> part = values.slice(done, std::min(piece, values.size - done));
      const Index at = shards_[shard].data_at + tensor.offset + (offset + done) * width;
      const std::string bytes = read_bytes(shards_[shard], at, part.size * width);
      if (width == 4) std::memcpy(part.data, bytes.data(), bytes.size());
      if (width == 2) detail::Chunk::widen(bytes.data(), part);
    }
  }

 private:
  enum class Cache : bool { used, bypassed };

  struct Shard {
    detail::UncachedFile file;
    detail::ListedFile listed;
    Index data_at = 0;
  };
  struct Place {
    std::size_t shard;
    StoredTensor tensor;
  };

  static bool is_frozen(const ParameterStore& store) {
    return std::ranges::all_of(store.tensors(), [](const Param& tensor) { return tensor.group.frozen; });
  }

  void require_all_read(const std::vector<Param>& tensors) const {
    std::set<std::string_view> read;
    for (const Param& tensor : tensors) read.insert(tensor.name);
    for (const auto& place : places_) {
      const bool is_optimizer_state = place.first.find(':') != std::string::npos;
      detail::require(is_optimizer_state || read.contains(place.first), path_.string(), " holds the tensor ",
                      detail::excerpt(place.first), ", for which the model has no place");
    }
  }

  void require_base(std::uint64_t fingerprint) const {
    detail::require(detail::fingerprint_text(fingerprint) == manifest_.frozen, path_.string(),
                    " was trained on other frozen weights: their fingerprint was ", manifest_.frozen,
                    " and is now ", detail::fingerprint_text(fingerprint),
                    "; use the model that the run started from");
  }

  [[nodiscard]] std::filesystem::path locate(const std::string& name) const {
    std::filesystem::path file = path_ / name;
    std::error_code error;
    const auto type = std::filesystem::status(file, error).type();
    if (type == std::filesystem::file_type::none && error == std::errc::permission_denied)
      detail::fail_io("open", file, error.value());
    detail::require(type == std::filesystem::file_type::regular, file.string(), " is missing");
    detail::require(detail::stays_within(path_, file), file.string(),
                    " is a link that leads outside its folder");
    return file;
  }

  [[nodiscard]] Shard open(const std::string& name, const detail::ListedFile& listed) const {
    detail::File file = detail::File::open(locate(name));
    detail::require(file.size() == listed.bytes, file.name(), " has ", file.size(), " bytes instead of ",
                    listed.bytes);
    return {detail::UncachedFile(std::move(file)), listed};
  }

  void add_shard(Shard shard) {
    const std::string name = shard.file.name();
    Index length = 0;
    detail::require(shard.listed.bytes >= 8, name, " has no header");
    std::memcpy(&length, read_bytes(shard, 0, 8).data(), 8);
    detail::require(length >= 0 && length <= std::min(detail::most_header_bytes, shard.listed.bytes - 8),
                    name, " cannot have a header of ", length, " bytes");
    shard.data_at = 8 + length;
    for (const StoredTensor& tensor : detail::parse_safetensors_header(
             read_bytes(shard, 8, length), shard.listed.bytes - shard.data_at, name)) {
      const bool usable = (tensor.type == "F32" || tensor.type == "BF16") &&
                          (shard.data_at + tensor.offset) % detail::element_bytes(tensor.type) == 0;
      detail::require(usable && places_.emplace(tensor.name, Place{shards_.size(), tensor}).second, name,
                      ": tensor ", detail::excerpt(tensor.name), " must be F32 or BF16, aligned, and unique");
    }
    shards_.push_back(std::move(shard));
  }

  void fetch(const Shard& shard, detail::Chunk& chunk, Cache cache) const {
    try {
      if (cache == Cache::used) shard.file.read(chunk.begin(), chunk.data(), chunk.size());
      if (cache == Cache::bypassed) shard.file.read_uncached(chunk.begin(), chunk.data(), chunk.size());
    } catch (const IoError& error) {
      throw DamagedCheckpoint(error.what());
    }
    const auto number = static_cast<std::size_t>(chunk.begin() / manifest_.chunk_bytes);
    detail::require<DamagedCheckpoint>(chunk.checksum() == shard.listed.checksums[number], shard.file.name(),
                                       " does not match its checksum in bytes ", chunk.begin(), " to ",
                                       chunk.begin() + chunk.size() - 1);
  }

  [[nodiscard]] std::string read_bytes(const Shard& shard, Index at, Index size) const {
    detail::Chunk chunk(std::min(manifest_.chunk_bytes, detail::round_up(shard.listed.bytes, 4)));
    std::string bytes;
    bytes.reserve(static_cast<std::size_t>(size));
    for (const Index end = at + size; at < end; at = chunk.begin() + chunk.size()) {
      chunk.select(at / manifest_.chunk_bytes, manifest_.chunk_bytes, shard.listed.bytes);
      fetch(shard, chunk, Cache::used);  // The next call often needs it again.
      bytes.append(chunk.data() + (at - chunk.begin()),
                   chunk.data() + std::min(end - chunk.begin(), chunk.size()));
    }
    return bytes;
  }

  [[nodiscard]] const Place& find(std::string_view name) const {
    const auto place = places_.find(name);
    detail::require(place != places_.end(), path_.string(), " has no tensor '", name,
                    "', so it belongs to another model or optimizer");
    return place->second;
  }

  /// The store's arrays that lie in each shard, in their order there.
  [[nodiscard]] std::vector<std::vector<detail::StateArray>> match(const ParameterStore& store) const {
    const auto describe = [](const StoredTensor& t) { return t.type + ' ' + detail::Json(t.shape).dump(); };
    std::vector<std::vector<detail::StateArray>> arrays(shards_.size());
    const bool weights_alone = is_frozen(store);
    if (weights_alone) require_all_read(store.tensors());
    std::size_t found = 0, groups = 0;
    detail::for_each_group(store, [&](Index, std::size_t) { ++groups; });
    for (detail::StateArray& array : detail::state_arrays(store)) {
      const auto& [shard, tensor] = find(array.stored.name);
      if (weights_alone) array.stored.type = tensor.type;
      detail::require(describe(tensor) == describe(array.stored), path_.string(), " holds '", tensor.name,
                      "' as ", describe(tensor), " and not as ", describe(array.stored),
                      ", so it belongs to another model or optimizer");
      array.stored = tensor;
      arrays[shard].push_back(std::move(array));
      ++found;
    }
    detail::require(weights_alone || (found == places_.size() && manifest_.updates.size() == groups),
                    path_.string(), " has ", places_.size(), " tensors in ", manifest_.updates.size(),
                    " groups and not ", found, " in ", groups,
                    ", so it belongs to another model or optimizer");
    for (auto& list : arrays) std::ranges::sort(list, {}, [](const auto& a) { return a.stored.offset; });
    return arrays;
  }

  std::filesystem::path path_;
  detail::CheckpointManifest manifest_;
  RunState state_;
  std::vector<Shard> shards_;
  std::map<std::string, Place, std::less<>> places_;
};

}  // namespace megatrain
