// Where each of a layer's parameters lies in the layer's tile, and views of them on the device.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"
#include "megatrain/memory/arrangement.hpp"
#include "megatrain/memory/param.hpp"

namespace megatrain {

/// Sorts a layer's parameters into groups, and gives each its place. The groups lie end to end, by segment.
/// Within a segment the trained groups come first, then the frozen ones, and the encoded ones last. Segment 0
/// has at least one group.
///
/// Offsets and sizes count elements, as the layer sees them. An encoded group is stored in fewer bytes, in
/// which its matrices lie end to end.
///
/// A layout never changes, and its copies share their content, so copying one costs nothing.
class Layout {
 public:
  /// Every parameter but a joined one starts on a multiple of so many elements. The gaps hold zeros.
  static constexpr Index alignment = detail::Arrangement::alignment;
  static constexpr std::size_t most_groups = 8;  ///< A segment can have so many.
  /// An encoded group is padded to a multiple of so many bytes, which keeps whatever follows it aligned.
  static constexpr Index encoded_alignment = detail::Arrangement::encoded_alignment;

  using Group = detail::Arrangement::Group;

  Layout() : Layout(std::vector<Param>{}) {}

  /// `prefix` is put before each name.
  explicit Layout(std::vector<Param> params, const std::string& prefix = "") {
    for (Param& param : params) {
      param.name.insert(0, prefix);
      if (!param.fused.empty()) param.fused.insert(0, prefix);
    }
    arrange(std::move(params), prefix.size());
  }

  /// The same layer with other parameters, whose names have the prefix already.
  [[nodiscard]] Layout with(std::vector<Param> params) const {
    Layout changed = *this;
    changed.arrange(std::move(params), content_->prefix_size());
    return changed;
  }

  [[nodiscard]] const std::vector<Param>& params() const { return content_->params(); }
  [[nodiscard]] Index offset(std::size_t param) const { return content_->place_of(param).offset; }
  /// The number of elements, gaps included. `parameters` counts without them.
  [[nodiscard]] Index size() const { return groups().back().offset + groups().back().size; }
  [[nodiscard]] Index parameters() const { return content_->parameters(); }

  /// The byte at which an encoded parameter starts within its stored group.
  [[nodiscard]] Index encoded_offset(std::size_t param) const {
    return content_->place_of(param).encoded_offset;
  }

  /// The sum of all groups' stored bytes.
  [[nodiscard]] Index stored_bytes(DType type) const {
    Index bytes = 0;
    for (const Group& group : groups()) bytes += group.stored_bytes(type);
    return bytes;
  }

  /// The number of the parameter that was declared as `module` followed by `suffix`. It is a binary search.
  [[nodiscard]] std::size_t number(std::string_view module, std::string_view suffix = ".weight") const {
    if (const std::optional<std::size_t> found = content_->find(module, suffix)) return *found;
    throw InvalidArgument(detail::concat("the layer declares no parameter '", module, suffix, "'"));
  }

  [[nodiscard]] const std::vector<Group>& groups() const { return content_->groups(); }
  [[nodiscard]] std::size_t group_of(std::size_t param) const { return content_->place_of(param).group; }

  [[nodiscard]] int segments() const { return groups().back().kind.segment + 1; }
  /// A segment's groups end where those of the next begin.
  [[nodiscard]] std::size_t first_group(int segment) const {
    const auto earlier = [&](const Group& group) { return group.kind.segment < segment; };
    return static_cast<std::size_t>(std::ranges::partition_point(groups(), earlier) - groups().begin());
  }

  /// Whether a parameter lies directly behind the one before it.
  [[nodiscard]] bool adjoins(std::size_t param) const { return content_->adjoins(param); }

  /// The layout of one group alone.
  [[nodiscard]] Layout part(std::size_t group) const {
    std::vector<Param> own;
    own.reserve(content_->members(group).size());
    for (const std::size_t i : content_->members(group)) {
      own.emplace_back(params()[i]).joined = adjoins(i);
      own.back().group.segment = 0;
    }
    return with(std::move(own));
  }

 private:
  void arrange(std::vector<Param> params, std::size_t prefix_size) {
    content_ = std::make_shared<const detail::Arrangement>(std::move(params), prefix_size);
    // A `Tile` has room for the addresses of one segment's groups.
    for (int segment = 0; segment < segments(); ++segment) {
      const std::size_t own = first_group(segment + 1) - first_group(segment);
      detail::require(own <= most_groups, "a layer can have ", most_groups, " groups, not ", own);
      detail::require(own > 0, "a layer's segments must be numbered without gaps, but ", segment,
                      " is empty");
    }
  }

  std::shared_ptr<const detail::Arrangement> content_;
};

/// The trained rows of a token table on the device, or their gradient.
template <class T>
struct TrainedRows {
  HostView<const Token> ids{};  ///< The token of each row. Read them only while work is being queued.
  Matrix<T> values{};

  /// Whether there are no such rows; or, for a gradient, whether they are frozen.
  [[nodiscard]] bool empty() const { return values.empty(); }
};

/// A layout that is bound to device memory: a layer's weights, or its gradients. It is a view, and owns
/// nothing. It reaches the parameters of one segment, and `segment` gives the tile of another.
template <class T>
class Tile {
 public:
  using SegmentSource = std::function<Tile(int segment)>;

  Tile() = default;

