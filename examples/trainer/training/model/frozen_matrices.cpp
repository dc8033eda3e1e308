#include "training/model/frozen_matrices.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "megatrain/encodings/builtin.hpp"
#include "megatrain/io/models/model_folder.hpp"

namespace command {
namespace {

/// Returns the formats, such as "mxfp4", that `published` gives to the model's matrices.
std::set<std::string> formats_among(const megatrain::EncodingChoice& published,
                                    const megatrain::Architecture& architecture) {
  std::set<std::string> formats;
  if (!published) return formats;
  for (const megatrain::Param& tensor : megatrain::tensors_in(architecture.layouts())) {
    if (const megatrain::AnyEncoding encoding = published(tensor)) formats.insert(encoding.format());
  }
  return formats;
}

/// Returns the formats that the matrices of a quantized base are published in, or none for a plain base.
std::set<std::string> published_formats(const megatrain::ModelFolder* base) {
  if (base == nullptr) return {};
  return formats_among(base->encoding(), base->architecture());
}

/// Published bytes are never rounded again. So a format that rounds must be the folder's own, and then
/// changes nothing.
void require_published_format(FrozenFormat typed, const std::set<std::string>& published,
                              const std::string& model) {
  if (published.contains(name_of(typed))) return;
  throw UsageError(text(model, " is published in ", join({published.begin(), published.end()}, " and "),
                        ", and would lose accuracy if it were rounded again to ", name_of(typed),
                        "; leave out --frozen-format, or use the unquantized model"));
}

FrozenMatrices choose_for_new_run(const ModelRequest& request, const ModelOrigin& origin,
                                  const megatrain::ModelFolder* base,
                                  const megatrain::Architecture& architecture) {
  const FrozenFormat typed = request.source.frozen_format;
  FrozenMatrices chosen{.format = typed, .rounded_type = request.dtype};

  // 1. An adapter gets the base that it was trained on, unless another format is typed.
  if (const std::optional<megatrain::BaseRounding>& rounding = origin.extras.rounding) {
    const FrozenFormat recorded = frozen_format_named(rounding->format);
    if (typed == FrozenFormat::automatic || typed == recorded)
      chosen = {.format = recorded, .rounded_type = rounding->type};
  }

  // 2. A quantized folder keeps its bytes.
  if (rounds_values(chosen.format)) {
    const std::set<std::string> published = published_formats(base);
    if (!published.empty() && rounds_values(typed)) require_published_format(typed, published, origin.name);
    if (!published.empty()) chosen.format = FrozenFormat::automatic;
  }

  // 3. With adapters, for generating and as a teacher, a preset stands for the published model. Naming that
  // model's format then changes nothing.
  const bool stands_for_published =
      request.source.name.empty() && (origin.tuning.lora || request.takes_preset_as_published());
  if (!stands_for_published || chosen.format == FrozenFormat::bf16) return chosen;
  if (!rounds_values(chosen.format)) {
    chosen.preset_quantization = published_preset(architecture).preset_quantization;
  } else if (formats_among(megatrain::configured_encoding(architecture), architecture)
                 .contains(name_of(chosen.format))) {
    chosen = published_preset(architecture);
  }
  return chosen;
}

}  // namespace

FrozenMatrices choose_frozen_matrices(const ModelRequest& request, const ModelOrigin& origin,
                                      const megatrain::ModelFolder* base,
                                      const megatrain::Architecture& architecture,
                                      const std::optional<ModelOrigin>& stored) {
  if (!stored) return choose_for_new_run(request, origin, base, architecture);
  return continue_frozen_matrices(stored->frozen, base, request.source.frozen_format);
}

FrozenMatrices continue_frozen_matrices(const FrozenMatrices& stored, const megatrain::ModelFolder* base,
                                        FrozenFormat typed) {
  FrozenMatrices frozen = stored;
  if (typed == FrozenFormat::automatic || typed == frozen.format) return frozen;
  const bool is_preset_rounded = !frozen.preset_quantization.empty();
  if (!rounds_values(frozen.format)) {
    // Naming the published format changes nothing, and nor does any way of holding the same values.
    if (rounds_values(typed) && (is_preset_rounded || published_formats(base).contains(name_of(typed))))
      return frozen;
    if (typed == FrozenFormat::lossless || (typed == FrozenFormat::bf16 && !is_preset_rounded)) {
      frozen.format = typed;
      return frozen;
    }
  }
  throw UsageError(
      text("--frozen-format was ", name_of(frozen.format), " and is now ", name_of(typed),
           ", which gives the frozen weights other values than the run had. Give what it had, or "
           "export the run and use the result as --model"));
}

FrozenMatrices published_preset(const megatrain::Architecture& preset) {
  const nlohmann::json& config = preset.quantization_config();
  return {.preset_quantization = config.is_null() ? "" : config.dump()};
}

megatrain::EncodingChoice frozen_encoding(const ModelOrigin& origin, const megatrain::ModelFolder* base,
                                          const megatrain::Architecture& architecture) {
  const FrozenMatrices& frozen = origin.frozen;
  if (frozen.format == FrozenFormat::bf16) return {};
  megatrain::EncodingChoice for_plain_matrices;
  if (frozen.format != FrozenFormat::automatic)
    for_plain_matrices = megatrain::frozen_format(name_of(frozen.format), frozen.rounded_type);
  if (base != nullptr) return base->encoding(for_plain_matrices, origin.extras);
  if (frozen.preset_quantization.empty()) return for_plain_matrices;
  const auto config = nlohmann::json::parse(frozen.preset_quantization, nullptr, false);
  const bool is_own = config == architecture.quantization_config();  // A stored run may have another.
  return megatrain::configured_encoding(
      is_own ? architecture : architecture.with({{"quantization_config", config}}), for_plain_matrices);
}

megatrain::TensorSource weights_as_held(const std::vector<megatrain::Layout>& layouts,
                                        megatrain::TensorSource weights) {
  // An export asks for the tensors of the plain model, so their encodings are looked up by name.
  const auto rounded_tensors = std::make_shared<std::map<std::string, megatrain::Param>>();
  for (const megatrain::Param& tensor : megatrain::tensors_in(layouts)) {
    if (megatrain::is_rounded(tensor)) rounded_tensors->emplace(tensor.name, tensor);
  }
  if (rounded_tensors->empty()) return weights;
  return [rounded_tensors, stored = megatrain::as_stored(std::move(weights))](
             const megatrain::Param& tensor, Index offset, megatrain::HostView<float> values) {
    const auto found = rounded_tensors->find(tensor.name);
    stored(found == rounded_tensors->end() ? tensor : found->second, offset, values);
  };
}

}  // namespace command
