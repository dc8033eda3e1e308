#include <cstdint>
#include <utility>
#include <vector>

#include "megatrain/layers/vision/patch_embedding.hpp"
#include "megatrain/layers/vision/projector.hpp"
#include "support/backend.hpp"
#include "support/layer_check.hpp"

namespace megatrain::test {
namespace {

constexpr Index width = 10;
constexpr Index text_width = 7;
constexpr Index patch_bytes = 2 * 2 * Image::colours;
// Two images have 2 x 6 and 4 x 2 patches, and four patches make a token.
constexpr Index patches = 20;
constexpr Index tokens = 5;

Matrix<const Token> upload_places(Device& d) {
  std::vector<Token> places;
  for (const auto& [rows, columns] : {std::pair{2, 6}, std::pair{4, 2}}) {
    for (Token i = 0; i < rows * columns; ++i)
      places.insert(places.end(), {0, i / columns, i % columns, rows, columns});
  }
  return {d.vector(places).data, patches, PatchPlace::size};
}

Matrix<const std::uint8_t> upload_pixels(Device& d) {
  const std::vector<Token> values = random_tokens(patches * patch_bytes, 256, 5);
  return {d.vector(std::vector<std::uint8_t>(values.begin(), values.end())).data, patches, patch_bytes};
}

/// Gives a patch embedding its images, and adds the input to its output.
struct EmbeddingOnImages {
  PatchEmbedding embedding;
  Matrix<const std::uint8_t> pixels;
  Matrix<const Token> places;

  [[nodiscard]] std::vector<Param> params() const { return embedding.params(); }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    pass.images.pixels = pixels;
    pass.images.places = places;
    embedding.forward(pass);
    combine(pass.stream, pass.output, 1, pass.input, pass.output);
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    pass.images.pixels = pixels;
    pass.images.places = places;
    embedding.backward(pass);
    combine(pass.stream, pass.input_grad, 1, pass.output_grad);
  }
};

/// Adds a projector's feature, which is the second of two, to a corner of its output.
struct ProjectorIntoOutput {
  Projector projector;

  [[nodiscard]] std::vector<Param> params() const { return projector.params(); }

  template <class Stream, class T>
  void forward(ForwardPass<Stream, T>& pass) const {
    const Matrix<T> feature = give_features(pass);
    projector.forward(pass);
    combine(pass.stream, corner(pass.output), 1, feature, corner(pass.output));
  }

  template <class Stream, class T>
  void backward(BackwardPass<Stream, T>& pass) const {
    combine(pass.stream, give_features(pass), 1, corner(pass.output_grad));
    projector.backward(pass);
  }

 private:
  template <class T>
  static Matrix<T> corner(Matrix<T> states) {
    return states.slice_rows(0, tokens).slice_cols(0, text_width);
  }

