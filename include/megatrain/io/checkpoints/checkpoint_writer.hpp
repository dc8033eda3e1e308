// Writes the files of one checkpoint.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <filesystem>
#include <iomanip>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint.hpp"

namespace megatrain::detail {

/// A reader takes any sizes, so only tests choose others.
struct CheckpointSizes {
  Index chunk_bytes = 4 * MiB;
  Index shard_bytes = 4 * GiB;
};

/// Lays the files out on construction, and refuses then whatever the reader would refuse later.
class CheckpointWriter {
 public:
  /// Both must outlive it.
  CheckpointWriter(const ParameterStore& store, const RunState& state, CheckpointSizes sizes = {})
      : store_(&store), state_(&state) {
    manifest_ = {.step = state.step, .notes = state.notes, .chunk_bytes = sizes.chunk_bytes};
    for_each_group(store, [&](Index tile, std::size_t group) {
      manifest_.updates.push_back(store.updates(tile, group));
    });
    if (is_partly_frozen(store)) manifest_.frozen = fingerprint_text(store.frozen_fingerprint());
    lay_out(state_arrays(store), sizes.shard_bytes);
    for (const auto& [name, content] : state.files) {
      require(!manifest_.shards.contains(name), "a checkpoint needs the name ", name, " for a shard");
      ListedFile& listed = manifest_.files[name] = {count(content)};
      const auto chunk = static_cast<std::size_t>(sizes.chunk_bytes);
      for (std::size_t at = 0; at < content.size(); at += chunk)
        listed.checksums.push_back(crc32c(std::string_view(content).substr(at, chunk)));
    }
    parse_checkpoint_manifest(manifest_text(manifest_), "the new checkpoint");
  }

  /// `folder` is empty. Returns once the files are durable.
  void write(const std::filesystem::path& folder, int threads = 0) {
    std::vector<UncachedFile> files;
    std::vector<Index> sizes;
    for (const Shard& shard : shards_) {
      sizes.push_back(manifest_.shards.at(shard.name).bytes);
      files.emplace_back(File::create(folder / shard.name));
      files.back().reserve(sizes.back());
    }
    for_each_chunk(sizes, manifest_.chunk_bytes, threads,
                   [&](std::size_t i, std::size_t number, Chunk& chunk) {
                     const Shard& shard = shards_[i];
                     if (chunk.begin() < count(shard.header)) {
                       shard.header.copy(chunk.data(), static_cast<std::size_t>(chunk.size()),
                                         static_cast<std::size_t>(chunk.begin()));
                     }
                     chunk.gather(*store_, shard.arrays, count(shard.header));
                     manifest_.shards.at(shard.name).checksums[number] = chunk.checksum();
                     files[i].write_uncached(chunk.begin(), chunk.data(), chunk.size());
                   });
    for (const File& file : files) file.sync();
    write_new_files(folder, state_->files);
    write_new_file(folder / manifest_name, manifest_text(manifest_));
  }

 private:
  struct Shard {
    std::string name;
    std::string header;
    std::vector<StateArray> arrays;
  };

  void lay_out(std::vector<StateArray> arrays, Index shard_bytes) {
    require(!arrays.empty(), "a checkpoint needs a model with parameters");
    Index total = 0;
    std::set<std::string> names;
    for (const StateArray& array : arrays) {
      total += array.stored.bytes;
      require(names.insert(array.stored.name).second, "a checkpoint needs the name '", array.stored.name,
              "' for the optimizer's state; rename that parameter");
    }
    // Any two shards in a row hold more than this, which keeps their number well below the limit.
    shard_bytes = std::max(shard_bytes, total / (most_shards / 4));

    Index used = 0;
    for (StateArray& array : arrays) {
      if (shards_.empty() || used + array.stored.bytes > shard_bytes ||
          count(shards_.back().arrays) == most_tensors / 4) {
        shards_.emplace_back();
        used = 0;
      }
      array.stored.offset = std::exchange(used, used + array.stored.bytes);
      shards_.back().arrays.push_back(std::move(array));
    }
    for (std::size_t i = 0; i < shards_.size(); ++i) {
      finish(shards_[i], i + 1);
      require(count(shards_[i].header) <= most_header_bytes,
              "the tensors' names are too long for a checkpoint");
    }
  }

  void finish(Shard& shard, std::size_t number) {
    std::vector<StoredTensor> tensors;
    for (const StateArray& array : shard.arrays) tensors.push_back(array.stored);
    shard.name = concat(std::setfill('0'), "state-", std::setw(5), number, ".safetensors");
    shard.header = safetensors_header(tensors);
    ListedFile& listed = manifest_.shards[shard.name];
    listed.bytes = count(shard.header) + tensors.back().offset + tensors.back().bytes;
    listed.checksums.resize(static_cast<std::size_t>(ceil_div(listed.bytes, manifest_.chunk_bytes)));
    parse_safetensors_header(std::string_view(shard.header).substr(8), listed.bytes - count(shard.header),
                             "the new checkpoint");
  }

  const ParameterStore* store_;
  const RunState* state_;
  CheckpointManifest manifest_;
  std::vector<Shard> shards_;
};

}  // namespace megatrain::detail
