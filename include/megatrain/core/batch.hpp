// The data of one training step.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "megatrain/core/columns.hpp"
#include "megatrain/core/image.hpp"
#include "megatrain/core/types.hpp"

namespace megatrain {

/// The target of a token that adds nothing to the loss.
inline constexpr Token no_target = -1;

/// A batch has `sequences` rows of `length` tokens. Every list in it goes token by token, and row after row.
/// A row is one sample, or several that are packed one behind the other.
///
///   const Batch batch{.sequences = 1, .length = 3, .tokens = {7, 8, 9}, .targets = {8, 9, no_target}};
struct Batch {
  Index sequences = 0;
  Index length = 0;
  std::vector<Token> tokens{};
  /// What to predict at each token, or `no_target`.
  std::vector<Token> targets{};
  /// Each token's place in its sample, for rows that pack several. A 0 starts a sample, which sees no other;
  /// every other position is the one before it plus 1. An empty list means that each row is one sample.
  std::vector<Token> positions{};
  /// How many tokens only fill a row. They form samples of their own, without targets.
  Index padding = 0;
  /// How much each token's loss counts in a step, which still divides by the number of targets. An empty list
  /// means 1 for every token.
  std::vector<float> weights{};
  /// Further inputs for each token. The trainer uploads those that a layer declares. The others stay on the
  /// host, where an objective can read them.
  Columns columns{};
  /// The images, in the order of their tokens. Only a model with a `Tower` takes any.
  std::vector<Image> images{};

  [[nodiscard]] Index real_tokens() const { return sequences * length - padding; }

  [[nodiscard]] Index supervised_tokens() const {
    return detail::count(targets) - std::count(targets.begin(), targets.end(), no_target);
  }

  /// The number of each token's sample. Samples are counted from 0, through all rows.
  [[nodiscard]] std::vector<Index> sample_numbers() const {
    std::vector<Index> numbers;
    Index sample = 0;
    for (Index i = 0; i < detail::count(tokens); ++i) {
      const bool starts_sample = positions.empty() ? i % length == 0 : view_of(positions)[i] == 0;
      if (starts_sample && i > 0) ++sample;
      numbers.push_back(sample);
    }
    return numbers;
  }

  /// The elements of one of the `columns`. This throws unless the batch has it, with that type and width.
  template <ColumnElement U>
  [[nodiscard]] HostView<const U> column(std::string_view name, Index width = 1) const {
    const auto found = columns.find(name);
    detail::require(found != columns.end(), "the column '", name, "' is missing from the batch");
    const ColumnValues& values = found->second;
    detail::require(values.type == detail::column_type_of<U> && values.width == width, "the column '", name,
                    "' has ", values.width, " x ", detail::type_name(values.type),
                    " for each token, but is read as ", width, " x ",
                    detail::type_name(detail::column_type_of<U>));
    return view_of(values.bytes).template as<const U>();
  }
};

namespace detail {

/// The batch's own inputs as columns. The last two may be empty.
inline std::vector<ColumnView> built_in_columns(const Batch& batch) {
  return {view_as_column("tokens", view_of(batch.tokens)), view_as_column("targets", view_of(batch.targets)),
          view_as_column("positions", view_of(batch.positions)),
          view_as_column("weights", view_of(batch.weights))};
}

/// All that a batch has for each token: those of its own inputs that are not empty, and then its `columns`.
inline std::vector<ColumnView> all_columns(const Batch& batch) {
  std::vector<ColumnView> all = built_in_columns(batch);
  std::erase_if(all, [](const ColumnView& input) { return input.bytes.empty(); });
  for (const ColumnView& column : column_views(batch.columns)) all.push_back(column);
  return all;
}

}  // namespace detail
}  // namespace megatrain
