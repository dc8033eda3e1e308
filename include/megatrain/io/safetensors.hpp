// Reads safetensors: one file, or the shards that an index names.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "megatrain/core/bf16.hpp"
#include "megatrain/core/file.hpp"
#include "megatrain/core/system.hpp"
#include "megatrain/core/view.hpp"
#include "megatrain/io/safetensors_header.hpp"

namespace megatrain {

static_assert(std::endian::native == std::endian::little, "safetensors are little-endian");

namespace detail {

inline constexpr const char* single_weights_name = "model.safetensors";
inline constexpr const char* weights_index_name = "model.safetensors.index.json";
inline constexpr Index most_index_bytes = 256 * MiB;
inline constexpr Index most_shards = 512;

/// Part of a tensor: what one thread holds at a time while weights are loaded or saved.
struct TensorPiece {
  static constexpr Index most_elements = Index{1} << 20;

  std::size_t tensor;
  Index offset;
  Index size;
};

inline void cut_into_pieces(std::vector<TensorPiece>& pieces, std::size_t tensor, Index size) {
  for (Index at = 0; at < size; at += TensorPiece::most_elements)
    pieces.push_back({tensor, at, std::min(TensorPiece::most_elements, size - at)});
}

/// More threads than these would add buffers and no speed.
inline int io_threads(int wanted) { return std::min(wanted > 0 ? wanted : available_threads(), 16); }

inline bool is_readable_type(std::string_view type) {
  return type == "F32" || type == "F16" || type == "BF16";
}

/// The index of the first value that is infinite or NaN, or the number of values if all are finite.
inline Index first_not_finite(HostView<const float> values) {
  // Nearly all calls find nothing, and a loop without an exit is compiled as vector code.
  constexpr std::uint32_t exponent = 0x7F800000U;
  std::uint32_t found = 0;
  for (const float value : values) found |= (bit_cast<std::uint32_t>(value) & exponent) == exponent ? 1U : 0U;
  if (found == 0) return values.size;
  return std::ranges::find_if(values, [](float value) { return !std::isfinite(value); }) - values.begin();
}

/// Widens IEEE half precision, exactly.
inline float from_half(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & 0x7FFFU;
  float value = static_cast<float>(magnitude) * 0x1p-24F;  // Right for zero and subnormal numbers.
  if (magnitude >= 0x0400U) value = bit_cast<float>((magnitude << 13U) + ((127U - 15U) << 23U));
  if (magnitude >= 0x7C00U) value = bit_cast<float>((magnitude << 13U) | 0x7F800000U);
  return (bits & 0x8000U) != 0 ? -value : value;
}

/// True if `file`'s links end within `folder`, or lead to a blob of a Hugging Face cache and end in that
/// cache.
inline bool stays_within(std::filesystem::path folder, std::filesystem::path file) {
  namespace fs = std::filesystem;
  std::error_code error;
  for (int hops = 0; hops < 16 && fs::is_symlink(file, error); ++hops) {
    const fs::path target = file.parent_path() / fs::read_symlink(file, error);
    const fs::path home = fs::weakly_canonical(target.parent_path(), error);
    file = home / target.filename();
    if (home.filename() == "blobs" && home.parent_path().filename().string().starts_with("models--")) {
      folder = home.parent_path().parent_path();
      break;
    }
  }
  const fs::path way = fs::relative(file, folder, error);
  return !way.empty() && *way.begin() != "..";
}

}  // namespace detail

/// The tensors of a model. Opening reads and checks the headers alone; any thread may then read any part.
class SafetensorsReader {
 public:
  /// `path` is a safetensors file, or an index whose name ends in ".json".
  explicit SafetensorsReader(const std::filesystem::path& path) {
    if (path.extension() == ".json") {
      open_index(std::filesystem::absolute(path));
    } else {
      for (StoredTensor& tensor : open_shard(path)) add(std::move(tensor));
    }
  }

  [[nodiscard]] const std::vector<StoredTensor>& tensors() const { return tensors_; }

  /// Null if there is no such tensor.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const {
    const auto place = places_.find(name);
    return place == places_.end() ? nullptr : &tensors_[place->second.tensor];
  }

  /// Reads from element `offset` of a tensor of F32, F16 or BF16.
  void read(std::string_view name, Index offset, HostView<float> values) const {
    const auto place = places_.find(name);
    detail::require(place != places_.end(), "the weights have no tensor '", name, "'");
    const StoredTensor& tensor = tensors_[place->second.tensor];
    const Shard& shard = shards_[place->second.shard];
    detail::require(detail::is_readable_type(tensor.type), shard.file.name(), ": tensor '", name, "' is ",
                    tensor.type, ", and only F32, F16 and BF16 are read");
    detail::require(offset >= 0 && values.size <= tensor.size - offset, "tensor '", name, "' has ",
                    tensor.size, " elements, so not ", values.size, " from element ", offset);
    const Index start = shard.data_at + tensor.offset;
    if (tensor.type == "F32") {
      shard.file.read(start + offset * 4, values.data, values.bytes());
      return;
    }

    constexpr Index piece = detail::TensorPiece::most_elements;
    std::vector<std::uint16_t> buffer(static_cast<std::size_t>(std::min(values.size, piece)));
    for (Index done = 0; done < values.size; done += piece) {
      const auto narrow = view_of(buffer).first(std::min(piece, values.size - done));
      shard.file.read(start + (offset + done) * 2, narrow.data, narrow.bytes());
      if (tensor.type == "F16") {
        std::ranges::transform(narrow, &values[done], [](std::uint16_t x) { return detail::from_half(x); });
      } else {
        std::ranges::transform(narrow, &values[done],
                               [](std::uint16_t x) { return static_cast<float>(detail::bit_cast<bf16>(x)); });
      }
    }
  }

