// Runs one layer as a model that generates text does: a packed prefill, and then a token at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <utility>
#include <vector>

#include "megatrain/layers/gradient_check.hpp"
#include "support/device.hpp"

namespace megatrain::test {

struct GeneratedLengths {
  Index prompt;
  Index total;
};

struct CachedRunOptions {
  Index width = 0;
  std::vector<GeneratedLengths> sequences{{1, 6}, {19, 41}, {5, 20}};
  Index page_tokens = 16;
  Tuning tuning{};
  /// If set, each prompt that is long enough has an image of 2 x 3 tokens behind its first two.
  bool has_images = false;
};

/// Both ways of running return the layer's output for each token, sequence after sequence. The cache and the
/// scratch start as NaN, and have exactly the sizes that a dry run reports.
template <class T, class L>
class CachedRun {
 public:
  CachedRun(Device& device, L layer, CachedRunOptions options)
      : device_(&device),
        layer_(std::move(layer)),
        options_(std::move(options)),
        layout_(tune({Layout(layer_.params())}, options_.tuning)[0]) {
    for (const GeneratedLengths& lengths : options_.sequences) {
      first_tokens_.push_back(first_tokens_.back() + lengths.total);
      max_length_ = std::max(max_length_, lengths.total);
    }
    detail::LayerValues values =
        detail::lively_values(layout_, first_tokens_.back() * options_.width, Random(1));
    // The input is small, so that the residual stream hides no error. Both types get the same numbers.
    for (float& value : values.input) value = static_cast<float>(bf16(value / 64));
    for (float& value : values.tile) value = static_cast<float>(bf16(value));
    input_ = std::move(values.input);
    weights_ = device.matrix<T>(1, layout_.size(), values.tile);
  }

  /// Runs each sequence alone, as training does.
  std::vector<float> whole() {
    std::vector<float> result(input_.size());
    for (Index sequence = 0; sequence < sequence_count(); ++sequence) {
      Rows rows;
      add_sample(rows, sequence, 0, lengths(sequence).total);
      run(rows, {}, {}, result);
    }
    return result;
  }

  std::vector<float> cached() {
    // 1. The slots and the pages are handed out backwards, and the pages of all sequences interleave.
    const Index slot_pages = detail::ceil_div(max_length_, options_.page_tokens);
    const Index pages = sequence_count() * slot_pages;
    std::vector<Token> table;
    std::vector<Token> final_lengths;
    for (Index slot = 0; slot < sequence_count(); ++slot) {
      for (Index i = 0; i < slot_pages; ++i)
        table.push_back(static_cast<Token>(pages - 1 - i * sequence_count() - slot));
      final_lengths.push_back(static_cast<Token>(lengths(slot_of(slot)).total));
    }
    CachedSequences cache{.phase = CachePhase::prefill,
                          .page_tokens = options_.page_tokens,
                          .max_length = max_length_,
                          .page_table = {device_->vector(table).data, sequence_count(), slot_pages},
                          .final_lengths = device_->vector(final_lengths)};

    // 2. All prompts are packed into one row, behind a filler.
    std::vector<float> result(input_.size());
    Rows prompts;
    add_sample(prompts, filler, 0, 2);
    for (Index sequence = 0; sequence < sequence_count(); ++sequence)
      add_sample(prompts, sequence, 0, lengths(sequence).prompt);
    dry_run(prompts, cache);
    const CachePools pools{
        .pages = device_->unset<std::byte>(pages, sizes_.token_bytes * options_.page_tokens),
        .slots = device_->unset<std::byte>(sequence_count(), sizes_.sequence_bytes)};
    run(prompts, cache, pools, result);

    // 3. A sequence that has ended leaves a padding row.
    cache.phase = CachePhase::decode;
    for (Index step = 0;; ++step) {
      Rows rows;
      for (Index sequence = 0; sequence < sequence_count(); ++sequence) {
        const Index position = lengths(sequence).prompt + step;
        const bool has_ended = position >= lengths(sequence).total;
        add_sample(rows, has_ended ? filler : sequence, has_ended ? 0 : position, 1);
      }
      if (std::ranges::count(rows.slots, no_slot) == sequence_count()) return result;
      run(rows, cache, pools, result);
    }
  }

  /// What the layer has asked for in `cached`.
  [[nodiscard]] CacheSizes sizes() const { return sizes_; }

 private:
  static constexpr Index filler = -1;
  static constexpr TokenRange image{2, 8};

  /// The tokens of one pass.
  struct Rows {
    std::vector<Index> tokens;  // Each is a row of the input, or `filler`.
    std::vector<Token> positions;
    std::vector<Token> starts{0};
    std::vector<Token> slots;
    std::vector<Token> grid_positions;
    std::vector<TokenRange> images;
  };

  [[nodiscard]] Index sequence_count() const { return detail::count(options_.sequences); }
  [[nodiscard]] GeneratedLengths lengths(Index sequence) const {
    return view_of(options_.sequences)[sequence];
  }
  [[nodiscard]] Token slot_of(Index sequence) const {
    return static_cast<Token>(sequence_count() - 1 - sequence);
  }

  static void add_grid_position(std::vector<Token>& grid, Token position, bool has_image) {
    if (!has_image || position < image.first) {
      grid.insert(grid.end(), 3, position);
    } else if (position < image.end) {
      const Token within = position - image.first;
      grid.insert(grid.end(), {image.first, image.first + within / 3, image.first + within % 3});
    } else {
      grid.insert(grid.end(), 3, image.first + 3 + position - image.end);
    }
  }

