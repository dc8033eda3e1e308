// The rows of a table that one batch looks up.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "megatrain/core/ranks.hpp"
#include "megatrain/optim/update.hpp"

namespace megatrain::detail {

/// Numbers the distinct ids of a batch in rising order: their places in a compact copy of the table.
class RowSelection {
 public:
  static constexpr Token absent = -1;

  explicit RowSelection(Index table_rows = 0) : places_(static_cast<std::size_t>(table_rows), absent) {}

  /// The ids must be rows of the table.
  void select(HostView<const Token> ids) {
    std::fill(places_.begin(), places_.end(), absent);
    for (const Token id : ids) places_[static_cast<std::size_t>(id)] = 0;
    rows_.clear();
    for (std::size_t row = 0; row < places_.size(); ++row) {
      if (places_[row] == absent) continue;
      places_[row] = static_cast<Token>(rows_.size());
      rows_.push_back(static_cast<Token>(row));
    }
  }

  [[nodiscard]] HostView<const Token> rows() const { return view_of(rows_); }
  [[nodiscard]] Token place(Index row) const { return places_[static_cast<std::size_t>(row)]; }

  /// Who has what of the compact copy, if the table is divided as `table` says. Both count elements.
  [[nodiscard]] Shares shares(Shares table, Index width) const {
    for (Index& bound : table.bounds)
      bound = (std::ranges::lower_bound(rows_, bound / width) - rows_.begin()) * width;
    return table;
  }

  /// The update of the rows that are selected here, or else of those that are not. Their gradient is a
  /// compact copy for the rows of `gradient_rows`, and zero for all others; or, without that, a whole table.
  [[nodiscard]] std::vector<UpdateSpan> spans(bool selected, Index width,
                                              const RowSelection* gradient_rows) const {
    std::vector<UpdateSpan> spans;
    for (Index row = 0; row < count(places_); ++row) {
      if ((place(row) != absent) != selected) continue;
      const Index gradient_row = gradient_rows != nullptr ? gradient_rows->place(row) : row;
      const bool is_zero = gradient_row == absent;
      // Neighbouring rows that both have a gradient have neighbouring gradients.
      if (!spans.empty() && spans.back().offset + spans.back().size == row * width &&
          (spans.back().gradient_offset == UpdateSpan::zero_gradient) == is_zero) {
        spans.back().size += width;
      } else {
        spans.push_back(
            {row * width, width, is_zero ? UpdateSpan::zero_gradient : gradient_row * width, true});
      }
    }
    return spans;
  }

 private:
  std::vector<Token> places_;
  std::vector<Token> rows_;
};

}  // namespace megatrain::detail
