// The encoded rows of matrices, wherever they come from, and the ways between such rows and plain values.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/core/recent.hpp"
#include "megatrain/core/thread_buffer.hpp"
#include "megatrain/memory/tensor_source.hpp"

namespace megatrain {

/// Fills `rows`, which come zeroed, with whole rows of a tensor from `first_row` on, in the tensor's
/// `group.encoding`. It returns false if it does not have the tensor in that encoding. Several threads call
/// it at once.
using EncodedSource = std::function<bool(const Param& tensor, Index first_row, HostView<std::byte> rows)>;

namespace detail {

/// A transposition writes so many neighbouring values at once.
inline constexpr Index floats_in_cache_line = 16;

/// Some consecutive rows of an encoded tensor: one thread's piece of work.
struct RowRange {
  const Param* tensor;
  EncodedShape shape;
  Index first;
  Index rows;

  [[nodiscard]] Index bytes() const { return rows * shape.row_bytes; }
};

/// The number of rows that have about `elements` elements, and that the encoder can take.
inline Index rows_for(const Param& tensor, const EncodedShape& shape, Index elements) {
  return round_up(ceil_div(elements, shape.cols), tensor.group.encoding.rows_together(shape.cols));
}

/// Calls `use(range)` for all rows of the encoded ones among `tensors`, from several threads.
inline void for_each_row_range(const std::vector<Param>& tensors, int threads,
                               const std::function<void(const RowRange&)>& use) {
  constexpr Index range_elements = Index{1} << 21;  // These are 1 to 3 MiB, which a disk reads at full speed.
  std::vector<RowRange> ranges;
  for (const Param& tensor : tensors) {
    if (!tensor.group.encoding) continue;
    const EncodedShape shape = encoded_shape(tensor);
    const Index step = rows_for(tensor, shape, range_elements);
    for (Index first = 0; first < shape.rows; first += step)
      ranges.push_back({&tensor, shape, first, std::min(step, shape.rows - first)});
  }
  if (ranges.empty()) return;
  ThreadPool(threads).parallel_for(count(ranges), 1,
                                   [&](Index i, Index /*end*/) { use(view_of(ranges)[i]); });
}

/// Reads the bytes of the range's rows, which `source` must have.
inline void fetch_rows(const EncodedSource& source, const RowRange& range, HostView<std::byte> bytes) {
  std::ranges::fill(bytes, std::byte{0});
  require(source(*range.tensor, range.first, bytes), "tensor '", range.tensor->name, "' is not stored in ",
          range.tensor->group.encoding.name());
}

/// Reads the values of the range's rows, which for a transposed tensor are columns of the source.
inline void read_rows(const TensorSource& source, const RowRange& range, HostView<float> values) {
  const EncodedShape& shape = range.shape;
  if (!shape.transposed) {
    source(*range.tensor, range.first * shape.cols, values);
    return;
  }
  const ThreadBuffer<float> buffer(floats_in_cache_line * range.rows);
  const HostView<float> columns = buffer.view();
  for (Index col = 0; col < shape.cols; col += floats_in_cache_line) {
    const Index width = std::min(floats_in_cache_line, shape.cols - col);
    for (Index j = 0; j < width; ++j)
      source(*range.tensor, (col + j) * shape.rows + range.first, columns.slice(j * range.rows, range.rows));
    for (Index i = 0; i < range.rows; ++i) {
      for (Index j = 0; j < width; ++j) values[i * shape.cols + col + j] = columns[j * range.rows + i];
    }
  }
}

/// Rounds the range's rows from `source` into zeroed `bytes`. Returns false if the encoding cannot hold them.
inline bool try_to_encode(const TensorSource& source, const RowRange& range, HostView<std::byte> bytes) {
  // The values of one step stay in the cache. A transposed tensor is read in stretches as long as a step is
  // high, so it takes larger steps.
  const Index step = rows_for(*range.tensor, range.shape, Index{1} << (range.shape.transposed ? 21 : 17));
  for (Index done = 0; done < range.rows; done += step) {
    const RowRange next{range.tensor, range.shape, range.first + done, std::min(step, range.rows - done)};
    const ThreadBuffer<float> values(next.rows * range.shape.cols);
    read_rows(source, next, values.view());
    std::byte* const rows = &bytes[done * range.shape.row_bytes];
    if (!range.tensor->group.encoding.encode(values.view(), range.shape.cols, rows)) return false;
  }
  return true;
}

/// As `try_to_encode`, but a failure is an error that names the tensor.
inline void encode_rows(const TensorSource& source, const RowRange& range, HostView<std::byte> bytes) {
  const Param& tensor = *range.tensor;
  const AnyEncoding& encoding = tensor.group.encoding;
  require(encoding.can_encode(), "tensor '", tensor.name, "' is held in ", encoding.name(),
          ", which is only read as published; fill the store with its encoded rows too");
  require(try_to_encode(source, range, bytes), "tensor '", tensor.name, "' has values that ", encoding.name(),
          " cannot hold; leave it plain",
          encoding.is_lossless() ? ", as leaving_overflows_plain does" : ", or check that all are finite");
}

/// Passes on the values of `source`, which must outlive the result, and refuses any that is no bf16.
inline TensorSource requiring_bf16(const TensorSource& source) {
  return [&source](const Param& tensor, Index offset, HostView<float> values) {
    source(tensor, offset, values);
    require(std::ranges::all_of(values, [](float value) { return lower_half(value) == 0; }), "tensor '",
            tensor.name, "' has values that are finer than bf16, which ", tensor.group.encoding.name(),
            " would round; compute in bf16, or leave the weights plain");
  };
}

/// The `fingerprint` of the encoded ones among `tensors`. It goes through them row by row, as they are
/// stored, which for a transposed tensor is much faster than in the order of its elements.
inline std::uint64_t encoded_fingerprint(const std::vector<Param>& tensors, const EncodedSource& source,
                                         int threads) {
  std::atomic<std::uint64_t> total = 0;
  for_each_row_range(tensors, threads, [&](const RowRange& range) {
    const EncodedShape& shape = range.shape;
    const ThreadBuffer<std::byte> bytes(range.bytes());
    const ThreadBuffer<float> values(shape.cols);
    fetch_rows(source, range, bytes.view());
    const Random key = fingerprint_key(*range.tensor);
    const Index row_step = shape.transposed ? 1 : shape.cols;
    const Index col_step = shape.transposed ? shape.rows : 1;
    std::uint64_t sum = 0;
    for (Index i = 0; i < range.rows; ++i) {
      range.tensor->group.encoding.decode(&bytes.view()[i * shape.row_bytes], shape.cols, 0, values.view());
      sum += fingerprint_terms(key, (range.first + i) * row_step, col_step, values.view());
    }
    total += sum;
  });
  return total;
}

/// Decodes any stretch of a tensor's elements. A stretch of a transposed tensor cuts through all encoded
/// rows, so the decoder keeps the bytes of the last few such tensors. Threads may use it at once.
class Decoder {
 public:
  void read(const EncodedSource& source, const Param& tensor, Index offset, HostView<float> values) {
    if (values.empty()) return;
    const EncodedShape shape = encoded_shape(tensor);
    if (shape.transposed) {
      read_columns(source, {&tensor, shape, 0, shape.rows}, offset, values);
      return;
    }
    const Index together = tensor.group.encoding.rows_together(shape.cols);
    const Index step = rows_for(tensor, shape, Index{1} << 21);
    const Index end = offset + values.size;
    const Index end_row = std::min(round_up(ceil_div(end, shape.cols), together), shape.rows);
    for (Index first = offset / shape.cols / together * together; first < end_row; first += step) {
      const RowRange range{&tensor, shape, first, std::min(step, end_row - first)};
      const ThreadBuffer<std::byte> bytes(range.bytes());
      fetch_rows(source, range, bytes.view());
      for (Index row = first; row < first + range.rows; ++row) {
        const Index from = std::max(offset, row * shape.cols);
        const Index to = std::min(end, (row + 1) * shape.cols);
        if (from >= to) continue;
        tensor.group.encoding.decode(&bytes.view()[(row - first) * shape.row_bytes], shape.cols,
                                     from - row * shape.cols, values.slice(from - offset, to - from));
      }
    }
  }

