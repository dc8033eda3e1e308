// A stream that runs nothing and counts everything. Running a layer on it tells the planner the layer's
// memory and work, so a layer declares neither and the two cannot disagree.
#pragma once

#include <algorithm>
#include <array>

#include "megatrain/core/backend.hpp"
#include "megatrain/core/fp8.hpp"
#include "megatrain/core/fused_kernel.hpp"
#include "megatrain/core/grouped_gemm.hpp"
#include "megatrain/core/pack.hpp"

namespace megatrain::detail {

/// What some kernels cost. The planner turns this into seconds by a machine's rates.
struct Work {
  double gemm_flops = 0;
  double attention_forward_flops = 0;
  double attention_backward_flops = 0;
  double bytes = 0;  ///< An estimate of what the kernels move whose speed is that of the memory.
  double launches = 0;
  double fp8_flops = 0;
  double gemm_bytes = 0;  ///< What the wide matrix multiplications read and write.
  /// A GPU could have done so many more FLOPs while these kernels left its tensor cores idle.
  double idle_flops = 0;
  /// So many of the launches are multiplications for one group each, for whose sizes the host has waited.
  double looped_gemms = 0;

  Work& operator+=(const Work& more) {
    gemm_flops += more.gemm_flops;
    attention_forward_flops += more.attention_forward_flops;
    attention_backward_flops += more.attention_backward_flops;
    bytes += more.bytes;
    launches += more.launches;
    fp8_flops += more.fp8_flops;
    gemm_bytes += more.gemm_bytes;
    idle_flops += more.idle_flops;
    looped_gemms += more.looped_gemms;
    return *this;
  }
};

/// The bytes that a kernel moves for each element. Unless its functor declares the number, a kernel is taken
/// to read and write four bf16 matrices in all.
template <class F>
inline constexpr Index bytes_per_element = 8;
template <class F>
  requires requires { F::bytes_per_element; }
inline constexpr Index bytes_per_element<F> = F::bytes_per_element;
template <class F>
inline constexpr Index bytes_per_element<PackAt<F>> = bytes_per_element<F>;

/// A `KernelStream` that adds up the `Work` of what is queued on it. It never touches the memory that it is
/// given, so that memory may be phantom.
class DryStream {
 public:
  explicit DryStream(KernelChoices choices = {}) : choices_(choices) {}

  void copy_bytes(void* /*to*/, const void* /*from*/, Index bytes) { launch(2 * bytes); }
  void zero_bytes(void* /*to*/, Index bytes) { launch(bytes); }

  template <class F>
  void for_each(Index n, [[maybe_unused]] const F& f) {
    if constexpr (requires { f.expected_items(); }) n = f.expected_items();
    launch(n * pack_size * bytes_per_element<F>);
  }
  template <class F>
  void for_each_row(Index rows, Index cols, [[maybe_unused]] const F& f) {
    if constexpr (requires { f.expected_items(); }) rows = f.expected_items();
    if constexpr (requires { F::rows_per_team; }) rows *= F::rows_per_team;
    launch(rows * cols * bytes_per_element<F>);
  }

  void sort(DeviceView<const Token> keys, DeviceView<Token> /*sorted*/, DeviceView<Token> /*order*/) {
    launch(keys.bytes() * 16);
  }

  void gemm(const Gemm& g) {
    check_gemm(g);
    std::array sides{g.out.rows, g.out.cols, g.a.width()};
    std::ranges::sort(sides);
    const auto [shortest, middle, longest] = sides;
    const Index elements = shortest * (middle + longest) + middle * longest;  // Of the three matrices.
    const Index bytes = g.batch * elements * size_of(g.a.type);
    // A multiplication with one narrow side, such as an adapter's, takes as long as moving its matrices. So
    // its bytes count as those of any other kernel do.
    const bool narrow = shortest <= 192 && (middle >= 512 || g.batch > 1);
    launch(narrow ? bytes : 0);
    if (!narrow) work_.gemm_bytes += static_cast<double>(bytes);
    work_.gemm_flops += 2 * static_cast<double>(g.batch * shortest * middle) * static_cast<double>(longest);
  }

  /// Counts the expected rows, spread evenly over the groups.
  void grouped_gemm(const GroupedGemm& g) {
    check_gemm(g);
    const bool loops = choices_.grouped_gemm == GroupedGemmPath::loop || g.a.type != DType::bf16;
    if (g.has_second_pair() && (loops || g.second_b.transpose != g.b.transpose)) {
      for_each_pair(g, [&, this](const GroupedGemm& pair) { count_grouped(pair, loops); });
    } else {
      count_grouped(g, loops);
    }
  }

