#include "job/model_origin.hpp"

#include <nlohmann/json.hpp>

#include "reports/text.hpp"

namespace command {

std::string ModelOrigin::to_json() const {
  nlohmann::json root{{"model", model.string()},
                      {"name", name},
                      {"seed", seed},
                      {"adapter", adapter.string()},
                      {"freeze", tuning.freeze},
                      {"unfreeze", tuning.unfreeze}};
  if (const auto& lora = tuning.lora) {
    root["lora"] = {{"rank", lora->rank},
                    {"alpha", lora->alpha},
                    {"targets", lora->targets},
                    {"rank_stabilized", lora->rank_stabilized}};
  }
  // A path that is not UTF-8 is then not found again, and the user is asked for it.
  return root.dump(1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
}

ModelOrigin ModelOrigin::from_json(const std::string& json, const std::string& where) {
  try {
    const auto root = nlohmann::json::parse(json);
    ModelOrigin origin{root.at("model").get<std::string>(), root.at("name"), root.at("seed"),
                       root.at("adapter").get<std::string>()};
    root.at("freeze").get_to(origin.tuning.freeze);
    root.at("unfreeze").get_to(origin.tuning.unfreeze);
    if (const auto lora = root.find("lora"); lora != root.end())
      origin.tuning.lora = {lora->at("rank"), lora->at("alpha"), lora->at("targets"),
                            lora->at("rank_stabilized")};
    return origin;
  } catch (const nlohmann::json::exception& error) {
    throw megatrain::InvalidArgument(text(where, ": its ", file_name, " cannot be read: ", error.what()));
  }
}

}  // namespace command
