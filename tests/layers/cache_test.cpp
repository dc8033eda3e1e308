#include <variant>
#include <vector>

#include "megatrain/layers/block.hpp"
#include "megatrain/layers/embedding.hpp"
#include "megatrain/layers/one_of.hpp"
#include "support/backend.hpp"
#include "support/cached_run.hpp"

namespace megatrain::test {
namespace {

constexpr Index cached_width = 24;

/// A mixer of a user's own: attention without positions, whose one head has the block's width.
struct OwnCachedMixer {
  AttentionShape shape{.heads = 1, .kv_heads = 1, .head_size = cached_width};
  Linear qkv{cached_width, {{"qkv", 3 * cached_width}}};

  [[nodiscard]] std::vector<Param> params() const { return qkv.params(); }

  static bool decodes() { return true; }

  template <class Stream, class T>
  Matrix<T> start(Pass<Stream, T>& pass, MixerInput<T>& input) const {
    const Matrix<T> projected = pass.temporary(qkv.width());
    const Matrix<T> mixed = pass.temporary(shape.output_width());
    input.forward(pass, [&](const Pass<Stream, T>& run_pass, const TokenRun& run) {
      qkv.forward(run_pass, run(projected), run_pass.input);
    });
    const Qkv<T> heads = split_qkv(projected, shape);
    if (pass.cache.active()) {
      const CachedSamples samples = pass.cache.samples(pass.sequences);
      const auto cached = CachedHeads<T>::take(pass.cache, shape);
      write_to_cache(pass.stream, samples, cached.keys, heads.k);
      write_to_cache(pass.stream, samples, cached.values, heads.v);
      if (pass.cache.decoding()) {
        attend_to_cache(pass.stream, pass.scratch, shape, samples, mixed, heads.q, cached);
        return mixed;
      }
    }
    const Matrix<float> log_sums = pass.template temporary<float>(shape.heads);
    attention(pass.stream, pass.scratch, shape, pass.sequences, {mixed, log_sums}, heads);
    return mixed;
  }