  /// Reads a tensor of any type as it is stored, from byte `offset` of it.
  void read_bytes(const StoredTensor& tensor, Index offset, HostView<std::byte> bytes) const {
    const auto place = places_.find(tensor.name);
    detail::require(place != places_.end() && offset >= 0 && bytes.size <= tensor.bytes - offset,
                    "the weights have no such bytes of a tensor '", tensor.name, "'");
    const Shard& shard = shards_[place->second.shard];
    shard.file.read(shard.data_at + tensors_[place->second.tensor].offset + offset, bytes.data, bytes.size);
  }

 private:
  struct Shard {
    detail::File file;
    Index data_at;
  };
  struct Place {
    std::size_t shard;
    std::size_t tensor;
  };

  /// The tensor lies in the shard that was opened last.
  void add(StoredTensor tensor) {
    places_.emplace(tensor.name, Place{shards_.size() - 1, tensors_.size()});
    tensors_.push_back(std::move(tensor));
  }

  std::vector<StoredTensor> open_shard(const std::filesystem::path& path) {
    detail::File file = detail::File::open(path);
    const std::string name = file.name();
    const Index size = file.size();
    std::uint64_t length = 0;
    detail::require(size >= 8, name, " is truncated: it has only ", size,
                    " bytes; download or copy it again");
    file.read(0, &length, 8);
    detail::require(std::string_view(reinterpret_cast<const char*>(&length), 8) != "version ", name,
                    " is a Git LFS pointer, not the weights; run `git lfs pull` in its folder");
    detail::require(length <= std::uint64_t{detail::most_header_bytes}, name,
                    " is no safetensors file: its header would have ", length, " bytes, and the limit is ",
                    detail::most_header_bytes);
    const Index data_at = 8 + static_cast<Index>(length);
    detail::require(data_at <= size, name,
                    " is truncated: it ends inside its header; download or copy it again");
    std::string header(length, '\0');
    file.read(8, header.data(), detail::count(header));
    shards_.push_back({std::move(file), data_at});
    return detail::parse_safetensors_header(header, size - data_at, name);
  }

  static std::filesystem::path shard_path(const std::filesystem::path& index, const std::string& name) {
    const bool plain = !name.empty() && name != "." && name != ".." &&
                       name.find_first_of(std::string_view("/\\\0", 3)) == std::string::npos;
    const std::string subject = index.string() + " names the shard " + detail::excerpt(name);
    detail::require(plain, subject, ", which is not the name of a file in its folder");
    std::filesystem::path path = index.parent_path() / name;
    detail::require<IoError>(detail::is_present(path), subject,
                             ", which is missing; download it, or delete the index if it is left over");
    detail::require(detail::stays_within(index.parent_path(), path), subject,
                    ", which is a link that leads outside its folder; copy or hard-link the file there");
    return path;
  }

  void open_index(const std::filesystem::path& path) {
    using detail::excerpt;
    const detail::Json index =
        detail::parse_json_object(detail::read_whole_file(path, detail::most_index_bytes), path.string(),
                                  detail::RepeatedKeys::refused);
    const detail::Json& map = detail::member(index, "weight_map");
    detail::require(map.is_object() && !map.empty(), path.string(), " has no weight_map");
    detail::check_tensor_count(detail::count(map), path.string());
    std::map<std::string, std::vector<std::string>> contents;
    for (const auto& entry : map.items()) {
      detail::require(entry.value().is_string(), path.string(), " gives no shard for ", excerpt(entry.key()));
      contents[entry.value().get<std::string>()].push_back(entry.key());
    }
    detail::require(detail::count(contents) <= detail::most_shards, path.string(), " has more than ",
                    detail::most_shards, " shards");

    for (const auto& [shard, names] : contents) {
      for (StoredTensor& tensor : open_shard(shard_path(path, shard))) {
        if (detail::member(map, tensor.name) == shard) add(std::move(tensor));
      }
      for (const std::string& name : names) {
        detail::require(places_.contains(name), path.string(), " puts the tensor ", excerpt(name), " in ",
                        shard, ", which does not hold it");
      }
    }
  }

  std::vector<Shard> shards_;
  std::vector<StoredTensor> tensors_;
  std::map<std::string, Place, std::less<>> places_;
};

}  // namespace megatrain
