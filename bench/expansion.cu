// How fast each built-in encoding is expanded, beside a copy within the GPU's memory. GB/s counts the bytes
// that are read and those that are written. Each result is first compared with the host's decoding, bit for
// bit.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "bench.cuh"
#include "megatrain/encodings/builtin.hpp"
#include "megatrain/memory/encoded_source.hpp"

namespace bench {
namespace {

/// A group of matrices that is far larger than the L2 cache.
struct GroupShape {
  const char* name;
  int repeats;
  std::vector<std::vector<Index>> matrices;
  bool transposed = false;
};

/// So many different rows are made for each width, and the matrices repeat them.
constexpr Index distinct_rows = 61;

Layout encoded_layout(const GroupShape& shape, const AnyEncoding& encoding) {
  std::vector<Param> params;
  for (int i = 0; i < shape.repeats; ++i) {
    for (const std::vector<Index>& sides : shape.matrices) {
      params.push_back({.name = "matrix " + std::to_string(params.size()),
                        .shape = sides,
                        .group = {.frozen = true, .encoding = encoding},
                        .projection = Projection{.transposed = shape.transposed}});
    }
  }
  return Layout(params);
}

/// Rounds normal values where the encoding can. The other formats get random codes.
std::vector<std::byte> sample_rows(const AnyEncoding& encoding, Index cols) {
  const Index row_bytes = encoding.row_bytes(cols);
  std::vector<std::byte> rows(static_cast<std::size_t>(distinct_rows * row_bytes));
  std::vector<float> values(static_cast<std::size_t>(distinct_rows * cols));
  const Param sample{.name = "sample", .shape = {distinct_rows, cols}, .init = Init::normal(0.02F)};
  initial_weights(1)(sample, 0, view_of(values));
  if (encoding.can_encode()) {
    if (!encoding.encode(view_of(values), cols, rows.data())) throw Error("the sample does not fit");
    return rows;
  }
  std::vector<std::uint8_t> codes(values.size());
  for (Index i = 0; i < std::ssize(codes); ++i)
    view_of(codes)[i] = static_cast<std::uint8_t>(Random(2).bits(i));
  std::vector<std::uint8_t> scales = codes;
  for (std::uint8_t& scale : scales) scale %= 127;  // The last would be a NaN in fp8.
  const std::byte* nibbles = view_of(codes).as<std::byte>().data;
  for (Index i = 0; i < distinct_rows; ++i) {
    std::byte* const row = rows.data() + i * row_bytes;
    if (const auto* nested = encoding.get_if<NestedNf4Encoding>()) {
      nested->pack(nibbles, scales.data(), values.data(), 0.05F, i * cols, cols, row);
    } else {
      const std::byte* block_scales = view_of(scales).as<std::byte>().data;
      Nvfp4Encoding::pack(nibbles + i * cols / 2, block_scales + i * cols / 16, 0.37F, cols, row);
    }
  }
  return rows;
}

/// A group's stored bytes, and the bits of the bf16 values that the host decodes from them.
struct HostGroup {
  std::vector<std::byte> stored;
  std::vector<std::uint16_t> expanded;

  explicit HostGroup(const Layout& layout)
      : stored(static_cast<std::size_t>(layout.stored_bytes(DType::bf16))),
        expanded(static_cast<std::size_t>(layout.size())) {
    ThreadPool().parallel_for(std::ssize(layout.params()), 1, [&](Index param, Index /*end*/) {
      fill_matrix(layout, static_cast<std::size_t>(param));
    });
  }

