// How a layer declares a parameter.
#pragma once

#include <compare>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/core/types.hpp"
#include "megatrain/memory/encoding.hpp"

namespace megatrain {

/// Initial values: normally distributed unless `is_uniform`, or constant when the deviation is 0.
struct Init {
  float mean = 0;
  float deviation = 0;
  bool is_uniform = false;

  static constexpr Init zeros() { return {}; }
  static constexpr Init ones() { return {.mean = 1}; }
  static constexpr Init normal(float deviation) { return {.deviation = deviation}; }
  /// The values lie between -bound and bound, whose deviation is bound / sqrt(3).
  static constexpr Init uniform(float bound) {
    return {.deviation = bound * 0.57735027F, .is_uniform = true};
  }
};

/// How a parameter is stored and trained. The parameters of a layer that agree in all this form a group,
/// which lies in one piece and is placed, moved and updated as one.
struct ParamGroup {
  bool frozen = false;  ///< It has no master weights, moments or gradient.
  bool small = false;   ///< It is placed apart from the rest of its layer: on the device, if there is room.
  int rule = 0;         ///< The number of the optimizer that updates it, where there are several.
  /// Segment 0 is on the device while its layer works. The others come one by one: see `Tile::segment`.
  int segment = 0;
  /// The format in which frozen matrices are stored. If it is empty, they are stored in the compute type.
  AnyEncoding encoding{};

  auto operator<=>(const ParamGroup&) const = default;
};

/// A low-rank adapter of a matrix W, which then acts as W + scale B A.
struct Adapter {
  std::size_t a = 0;  ///< The number of A among the layer's parameters. A is [LoRA rank, inputs].
  std::size_t b = 0;  ///< The number of B, which is [outputs, LoRA rank].
  float scale = 1;
};

/// Marks the weight of a `Linear`, which knows how to multiply with an adapter.
struct Projection {
  bool transposed = false;  ///< The weight is stored as [inputs, outputs].
  bool by_default = true;   ///< Whether it gets an adapter when no targets are named.
  std::optional<Adapter> adapter{};
  bool fp8 = false;  ///< Its products round their factors to 8 bits: see `Tuning::fp8`.
  /// PEFT loads an adapter on it. Where it does not, the weight gets one only if a target names it.
  bool peft_adapts = true;
};

/// Says that a tensor holds trained rows of a frozen token table: see `Tuning::token_rows`.
struct RowsOf {
  std::string table;       ///< The table's name.
  Index vocabulary = 0;    ///< The table's number of rows.
  std::vector<Token> ids;  ///< Row i of the tensor stands in for row `ids[i]` of the table.
};

/// One tensor, as files name and shape it.
struct Param {
  std::string name;
  std::vector<Index> shape;  ///< With a 0 in it, the parameter is absent and its view is empty.
  Init init{};
  /// The tensor lies directly behind the parameter before it, if both are in one group, so that
  /// `Tile::joined` gives both as one matrix.
  bool joined = false;
  ParamGroup group{};
  std::optional<Projection> projection{};
  /// The tensor is the A or the B of an adapter, or has trained token rows, and so is no tensor of the
  /// model's files.
  bool is_adapter = false;
  /// The tensor in which transformers holds it, together with the same matrix of the layer's other experts.
  /// Globs and LoRA targets match this name too, and joined matrices that have it in common share one
  /// adapter.
  std::string fused{};
  bool is_constant = false;  ///< Files hold it, but it has no gradient. It must be frozen, and stays so.
  /// It has a row for each token id, and its layer knows how to use trained rows in place of some. A tied
  /// head declares it as absent.
  bool is_token_table = false;
  std::optional<RowsOf> rows_of{};
  /// It is a constant vector that loses no bit of fp32, whatever type the model computes in. A tile holds it
  /// as `fp32_terms` vectors of bf16 numbers, whose sum it is: see `Tile::terms`. Stores and files have the
  /// sum.
  bool keeps_fp32 = false;
  /// It is a frozen copy of a teacher's tensor, which the loss needs. It is placed and moved with its layer,
  /// but it is not one of the model's tensors, so it is never listed, counted, tuned, saved or exported.
  bool is_teachers = false;
  bool is_in_tower = false;             ///< It belongs to the model's `Tower`. `Model::layouts` sets this.
  bool is_in_projector = false;         ///< It also belongs to that tower's `projector`.
  static constexpr int fp32_terms = 3;  ///< Each term has 8 of the 24 significant bits.

  [[nodiscard]] Index size() const {
    Index elements = 1;
    for (const Index extent : shape) elements *= extent;
    return elements;
  }

  /// Weight decay applies to tensors of two or more dimensions.
  [[nodiscard]] bool decays() const { return shape.size() >= 2; }
};

/// Whether a tensor is a matrix of a routed expert.
inline bool is_expert_matrix(const Param& tensor) { return tensor.projection && tensor.group.segment > 0; }

/// Gives a frozen matrix its encoding, or an empty one to leave it plain. See `Tuning::encoding`.
using EncodingChoice = std::function<AnyEncoding(const Param& matrix)>;

/// A matrix as its encoding sees it. A row has the inputs of one output, since that is the direction in which
/// every published format lays its blocks.
struct EncodedShape {
  Index rows = 0;
  Index cols = 0;
  Index row_bytes = 0;
  bool transposed = false;  ///< The layer declares the matrix as [cols, rows].

  bool operator==(const EncodedShape&) const = default;
  [[nodiscard]] Index bytes() const { return rows * row_bytes; }
};

/// The shape of a parameter that has an encoding.
inline EncodedShape encoded_shape(const Param& matrix) {
  detail::require(matrix.shape.size() == 2, "parameter '", matrix.name,
                  "' is no matrix, so it cannot have an encoding");
  const bool transposed = matrix.projection && matrix.projection->transposed;
  const Index cols = matrix.shape[transposed ? 0 : 1];
  return {.rows = matrix.shape[transposed ? 1 : 0],
          .cols = cols,
          .row_bytes = matrix.group.encoding.row_bytes(cols),
          .transposed = transposed};
}

/// The parameters of several parts, in this order.
template <class... Parts>
std::vector<Param> params_of(const Parts&... parts) {
  std::vector<Param> all;
  for (const std::vector<Param>& own : {parts.params()...}) all.insert(all.end(), own.begin(), own.end());
  return all;
}

}  // namespace megatrain
