#include "training/stored/provenance.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "megatrain/io/models/export_record.hpp"

namespace command {
namespace {

nlohmann::json recorded_json(const std::optional<RecordedEvaluation>& evaluation) {
  if (!evaluation) return nullptr;
  return {{"data", evaluation->data}, {"loss", evaluation->loss}};
}

std::optional<RecordedEvaluation> recorded_evaluation(const nlohmann::json& json) {
  if (json.is_null()) return std::nullopt;
  const nlohmann::json& loss = json.at("loss");  // JSON has null for a number that is not finite.
  return RecordedEvaluation{json.at("data"), loss.is_null() ? NAN : loss.get<double>()};
}

}  // namespace

std::string Provenance::to_json() const {
  const nlohmann::json root{{"run", run},
                            {"setup", setup},
                            {"step", step},
                            {"dtype", dtype},
                            {"base_name", base_name},
                            {"base", base},
                            {"adapter", adapter},
                            {"data", data},
                            {"evaluation", recorded_json(evaluation)},
                            {"initial_evaluation", recorded_json(initial_evaluation)},
                            {"kind", kind},
                            {"type", type}};
  return root.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::optional<Provenance> Provenance::from_json(const std::string& json) {
  try {
    const auto root = nlohmann::json::parse(json);
    return Provenance{.run = root.at("run"),
                      .setup = root.at("setup"),
                      .step = root.at("step"),
                      .dtype = root.at("dtype"),
                      .base_name = root.at("base_name"),
                      .base = root.at("base"),
                      .adapter = root.at("adapter"),
                      .data = root.at("data"),
                      .evaluation = recorded_evaluation(root.at("evaluation")),
                      .initial_evaluation = recorded_evaluation(root.at("initial_evaluation")),
                      .kind = root.at("kind"),
                      .type = root.at("type")};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

std::optional<Provenance> claimed_provenance(const std::filesystem::path& folder) {
  const auto record = megatrain::ExportRecord::read(folder);
  return record ? Provenance::from_json(record->about.dump()) : std::nullopt;
}

std::optional<Provenance> verified_provenance(const std::filesystem::path& folder) {
  const auto record = megatrain::ExportRecord::read(folder);
  return record && record->describes(folder) ? Provenance::from_json(record->about.dump()) : std::nullopt;
}

}  // namespace command