  void fp8_gemm(const Fp8Gemm& g) {
    check_gemm(g);
    launch(0);
    const Index outputs = g.out.rows * g.out.cols;                 // Each has two bytes.
    const Index inputs = (g.out.rows + g.out.cols) * g.a.width();  // Each has one byte.
    work_.gemm_bytes += static_cast<double>(2 * outputs + inputs);
    work_.fp8_flops += 2 * static_cast<double>(outputs) * static_cast<double>(g.a.width());
  }

  static constexpr bool has_fused_kernels = true;

  template <class Call>
  void run_fused(const Call& call) {
    const FusedCost cost = call.cost();
    launch(cost.bytes);
    work_.gemm_flops += static_cast<double>(cost.flops);
  }

  [[nodiscard]] KernelChoices kernel_choices() const { return choices_; }
  static bool orders_log_sums_by_token(const FusedAttentionCall& /*call*/) { return false; }
  static bool fuses(const FusedAttentionCall& /*call*/) { return true; }

  /// Counts two matrix multiplications forward and four backward, over the keys that a token sees on average.
  /// The backward pass also clears and converts sums for each token, which takes as long as 500 more keys.
  void fused_attention(const FusedAttentionCall& call) {
    const auto length = static_cast<double>(call.sequences.sample_bound());
    const double window =
        call.shape.window > 0 ? std::min(static_cast<double>(call.shape.window), length) : length;
    // In causal attention the first tokens see fewer.
    const double mean_keys =
        call.shape.mask == AttentionMask::none ? length : window * (1 - window / (2 * length));
    // Half of the multiplications are as wide as the queries, and half as wide as the output.
    const Index both_widths = call.shape.query_width() + call.shape.output_width();
    const auto flops_per_key = static_cast<double>(call.sequences.tokens() * both_widths);
    launch(0);
    const bool is_forward = call.out_grad.empty();
    const double flops = is_forward ? 2 * flops_per_key * mean_keys : 4 * flops_per_key * (mean_keys + 500);
    double& total = is_forward ? work_.attention_forward_flops : work_.attention_backward_flops;
    total += flops;
    work_.idle_flops += std::min(flops, (is_forward ? 1 : 2) * attention_tail_flops);
  }

  [[nodiscard]] const Work& work() const { return work_; }

 private:
  /// Attention's blocks differ in length, so a forward kernel is taken to lose so many FLOPs while its last
  /// ones end, and a backward kernel twice as many. The value is an estimate.
  static constexpr double attention_tail_flops = 6e9;
  /// Ampere's grouped kernel is taken to reach this share of a plain multiplication's rate, on the cards that
  /// it is meant for. None of those has been measured.
  static constexpr double ampere_grouped_efficiency = 0.75;

  void launch(Index bytes) {
    work_.bytes += static_cast<double>(bytes);
    work_.launches += 1;
  }

  void count_grouped(const GroupedGemm& g, bool loops) {
    const Index rows = g.groups.expected_rows();
    const Index groups = std::min(g.groups.count(), rows);  // These have rows.
    const Operand& matrix = g.sums_rows() ? g.out : g.b;    // Each group has one of this shape.
    const Index matrix_elements = matrix.rows * matrix.cols + g.second_b.rows * g.second_b.cols;
    const Index matrix_bytes = matrix_elements * size_of(matrix.type) * (g.sums_rows() ? 2 : 1);
    const Index row_elements = matrix.rows + matrix.cols + (g.sums_rows() ? 0 : g.addend.cols);
    const Index bytes = rows * row_elements * size_of(g.a.type) + groups * matrix_bytes;
    const bool narrow = std::min(matrix.rows, matrix.cols) <= 192;
    const double flops = 2 * static_cast<double>(rows) * static_cast<double>(matrix_elements);
    launch(narrow ? bytes : 0);
    if (!narrow) work_.gemm_bytes += static_cast<double>(bytes);
    work_.gemm_flops += flops;
    if (loops) {
      const auto kernels = static_cast<double>(std::max<Index>(groups, 1));
      work_.launches += kernels - 1;
      work_.looped_gemms += kernels;
    } else if (choices_.grouped_gemm == GroupedGemmPath::ampere) {
      work_.idle_flops += flops / ampere_grouped_efficiency - flops;
    }
  }

  KernelChoices choices_;
  Work work_;
};

static_assert(KernelStream<DryStream> && FusesAttention<DryStream>);

}  // namespace megatrain::detail