 private:
  /// Element `i` of the tensor is column `i / rows` of the encoded row `i % rows`.
  void read_columns(const EncodedSource& source, const RowRange& all, Index offset, HostView<float> values) {
    const AnyEncoding& encoding = all.tensor->group.encoding;
    const auto bytes = recent_.get(all.tensor->name + ' ' + encoding.name(), [&] {
      std::vector<std::byte> fetched(static_cast<std::size_t>(all.bytes()));
      fetch_rows(source, all, view_of(fetched));
      return fetched;
    });
    const Index first_col = offset / all.rows;
    const Index width = ceil_div(offset + values.size, all.rows) - first_col;
    const ThreadBuffer<float> buffer(floats_in_cache_line * width);
    const HostView<float> decoded = buffer.view();
    for (Index first_row = 0; first_row < all.rows; first_row += floats_in_cache_line) {
      const Index height = std::min(floats_in_cache_line, all.rows - first_row);
      for (Index i = 0; i < height; ++i) {
        const std::byte* row = bytes->data() + (first_row + i) * all.shape.row_bytes;
        encoding.decode(row, all.shape.cols, first_col, decoded.slice(i * width, width));
      }
      for (Index j = 0; j < width; ++j) {
        // The first and the last column may reach beyond the values that are asked for.
        const Index top = (first_col + j) * all.rows + first_row - offset;
        const Index end = std::min(height, values.size - top);
        for (Index i = std::max<Index>(0, -top); i < end; ++i) values[top + i] = decoded[i * width + j];
      }
    }
  }

