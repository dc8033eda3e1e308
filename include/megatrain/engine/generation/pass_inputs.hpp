// Turns a scheduled pass into the lists that its kernels read. They are staged end to end in pinned memory,
// so that one copy uploads them all. This is host work alone.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "megatrain/engine/generation/cache_kernels.hpp"
#include "megatrain/engine/generation/scheduled_pass.hpp"
#include "megatrain/engine/step/decoder_sizes.hpp"
#include "megatrain/engine/step/image_feed.hpp"
#include "megatrain/engine/step/step_buffers.hpp"

namespace megatrain::detail {

/// The tokens of a pass that a layer computes at once: all its decoding rows, or one row of prefill.
struct CachedMicroBatch {
  Index first_token = 0;  ///< Its place among the tokens of the pass.
  CachePhase phase = CachePhase::decode;
  Sequences sequences{};
  DeviceView<const Token> slots{};
};

/// Views of one pass's inputs on the device. Its tokens are those of the decoding rows, and then the
/// prefill's. Without a prefill, all these views depend on the number of rows alone, as a CUDA graph needs.
struct PassInputs {
  DeviceView<const SamplingRule> rule{};
  DeviceView<Token> tokens{};  ///< The device fills in those of the decoding rows.
  DeviceView<const Token> positions{};
  DeviceView<const Token> padding{};
  DeviceView<const Token> decoding_pages{};  ///< There is one for each decoding row.
  DeviceView<const DrawRequest> requests{};  ///< There is one for each turn, and then filler.
  /// For each request, the token whose logits it draws from. Without a prefill, the list is empty.
  DeviceView<const Token> drawing_tokens{};
  DeviceView<const SequenceStart> starts{};
  DeviceView<const Token> prefill_pages{};
  bool has_forks = false;  ///< Some prefill has several samples.
  std::vector<CachedMicroBatch> micro_batches{};
  StagedImages images{};  ///< Those of all rows of prefill. Their text rows count all tokens of the pass.
};

/// The lists of one pass, in the host's own memory.
class PassLists {
 public:
  /// The decoding rows are filled up to `decoding_rows`, and the requests to `requests`. The pass must
  /// outlive the lists.
  PassLists(const ScheduledPass& pass, const DecoderSizes& sizes, const PatchGrid& grid, Index decoding_rows,
            Index requests)
      : grid_(grid), has_grid_positions_(sizes.images.tokens > 0) {
    add_decoding_rows(pass.decoding, decoding_rows);
    for (const PrefillRow& row : pass.rows) add_prefill_row(row, sizes);
    for (const SequenceTurn& turn : pass.turns())
      requests_.push_back({.noise_key = turn.noise_key, .slot = turn.slot});
    requests_.resize(static_cast<std::size_t>(requests));
    drawing_tokens_.resize(pass.rows.empty() ? 0 : requests_.size(), -1);
  }

  /// The most bytes that `stage` takes for a pass within these limits.
  static Index most_bytes(const DecoderSizes& sizes) {
    // A token has an entry in each of three lists, and at most one slot, two sample starts and one page.
    const Index grid_positions = sizes.images.tokens > 0 ? ImageBuffers::axes : 0;
    const Index token_bytes = (7 + grid_positions) * Index{sizeof(Token)};
    constexpr auto turn_bytes =
        static_cast<Index>(sizeof(DrawRequest) + sizeof(SequenceStart) + sizeof(Token));
    constexpr Index rule_and_gaps = 512;
    return sizes.pass_tokens() * token_bytes + sizes.sequences * turn_bytes + rule_and_gaps;
  }

  /// The decoding rows have the right tokens only if the pass before has been reported.
  [[nodiscard]] HostView<const Token> tokens() const { return view_of(tokens_); }

  /// Each image of the pass, with its place among those tokens.
  [[nodiscard]] std::span<const PlacedImage> images() const { return images_; }

