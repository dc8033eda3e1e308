// The rows of a token table that one batch looks up.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/core/ranks.hpp"
#include "megatrain/optim/update.hpp"

namespace megatrain::detail {

/// Numbers the distinct ids of a batch in rising order. Those numbers are the places of the rows in a compact
/// copy of the table. For the ids 7, 2, 7, 5, the copy has the rows 2, 5 and 7, and `place(7)` is 2.
class RowSelection {
 public:
  static constexpr Token absent = -1;  ///< The place of a row that is not selected.

  /// Starts with no row selected.
  explicit RowSelection(Index table_rows = 0) : places_(static_cast<std::size_t>(table_rows), absent) {}

  /// Replaces the selection. Every id must be a row of the table.
  void select(HostView<const Token> ids) {
    constexpr Token seen = 0;
    std::fill(places_.begin(), places_.end(), absent);
    for (const Token id : ids) places_[static_cast<std::size_t>(id)] = seen;
    rows_.clear();
    for (std::size_t row = 0; row < places_.size(); ++row) {
      if (places_[row] == absent) continue;
      places_[row] = static_cast<Token>(rows_.size());
      rows_.push_back(static_cast<Token>(row));
    }
  }

  /// The selected rows, in rising order.
  [[nodiscard]] HostView<const Token> rows() const { return view_of(rows_); }
  [[nodiscard]] Token place(Index row) const { return places_[static_cast<std::size_t>(row)]; }

  /// The shards of the compact copy, given those of the table: each rank has the selected rows of its own
  /// shard. Both count elements, of which a row has `width`.
  [[nodiscard]] Shares compact_shards(const Shares& table_shards, Index width) const {
    Shares shards = table_shards;
    for (Index& bound : shards.bounds) {
      const Index selected_below = std::ranges::lower_bound(rows_, bound / width) - rows_.begin();
      bound = selected_below * width;
    }
    return shards;
  }

  /// The spans that update the selected rows, or if `selected` is false, all the other rows.
  ///
  /// If `gradient_rows` is null, the gradient is as large as the table. Otherwise it is a compact copy for
  /// that selection, and the rows that it lacks get a gradient of zero.
  [[nodiscard]] std::vector<UpdateSpan> update_spans(bool selected, Index width,
                                                     const RowSelection* gradient_rows) const {
    std::vector<UpdateSpan> spans;
    for (Index row = 0; row < count(places_); ++row) {
      if ((place(row) != absent) != selected) continue;
      const Index gradient_row = gradient_rows != nullptr ? gradient_rows->place(row) : row;
      const UpdateSpan span{
          .offset = row * width,
          .size = width,
          .gradient_offset = gradient_row == absent ? UpdateSpan::zero_gradient : gradient_row * width,
          .decay = true};
      if (!spans.empty() && continues(spans.back(), span)) {
        spans.back().size += width;
      } else {
        spans.push_back(span);
      }
    }
    return spans;
  }

 private:
  /// Neighbouring rows that both have a gradient have neighbouring gradients, so those need no comparing.
  static bool continues(const UpdateSpan& last, const UpdateSpan& next) {
    return last.offset + last.size == next.offset && has_gradient(last) == has_gradient(next);
  }

  std::vector<Token> places_;  // One for each row of the table.
  std::vector<Token> rows_;
};

}  // namespace megatrain::detail