  Recent<std::vector<std::byte>> recent_;
};

}  // namespace detail

/// The exact values of encoded rows. Each tensor that it is asked for must have its `group.encoding` set.
inline TensorSource decoded(EncodedSource source) {
  return [source = std::move(source), decoder = std::make_shared<detail::Decoder>()](
             const Param& tensor, Index offset, HostView<float> values) {
    decoder->read(source, tensor, offset, values);
  };
}

/// The values that a store has after it was filled from `source`: each tensor is rounded to its own
/// encoding. Plain and lossless tensors pass unchanged, and so do those that `source` has as published.
inline TensorSource as_stored(TensorSource source) {
  TensorSource rounded = decoded([source](const Param& tensor, Index first_row, HostView<std::byte> rows) {
    const EncodedShape shape = encoded_shape(tensor);
    detail::encode_rows(source, {&tensor, shape, first_row, rows.size / shape.row_bytes}, rows);
    return true;
  });
  return [source = std::move(source), rounded = std::move(rounded)](const Param& tensor, Index offset,
                                                                    HostView<float> values) {
    const AnyEncoding& encoding = tensor.group.encoding;
    const TensorSource& chosen = encoding.can_encode() && !encoding.is_lossless() ? rounded : source;
    chosen(tensor, offset, values);
  };
}

/// The names of the lossless tensors whose values in `source` overflow their encoding, and of the matrices
/// that are joined to them. Those form one matrix multiplication, and dividing it would change the last bits
/// of its results. `tensors` are the model's, in order. It reads each lossless tensor once.
inline std::set<std::string> overflowing_tensors(const std::vector<Param>& tensors,
                                                 const TensorSource& source, int threads = 0) {
  std::vector<std::atomic<bool>> overflows(tensors.size());
  detail::for_each_row_range(tensors, threads, [&](const detail::RowRange& range) {
    std::atomic<bool>& overflow = overflows[static_cast<std::size_t>(range.tensor - tensors.data())];
    if (!range.tensor->group.encoding.is_lossless() || overflow) return;
    const detail::ThreadBuffer<std::byte> bytes(range.bytes());
    std::ranges::fill(bytes.view(), std::byte{0});
    if (!detail::try_to_encode(source, range, bytes.view())) overflow = true;
  });

  std::set<std::string> names;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (!overflows[i]) continue;
    std::size_t first = i;
    while (first > 0 && tensors[first].joined) --first;
    for (std::size_t j = first; j < tensors.size() && (j == first || tensors[j].joined); ++j)
      names.insert(tensors[j].name);
  }
  return names;
}

/// Changes a `Tuning::encoding` so that the `overflowing_tensors` stay plain.
inline EncodingChoice leaving_overflows_plain(EncodingChoice choice, const std::vector<Param>& tensors,
                                              const TensorSource& source, int threads = 0) {
  auto names = std::make_shared<const std::set<std::string>>(overflowing_tensors(tensors, source, threads));
  return [choice = std::move(choice), names = std::move(names)](const Param& matrix) {
    return names->contains(matrix.name) ? AnyEncoding() : choice(matrix);
  };
}

}  // namespace megatrain