  /// `data` has all groups, end to end.
  Tile(const Layout& layout, T* data, int segment = 0)
      : layout_(&layout),
        data_(data),
        first_(layout.first_group(segment)),
        end_(layout.first_group(segment + 1)) {
    for (std::size_t i = first_; data != nullptr && i < end_; ++i) bind(i, data + layout.groups()[i].offset);
  }

  /// Gives one group other memory. With none, its parameters are empty.
  void bind(std::size_t group, T* data) { groups_.at(group - first_) = data; }
  /// Leaves `segment` to a function that outlives the tile.
  void bind(const SegmentSource& source) { segment_source_ = &source; }

  /// The parameters of segment 1 or later. Where they are streamed, asking for one releases those before
  /// it, and in a backward pass takes their gradients. So ask in order, for weights and gradients alike.
  [[nodiscard]] Tile segment(int number) const {
    detail::require(number >= 1 && number < layout().segments(), "the tile has no segment ", number);
    if (segment_source_ != nullptr) return (*segment_source_)(number);
    const Tile whole(*layout_, data_, number);
    return trained_only_ ? whole.without_frozen() : whole;
  }

  /// What a layer is given as gradients: a frozen parameter's is empty.
  [[nodiscard]] Tile without_frozen() const {
    Tile trained = *this;
    trained.trained_only_ = true;
    for (std::size_t i = first_; i < end_; ++i) {
      if (layout().groups()[i].kind.frozen) trained.bind(i, nullptr);
    }
    return trained;
  }

  [[nodiscard]] bool empty() const { return layout_ == nullptr; }

  [[nodiscard]] const Layout& layout() const {
    detail::require(!empty(), "the tile is bound to no layout");
    return *layout_;
  }

  /// The parameter with this number in the declaration. Its last dimension gives the columns.
  Matrix<T> operator[](std::size_t param) const {
    detail::require(!empty() && param < layout_->params().size(), "the tile has no parameter number ", param);
    const Param& declared = layout_->params()[param];
    const std::size_t group = layout_->group_of(param);
    if (declared.size() == 0) return {};
    detail::require(group >= first_ && group < end_, "parameter '", declared.name, "' lies in segment ",
                    declared.group.segment, ", which is not the one at hand");
    T* const data = groups_.at(group - first_);
    if (data == nullptr) return {};
    return {data + (layout_->offset(param) - layout_->groups()[group].offset),
            declared.size() / declared.shape.back(), declared.shape.back()};
  }

  /// A parameter that `keeps_fp32`, as rows whose sum it is. Adding them in fp32, in order, is exact.
  [[nodiscard]] Matrix<T> terms(std::size_t param) const {
    const Matrix<T> first = (*this)[param];
    detail::require(layout_->params()[param].keeps_fp32, "parameter '", layout_->params()[param].name,
                    "' does not keep fp32, so it has no terms");
    return {first.data, Param::fp32_terms, first.cols};
  }

  /// The trained rows of this tile's token table, which a `Tuning` declares as the last parameter.
  [[nodiscard]] TrainedRows<T> trained_rows() const {
    if (empty() || layout_->params().empty()) return {};
    const std::size_t last = layout_->params().size() - 1;
    const auto& rows_of = layout_->params()[last].rows_of;
    if (!rows_of) return {};
    return {view_of(rows_of->ids), (*this)[last]};
  }

  /// Parameters `first` to `last` as one: matrices stacked, or vectors end to end.
  [[nodiscard]] Matrix<T> joined(std::size_t first, std::size_t last) const {
    Matrix<T> whole = (*this)[first];
    for (std::size_t param = first + 1; param <= last; ++param) {
      const Matrix<T> next = (*this)[param];
      const Param& declared = layout_->params()[param];
      const bool is_vector = declared.shape.size() == 1;
      detail::require(!declared.joined || declared.size() == 0 || layout_->adjoins(param),
                      "this layer uses '", declared.name,
                      "' and the parameter before it as one, so freeze or train both alike");
      detail::require(declared.joined && (is_vector || next.cols == whole.cols), "parameter '", declared.name,
                      "' must be declared as joined, and be as wide as the one before it");
      whole = is_vector ? Matrix<T>(whole.data, whole.rows, whole.cols + next.cols)
                        : Matrix<T>(whole.data, whole.rows + next.rows, whole.cols);
    }
    return whole;
  }

 private:
  const Layout* layout_ = nullptr;
  T* data_ = nullptr;
  std::size_t first_ = 0;  // The segment has the groups from this one up to `end_`.
  std::size_t end_ = 0;
  std::array<T*, Layout::most_groups> groups_{};
  const SegmentSource* segment_source_ = nullptr;
  bool trained_only_ = false;
};

/// Tensors that lie in layouts, which must outlive the list. Each entry converts to a `const Param&`.
using TensorList = std::vector<std::reference_wrapper<const Param>>;

/// Lists every tensor of the model that is present, in order, and copies none.
inline TensorList tensors_in(const std::vector<Layout>& layouts) {
  TensorList tensors;
  for (const Layout& layout : layouts) {
    for (const Param& param : layout.params()) {
      if (param.size() > 0 && !param.is_teachers) tensors.emplace_back(param);
    }
  }
  return tensors;
}
TensorList tensors_in(std::vector<Layout>&& layouts) = delete;

/// Copies of those tensors.
inline std::vector<Param> tensors_of(const std::vector<Layout>& layouts) {
  const TensorList tensors = tensors_in(layouts);
  return {tensors.begin(), tensors.end()};
}

}  // namespace megatrain
