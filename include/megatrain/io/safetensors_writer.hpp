// Writes tensors as model.safetensors or, if they are large, as shards with an index.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <iomanip>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/core/thread_pool.hpp"
#include "megatrain/io/file_checksum.hpp"
#include "megatrain/io/safetensors.hpp"
#include "megatrain/memory/layout.hpp"
#include "megatrain/memory/tensor_source.hpp"

namespace megatrain {
namespace detail {

inline std::string stored_type(DType type) { return type == DType::fp32 ? "F32" : "BF16"; }

/// The nearest finite number of IEEE half precision.
inline std::uint16_t to_half(float value) {
  const float magnitude = std::min(std::abs(value), 65504.0F);
  const int exponent = std::max(std::ilogb(magnitude), -14);  // Subnormal numbers share the least one.
  // The significand's leading 1 adds one to the exponent's field, and rounding up may carry into it too.
  const auto bits = static_cast<unsigned>(std::lrint(std::ldexp(magnitude, 10 - exponent))) +
                    (static_cast<unsigned>(exponent + 14) << 10U);
  return static_cast<std::uint16_t>(bits | (std::signbit(value) ? 0x8000U : 0U));
}

/// All that comes before the data of a file.
inline std::string safetensors_header(const std::vector<StoredTensor>& tensors) {
  Json entries;
  entries["__metadata__"]["format"] = "pt";  // transformers 4 refuses a file without it.
  for (const StoredTensor& tensor : tensors) {
    entries[tensor.name] = {{"dtype", tensor.type},
                            {"shape", tensor.shape},
                            {"data_offsets", {tensor.offset, tensor.offset + tensor.bytes}}};
  }
  std::string text = entries.dump();
  const Index length = round_up(count(text), 8);  // Aligns the data.
  text.resize(static_cast<std::size_t>(length), ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace detail

struct SafetensorsOptions {
  std::string stem = "model";                    ///< Of the files' names.
  std::map<std::string, std::string> renamed{};  ///< The names to store, where they are not the tensors' own.
  /// More tensors, of any type, which are copied as `carried_from` has them.
  std::vector<StoredTensor> carried{};
  std::shared_ptr<const SafetensorsReader> carried_from{};
  /// "F32", "F16" or "BF16", for tensors that are stored in another type than the others.
  std::map<std::string, std::string> types{};
};

/// The files are laid out on construction, so their size is known before any value is.
class SafetensorsWriter {
 public:
  using Source = TensorSource;

  /// A shard holds at most `shard_bytes` of data, or else one tensor.
  SafetensorsWriter(const std::vector<Param>& tensors, DType type, Index shard_bytes,
                    SafetensorsOptions options = {})
      : options_(std::move(options)) {
    detail::require(!tensors.empty() && shard_bytes > 0,
                    "safetensors: there must be tensors, and room in a shard");
    std::vector<Entry> entries;
    for (const Param& tensor : tensors) {
      const auto renamed = options_.renamed.find(tensor.name);
      const auto own_type = options_.types.find(tensor.name);
      StoredTensor stored{renamed == options_.renamed.end() ? tensor.name : renamed->second,
                          own_type == options_.types.end() ? detail::stored_type(type) : own_type->second,
                          tensor.shape, tensor.size()};
      detail::require(detail::is_readable_type(stored.type), "safetensors: cannot write ", stored.type);
      stored.bytes = stored.size * detail::element_bytes(stored.type);
      entries.push_back({stored, tensor});
    }
    for (const StoredTensor& tensor : options_.carried) entries.push_back({tensor, std::nullopt});
    // The widest elements first, so that all are aligned.
    std::ranges::stable_sort(
        entries, {}, [](const Entry& e) { return -e.stored.bytes / std::max<Index>(e.stored.size, 1); });
    for (Entry& entry : entries) {
      const Index bytes = entry.stored.bytes;
      if (shards_.empty() || shards_.back().data_bytes + bytes > shard_bytes) shards_.emplace_back();
      entry.stored.offset = shards_.back().data_bytes;
      shards_.back().entries.push_back(std::move(entry));
      shards_.back().data_bytes += bytes;
    }
    detail::require(detail::count(shards_) <= detail::most_shards, "safetensors: shards of ",
                    format_bytes(shard_bytes), " would number more than ", detail::most_shards);
    for (std::size_t i = 0; i < shards_.size(); ++i) {
      shards_[i].name = shard_name(i);
      shards_[i].header = header(shards_[i]);
    }
    if (shards_.size() > 1) index_ = index();
  }

  /// The size of each file, by name.
  [[nodiscard]] std::map<std::string, Index> files() const {
    std::map<std::string, Index> sizes;
    for (const Shard& shard : shards_) sizes[shard.name] = detail::count(shard.header) + shard.data_bytes;
    if (!index_.empty()) sizes[index_name()] = detail::count(index_);
    return sizes;
  }

  /// Of all files together.
  [[nodiscard]] Index bytes() const {
    Index total = 0;
    for (const auto& file : files()) total += file.second;
    return total;
  }

  /// Creates the files in `folder`, which must not have them yet, and returns their checksums once they are
  /// durable. Values are rounded to nearest, ties to even.
  // NOLINTNEXTLINE(modernize-use-nodiscard): most callers need no checksums
  std::map<std::string, FileChecksum> write(const std::filesystem::path& folder, const Source& source,
                                            int threads = 0) const {
    ThreadPool pool(detail::io_threads(threads));
    std::map<std::string, FileChecksum> written;
    for (const Shard& shard : shards_) written[shard.name] = write_shard(shard, folder, source, pool);
    if (index_.empty()) return written;
    detail::write_new_file(folder / index_name(), index_);
    written[index_name()] = FileChecksum::of(index_);
    return written;
  }

 private:
  struct Entry {
    StoredTensor stored;
    std::optional<Param> tensor;  // None if it is carried.
  };

  struct Shard {
    std::string name;
    std::string header;  // With its length in front.
    std::vector<Entry> entries;
    Index data_bytes = 0;
  };

  [[nodiscard]] std::string shard_name(std::size_t i) const {
    if (shards_.size() == 1) return options_.stem + ".safetensors";
    return detail::concat(std::setfill('0'), options_.stem, '-', std::setw(5), i + 1, "-of-", std::setw(5),
                          shards_.size(), ".safetensors");
  }

  [[nodiscard]] std::string index_name() const { return options_.stem + ".safetensors.index.json"; }

  static std::string header(const Shard& shard) {
    std::vector<StoredTensor> stored;
    for (const Entry& entry : shard.entries) stored.push_back(entry.stored);
    return detail::safetensors_header(stored);
  }

  [[nodiscard]] std::string index() const {
    detail::Json root;
    Index total = 0;
    for (const Shard& shard : shards_) {
      for (const Entry& entry : shard.entries) root["weight_map"][entry.stored.name] = shard.name;
      total += shard.data_bytes;
    }
    root["metadata"]["total_size"] = total;
    return root.dump(2) + '\n';
  }

  FileChecksum write_shard(const Shard& shard, const std::filesystem::path& folder, const Source& source,
                           ThreadPool& pool) const {
    const detail::File file = detail::File::create(folder / shard.name);
    const Index data_at = detail::count(shard.header);
    file.reserve(data_at + shard.data_bytes);
    file.write(0, shard.header.data(), data_at);

    std::vector<detail::TensorPiece> pieces;
    for (std::size_t i = 0; i < shard.entries.size(); ++i) {
      const Entry& entry = shard.entries[i];
      detail::cut_into_pieces(pieces, i, entry.tensor ? entry.stored.size : entry.stored.bytes);
    }
    std::vector<FileChecksum> checksums(pieces.size());
    pool.parallel_for(detail::count(pieces), 1, [&](Index i, Index /*end*/) {
      const detail::TensorPiece& piece = pieces[static_cast<std::size_t>(i)];
      const Entry& entry = shard.entries[piece.tensor];
      const auto put = [&]<class Element>(const std::vector<Element>& elements) {
        const Index at = data_at + entry.stored.offset + piece.offset * Index{sizeof(Element)};
        const std::string_view bytes(reinterpret_cast<const char*>(elements.data()),
                                     elements.size() * sizeof(Element));
        file.write(at, bytes.data(), detail::count(bytes));
        file.start_writeback(at, detail::count(bytes));
        checksums[static_cast<std::size_t>(i)] = FileChecksum::of(bytes);
      };
      if (!entry.tensor) {
        std::vector<std::byte> bytes(static_cast<std::size_t>(piece.size));
        options_.carried_from->read_bytes(entry.stored, piece.offset, view_of(bytes));
        return put(bytes);
      }
      std::vector<float> values(static_cast<std::size_t>(piece.size));
      source(*entry.tensor, piece.offset, view_of(values));
      if (entry.stored.type == "F32") return put(values);
      put(narrowed(values, entry.stored.type));
    });
    file.sync();
    checksums.insert(checksums.begin(), FileChecksum::of(shard.header));
    return FileChecksum::of_pieces(folder / shard.name, checksums);
  }

  static std::vector<std::uint16_t> narrowed(const std::vector<float>& values, const std::string& type) {
    std::vector<std::uint16_t> narrow(values.size());
    if (type == "F16") {
      std::ranges::transform(values, narrow.begin(), [](float x) { return detail::to_half(x); });
    } else {
      std::ranges::transform(values, narrow.begin(), [](float x) { return bf16(x).bits; });
    }
    return narrow;
  }

  SafetensorsOptions options_;
  std::vector<Shard> shards_;
  std::string index_;  // Empty for a single file.
};

}  // namespace megatrain
