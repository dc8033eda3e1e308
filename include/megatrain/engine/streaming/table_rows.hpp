// The compact copy of a host table that crosses the link in its place.
#pragma once

#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include "megatrain/core/thread_pool.hpp"
#include "megatrain/engine/streaming/row_selection.hpp"
#include "megatrain/engine/streaming/weight_binder.hpp"

namespace megatrain::detail {

/// It is idle unless the table's route is by rows.
class TableRows {
 public:
  /// `tile` is the layout of the table's tile.
  TableRows(const PassBuffers& buffers, const Group& table, const Layout& tile,
            const StreamingOptions& options, int rank)
      : buffers_(&buffers),
        table_(&table),
        rank_(rank),
        gatherers_(buffers.table().route.by_rows ? options.threads : 1) {
    if (!buffers.table().route.by_rows) return;
    std::vector<Param> params = tile.params();
    table_rows_ = std::exchange(params[0].shape[0], options.table->most_rows);
    selection_ = RowSelection(table_rows_);
    layout_ = tile.with(std::move(params));
  }

  void select(HostView<const Token> ids) {
    for (const Token id : ids) require(id >= 0 && id < table_rows_, "the table has no row ", id);
    selection_.select(ids);
    const Index room = layout_.params()[0].shape[0];
    require(selection_.rows().size <= room, selection_.rows().size,
            " rows are selected, but there is room for ", room);
    shares_ = selection_.shares(table_->shards, width());
  }

  /// Copies this rank's selected rows, which must be current. The device is idle meanwhile, so all threads
  /// help.
  void gather() {
    const auto rows = selection_.rows().slice(shares_.begin(rank_) / width(), shares_.size(rank_) / width());
    const Index first_row = table_->shards.begin(rank_) / width();
    const TileStorage& table = buffers_->table().storage;
    const Index bytes = width() * size_of(table.type);
    gatherers_.parallel_for(rows.size, 1 + MiB / bytes, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        std::memcpy(&buffers_->selected_rows[i * bytes], &table.weights[(rows[i] - first_row) * bytes],
                    static_cast<std::size_t>(bytes));
      }
    });
  }

  [[nodiscard]] const RowSelection& selection() const { return selection_; }
  /// That of the table's tile, with a full copy in place of the table.
  [[nodiscard]] const Layout& layout() const { return layout_; }
  /// The selected rows' elements.
  [[nodiscard]] Index size() const { return selection_.rows().size * width(); }
  [[nodiscard]] const Shares& shares() const { return shares_; }
  [[nodiscard]] Portion weights() const { return {buffers_->selected_rows, &shares_}; }

 private:
  [[nodiscard]] Index width() const { return layout_.params()[0].shape[1]; }

  const PassBuffers* buffers_;
  const Group* table_;
  int rank_;
  Shares shares_{std::vector<Index>(table_->shards.bounds.size())};
  Index table_rows_ = 0;
  RowSelection selection_;
  Layout layout_;
  ThreadPool gatherers_;
};

}  // namespace megatrain::detail
