// A layer's parameters: how they are declared, and where each lies in the layer's one contiguous tile.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

/// Initial values: normally distributed, or constant when the deviation is 0.
struct Init {
  float mean = 0;
  float deviation = 0;

  static constexpr Init zeros() { return {}; }
  static constexpr Init ones() { return {.mean = 1}; }
  static constexpr Init normal(float deviation) { return {.deviation = deviation}; }
};

/// One tensor, as files name and shape it.
struct Param {
  std::string name;
  std::vector<Index> shape;  ///< With a 0 in it, the parameter is absent and its view is empty.
  Init init{};
  /// Lies directly behind the parameter before it, so that `Tile::joined` gives both as one matrix.
  bool joined = false;

  [[nodiscard]] Index size() const {
    Index elements = 1;
    for (const Index extent : shape) elements *= extent;
    return elements;
  }

  /// Weight decay applies to tensors of two or more dimensions.
  [[nodiscard]] bool decays() const { return shape.size() >= 2; }
};

class Layout {
 public:
  /// Elements. Every parameter but a joined one starts on such a boundary; the gaps hold zeros.
  static constexpr Index alignment = 128;

  Layout() = default;

  /// `prefix` is put before each name.
  explicit Layout(std::vector<Param> params, const std::string& prefix = "") : params_(std::move(params)) {
    for (Param& param : params_) {
      param.name = prefix + param.name;
      check(param);
      offsets_.push_back(param.joined ? size_ : detail::round_up(size_, alignment));
      size_ = offsets_.back() + param.size();
      parameters_ += param.size();
    }
    size_ = detail::round_up(size_, alignment);
  }

  [[nodiscard]] const std::vector<Param>& params() const { return params_; }
  [[nodiscard]] Index offset(std::size_t param) const { return offsets_.at(param); }
  [[nodiscard]] Index size() const { return size_; }  ///< The tile's elements, gaps included.
  [[nodiscard]] Index parameters() const { return parameters_; }

 private:
  static void check(const Param& param) {
    constexpr Index most = Index{1} << 48;
    detail::require(!param.shape.empty(), "parameter '", param.name, "' has no shape");
    Index elements = 1;
    for (const Index extent : param.shape) {
      detail::require(extent >= 0 && extent <= most / elements, "parameter '", param.name,
                      "' has an impossible extent: ", extent);
      elements *= detail::greater<Index>(extent, 1);
    }
  }

  std::vector<Param> params_;
  std::vector<Index> offsets_;
  Index size_ = 0;
  Index parameters_ = 0;
};

/// A layout bound to device memory: a layer's weights, or its gradients.
template <class T>
class Tile {
 public:
  Tile() = default;
  Tile(const Layout& layout, T* data) : layout_(&layout), data_(data) {}

  [[nodiscard]] bool empty() const { return layout_ == nullptr; }

  /// The parameter with this number in the declaration. Its last dimension gives the columns.
  Matrix<T> operator[](std::size_t param) const {
    detail::require(!empty() && param < layout_->params().size(), "the tile has no parameter number ", param);
    const Param& declared = layout_->params()[param];
    if (declared.size() == 0) return {};
    return {data_ + layout_->offset(param), declared.size() / declared.shape.back(), declared.shape.back()};
  }

  /// Parameters `first` to `last` as one: matrices stacked, or vectors end to end.
  [[nodiscard]] Matrix<T> joined(std::size_t first, std::size_t last) const {
    Matrix<T> whole = (*this)[first];
    for (std::size_t param = first + 1; param <= last; ++param) {
      const Matrix<T> part = (*this)[param];
      const Param& declared = layout_->params()[param];
      const bool is_vector = declared.shape.size() == 1;
      detail::require(declared.joined && (is_vector || part.cols == whole.cols), "parameter '", declared.name,
                      "' must be declared as joined, and be as wide as the one before it");
      whole = is_vector ? Matrix<T>(whole.data, whole.rows, whole.cols + part.cols)
                        : Matrix<T>(whole.data, whole.rows + part.rows, whole.cols);
    }
    return whole;
  }

 private:
  const Layout* layout_ = nullptr;
  T* data_ = nullptr;
};

}  // namespace megatrain