  template <class Stream, class T>
  void finish(const Pass<Stream, T>& pass, Matrix<T> mixed, const TokenRun& run, Matrix<T> y,
              ConstMatrix<T> residual) const {
    combine(pass.stream, y, 1, run(mixed), residual);
  }
};

/// One type for all mixers, so that the check is compiled once.
using CachedBlock =
    Block<std::variant<Attention, LatentAttention, GatedDelta, Mamba2, OwnCachedMixer>, NoPart>;

template <class Mixer>
CachedBlock block_around(const Mixer& mixer) {
  return {.before_mixer = {"norm", cached_width, {.epsilon = 1e-8F}}, .mixer = mixer};
}

Attention attention_of(const AttentionShape& shape) {
  return {.shape = shape,
          .qkv = {cached_width, {{"qkv", shape.qkv_width()}}, /*bias=*/true},
          .rope = Rope{.theta = 50},
          .out = {shape.query_width(), {{"out", cached_width}}}};
}

/// The first sequence of the default options stays within its original length, and the third outgrows it.
Rope longrope_of_eight() {
  Rope rope{.theta = 50, .scaling = RopeScaling::longrope, .original_length = 8, .amplitude = 1.1};
  for (int pair = 0; pair < Rope::most_factors; ++pair) {
    rope.short_factors[pair] = 1 + 0.1F * static_cast<float>(pair);
    rope.long_factors[pair] = 3 + static_cast<float>(pair);
  }
  return rope;
}

TEST_CASE("attention with a cache gives what the whole pass does") {
  Attention mixer = attention_of({.heads = 6, .kv_heads = 2, .head_size = 8});
  CachedRunOptions options{.width = cached_width};
  LongContext long_context;
  SUBCASE("with adapters") { options.tuning.lora = Lora{3, 1}; }
  SUBCASE("with odd heads, no RoPE, and pages of three tokens") {
    mixer = attention_of({.heads = 2, .kv_heads = 2, .head_size = 11});
    mixer.rope.reset();
    options.page_tokens = 3;
  }
  SUBCASE("with sinks, a window and YaRN, in groups of heads") {
    mixer.shape.window = 7;
    mixer.sinks = "sinks";
    mixer.rope = {
        .theta = 50, .scaling = RopeScaling::yarn, .factor = 4, .original_length = 16, .amplitude = 1.2};
    long_context = {.threshold = 4, .tile_tokens = 5, .head_groups = 2};
  }
  SUBCASE("with gates, norms of heads, growing queries, and RoPE on neighbours in half of a head") {
    mixer.gated = true;
    mixer.qkv.outputs.push_back({"gates", mixer.shape.query_width()});
    mixer.q_norm = {"q_norm", 8, {.gain_offset = 1}};
    mixer.k_norm = {"k_norm", 8};
    mixer.query_growth = {.rate = 0.3F, .period = 4};
    mixer.rope = {.theta = 50, .share = 0.5, .interleaved = true};
  }
  SUBCASE("with keys as values, a norm of those, and proportional RoPE") {
    mixer.keys_as_values = true;
    mixer.qkv.outputs[0].width -= mixer.shape.kv_width();
    mixer.k_norm = {"k_norm", 8};
    mixer.v_norm = {.width = 8, .norm = {.gain_offset = 1}};
    mixer.rope = {.theta = 50, .scaling = RopeScaling::proportional, .share = 0.5};
    mixer.shape.score_scale = 0.5F;
  }
  SUBCASE("with LongRoPE on part of a head, and norms over all heads") {
    mixer.rope = longrope_of_eight();
    mixer.rope->share = 0.75;
    mixer.q_norm = {"q_norm", mixer.shape.query_width()};
    mixer.k_norm = {"k_norm", mixer.shape.kv_width(), {NormKind::layer}};
  }
  CachedBlock block = block_around(mixer);
  block.long_context = long_context;
  check_cached(block, options);
}

TEST_CASE("attention with a cache goes on behind an image") {
  Attention mixer = attention_of({.heads = 4, .kv_heads = 2, .head_size = 16});
  SUBCASE("whose tokens have positions on a grid") { mixer.rope->grid = {RopeAxes::alternating, 2, 2}; }
  SUBCASE("whose tokens see each other") {
    mixer.shape.mask = AttentionMask::whole_images;
    mixer.shape.window = 4;
  }
  const CachedRunOptions options{.width = cached_width, .has_images = true};
  const CachedBlock block = block_around(mixer);
  check_cached(block, options);

  CachedBlock divided = block;
  divided.long_context = {.threshold = 4, .tile_tokens = 5, .head_groups = 2};
  Device device;
  using Run = CachedRun<float, CachedBlock>;
  const std::vector<float> expected = Run(device, block, options).whole();
  CHECK(worst_token_error(Run(device, divided, options).cached(), expected, cached_width) < 2e-5);
  CHECK(worst_token_error(Run(device, block, {.width = cached_width}).whole(), expected, cached_width) >
        0.01);
}

TEST_CASE("attention without a mask does not decode") {
  CHECK_FALSE(
      block_around(attention_of({.heads = 1, .kv_heads = 1, .head_size = 8, .mask = AttentionMask::none}))
          .decodes());
}

TEST_CASE("a sliding window takes a ring and no pages, unless no sequence outgrows it") {
  Attention mixer = attention_of({.heads = 2, .kv_heads = 1, .head_size = 8, .window = 16});
  const Index row_bytes = 2 * 8 * 4;
  const CacheSizes in_ring = check_cached(block_around(mixer), {.width = cached_width});
  CHECK(in_ring.token_bytes == 0);
  CHECK(in_ring.sequence_bytes == 16 * row_bytes);

  mixer.shape.window = 37;
  const CacheSizes in_pages = check_cached(block_around(mixer), {.width = cached_width});
  CHECK(in_pages.token_bytes == row_bytes);
  CHECK(in_pages.sequence_bytes == 0);
}

TEST_CASE("latent attention caches only the latent, and gives what the whole pass does") {
  LatentAttention mixer{.shape = {.heads = 3, .kv_heads = 3, .head_size = 5 + 8, .value_size = 7},
                        .rope_size = 8,
                        .down = {cached_width, {{"q_down", 13}, {"kv_down", 16 + 8}}},
                        .q_norm = {"q_norm", 13},
                        .q_up = Linear{13, {{"q_up", 3 * (5 + 8)}}},
                        .kv_norm = {"kv_norm", 16},
                        .kv_up = {16, {{"kv_up", 3 * (5 + 7)}}},
                        .rope = {.theta = 50, .interleaved = true},
                        .out = {3 * 7, {{"out", cached_width}}},
                        .query_growth = {.rate = 0.3F, .period = 4}};
  CachedRunOptions options{.width = cached_width};
  SUBCASE("with adapters") { options.tuning.lora = Lora{3, 2}; }
  SUBCASE("without a latent for the queries, and with LongRoPE") {
    mixer.down.outputs.front().width = mixer.shape.query_width();
    mixer.q_norm = {};
    mixer.q_up.reset();
    mixer.rope = longrope_of_eight();
  }
  const CacheSizes sizes = check_cached(block_around(mixer), options);
  CHECK(sizes.token_bytes == (16 + 8) * 4);
  CHECK(sizes.sequence_bytes == 0);
}

TEST_CASE("recurrent mixers with a cache give what the whole pass does, past its chunks") {
  const CachedRunOptions options{.width = cached_width, .sequences = {{1, 6}, {60, 69}, {2, 7}, {66, 70}}};
  const auto delta_of = [](const DeltaShape& shape) {
    const Index projected = 2 * (shape.key_width() + shape.value_width() + shape.value_heads);
    return GatedDelta{.shape = shape,
                      .in = {cached_width, {{"in", projected}}},
                      .norm = {"norm_of_heads", shape.value_size, {NormKind::rms, 0.1F}},
                      .out = {shape.value_width(), {{"out", cached_width}}}};
  };
  const auto mamba_of = [](const MambaShape& shape) {
    return Mamba2{.shape = shape,
                  .in = {cached_width, {{"in", Mamba2::projection_width(shape)}}},
                  .norm_epsilon = 0.1F,
                  .out = {shape.width(), {{"out", cached_width}}},
                  .prefix = "mixer."};
  };
  CachedBlock block;
  SUBCASE("the delta rule") {
    block = block_around(delta_of({.key_heads = 2, .value_heads = 4, .key_size = 7, .value_size = 5}));
  }
  SUBCASE("the delta rule with keys of 128, and two taps") {
    GatedDelta mixer = delta_of({.key_heads = 1, .value_heads = 1, .key_size = 128, .value_size = 4});
    mixer.conv_taps = 2;
    block = block_around(mixer);
  }
  SUBCASE("Mamba-2") {
    block = block_around(mamba_of({.heads = 4, .head_size = 5, .groups = 2, .state_size = 7}));
  }
  SUBCASE("Mamba-2 with a wide state") {
    block = block_around(mamba_of({.heads = 2, .head_size = 3, .state_size = 136}));
  }
  CHECK(check_cached(block, options).token_bytes == 0);
}

TEST_CASE("a mixer of one's own can use the cache") {
  check_cached(block_around(OwnCachedMixer{}), {.width = cached_width});
}

TEST_CASE("a layer decodes only if its mixer says so") {
  struct Silent {};
  CHECK_FALSE(Block<Silent, NoPart>{}.decodes());
  CHECK(Block<NoPart, NoPart>{}.decodes());
  CHECK(OneOf<PositionEmbedding>(PositionEmbedding{}).decodes());
  CHECK_FALSE(
      LatentAttention{.shape = {.head_size = 8}, .kv_up = {4, {{"kv_up", 8}}, /*bias=*/true}}.decodes());
}

TEST_CASE("a layer gets no more of the cache than its dry run has asked for") {
  CHECK_THROWS_WITH_AS(PassCache().states<float>(1, 1), doctest::Contains("this pass has none"),
                       InvalidArgument);
  PassCache cache({.phase = CachePhase::decode, .max_length = 8}, {.slots = {nullptr, 1, 16}});
  cache.states<float>(1, 4);
  CHECK_THROWS_WITH_AS(cache.states<float>(1, 1), doctest::Contains("in its dry run"), InvalidArgument);
}

}  // namespace
}  // namespace megatrain::test
