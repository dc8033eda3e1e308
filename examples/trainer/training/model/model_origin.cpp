#include "training/model/model_origin.hpp"

#include <nlohmann/json.hpp>

#include "training/support/text.hpp"

namespace command {
namespace {

constexpr const char* pooled_experts_note = ", with pooled experts";

}  // namespace

FrozenFormat frozen_format_named(const std::string& name) {
  for (const Choice<FrozenFormat>& choice : frozen_format_choices) {
    if (name == choice.name) return choice.value;
  }
  throw megatrain::InvalidArgument(text("this version has no frozen format '", printable(name), "'"));
}

std::string ModelOrigin::describe_drawn_weights() const {
  return text("random weights from seed ", seed, pools_experts ? pooled_experts_note : "");
}

bool ModelOrigin::describes_pooled_experts(const std::string& description) {
  return description.ends_with(pooled_experts_note);
}

std::string ModelOrigin::to_json() const {
  nlohmann::json root{{"model", model.string()},
                      {"name", name},
                      {"seed", seed},
                      {"adapter", adapter.string()},
                      {"freeze", tuning.freeze},
                      {"unfreeze", tuning.unfreeze}};
  if (has_tower) root["tower"] = true;
  if (pools_experts) root["pools_experts"] = true;
  if (const auto& lora = tuning.lora) {
    root["lora"] = {{"rank", lora->rank},       {"alpha", lora->alpha},
                    {"targets", lora->targets}, {"rank_stabilized", lora->rank_stabilized},
                    {"ranks", lora->ranks},     {"alphas", lora->alphas}};
  }
  if (!tuning.token_rows.empty())
    root["token_rows"] = {{"embedding", tuning.token_rows.embedding}, {"head", tuning.token_rows.head}};
  if (!adapter.empty()) {
    root["adapter_extras"] = {{"saved", extras.saved},           {"replaced", extras.replaced},
                              {"text_names", extras.text_names}, {"vocabulary", extras.vocabulary},
                              {"untied", extras.untied},         {"yarn", extras.yarn}};
  }
  if (frozen.format != FrozenFormat::automatic || !frozen.preset_quantization.empty()) {
    root["frozen_matrices"] = {{"format", name_of(frozen.format)},
                               {"rounded_type", dtype_name(frozen.rounded_type)},
                               {"preset_quantization", frozen.preset_quantization}};
  }
  // JSON cannot hold a path that is not UTF-8. Such a base is not found again, and the user is asked for it.
  return root.dump(1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

ModelOrigin ModelOrigin::from_json(const std::string& json, const std::string& checkpoint) {
  try {
    const auto root = nlohmann::json::parse(json);
    ModelOrigin origin{.model = root.at("model").get<std::string>(),
                       .seed = root.at("seed"),
                       .pools_experts = root.value("pools_experts", false),
                       .adapter = root.at("adapter").get<std::string>(),
                       .has_tower = root.value("tower", false)};
    if (!origin.model.empty()) root.at("name").get_to(origin.name);
    root.at("freeze").get_to(origin.tuning.freeze);
    root.at("unfreeze").get_to(origin.tuning.unfreeze);
    if (const auto lora = root.find("lora"); lora != root.end()) {
      origin.tuning.lora = {.rank = lora->at("rank"),
                            .alpha = lora->at("alpha"),
                            .targets = lora->at("targets"),
                            .rank_stabilized = lora->at("rank_stabilized")};
      // Version 0.1 wrote none of the keys that are optional from here on.
      if (lora->contains("ranks")) lora->at("ranks").get_to(origin.tuning.lora->ranks);
      if (lora->contains("alphas")) lora->at("alphas").get_to(origin.tuning.lora->alphas);
    }
    if (const auto rows = root.find("token_rows"); rows != root.end()) {
      rows->at("embedding").get_to(origin.tuning.token_rows.embedding);
      rows->at("head").get_to(origin.tuning.token_rows.head);
    }
    if (const auto extras = root.find("adapter_extras"); extras != root.end()) {
      extras->at("saved").get_to(origin.extras.saved);
      extras->at("replaced").get_to(origin.extras.replaced);
      extras->at("text_names").get_to(origin.extras.text_names);
      extras->at("vocabulary").get_to(origin.extras.vocabulary);
      extras->at("untied").get_to(origin.extras.untied);
      extras->at("yarn").get_to(origin.extras.yarn);
    }
    if (const auto frozen = root.find("frozen_matrices"); frozen != root.end()) {
      origin.frozen = {.format = frozen_format_named(frozen->at("format")),
                       .rounded_type = frozen->at("rounded_type") == "fp32" ? DType::fp32 : DType::bf16,
                       .preset_quantization = frozen->at("preset_quantization")};
    }
    return origin;
  } catch (const nlohmann::json::exception& error) {
    throw megatrain::InvalidArgument(
        text(checkpoint, ": its ", file_name, " cannot be read: ", error.what()));
  }
}

}  // namespace command
