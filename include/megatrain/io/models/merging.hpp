// Merges adapters into their weights, W + scale B A, in fp32 and a piece at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/memory/tensor_source.hpp"
#include "megatrain/memory/tuning.hpp"

namespace megatrain {
namespace detail {

/// An adapter as a product in the weight's own orientation: `left` is [rows, rank], and `right` [rank, cols].
struct LowRank {
  std::string weight;
  Index rank = 0;
  float scale = 1;
  std::vector<float> left{}, right{};

  /// To elements of the weight from `offset` on.
  void add(Index offset, HostView<float> values) const {
    const Index cols = count(right) / rank;
    std::vector<float> sums(static_cast<std::size_t>(cols));
    for (Index done = 0; done < values.size;) {
      const Index row = (offset + done) / cols;
      const Index col = (offset + done) % cols;
      const auto part = values.slice(done, std::min(cols - col, values.size - done));
      const auto sum = view_of(sums).first(part.size);
      std::ranges::fill(sum, 0.0F);
      with_simd(best_simd(), [=, factors = &view_of(left)[row * rank], terms = &view_of(right)[col],
                              rank = rank, scale = scale] {
        for (Index k = 0; k < rank; ++k) {
          for (Index i = 0; i < sum.size; ++i) sum[i] += factors[k] * terms[k * cols + i];
        }
        for (Index i = 0; i < sum.size; ++i) part[i] += scale * sum[i];
      });
      done += part.size;
    }
  }
};

class Merger {
 public:
  Merger(const std::vector<Param>& tensors, TensorSource source) : source_(std::move(source)) {
    for (const Param& tensor : tensors) tensors_.emplace(tensor.name, tensor);
  }

  void read(const Param& tensor, Index offset, HostView<float> values) {
    source_(tensor, offset, values);
    const auto found = tensors_.find(tensor.name);
    if (found != tensors_.end() && found->second.projection && found->second.projection->adapter)
      adapter_of(found->second)->add(offset, values);
  }

 private:
  [[nodiscard]] std::vector<float> read_matrix(const Param& matrix, bool transpose) const {
    std::vector<float> values(static_cast<std::size_t>(matrix.size()));
    source_(matrix, 0, view_of(values));
    if (!transpose) return values;
    std::vector<float> turned(values.size());
    for (Index i = 0; i < matrix.size(); ++i)
      view_of(turned)[i % matrix.shape[1] * matrix.shape[0] + i / matrix.shape[1]] = view_of(values)[i];
    return turned;
  }

  /// Threads work through one weight together, so the latest adapter is kept.
  std::shared_ptr<const LowRank> adapter_of(const Param& weight) {
    const std::scoped_lock lock(mutex_);
    if (latest_ && latest_->weight == weight.name) return latest_;
    const auto names = adapter_names(weight.name);
    const Param& a = tensors_.at(names.first);
    const Param& b = tensors_.at(names.second);
    const bool flip = weight.projection->transposed;
    return latest_ = std::make_shared<const LowRank>(
               LowRank{weight.name, a.shape[0], weight.projection->adapter->scale,
                       read_matrix(flip ? a : b, flip), read_matrix(flip ? b : a, flip)});
  }

  TensorSource source_;
  std::map<std::string, Param> tensors_;
  std::mutex mutex_;
  std::shared_ptr<const LowRank> latest_;
};

}  // namespace detail

/// The weights of a model without adapters that acts as the one of `tensors` does with them.
inline TensorSource merged(const std::vector<Param>& tensors, TensorSource source) {
  return [merger = std::make_shared<detail::Merger>(tensors, std::move(source))](
             const Param& tensor, Index offset, HostView<float> values) {
    merger->read(tensor, offset, values);
  };
}

}  // namespace megatrain
