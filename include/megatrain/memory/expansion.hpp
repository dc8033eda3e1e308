// Expands an encoded group on the device, into the plain matrices that its layer computes with.
#pragma once

#include <algorithm>
#include <cstddef>
#include <typeinfo>
#include <vector>

#include "megatrain/core/backend.hpp"
#include "megatrain/memory/expansion_kernel.hpp"
#include "megatrain/memory/layout.hpp"

namespace megatrain {

/// Compiles the kernels that expand these encodings on backend `B`, into matrices of `T`. It is the only
/// place that does, so a program pays the compile time of the encodings that it lists, and of no others.
///
///   model.tuning.encoding = block_matrices_in(Nf4Encoding{});
///   model.tuning.expanders = expanders_for<CudaBackend, bf16, Nf4Encoding>();
template <Backend B, Scalar T, Encoding... Encodings>
Expanders expanders_for() {
  using Stream = typename B::Stream;
  return {detail::Expander{.encoding = typeid(Encodings),
                           .stream = typeid(Stream),
                           .type = dtype_of<T>,
                           .launch = &detail::launch_expansion<Stream, T, Encodings>}...};
}

namespace detail {

/// The launches that expand one encoded group. Making it needs no device, so the planner can count them.
///
/// Matrices of one shape at equal distances share a launch. So a segment takes two launches however many
/// experts it has: one for their first matrices, and one for their second.
class Expansion {
 public:
  Expansion(const Layout& layout, std::size_t group)
      : group_(layout.groups().at(group)), encoding_(group_.kind.encoding) {
    if (!encoding_) return;
    for (const MatrixRun& matrix : stacked_matrices(layout, group)) add_to_runs(matrix);
  }

  /// It is 0 for a plain group.
  [[nodiscard]] Index launches() const { return count(runs_); }

  /// Throws unless `queue` can work on such a stream.
  template <class Stream>
  void require_kernel(DType type) const {
    if (encoding_) static_cast<void>(expander(typeid(Stream), type));
  }

  /// Queues the kernels. `stored` has the group's bytes, and `expanded` has room for its elements as `type`.
  /// Both lie on the device, on multiples of 16 bytes. The gaps between matrices are left as they are.
  template <class Stream>
  void queue(Stream& stream, DType type, View<const std::byte> stored, View<std::byte> expanded) const {
    require(stored.size >= group_.stored_bytes(type) && expanded.size >= group_.size * size_of(type),
            "an expansion needs ", group_.stored_bytes(type), " bytes to read and ",
            group_.size * size_of(type), " to write, not ", stored.size, " and ", expanded.size);
    const Expander& kernel = expander(typeid(Stream), type);
    for (const MatrixRun& run : runs_)
      kernel.launch(&stream, encoding_.settings(), run, stored.data, expanded.data);
  }

 private:
  [[nodiscard]] const Expander& expander(const std::type_info& stream, DType type) const {
    const Expander* found = encoding_.expander(stream, type);
    require(found != nullptr, "the model has matrices in ", encoding_.name(),
            ", but no kernel that expands them into ", type == DType::fp32 ? "fp32" : "bf16",
            " on this backend; set Tuning::expanders to expanders_for<Backend, Scalar, TheEncoding>(), or to "
            "builtin_expanders<Backend, Scalar>()");
    return *found;
  }

  /// The group's matrices, each as a run of its own. Neighbours of equal width become one tall matrix.
  static std::vector<MatrixRun> stacked_matrices(const Layout& layout, std::size_t group) {
    std::vector<MatrixRun> matrices;
    for (std::size_t i = 0; i < layout.params().size(); ++i) {
      if (layout.group_of(i) != group || layout.params()[i].size() == 0) continue;
      const MatrixRun next{.shape = encoded_shape(layout.params()[i]),
                           .stored_offset = layout.encoded_offset(i),
                           .expanded_offset = layout.offset(i) - layout.groups()[group].offset};
      if (!matrices.empty() && lies_below(next, matrices.back())) {
        matrices.back().shape.rows += next.shape.rows;
      } else {
        matrices.push_back(next);
      }
    }
    return matrices;
  }

  static bool lies_below(const MatrixRun& lower, const MatrixRun& upper) {
    return !lower.shape.transposed && !upper.shape.transposed && lower.shape.cols == upper.shape.cols &&
           lower.expanded_offset == upper.expanded_offset + upper.shape.rows * upper.shape.cols;
  }

  /// Appends the matrix to the run that it continues, or starts a new run.
  void add_to_runs(const MatrixRun& matrix) {
    for (MatrixRun& run : runs_) {
      if (run.shape != matrix.shape) continue;
      const Index stored_distance = matrix.stored_offset - run.stored_offset;
      const Index expanded_distance = matrix.expanded_offset - run.expanded_offset;
      if (run.matrices == 1) {
        run.stored_stride = stored_distance;
        run.expanded_stride = expanded_distance;
      }
      if (stored_distance == run.matrices * run.stored_stride &&
          expanded_distance == run.matrices * run.expanded_stride) {
        ++run.matrices;
        return;
      }
    }
    runs_.push_back(matrix);
  }

  Layout::Group group_;
  AnyEncoding encoding_;
  std::vector<MatrixRun> runs_;
};

}  // namespace detail
}  // namespace megatrain
