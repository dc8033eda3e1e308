// A teacher's head, as a part of its student's. It turns the teacher's last hidden states, which a batch
// brings as a column, into the teacher's logits. A token's hidden state is some 30 times smaller than its
// logits, so those never leave the device, and exist only for a chunk of tokens.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "megatrain/layers/pass.hpp"
#include "megatrain/ops/combine.hpp"
#include "megatrain/ops/divergence.hpp"
#include "megatrain/ops/linear.hpp"
#include "megatrain/ops/norm.hpp"
#include "megatrain/ops/select_rows.hpp"

namespace megatrain {

/// The teacher's final norm and its projection onto the vocabulary. `with_teacher` in
/// megatrain/distillation.hpp fills this in from the teacher's model.
///
/// Its tensors are frozen, and lie in the tile of the student's head, but they are no tensors of the student:
/// see `Param::is_teachers`.
struct TeacherHead {
  /// A batch has the teacher's hidden states, from before its final norm, in the column of this name.
  static constexpr std::string_view column = "teacher";
  // The tensors have these names, whatever the teacher's family calls them.
  static constexpr std::string_view norm_name = "teacher.norm";
  static constexpr std::string_view projection_name = "teacher.projection";

  /// The divergence covers so many token ids, counted from 0. They are those that both models have rows for.
  Index vocabulary = 0;
  Index width = 0;
  Norm norm{};
  LogitShape logit_shape{};
  DType type = DType::bf16;  ///< The teacher computes in this type, and so its hidden states have it.
  Divergence divergence{};

  [[nodiscard]] std::vector<Param> params() const {
    detail::require(vocabulary > 0 && width > 0, "a teacher's vocabulary ", vocabulary, " and width ", width,
                    " must be positive");
    divergence.check();
    const auto tensor = [](std::string_view module, const char* suffix, std::vector<Index> shape) {
      return Param{.name = std::string(module) + suffix,
                   .shape = std::move(shape),
                   .group = {.frozen = true},
                   .is_constant = true,
                   .is_teachers = true};
    };
    return {tensor(norm_name, ".weight", {width}),
            tensor(norm_name, ".bias", {norm.kind == NormKind::layer ? width : 0}),
            tensor(projection_name, ".weight", {vocabulary, width})};
  }

  /// The column is optional, because a student can be scored and sampled without its teacher.
  [[nodiscard]] std::vector<Column> columns() const {
    return {{.name = std::string(column),
             .type = type == DType::bf16 ? ColumnType::bf16 : ColumnType::fp32,
             .width = width,
             .optional = true}};
  }

  [[nodiscard]] bool has_states(const PassColumns& columns) const {
    return type == DType::bf16 ? !columns.get<bf16>(column).empty() : !columns.get<float>(column).empty();
  }

  /// Sets the teacher's logits for some of the pass's tokens: those that `rows` lists, or without a list
  /// those from `first` on. The pass is a copy, so the scratch that this takes is free again afterwards.
  template <class Stream, class T>
  void project(PredictPass<Stream, T> pass, Matrix<float> logits, Index first,
               DeviceView<const Token> rows) const {
    const Matrix<const T> states = states_in_compute_type(pass, first, logits.rows, rows);
    const auto weight = [&](std::string_view module, std::string_view suffix) {
      return pass.weights[pass.weights.layout().number(module, suffix)];
    };
    const auto normalized = pass.scratch.template matrix<T>(logits.rows, width);
    normalize(pass.stream, norm, normalized, states, weight(norm_name, ".weight"),
              weight(norm_name, ".bias"));
    linear(pass.stream, logits, normalized, weight(projection_name, ".weight"));
  }

 private:
  template <class Stream, class T>
  Matrix<const T> states_in_compute_type(PredictPass<Stream, T>& pass, Index first, Index tokens,
                                         DeviceView<const Token> rows) const {
    if (type == dtype_of<T>) return chosen_states<T>(pass, first, tokens, rows);
    using Other = std::conditional_t<dtype_of<T> == DType::bf16, float, bf16>;
    const auto converted = pass.scratch.template matrix<T>(tokens, width);
    combine(pass.stream, converted, 1, chosen_states<Other>(pass, first, tokens, rows));
    return converted;
  }

  template <class Stored, class Stream, class T>
  Matrix<const Stored> chosen_states(PredictPass<Stream, T>& pass, Index first, Index tokens,
                                     DeviceView<const Token> rows) const {
    const Matrix<const Stored> all = pass.columns.template get<Stored>(column);
    if (rows.empty()) return all.slice_rows(first, tokens);
    const auto gathered = pass.scratch.template matrix<Stored>(tokens, width);
    detail::gather_rows(pass.stream, gathered, all, rows);
    return gathered;
  }
};

}  // namespace megatrain
