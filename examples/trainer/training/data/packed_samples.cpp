#include "training/data/packed_samples.hpp"

#include <algorithm>
#include <cstddef>
#include <map>
#include <numeric>
#include <utility>

#include "megatrain/core/view.hpp"
#include "training/support/text.hpp"

namespace command {

PackedSamples::PackedSamples(std::vector<TokenSample> samples, Index seq_len) : seq_len_(seq_len) {
  if (samples.empty()) throw megatrain::InvalidArgument("there are no samples");
  for (const TokenSample& sample : samples) {
    const Index length = std::ssize(sample.inputs);
    if (length >= 1 && length <= seq_len && length == std::ssize(sample.targets)) continue;
    throw megatrain::InvalidArgument(text("a sample has ", length, " inputs and ", sample.targets.size(),
                                          " targets, but both must be the same number from 1 to ", seq_len));
  }

  // 1. Go from the longest sample to the shortest, and give each the fullest row that still has room for it.
  std::vector<std::size_t> longest_first(samples.size());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::ranges::stable_sort(longest_first, std::greater{},
                           [&](std::size_t number) { return samples[number].inputs.size(); });
  std::multimap<Index, Index> rows_by_room;
  std::vector<Index> starts(samples.size());
  for (const std::size_t number : longest_first) {
    const Index length = std::ssize(samples[number].inputs);
    Index row = rows();
    if (const auto found = rows_by_room.lower_bound(length); found != rows_by_room.end()) {
      row = found->second;
      rows_by_room.erase(found);
    } else {
      filled_.push_back(0);
    }
    Index& filled = megatrain::view_of(filled_)[row];
    starts[number] = row * seq_len + filled;
    filled += length;
    rows_by_room.emplace(seq_len - filled, row);
  }

  // 2. Write the rows. The end of each is one more sample, which has no targets.
  const auto size = static_cast<std::size_t>(rows() * seq_len);
  tokens_.resize(size);
  targets_.resize(size, megatrain::no_target);
  positions_.resize(size);
  for (std::size_t number = 0; number < samples.size(); ++number) place(samples[number], starts[number]);
  std::ranges::sort(images_, {}, &megatrain::Image::first_token);
  for (Index row = 0; row < rows(); ++row) {
    const auto row_start = positions_.begin() + row * seq_len;
    std::iota(row_start + megatrain::view_of(filled_)[row], row_start + seq_len, 0);
  }
}

void PackedSamples::place(TokenSample& sample, Index start) {
  const Index length = std::ssize(sample.inputs);
  std::ranges::copy(sample.inputs, tokens_.begin() + start);
  std::ranges::copy(sample.targets, targets_.begin() + start);
  std::iota(positions_.begin() + start, positions_.begin() + start + length, 0);
  for (Index at = start; at < start + length; ++at) {
    if (megatrain::view_of(targets_)[at] != megatrain::no_target) target_places_.push_back(at);
  }
  for (megatrain::Image& image : sample.images) {
    image.first_token += start;
    images_.push_back(std::move(image));
  }
}

megatrain::Batch PackedSamples::take_batch(Index first, Index count) {
  const auto rows_of = [&, this](const std::vector<megatrain::Token>& all) {
    return std::vector<megatrain::Token>(all.begin() + first * seq_len_,
                                         all.begin() + (first + count) * seq_len_);
  };
  const Index filled = std::accumulate(filled_.begin() + first, filled_.begin() + first + count, Index{0});
  megatrain::Batch batch{.sequences = count,
                         .length = seq_len_,
                         .tokens = rows_of(tokens_),
                         .targets = rows_of(targets_),
                         .positions = rows_of(positions_),
                         .padding = count * seq_len_ - filled};
  for (megatrain::Image& image : images_) {
    const Index place = image.first_token - first * seq_len_;
    if (place < 0 || place >= count * seq_len_) continue;
    batch.images.push_back({.height = image.height,
                            .width = image.width,
                            .pixels = std::move(image.pixels),
                            .first_token = place});
  }
  return batch;
}

std::vector<float> PackedSamples::gather(const std::vector<float>& of_tokens) const {
  std::vector<float> of_targets;
  for (const Index at : target_places_) of_targets.push_back(megatrain::view_of(of_tokens)[at]);
  return of_targets;
}

std::vector<double> PackedSamples::scatter(const std::vector<double>& of_targets) const {
  if (of_targets.size() != target_places_.size()) {
    throw megatrain::InvalidArgument(
        text("the objective gave ", of_targets.size(), " slopes for ", target_places_.size(), " targets"));
  }
  std::vector<double> of_tokens(tokens_.size());
  for (std::size_t target = 0; target < of_targets.size(); ++target)
    megatrain::view_of(of_tokens)[target_places_[target]] = of_targets[target];
  return of_tokens;
}

}  // namespace command
