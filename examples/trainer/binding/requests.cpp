#include "binding/requests.hpp"

#include <limits>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "training/tokens/token_notes.hpp"

namespace command {
namespace {

/// Checks the values as the command checks those of the same options.
AnswerRequest parse_answer_request(const nlohmann::json& given) {
  AnswerRequest request;
  OptionSet set;
  declare_sampling_section(set, request.sampling);
  set.integer("samples", request.samples, 1, "");
  set.integer("seed", request.seed, 0, "", std::numeric_limits<Index>::max());
  for (const Option& option : set.all()) {
    try {
      if (given.contains(option.name)) option.store(given.at(option.name).get<std::string>());
    } catch (const UsageError& error) {
      throw UsageError("--" + option.name + ": " + error.what());
    }
  }
  return request;
}

/// Describes images that are in memory. `tokens` has the number of tokens of each.
megatrain::Pictures pictures_of(const std::vector<megatrain::Image>& images,
                                const std::vector<Index>& tokens) {
  megatrain::Pictures pictures;
  for (const megatrain::Image& image : images) {
    const megatrain::Picture::View view{.first_token = image.first_token,
                                        .tokens = tokens.at(pictures.size()),
                                        .height = image.height,
                                        .width = image.width};
    pictures.push_back({.views = {view}});
  }
  return pictures;
}

}  // namespace

SampleNotes read_sample_notes(const std::string& json) {
  const nlohmann::json root = nlohmann::json::parse(json);
  SampleNotes notes{.chat = megatrain::ChatSettings{.templates = root.at("chat_templates"),
                                                    .stop_tokens = root.at("stop_tokens")},
                    .is_byte_level = root.value("byte_level", false)};
  if (root.contains("image_processor"))
    notes.chat.image_settings = changed_image_settings(root.at("image_processor").dump());
  for (const auto& marker : root.at("added_tokens").items())
    notes.markers[marker.value().get<Index>()] = marker.key();
  return notes;
}

GenerateRequest read_generate_request(const std::string& request, const PromptImages& images) {
  const nlohmann::json root = nlohmann::json::parse(request);
  const SampleNotes notes = read_sample_notes(root.at("notes").dump());
  Prompts prompts{.chat = notes.chat, .markers = notes.markers};
  for (const nlohmann::json& prompt : root.at("prompts")) {
    prompts.all.push_back(
        {.tokens = prompt.at("tokens"),
         .place = prompt.at("place"),
         .pictures = pictures_of(images.at(prompts.all.size()), prompt.at("image_tokens"))});
  }
  return {.prompts = std::move(prompts), .answers = parse_answer_request(root.at("options"))};
}

}  // namespace command
