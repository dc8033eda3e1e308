// What every op must pass: its values against a reference in double precision, its fp32 gradients against
// finite differences, and its bf16 gradients against those.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "megatrain/layers/gradient_check.hpp"
#include "support/device.hpp"

namespace megatrain::test {

struct OpInput {
  Index rows, cols;
  Init init = Init::normal(1);
  bool parameter = false;  ///< Its gradient is added to `sums`, rather than set in `grads`.
};

/// The forward pass sets `out` from `in`. The backward pass follows it, and may overwrite all.
template <class T>
struct OpCall {
  TestBackend::Stream& stream;
  Scratch scratch;
  Matrix<T> out, out_grad;
  std::vector<Matrix<T>> in{}, grads{};
  std::vector<Matrix<float>> sums{};
};

/// The inputs on the host, for a reference.
using HostInputs = std::vector<Matrix<const float>>;

struct OpCase {
  std::vector<OpInput> inputs;
  Index rows, cols;  ///< Of the result.
  std::function<std::vector<double>(const HostInputs&)> reference;
  double roundings = 1;  ///< How many times `rounding_error` a result may be off.
  Index scratch_bytes = MiB;
};

/// Numbers that both scalar types hold exactly.
inline std::vector<float> exact_values(Index size, std::uint64_t seed, Init init = Init::normal(1)) {
  auto values = random_values(size, seed, init.deviation, init.mean);
  for (float& value : values) value = static_cast<float>(bf16(value));
  return values;
}

template <class T>
class OpRun {
 public:
  using Pass = std::function<void(OpCall<T>&)>;

  OpRun(Device& d, const OpCase& c, Pass forward, const Pass& backward)
      : device_(&d),
        forward_(std::move(forward)),
        out_grad_(exact_values(c.rows * c.cols, 99)),
        call_{d.stream, d.scratch(c.scratch_bytes), d.unset<T>(c.rows, c.cols),
              d.matrix<T>(c.rows, c.cols, out_grad_)} {
    HostInputs host;
    for (const OpInput& input : c.inputs) {
      values_.push_back(exact_values(input.rows * input.cols, values_.size(), input.init));
      host.emplace_back(values_.back().data(), input.rows, input.cols);
      call_.in.push_back(d.unset<T>(input.rows, input.cols));
      call_.grads.push_back(d.unset<T>(input.rows, input.cols));
      call_.sums.push_back(d.random(input.rows, input.cols, 0, 0, 1));
    }
    CHECK(relative_error(output(), c.reference(host)) < c.roundings * rounding_error<T>);
    backward(call_);
    for (std::size_t i = 0; i < c.inputs.size(); ++i) {
      grads_.push_back(c.inputs[i].parameter ? d.download(call_.sums[i]) : d.download(call_.grads[i]));
      for (float& grad : grads_.back()) grad -= c.inputs[i].parameter ? 1 : 0;
    }
  }

  [[nodiscard]] const std::vector<float>& grad(std::size_t input) const { return grads_[input]; }

  double finite_difference_error(std::size_t input, double step) {
    const auto f = [&] { return detail::dot(view_of(output()), view_of(out_grad_)); };
    return detail::Slopes(view_of(values_[input]), step, Random(input).fork("directions"), f)
        .error(view_of(grads_[input]));
  }

 private:
  std::vector<float> output() {
    for (std::size_t i = 0; i < values_.size(); ++i) device_->upload(call_.in[i], values_[i]);
    OpCall<T> call = call_;
    forward_(call);
    return device_->download(call.out);
  }

  Device* device_;
  Pass forward_;
  std::vector<float> out_grad_;
  OpCall<T> call_;
  std::vector<std::vector<float>> values_, grads_;
};

/// `forward` and `backward` take an `OpCall` of either scalar type.
template <class F, class G>
void check_op(Device& d, const OpCase& c, const F& forward, const G& backward) {
  OpRun<float> exact(d, c, forward, backward);
  const OpRun<bf16> rounded(d, c, forward, backward);
  for (std::size_t input = 0; input < c.inputs.size(); ++input) {
    CAPTURE(input);
    CHECK(exact.finite_difference_error(input, 0.02 * c.inputs[input].init.deviation) < 2e-4);
    CHECK(relative_error(rounded.grad(input), exact.grad(input)) < c.roundings * rounding_error<bf16>);
  }
}

/// `f(row, col)` for every element, row after row.
inline std::vector<double> tabulate(Index rows, Index cols, const std::function<double(Index, Index)>& f) {
  std::vector<double> values;
  for (Index i = 0; i < rows * cols; ++i) values.push_back(f(i / cols, i % cols));
  return values;
}

/// Each token's place in its sample, for samples of these lengths.
inline std::vector<Token> positions_for(const std::vector<Token>& lengths) {
  std::vector<Token> positions;
  for (const Token length : lengths) {
    for (Token i = 0; i < length; ++i) positions.push_back(i);
  }
  return positions;
}

}  // namespace megatrain::test
