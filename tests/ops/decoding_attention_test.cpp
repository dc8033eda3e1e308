#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <vector>

#include "megatrain/layers/dry_stream.hpp"
#include "megatrain/ops/decoding/attention.hpp"
#include "support/backend.hpp"
#include "support/device.hpp"

namespace megatrain::test {
namespace {

/// One decoding step on a cache of random numbers, in which all that no query sees is NaN. Row r of the step
/// has slot r, and is padding if its length is 0.
template <class T>
class DecodingStep {
 public:
  DecodingStep(Device& device, const AttentionShape& shape, const std::vector<Token>& lengths, bool has_sinks)
      : device_(&device), shape_(shape), lengths_(lengths), max_length_(std::ranges::max(lengths)) {
    // 1. The slots' pages interleave. A window's ring takes the place of a slot's pages.
    const Index rows = detail::count(lengths);
    const Index slot_pages = detail::ceil_div(max_length_, page_tokens);
    const Index ring_rows = detail::round_up(shape.window, page_tokens);
    std::vector<Token> table;
    for (Index i = 0; i < rows * slot_pages; ++i)
      table.push_back(static_cast<Token>(i % slot_pages * rows + i / slot_pages));
    std::vector<float> pool(static_cast<std::size_t>(rows * slot_pages * page_tokens * row_width()),
                            std::numeric_limits<float>::quiet_NaN());
    for (Index row = 0; row < rows; ++row) {
      std::vector<float>& seen =
          seen_.emplace_back(rounded((length(row) - first_seen(row)) * row_width(), row));
      for (Index position = first_seen(row); position < length(row); ++position) {
        const Index place =
            ring_rows > 0 ? row * ring_rows + position % ring_rows
                          : (position / page_tokens * rows + row) * page_tokens + position % page_tokens;
        std::copy_n(seen.begin() + (position - first_seen(row)) * row_width(), row_width(),
                    pool.begin() + place * row_width());
      }
    }
    const CachedRows<T> both{.data = device.matrix<T>(1, detail::count(pool), pool).data,
                             .row_stride = row_width(),
                             .block_stride = std::max(ring_rows, page_tokens) * row_width(),
                             .page_tokens = page_tokens,
                             .ring_rows = static_cast<int>(ring_rows),
                             .page_table = {device.vector(table).data, rows, slot_pages}};
    cached_ = {both.slice_cols(0, shape.kv_width()), both.slice_cols(shape.kv_width(), shape.value_width())};

    // 2. The queries are large enough to tell the keys apart.
    queries_ = rounded(rows * shape.query_width(), rows);
    for (float& query : queries_) query *= 2;
    sinks_ = rounded(has_sinks ? shape.heads : 0, rows + 1);
  }

  /// Runs `count` rows of the step, from row `first` on.
  std::vector<float> run(Index first, Index count) {
    std::vector<Token> slots;
    std::vector<Token> positions;
    for (Index row = first; row < first + count; ++row) {
      slots.push_back(length(row) > 0 ? static_cast<Token>(row) : no_slot);
      positions.push_back(std::max<Token>(length(row) - 1, 0));
    }
    const CachedSamples samples{
        .slots = device_->vector(slots), .positions = device_->vector(positions), .max_length = max_length_};
    const Matrix<T> queries = device_->matrix<T>(detail::count(lengths_), shape_.query_width(), queries_);
    const Matrix<T> out = device_->unset<T>(count, shape_.output_width());
    attend_to_cache(device_->stream, device_->scratch(MiB), shape_, samples, out,
                    queries.slice_rows(first, count), cached_,
                    device_->matrix<T>(1, detail::count(sinks_), sinks_));
    return device_->download(out);
  }

  /// Returns one row's output, by the formula in double precision.
  [[nodiscard]] std::vector<double> expected(Index row) const {
    const Index value_size = shape_.value_head_size();
    std::vector<double> out(static_cast<std::size_t>(shape_.output_width()));
    for (Index head = 0; head < shape_.heads && length(row) > 0; ++head) {
      const Index kv_head = head / (shape_.heads / shape_.kv_heads);
      const float* const query = queries_.data() + (row * shape_.heads + head) * shape_.head_size;
      double* const sums = out.data() + head * value_size;
      double total = sinks_.empty() ? 0 : std::exp(double{view_of(sinks_)[head]});
      for (Index token = 0; token < length(row) - first_seen(row); ++token) {
        const float* const cached = view_of(seen_)[row].data() + token * row_width();
        double score = 0;
        for (Index i = 0; i < shape_.head_size; ++i)
          score += query[i] * cached[kv_head * shape_.head_size + i];
        const double weight = std::exp(score * shape_.scale());
        total += weight;
        for (Index i = 0; i < value_size; ++i)
          sums[i] += weight * cached[shape_.kv_width() + kv_head * value_size + i];
      }
      for (Index i = 0; i < value_size; ++i) sums[i] /= total;
    }
    return out;
  }

