// An element-wise optimizer without its type: its kernel for the host, and its kernel for the device.
#pragma once

#include <memory>
#include <utility>

#include "megatrain/core/simd.hpp"
#include "megatrain/optim/update_kernel.hpp"

namespace megatrain::detail {

/// These two kernels are all that is compiled for each optimizer. The threads, queues and copies around them
/// see only this class. They make one virtual call for a whole span, and none for an element.
template <class Stream>
class ElementKernels {
 public:
  ElementKernels(int moments, Rounding rounding) : moments_(moments), rounding_(rounding) {}
  ElementKernels(const ElementKernels&) = delete;
  ElementKernels& operator=(const ElementKernels&) = delete;
  virtual ~ElementKernels() = default;

  [[nodiscard]] int moments() const { return moments_; }
  [[nodiscard]] Rounding rounding() const { return rounding_; }

  /// Throws if one of the optimizer's settings is bad.
  virtual void check() const = 0;
  /// Updates arrays in host memory, on the calling thread. Many threads may call this at once.
  virtual void run_on_host(const Update& update, bool decay, const UpdateArrays& arrays, Simd simd) const = 0;
  /// Queues the update of arrays in device memory. If `guard` points to a number that is not finite when the
  /// kernel runs, nothing is written.
  virtual void launch(Stream& stream, const Update& update, bool decay, const UpdateArrays& arrays,
                      const double* guard) const = 0;

 private:
  int moments_;
  Rounding rounding_;
};

template <class Stream, ElementOptimizer O>
class ElementKernelsOf final : public ElementKernels<Stream> {
 public:
  explicit ElementKernelsOf(O optimizer)
      : ElementKernels<Stream>(O::moments, rounding_of<O>), optimizer_(std::move(optimizer)) {}

  void check() const override { static_cast<void>(optimizer_.rule({})); }

  void run_on_host(const Update& update, bool decay, const UpdateArrays& arrays, Simd simd) const override {
    constexpr int block = 64;
    const auto kernel = update_kernel<block>(optimizer_, update, decay, arrays);
    const Index whole_blocks_end = arrays.size / block * block;
    with_simd(simd, [&kernel, whole_blocks_end] {
      const auto local = kernel;  // The compiler knows that no store can change this copy.
      for (Index at = 0; at < whole_blocks_end; at += block) local.update(at, block);
      // The rest runs through the same instructions, so that no result depends on where a span ends.
      const Index rest = local.arrays.size - whole_blocks_end;
      if (rest > 0) local.update(whole_blocks_end, rest);
    });
  }

  void launch(Stream& stream, const Update& update, bool decay, const UpdateArrays& arrays,
              const double* guard) const override {
    stream.for_each(ceil_div(arrays.size, pack_size),
                    update_kernel<pack_size>(optimizer_, update, decay, arrays, guard));
  }

 private:
  O optimizer_;
};

template <class Stream, ElementOptimizer O>
std::unique_ptr<const ElementKernels<Stream>> kernels_of(O optimizer) {
  return std::make_unique<ElementKernelsOf<Stream, O>>(std::move(optimizer));
}

}  // namespace megatrain::detail