 private:
  void fill_matrix(const Layout& layout, std::size_t param) {
    const AnyEncoding& encoding = layout.params()[param].group.encoding;
    const EncodedShape shape = encoded_shape(layout.params()[param]);
    const std::vector<std::byte> rows = sample_rows(encoding, shape.cols);
    std::vector<float> values(static_cast<std::size_t>(shape.cols));
    std::uint16_t* const matrix = expanded.data() + layout.offset(param);
    for (Index row = 0; row < shape.rows; ++row) {
      const std::byte* from =
          rows.data() + (row + static_cast<Index>(param)) % distinct_rows * shape.row_bytes;
      std::copy_n(from, shape.row_bytes,
                  stored.data() + layout.encoded_offset(param) + row * shape.row_bytes);
      encoding.decode(from, shape.cols, 0, view_of(values));
      for (Index col = 0; col < shape.cols; ++col) {
        const Index at = shape.transposed ? col * shape.rows + row : row * shape.cols + col;
        matrix[at] = bf16(view_of(values)[col]).bits;
      }
    }
  }
};

void measure_expansion(Gpu& gpu, const GroupShape& shape, const AnyEncoding& encoding) {
  const Layout layout = encoded_layout(shape, encoding);
  const HostGroup host(layout);
  Scratch scratch = gpu.scratch();
  const auto stored = scratch.vector<std::byte>(std::ssize(host.stored));
  const auto expanded = scratch.vector<std::uint16_t>(layout.size());
  copy(gpu.stream, stored, view_of(host.stored));
  zero(gpu.stream, expanded);

  const detail::Expansion expansion(layout, 0);
  const auto expand = [&](int /*call*/) {
    expansion.queue(gpu.stream, DType::bf16, stored, expanded.as<std::byte>());
  };
  expand(0);
  std::vector<std::uint16_t> result(host.expanded.size());
  copy(gpu.stream, view_of(result), expanded);
  gpu.stream.synchronize();
  if (result != host.expanded)
    throw Error(encoding.name() + " gives other values on the GPU than on the host");
  report(encoding.name(), gpu.seconds(expand), 1e-9 * static_cast<double>(stored.bytes() + expanded.bytes()),
         "GB/s");
}

void measure_device_copy(Gpu& gpu, Index elements) {
  Scratch scratch = gpu.scratch();
  const auto from = gpu.random(scratch, 1, elements).flat();
  const auto to = scratch.vector<bf16>(elements);
  const double seconds = gpu.seconds([&](int /*call*/) { copy(gpu.stream, to, from); });
  report("a copy of the expanded matrices", seconds, 2e-9 * static_cast<double>(to.bytes()), "GB/s");
}

void measure_expansions() {
  NestedNf4Encoding nested{.product = FloatType::bf16};
  for (int i = 0; i < 256; ++i) nested.scale_values[i] = static_cast<float>(i - 127) / 128;
  const std::vector<AnyEncoding> encodings{
      Mxfp4Encoding{},
      Nf4Encoding{.product = FloatType::bf16},
      nested,
      Int4Encoding{.product = FloatType::bf16},
      Int4Encoding{
          .group = 128, .scale_type = FloatType::fp16, .has_zero_points = true, .product = FloatType::fp16},
      Nvfp4Encoding{},
      Nvfp4Encoding{.divides = true},
      Fp8Encoding{.block = 128},
      LosslessEncoding{}};
  const std::vector<GroupShape> shapes{
      {"A layer of Qwen3-8B", 1, {{6144, 4096}, {4096, 4096}, {12288, 4096}, {12288, 4096}, {4096, 12288}}},
      {"64 experts of Qwen3.5-35B-A3B", 64, {{512, 2048}, {512, 2048}, {2048, 512}}},
      {"8 experts of gpt-oss, transposed", 8, {{2880, 5760}, {2880, 2880}}, true}};

  Gpu gpu(GiB);
  const auto expanders = std::make_shared<const Expanders>(builtin_expanders<CudaBackend, bf16>());
  for (const GroupShape& shape : shapes) {
    start_table(shape.name);
    measure_device_copy(gpu, encoded_layout(shape, {}).size());
    for (const AnyEncoding& encoding : encodings)
      measure_expansion(gpu, shape, encoding.with_expanders(expanders));
  }
}

}  // namespace
}  // namespace bench

int main() { return bench::run(bench::measure_expansions); }