  void add_sample(Rows& rows, Index sequence, Index first, Index tokens) const {
    const bool has_image = options_.has_images && sequence != filler && lengths(sequence).prompt >= image.end;
    if (has_image && first == 0)
      rows.images.push_back({rows.starts.back() + image.first, rows.starts.back() + image.end});
    for (Index position = first; position < first + tokens; ++position) {
      rows.tokens.push_back(sequence == filler ? filler : view_of(first_tokens_)[sequence] + position);
      rows.positions.push_back(static_cast<Token>(position));
      if (options_.has_images)
        add_grid_position(rows.grid_positions, static_cast<Token>(position), has_image);
    }
    rows.starts.push_back(static_cast<Token>(rows.tokens.size()));
    rows.slots.push_back(sequence == filler ? no_slot : slot_of(sequence));
  }

  Sequences sequences_of(const Rows& rows, CachePhase phase) {
    const Index tokens = detail::count(rows.tokens);
    const DeviceView<const Token> positions = device_->vector(rows.positions);
    Matrix<const Token> grid;
    if (options_.has_images) grid = {device_->vector(rows.grid_positions).data, tokens, 3};
    if (phase == CachePhase::decode)
      return {.count = tokens, .length = 1, .positions = positions, .grid_positions = grid};
    return {.count = 1,
            .length = tokens,
            .positions = positions,
            .starts = view_of(rows.starts),
            .device_starts = device_->vector(rows.starts),
            .grid_positions = grid,
            .images = view_of(rows.images)};
  }

  template <class Stream>
  void forward(Stream& stream, Scratch scratch, const Sequences& sequences, const PassCache& cache,
               Matrix<T> input, Matrix<T> output) const {
    ForwardPass<Stream, T> pass{{.stream = stream,
                                 .scratch = scratch,
                                 .saved = {},
                                 .sequences = sequences,
                                 .weights = {layout_, weights_.data},
                                 .input = input,
                                 .cache = cache},
                                output};
    layer_.forward(pass);
  }

  /// Sets `sizes_`, and returns the bytes of scratch that the pass needs.
  Index dry_run(const Rows& rows, CachedSequences cache) {
    const DeviceView<std::byte> phantom = detail::phantom_memory<Space::device>();
    const Matrix<T> hidden(phantom.as<T>().data, detail::count(rows.tokens), options_.width);
    cache.slots = phantom.as<Token>().first(detail::count(rows.slots));
    Index scratch_bytes = 0;
    detail::DryStream stream(device_->backend->info().kernels);
    forward(stream, Scratch(phantom, &scratch_bytes), sequences_of(rows, cache.phase),
            PassCache::measuring(cache, phantom.data, sizes_), hidden, hidden);
    return scratch_bytes;
  }

  /// Runs one pass, and copies its output to the tokens' rows of `result`.
  void run(const Rows& rows, CachedSequences cache, const CachePools& pools, std::vector<float>& result) {
    const Index width = options_.width;
    const Index tokens = detail::count(rows.tokens);
    std::vector<float> input;
    for (const Index token : rows.tokens) {
      const auto first = input_.begin() + std::max<Index>(token, 0) * width;
      input.insert(input.end(), first, first + width);
    }
    // All decoding steps have as many rows, and so they share one scratch.
    if (phase_ != CachePhase::decode || cache.phase != phase_)
      scratch_ = device_->scratch(dry_run(rows, cache));
    phase_ = cache.phase;
    cache.slots = device_->vector(rows.slots);
    const Matrix<T> output = device_->unset<T>(tokens, width);
    forward(device_->stream, scratch_, sequences_of(rows, cache.phase), PassCache(cache, pools),
            device_->matrix<T>(tokens, width, input), output);

    const std::vector<float> values = device_->download(output);
    CHECK(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }));
    for (Index row = 0; row < tokens; ++row) {
      const Index token = view_of(rows.tokens)[row];
      if (token != filler) std::copy_n(values.begin() + row * width, width, result.begin() + token * width);
    }
  }

  Device* device_;
  L layer_;
  CachedRunOptions options_;
  Layout layout_;
  std::vector<Index> first_tokens_{0};
  Index max_length_ = 0;
  std::vector<float> input_;
  Matrix<T> weights_{};
  CacheSizes sizes_{};
  Scratch scratch_;
  CachePhase phase_ = CachePhase::none;  // That of the latest pass.
};

/// Returns the largest error in norm that any one token has.
inline double worst_token_error(const std::vector<float>& actual, const std::vector<float>& expected,
                                Index width) {
  double worst = 0;
  for (Index first = 0; first < detail::count(expected); first += width) {
    const auto row = [&](const std::vector<float>& all) {
      return std::vector<float>(all.begin() + first, all.begin() + first + width);
    };
    const double error = relative_error(row(actual), row(expected));
    if (!(error <= worst)) worst = error;
    if (std::isnan(worst)) break;
  }
  return worst;
}

/// With a cache, each token gets what the whole forward pass gives it: in fp32 up to the order of sums, and
/// in bf16 about as closely as the whole pass in bf16 comes to fp32. Returns the cache's sizes in fp32.
template <class L>
CacheSizes check_cached(const L& layer, const CachedRunOptions& options) {
  REQUIRE(detail::decodes(layer));
  auto backend = make_test_backend();
  const Index bytes = (backend->info().kernels.fused_attention ? 128 : 8) * MiB;  // cuDNN takes a workspace.
  Device device(bytes, std::move(backend));
  CachedRun<float, L> fp32(device, layer, options);
  const std::vector<float> expected = fp32.whole();
  CHECK(worst_token_error(fp32.cached(), expected, options.width) < 2e-5);
  CachedRun<bf16, L> half(device, layer, options);
  CHECK(worst_token_error(half.cached(), expected, options.width) <
        2 * worst_token_error(half.whole(), expected, options.width));
  return fp32.sizes();
}

}  // namespace megatrain::test
