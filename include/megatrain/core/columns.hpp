// Columns are inputs with a row of numbers for each token, such as a speaker's id, the position of an image's
// patch, or a teacher's hidden state. A layer declares those that it reads (`Column`), a batch carries them
// (`ColumnValues`), and the layer finds them on the device (`PassColumns`, in pass_columns.hpp).
#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "megatrain/core/bf16.hpp"
#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

/// The types of which a column can be made.
template <class U>
concept ColumnElement = std::same_as<U, std::int32_t> || Scalar<U>;

/// A `ColumnElement` named at run time.
enum class ColumnType : std::uint8_t { int32, bf16, fp32 };

/// Declares a column that a layer reads, as a `Param` declares one of its tensors.
///
///   std::vector<Column> columns() const { return {{.name = "speaker", .type = ColumnType::int32}}; }
///
/// Several layers may declare one column, with the same type and width. It is then uploaded once. A layer may
/// also declare one of the batch's own inputs: "tokens", "targets", "positions" or "weights".
struct Column {
  std::string name;
  ColumnType type = ColumnType::fp32;
  Index width = 1;  ///< Elements for each token.
  /// A batch may lack an optional column. The layer then gets an empty matrix for it, and must not need more
  /// memory than it does with the column.
  bool optional = false;
};

/// The values of one column on the host: `width` elements for each token, token after token.
struct ColumnValues {
  ColumnType type = ColumnType::fp32;
  Index width = 1;
  std::vector<std::byte> bytes{};
  /// Among several ranks, it has only the rows of this rank's shard of the batch, as `Trainer::hidden_states`
  /// gives them. Such a column never passes between the ranks.
  bool is_shard = false;
};

/// Columns by their names.
using Columns = std::map<std::string, ColumnValues, std::less<>>;

namespace detail {

template <ColumnElement U>
inline constexpr ColumnType column_type_of = std::same_as<U, float>  ? ColumnType::fp32
                                             : std::same_as<U, bf16> ? ColumnType::bf16
                                                                     : ColumnType::int32;

inline const char* type_name(ColumnType type) {
  if (type == ColumnType::int32) return "int32";
  return type == ColumnType::bf16 ? "bf16" : "fp32";
}

/// The bytes that one token takes in a column.
inline Index column_row_bytes(ColumnType type, Index width) {
  return width * (type == ColumnType::bf16 ? 2 : 4);
}

inline Index column_row_bytes(const Column& column) { return column_row_bytes(column.type, column.width); }

/// A column on the host that someone else owns. A batch's own inputs and its added columns both take this
/// form, so that one loop can check, shard or hash them all.
struct ColumnView {
  std::string_view name;
  ColumnType type = ColumnType::fp32;
  Index width = 1;
  HostView<const std::byte> bytes{};
  bool is_shard = false;

  [[nodiscard]] Index row_bytes() const { return column_row_bytes(type, width); }
};

template <ColumnElement U>
ColumnView view_as_column(std::string_view name, HostView<const U> values) {
  return {
      .name = name, .type = column_type_of<U>, .width = 1, .bytes = values.template as<const std::byte>()};
}

inline std::vector<ColumnView> column_views(const Columns& columns) {
  std::vector<ColumnView> views;
  for (const auto& [name, values] : columns)
    views.push_back({.name = name,
                     .type = values.type,
                     .width = values.width,
                     .bytes = view_of(values.bytes),
                     .is_shard = values.is_shard});
  return views;
}

/// Returns null if no column has that name.
inline const ColumnView* find_column(const std::vector<ColumnView>& columns, std::string_view name) {
  for (const ColumnView& column : columns) {
    if (column.name == name) return &column;
  }
  return nullptr;
}

/// Fills `to` with the column's rows from `first_row` on. Where `to` reaches past the column's end, it gets
/// copies of row 0, since a layer can take any value that the column really holds.
inline void copy_column_rows(HostView<std::byte> to, const ColumnView& column, Index first_row) {
  const Index row_bytes = column.row_bytes();
  const Index offset = std::min(first_row * row_bytes, column.bytes.size);
  const Index real_bytes = std::min(to.size, column.bytes.size - offset);
  std::copy_n(column.bytes.data + offset, real_bytes, to.data);
  for (Index filled = real_bytes; filled < to.size; filled += row_bytes)
    std::copy_n(column.bytes.data, row_bytes, to.data + filled);
}

/// Adds the columns of one more layer to `all`, which has each name once. A column stays optional only if
/// every layer can do without it.
inline void merge_columns(std::vector<Column>& all, const std::vector<Column>& more) {
  for (const Column& column : more) {
    require(!column.name.empty(), "a layer declares a column without a name");
    require(column.width >= 1, "the column '", column.name, "' cannot have width ", column.width);
    const auto known =
        std::find_if(all.begin(), all.end(), [&](const Column& other) { return other.name == column.name; });
    if (known == all.end()) {
      all.push_back(column);
      continue;
    }
    require(known->type == column.type && known->width == column.width, "the column '", column.name,
            "' is declared both as ", known->width, " x ", type_name(known->type), " and as ", column.width,
            " x ", type_name(column.type), " for each token; make them agree, or use two names");
    known->optional = known->optional && column.optional;
  }
}

/// Throws unless every given column has a row for each of `all_tokens`, and every declared one is given as
/// it was declared. A column that no layer declares is allowed, because an objective may read it. A column
/// that `is_shard` needs `shard_tokens` rows instead, if that number is given.
inline void check_columns(const std::vector<ColumnView>& given, Index all_tokens,
                          const std::vector<Column>& declared, Index shard_tokens = 0) {
  for (const ColumnView& column : given) {
    const Index tokens = column.is_shard && shard_tokens > 0 ? shard_tokens : all_tokens;
    require(column.width >= 1, "the column '", column.name, "' cannot have width ", column.width);
    const Index element_bytes = column_row_bytes(column.type, 1);
    // The width is compared first, so that the product cannot overflow.
    require(column.width <= column.bytes.size && column.bytes.size == tokens * column.row_bytes(),
            "the column '", column.name, "' has ", column.bytes.size / element_bytes, " elements, but needs ",
            column.width, " for each of ", tokens, " tokens");
  }
  for (const Column& wanted : declared) {
    const ColumnView* column = find_column(given, wanted.name);
    if (column == nullptr) {
      require(wanted.optional, "the column '", wanted.name, "' is missing; a layer reads it as ",
              wanted.width, " x ", type_name(wanted.type), " for each token");
      continue;
    }
    require(column->type == wanted.type && column->width == wanted.width, "the column '", wanted.name,
            "' has ", column->width, " x ", type_name(column->type),
            " for each token, but a layer reads it as ", wanted.width, " x ", type_name(wanted.type));
  }
}

}  // namespace detail

/// Copies `values`, which have `width` elements for each token, into a column.
///
///   batch.columns["speaker"] = column_of(speakers);
template <ColumnElement U>
ColumnValues column_of(const std::vector<U>& values, Index width = 1) {
  const auto bytes = view_of(values).template as<const std::byte>();
  return {.type = detail::column_type_of<U>,
          .width = width,
          .bytes = std::vector<std::byte>(bytes.begin(), bytes.end())};
}

}  // namespace megatrain
