// What a trainer is asked to generate (`GenerationOptions`), the `GenerationPlan` by which it does that, and
// that plan's cost (a `GenerationForecast`). docs/generation.md explains the choices.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "megatrain/core/image.hpp"
#include "megatrain/core/types.hpp"

namespace megatrain {

/// Whether a segment's weights stay on the device while a model generates. A dense layer is one segment.
/// Weights that are resident for training are used where they lie, even in a segment that is `streamed`.
enum class Stay : std::uint8_t {
  streamed,  ///< They cross the link in every step.
  stored,    ///< They stay as they are stored. If they are encoded, every step expands them.
  expanded,  ///< They stay as plain weights, so encoded ones are expanded only once.
};

/// The sizes of a decoder's buffers, on one rank.
struct DecoderShape {
  Index sequences = 1;     ///< The most sequences that are decoded at once.
  Index pass_tokens = 1;   ///< The most tokens of prompts in one pass. One whole sequence always fits.
  Index cache_tokens = 1;  ///< The cache has room for so many tokens, of all sequences together.
  Index longest = 1;       ///< The most tokens of one sequence, its prompt included.
  /// The limits of one prompt's images, neither of which is 0. They are not set if no prompt has any.
  std::optional<ImageLimits> images{};
  /// Images take at most this fraction of a pass's tokens. Those of one prompt always fit.
  double image_share = 1;

  bool operator==(const DecoderShape&) const = default;
};

/// Every choice that changes the speed and the memory of generating. None of them changes the mathematics.
struct GenerationPlan {
  DecoderShape shape{};
  std::vector<Stay> segments{};  ///< One for each segment of each tile, in the order of a pass.
  int ring_depth = 2;            ///< How many streamed tiles can be on the device at once.
  int segment_slots = 2;         ///< The same for the later segments of layers with experts.
  /// Decoding steps are recorded once and then replayed, as CUDA graphs. All weights but a tower's must stay
  /// for that.
  bool graphs = false;
};

/// Choices that the caller makes instead of the planner. `DecoderShape` and `GenerationPlan` explain them.
struct GenerationChoices {
  std::optional<Index> sequences{};
  std::optional<Index> pass_tokens{};
  std::optional<Index> cache_tokens{};
  /// A list that is shorter than the model is repeated, so `{Stay::streamed}` streams all that is not
  /// resident.
  std::vector<Stay> segments{};
  std::optional<int> ring_depth{};
  std::optional<int> segment_slots{};
  /// Whether steps are replayed if all weights stay. They are by default on a GPU, where launches cost time.
  std::optional<bool> graphs{};

  bool operator==(const GenerationChoices&) const = default;
};

/// The work for which generation is planned. It bounds the lengths, but any number of prompts may then come.
struct GenerationOptions {
  Index sequences = 1;           ///< The answers that are wanted at one time, over all ranks together.
  Index prompt_tokens = 1;       ///< The mean length of a prompt.
  Index new_tokens = 1;          ///< The most tokens of an answer.
  Index longest = 0;             ///< The most tokens of a prompt with its answer, or 0 for the two above.
  Index samples_per_prompt = 1;  ///< So many of the answers share each prompt.
  /// How often all those answers are generated for each training step. With more than 0, training gives up
  /// device memory to generation wherever that makes the two together faster. With 0, it gives up only as
  /// much as generation needs to run at all.
  double rounds_per_step = 0;
  GenerationChoices choices{};
  /// The limits of one prompt's images, in which 0 means the longest sequence. Unless this is set, the
  /// prompts have no images, and the model's tower takes no memory of the decoder.
  std::optional<ImageLimits> images{};
  /// The mean number of a prompt's tokens that stand for images, or 0 for all that the limits allow.
  Index image_tokens = 0;

  bool operator==(const GenerationOptions&) const = default;
};

/// A plan for generating, and what it will cost. The bytes are exact, and are those of one rank.
struct GenerationForecast {
  GenerationPlan plan{};
  bool fits = false;
  Index gpu_bytes = 0;        ///< Generation takes so much of the memory that training leaves idle.
  Index host_bytes = 0;       ///< It pins so much host memory of its own.
  Index cache_bytes = 0;      ///< The part of `gpu_bytes` that has the cache and the sequences' states.
  Index staying_bytes = 0;    ///< The weights that stay on the device, resident ones included.
  Index streamed_bytes = 0;   ///< The weights that reach the device in every step.
  Index staying_tiles = 0;    ///< The tiles of which nothing is streamed.
  double link_bandwidth = 0;  ///< The prediction takes the link to upload so many bytes a second.
  double step_seconds = 0;    ///< The predicted time of a decoding step with a full batch.
  double prefill_tokens_per_second = 0;
  double seconds = 0;            ///< The predicted time of all the answers, with their prefill.
  double tokens_per_second = 0;  ///< The new tokens of all ranks, divided by `seconds`.
  double tower_seconds = 0;      ///< The part of `seconds` that the prompts' images take in the tower.
};

}  // namespace megatrain