  /// Writes the lists to the host's side of `memory`, and narrows that to what the caller must upload. The
  /// result has no `images` yet, and is valid as long as the lists are.
  [[nodiscard]] PassInputs stage(Mirrored<std::byte>& memory, const SamplingRule& rule) const {
    Index used = 0;
    const auto put = [&]<class U>(const std::vector<U>& list) {
      const Mirrored<std::byte> place = memory.slice(used, count(list) * Index{sizeof(U)});
      used += round_up(place.host.size, 16);
      require(used <= memory.host.size, "the lists of a pass need more than ", memory.host.size, " bytes");
      if (!list.empty()) std::memcpy(place.host.data, list.data(), list.size() * sizeof(U));
      return Mirrored<U>{place.device.as<U>(), place.host.as<U>()};
    };
    PassInputs inputs{.rule = put(std::vector{rule}).device,
                      .tokens = put(tokens_).device,
                      .positions = put(positions_).device,
                      .padding = put(padding_).device,
                      .decoding_pages = put(decoding_pages_).device,
                      .requests = put(requests_).device,
                      .drawing_tokens = put(drawing_tokens_).device,
                      .starts = put(starts_).device,
                      .prefill_pages = put(prefill_pages_).device,
                      .has_forks = has_forks_};
    const DeviceView<const Token> slots = put(slots_).device;
    const Mirrored<Token> sample_starts = put(sample_starts_);
    const Matrix<const Token> grid_positions(put(grid_positions_).device.data, count(tokens_),
                                             ImageBuffers::axes);
    memory = memory.first(used);

    for (const Extent& extent : micro_batches_) {
      const bool decodes = extent.phase == CachePhase::decode;
      const Mirrored<Token> own_starts =
          sample_starts.slice(extent.first_start, decodes ? 0 : extent.samples + 1);
      inputs.micro_batches.push_back(
          {.first_token = extent.first_token,
           .phase = extent.phase,
           .sequences = {.count = decodes ? extent.tokens : 1,
                         .length = decodes ? 1 : extent.tokens,
                         .positions = inputs.positions.slice(extent.first_token, extent.tokens),
                         .starts = own_starts.host,
                         .device_starts = own_starts.device,
                         .padding = inputs.padding.slice(extent.first_token, extent.tokens)},
           .slots = slots.slice(extent.first_slot, extent.samples)});
      if (!has_grid_positions_) continue;
      Sequences& sequences = inputs.micro_batches.back().sequences;
      sequences.grid_positions = grid_positions.slice_rows(extent.first_token, extent.tokens);
      sequences.images = view_of(extent.images);
    }
    return inputs;
  }

 private:
  /// Where one micro-batch lies in the lists.
  struct Extent {
    CachePhase phase = CachePhase::decode;
    Index first_token = 0;
    Index tokens = 0;
    Index first_slot = 0;
    Index samples = 0;
    Index first_start = 0;
    std::vector<TokenRange> images{};
  };

  void add_token(Token token, Index position, bool is_filler) {
    tokens_.push_back(token);
    positions_.push_back(static_cast<Token>(position));
    padding_.push_back(is_filler ? 1 : 0);
  }

  void add_decoding_rows(const std::vector<SequenceTurn>& turns, Index rows) {
    if (rows == 0) return;
    micro_batches_.push_back({.tokens = rows, .samples = rows});
    for (Index row = 0; row < rows; ++row) {
      const bool is_filler = row >= count(turns);
      const SequenceTurn turn = is_filler ? SequenceTurn{.slot = no_slot} : view_of(turns)[row];
      add_token(turn.last_token, turn.position, is_filler);
      if (has_grid_positions_)
        grid_positions_.insert(grid_positions_.end(), ImageBuffers::axes, turn.grid_position);
      slots_.push_back(turn.slot);
      decoding_pages_.push_back(turn.page);
      if (!is_filler) drawing_tokens_.push_back(static_cast<Token>(row));
    }
  }

