// Trains a few rows of a frozen token table, as PEFT's `trainable_token_indices` does.
//
// The rows are a small tensor of their own, which lies in the table's tile as an adapter does. It holds their
// whole values, not a difference, and layers use it in place of the table's rows. So only those rows have a
// gradient and optimizer state, and the table never changes.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/memory/lora.hpp"

namespace megatrain {

/// The token ids whose rows are trained, in any order. Row i of a tensor of trained rows is that of id i in
/// its list.
struct TokenRows {
  std::vector<Token> embedding{};  ///< A head that is tied to the embedding shares these rows.
  std::vector<Token> head{};       ///< For a head that has a matrix of its own.

  bool operator==(const TokenRows&) const = default;
  [[nodiscard]] bool empty() const { return embedding.empty() && head.empty(); }
};

/// The name of the tensor that holds a table's trained rows. It is the one in PEFT's files.
inline std::string trained_rows_name(std::string_view table) {
  return module_of(table) + ".token_adapter.trainable_tokens_delta";
}

namespace detail {

/// Declares the trained rows of the table among `params`, as the last of them: see `Tile::trained_rows`.
/// `layer` names the layer in messages.
inline void add_trained_rows(std::vector<Param>& params, const std::vector<Token>& ids, const char* layer) {
  if (ids.empty()) return;
  const auto table = std::ranges::find(params, true, &Param::is_token_table);
  require(table != params.end(), "the model's ", layer,
          " cannot use trained token rows: it declares no parameter with is_token_table");
  require(!table->projection || !table->projection->adapter, "'", module_of(table->name),
          "' cannot have both a LoRA adapter and trained token rows; leave it out of the targets");
  const Index vocabulary = table->shape.at(0);
  std::vector<Token> sorted = ids;
  std::ranges::sort(sorted);
  for (const Token id : {sorted.front(), sorted.back()}) {
    require(id >= 0 && id < vocabulary, "the row of token ", id, " cannot be trained: '", table->name,
            "' has ", vocabulary, " rows");
  }
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end())
    throw InvalidArgument(concat("token ", *twice, " is listed twice among the trained rows of the ", layer));
  Param rows{.name = trained_rows_name(table->name),
             .shape = {count(ids), table->shape.at(1)},
             .init = table->init,
             .group = {.small = true},
             .is_adapter = true,
             .rows_of = RowsOf{table->name, vocabulary, ids}};
  params.push_back(std::move(rows));
}

/// The ids for which the head needs a tensor of its own. A tied head declares its table as absent, and needs
/// none.
inline std::vector<Token> own_head_rows(const std::vector<Param>& head, const TokenRows& rows) {
  const auto table = std::ranges::find(head, true, &Param::is_token_table);
  if (table == head.end() || table->size() > 0) return rows.head;
  require(rows.head.empty() || std::ranges::is_permutation(rows.head, rows.embedding), "'", table->name,
          "' is tied to the token embedding, so both must have the same trained rows");
  return {};
}

/// A table that is trained whole would get gradients for rows that are not in use.
inline void require_frozen_table(const std::vector<Param>& params) {
  if (params.empty() || !params.back().rows_of) return;
  const auto table = std::ranges::find(params, true, &Param::is_token_table);
  require(table->group.frozen, "'", table->name,
          "' is trained whole, so it cannot have trained token rows too; leave it frozen, or list no rows");
}

}  // namespace detail
}  // namespace megatrain