 private:
  static constexpr Index page_tokens = 16;

  static std::vector<float> rounded(Index size, Index seed) {
    std::vector<float> values(static_cast<std::size_t>(size));
    const Random random(static_cast<std::uint64_t>(seed));
    for (Index i = 0; i < size; ++i) view_of(values)[i] = static_cast<float>(bf16(4 * random.uniform(i) - 2));
    return values;
  }

  [[nodiscard]] Index row_width() const { return shape_.kv_width() + shape_.value_width(); }
  [[nodiscard]] Token length(Index row) const { return view_of(lengths_)[row]; }
  [[nodiscard]] Index first_seen(Index row) const {
    return shape_.window > 0 ? std::max<Index>(length(row) - shape_.window, 0) : 0;
  }

  Device* device_;
  AttentionShape shape_;
  std::vector<Token> lengths_;
  Index max_length_;
  std::vector<std::vector<float>> seen_;  // For each row, the cached rows that it sees.
  std::vector<float> queries_;
  std::vector<float> sinks_;
  CachedHeads<T> cached_{};
};

TEST_CASE_TEMPLATE("a decoding step attends to the cache as the formula says", T, float, bf16) {
  AttentionShape shape{.heads = 14, .kv_heads = 2, .head_size = 128};
  std::vector<Token> lengths{1, 0, 16, 17, 150};
  bool has_sinks = false;
  SUBCASE("in groups of seven heads") {}
  SUBCASE("with sinks, and a window whose ring has turned") {
    shape = {.heads = 8, .kv_heads = 1, .head_size = 64, .window = 100};
    has_sinks = true;
    lengths.push_back(333);
  }
  SUBCASE("with heads of 80, which fill no kernel") { shape = {.heads = 2, .kv_heads = 2, .head_size = 80}; }
  SUBCASE("with heads of 256") { shape = {.heads = 2, .kv_heads = 1, .head_size = 256}; }
  SUBCASE("on a latent, which more heads share than a thread block takes") {
    shape = {.heads = 10, .kv_heads = 1, .head_size = 576, .value_size = 512};
    lengths = {0, 5, 70};
  }
  SUBCASE("among so many rows that a warp takes several tiles") {
    shape = {.heads = 4, .kv_heads = 4, .head_size = 8};
    lengths.resize(40, 3);
    lengths.push_back(500);
  }
  Device device(16 * MiB);
  DecodingStep<T> step(device, shape, lengths, has_sinks);
  const std::vector<float> all = step.run(0, detail::count(lengths));
  for (Index row = 0; row < detail::count(lengths); ++row) {
    CAPTURE(row);
    const auto first = all.begin() + row * shape.output_width();
    const std::vector<float> own(first, first + shape.output_width());
    CHECK(relative_error(own, step.expected(row)) < rounding_error<T>);
    // In fp32 a row gets the same bits alone.
    if (dtype_of<T> == DType::fp32 && row == detail::count(lengths) - 1) CHECK(step.run(row, 1) == own);
  }
}

TEST_CASE("fewer rows of a decoding step never need more scratch for the fused kernel") {
  const AttentionShape shape{.heads = 28, .kv_heads = 4, .head_size = 128};
  const DeviceView<std::byte> phantom = detail::phantom_memory<Space::device>();
  const DeviceView<const Token> numbers = phantom.as<const Token>();
  CacheSizes sizes;
  PassCache cache = PassCache::measuring({.phase = CachePhase::decode}, phantom.data, sizes);
  const auto cached = CachedHeads<bf16>::take(cache, shape);
  Index bytes_before = 0;
  for (Index rows = 1; rows <= 1100; ++rows) {
    Index bytes = 0;
    detail::DryStream stream({.warp_mma = true});
    const Matrix<bf16> heads(phantom.as<bf16>().data, rows, shape.query_width());
    attend_to_cache(stream, Scratch(phantom, &bytes), shape,
                    {.slots = numbers.first(rows), .positions = numbers.first(rows), .max_length = 5000},
                    heads, heads, cached);
    REQUIRE(bytes >= bytes_before);
    bytes_before = bytes;
  }
}

}  // namespace
}  // namespace megatrain::test