  void add_prefill_row(const PrefillRow& row, const DecoderSizes& sizes) {
    Extent extent{.phase = CachePhase::prefill,
                  .first_token = count(tokens_),
                  .tokens = sizes.row_length(row.tokens),
                  .first_slot = count(slots_),
                  .first_start = count(sample_starts_)};
    const auto add_sample = [&, this](const std::vector<Token>& tokens, Token slot) {
      sample_starts_.push_back(static_cast<Token>(count(tokens_) - extent.first_token));
      slots_.push_back(slot);
      for (Index i = 0; i < count(tokens); ++i) add_token(view_of(tokens)[i], i, slot == no_slot);
      ++extent.samples;
    };
    for (const Prefill& prefill : row.prefills) {
      add_starts(prefill);
      add_images(prefill, extent);
      add_sample(prefill.tokens, prefill.samples.front().slot);
    }
    // Filler must stay within the model's positions too.
    for (Index left = extent.tokens - row.tokens; left > 0; left -= sizes.longest)
      add_sample(std::vector<Token>(static_cast<std::size_t>(std::min(left, sizes.longest))), no_slot);
    sample_starts_.push_back(static_cast<Token>(extent.tokens));
    if (has_grid_positions_) add_grid_positions(extent);
    micro_batches_.push_back(std::move(extent));
  }

  /// The prefill's tokens are about to be added to that row.
  void add_images(const Prefill& prefill, Extent& row) {
    for (const Image& image : prefill.images) {
      const Index first_token = count(tokens_) + image.first_token;
      images_.push_back({&image, first_token});
      const Index first = first_token - row.first_token;
      row.images.push_back({static_cast<Token>(first), static_cast<Token>(first + grid_.tokens(image))});
    }
  }

  /// The row's tokens and images are the last that have been added.
  void add_grid_positions(const Extent& row) {
    std::vector<PlacedImage> in_row(images_.end() - count(row.images), images_.end());
    for (PlacedImage& placed : in_row) placed.first_row -= row.first_token;
    const Index first = count(grid_positions_);
    const Index size = row.tokens * ImageBuffers::axes;
    grid_positions_.resize(static_cast<std::size_t>(first + size));
    write_grid_positions(view_of(grid_positions_).slice(first, size),
                         view_of(positions_).slice(row.first_token, row.tokens), in_row, grid_);
  }

  /// The prefill's tokens are about to be added.
  void add_starts(const Prefill& prefill) {
    const SequenceTurn& source = prefill.samples.front();
    for (const SequenceTurn& turn : prefill.samples) {
      starts_.push_back({.slot = turn.slot,
                         .last_page = turn.page,
                         .source_slot = source.slot,
                         .source_last_page = source.page,
                         .first_token = static_cast<Token>(tokens_.size()),
                         .length = static_cast<Token>(prefill.tokens.size()),
                         .first_page = static_cast<Token>(prefill_pages_.size()),
                         .final_length = prefill.final_length});
      drawing_tokens_.push_back(static_cast<Token>(count(tokens_) + turn.position));
    }
    prefill_pages_.insert(prefill_pages_.end(), prefill.pages.begin(), prefill.pages.end());
    has_forks_ = has_forks_ || prefill.samples.size() > 1;
  }

  PatchGrid grid_;
  // A decoder that takes images has them in every pass, so that one graph serves all steps of a size.
  bool has_grid_positions_;
  std::vector<Token> grid_positions_;
  std::vector<PlacedImage> images_;
  std::vector<Token> tokens_;
  std::vector<Token> positions_;
  std::vector<Token> padding_;
  std::vector<Token> decoding_pages_;
  std::vector<DrawRequest> requests_;
  std::vector<Token> drawing_tokens_;
  std::vector<SequenceStart> starts_;
  std::vector<Token> prefill_pages_;
  std::vector<Token> slots_;          // Each micro-batch has one for each of its samples.
  std::vector<Token> sample_starts_;  // Each row of prefill has its `Sequences::starts`.
  std::vector<Extent> micro_batches_;
  bool has_forks_ = false;
};

}  // namespace megatrain::detail
