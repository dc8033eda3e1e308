// The compact copy of a token table, which crosses the link in place of the whole table.
//
// A table can be the largest tensor of a model, yet a batch looks up few of its rows. So if it lies on the
// host, the host gathers those rows, and only they are uploaded. The embedding then looks each token up by
// its place among them.
#pragma once

#include <cstddef>
#include <cstring>
#include <utility>
#include <vector>

#include "megatrain/core/thread_pool.hpp"
#include "megatrain/engine/streaming/pass_buffers.hpp"
#include "megatrain/engine/streaming/row_selection.hpp"

namespace megatrain::detail {

/// This rank's shard of some weights that are to be uploaded.
struct WeightShard {
  View<std::byte> memory{};        ///< It starts with the shard, and may have room to spare.
  const Shares* shards = nullptr;  ///< Where the shard of each rank lies within the whole.
};

/// Selects the rows of a step, and gathers them into pinned memory. Unless the table's route goes by rows,
/// nothing is ever selected.
class TableRows {
 public:
  /// `tile` is the layout of the table's tile. The buffers and the table must outlive this object.
  TableRows(const PassBuffers& buffers, const Group& table, const Layout& tile,
            const StreamingOptions& options, int rank)
      : buffers_(buffers.weights),
        table_(table),
        rank_(rank),
        shards_{std::vector<Index>(table.shards.bounds.size())},
        threads_(buffers.routes[table].by_rows ? options.threads : 1) {
    if (!buffers.routes[table].by_rows) return;
    std::vector<Param> params = tile.params();
    vocabulary_ = params[0].shape[0];
    selection_ = RowSelection(vocabulary_);
    params[0].shape[0] = options.table->most_rows;
    compact_layout_ = tile.with(std::move(params));
  }

  /// Selects the rows of these ids. It reads no weights yet.
  void select(HostView<const Token> ids) {
    for (const Token id : ids) require(id >= 0 && id < vocabulary_, "the table has no row ", id);
    selection_.select(ids);
    const Index most_rows = compact_layout_.params()[0].shape[0];
    require(selection_.rows().size <= most_rows, selection_.rows().size,
            " rows are selected, but there is room for ", most_rows);
    shards_ = selection_.compact_shards(table_.shards, width());
  }

  /// Copies this rank's selected rows into the pinned buffer. Their updates must be done, and so must the
  /// last upload from that buffer. The device is idle meanwhile, so all threads help.
  void gather() {
    const auto rows = selection_.rows().slice(shards_.begin(rank_) / width(), shards_.size(rank_) / width());
    const Index first_stored_row = table_.shards.begin(rank_) / width();
    const View<std::byte> stored = buffers_.storage[table_].weights;
    const Index row_bytes = width() * size_of(table_.format.type);
    const Index rows_per_task = 1 + MiB / row_bytes;
    threads_.parallel_for(rows.size, rows_per_task, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        std::memcpy(&buffers_.selected_rows[i * row_bytes], &stored[(rows[i] - first_stored_row) * row_bytes],
                    static_cast<std::size_t>(row_bytes));
      }
    });
  }

  [[nodiscard]] const RowSelection& selection() const { return selection_; }
  /// The layout of the table's tile, in which the table has only the most rows that a step may select.
  [[nodiscard]] const Layout& compact_layout() const { return compact_layout_; }
  /// The elements of the selected rows of all ranks.
  [[nodiscard]] Index size() const { return selection_.rows().size * width(); }
  /// Which of those elements each rank has.
  [[nodiscard]] const Shares& shards() const { return shards_; }
  /// What `gather` has copied.
  [[nodiscard]] WeightShard shard() const { return {buffers_.selected_rows, &shards_}; }

 private:
  [[nodiscard]] Index width() const { return compact_layout_.params()[0].shape[1]; }

  const WeightBuffers& buffers_;
  const Group& table_;
  int rank_;
  Shares shards_;
  Index vocabulary_ = 0;
  RowSelection selection_;
  Layout compact_layout_;
  ThreadPool threads_;
};

}  // namespace megatrain::detail