  template <class Stream, class T>
  static Matrix<T> give_features(Pass<Stream, T>& pass) {
    pass.images.features = pass.scratch.template matrix<T>(2 * tokens, text_width);
    pass.images.tokens = tokens;
    return pass.images.feature(1);
  }
};

const GradientCheckOptions all_patches{.width = width, .sequences = 1, .length = patches};

GradientCheckOptions with_adapters() {
  GradientCheckOptions options = all_patches;
  options.tuning.lora = Lora{.rank = 2};
  return options;
}

TEST_CASE("pixels become values from -1 to 1, in the order of a linear layer or of a convolution") {
  Device d;
  const Matrix<const std::uint8_t> two_pixels(d.vector<std::uint8_t>({0, 51, 102, 153, 204, 255}).data, 1, 6);
  const auto values = [&](PixelOrder order) {
    const auto result = d.unset(1, 6 * order.frames);
    pixel_values(d.stream, result, two_pixels, order);
    return d.download(result);
  };
  CHECK(relative_error(values({}), std::vector<double>{-1, -0.6, -0.2, 0.2, 0.6, 1}) < 1e-6);
  const std::vector<double> two_frames{-1, 0.2, -1, 0.2, -0.6, 0.6, -0.6, 0.6, -0.2, 1, -0.2, 1};
  CHECK(relative_error(values({.colour_by_colour = true, .frames = 2}), two_frames) < 1e-6);
}

TEST_CASE("each position table gives a patch the vector of its place") {
  Device d;
  // The patch lies in row 1 of 3 and in column 2 of 5. Row i of the table is i * i.
  const Matrix<const Token> place(d.vector<Token>({0, 1, 2, 3, 5}).data, 1, PatchPlace::size);
  std::vector<float> squares;
  for (int i = 0; i < 16; ++i) squares.push_back(static_cast<float>(i * i));
  const auto table = d.matrix(16, 1, squares);
  const auto vector_of = [&](PositionLookup lookup) {
    const auto result = d.unset(1, 1);
    patch_positions(d.stream, result, table, {lookup, 4}, place);
    return d.download(result).front();
  };
  CHECK(vector_of(PositionLookup::nearest) == 5 * 5);
  CHECK(vector_of(PositionLookup::bilinear) == (5 * 5 + 6 * 6 + 9 * 9 + 10 * 10) / 4.0F);
  CHECK(vector_of(PositionLookup::two_axes) == 2 * 2 + 5 * 5);
}

TEST_CASE("a patch embedding has its gradients, with each kind of projection and of position table") {
  Device d;
  const auto on_images = [&](const PatchEmbedding& embedding) {
    return EmbeddingOnImages{embedding, upload_pixels(d), upload_places(d)};
  };
  const BareLinear convolution{.weight = "conv.weight", .shape = {width, 3, 2, 2, 2}, .bias = "conv.bias"};
  for (const PositionLookup lookup : {PositionLookup::nearest, PositionLookup::bilinear})
    check_layer(on_images({{true, 2}, convolution, {lookup, 3}}), all_patches, 0);

  const PatchEmbedding plain{.projection = Linear{patch_bytes, {{"proj", width}}},
                             .positions = {PositionLookup::two_axes, 6}};
  check_layer(on_images(plain), all_patches, 0);
  CHECK(check_gradients(*d.backend, on_images(plain), with_adapters()).passed());
  CHECK_THROWS_WITH(check_gradients(*d.backend, on_images({{}, convolution, {.side = 3}}), all_patches),
                    "a patch embedding with 24 inputs cannot take 20 patches of 12 bytes for 20 rows");
}

TEST_CASE("a projector has its gradients, with and without each of its steps") {
  const Norm layer_norm{NormKind::layer};
  const Projector shuffling{.width = width, .feature = 1, .out = Linear{4 * width, {{"out", text_width}}}};
  Projector merging = shuffling;
  merging.patch_norm = {"patch_norm", width, layer_norm};
  merging.token_norm = {"token_norm", 4 * width, layer_norm};
  merging.hidden = Linear{4 * width, {{"hidden", 13}}, true};
  merging.out = Linear{13, {{"out", text_width}}, true};
  Projector pooling = shuffling;
  pooling.pooling = Pooling{3, "shift", "gain"};
  pooling.token_norm = {"token_norm", width};
  pooling.out = BareLinear{.weight = "out", .shape = {width, text_width}, .transposed = true};
  for (const Projector& projector : {shuffling, merging, pooling})
    check_layer(ProjectorIntoOutput{projector}, all_patches, 0);

  const auto backend = make_test_backend();
  CHECK(check_gradients(*backend, ProjectorIntoOutput{merging}, with_adapters()).passed());
  pooling.pooling.reset();
  CHECK_THROWS_WITH(check_gradients(*backend, ProjectorIntoOutput{pooling}, all_patches),
                    "a projector with 10 inputs cannot make 5 tokens of 20 patches of width 10");
}

}  // namespace
}  // namespace megatrain::test
