// The columns as a layer sees them: on the device, with a row for each token of its pass.
#pragma once

#include <cstddef>
#include <string_view>

#include "megatrain/core/columns.hpp"

namespace megatrain {

/// A declared column, and its values on the device. The bytes are empty if the batch lacks the column.
struct DeviceColumn {
  Column declared;
  DeviceView<const std::byte> bytes{};
};

/// Gives a layer the columns that it has declared. Row i of each belongs to row i of the pass's input.
///
///   const Matrix<const Token> speakers = pass.columns.get<Token>("speaker");
///
/// This is a view, so it is cheap to copy. `get` compares names on the host: call it while you queue work,
/// and hand the matrix to the kernel.
class PassColumns {
 public:
  PassColumns() = default;

  /// Each of `columns` has a row for each of `tokens` tokens. The list must outlive this object.
  PassColumns(HostView<const DeviceColumn> columns, Index tokens) : columns_(columns), rows_(tokens) {}

  /// The matrix is empty if the column is optional and the batch lacks it.
  template <ColumnElement U>
  [[nodiscard]] Matrix<const U> get(std::string_view name) const {
    const DeviceColumn& column = find(name, detail::column_type_of<U>);
    if (column.bytes.empty()) return {};
    const Index width = column.declared.width;
    return {column.bytes.as<const U>().data + first_row_ * width, rows_, width};
  }

  /// The same columns for some of the tokens. Code that narrows a pass's input narrows its columns alike.
  [[nodiscard]] PassColumns slice_rows(Index first, Index rows) const {
    PassColumns slice = *this;
    slice.first_row_ += first;
    slice.rows_ = rows;
    return slice;
  }

 private:
  [[nodiscard]] const DeviceColumn& find(std::string_view name, ColumnType type) const {
    for (const DeviceColumn& column : columns_) {
      const Column& declared = column.declared;
      if (declared.name != name) continue;
      detail::require(declared.type == type, "a layer reads the column '", name, "' as ",
                      detail::type_name(type), ", but declares it as ", detail::type_name(declared.type));
      detail::require(declared.optional || !column.bytes.empty(), "the column '", name,
                      "' is missing, but a layer reads it");
      return column;
    }
    throw InvalidArgument(
        detail::concat("a layer reads the column '", name, "', but its columns() does not declare it"));
  }

  HostView<const DeviceColumn> columns_;
  Index first_row_ = 0;
  Index rows_ = 0;
};

}  // namespace megatrain
