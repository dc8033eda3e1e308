#include "training/stored/provenance.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "megatrain/io/models/export_record.hpp"

namespace command {
namespace {

nlohmann::json evaluation_to_json(const std::optional<RecordedEvaluation>& evaluation) {
  if (!evaluation) return nullptr;
  return {{"data", evaluation->data}, {"loss", evaluation->loss}};
}

std::optional<RecordedEvaluation> evaluation_from_json(const nlohmann::json& json) {
  if (json.is_null()) return std::nullopt;
  const nlohmann::json& loss = json.at("loss");  // JSON has null for a number that is not finite.
  return RecordedEvaluation{.data = json.at("data"), .loss = loss.is_null() ? NAN : loss.get<double>()};
}

const char* recorded_name(megatrain::DType type) { return type == megatrain::DType::fp32 ? "fp32" : "bf16"; }

megatrain::DType recorded_type(const nlohmann::json& name) {
  return name.get<std::string>() == "fp32" ? megatrain::DType::fp32 : megatrain::DType::bf16;
}

std::optional<ExportForm> form_from_json(const nlohmann::json& root) {
  const std::string kind = root.at("kind");
  const megatrain::DType type = recorded_type(root.at("type"));
  for (const ExportKind each : {ExportKind::model, ExportKind::adapter}) {
    if (kind == name_of(each)) return ExportForm{.kind = each, .type = type};
  }
  return std::nullopt;
}

}  // namespace

const char* name_of(ExportKind kind) { return kind == ExportKind::adapter ? "adapter" : "model"; }

std::string Provenance::to_json() const {
  const nlohmann::json root{{"run", run},
                            {"setup", setup},
                            {"step", step},
                            {"dtype", recorded_name(dtype)},
                            {"base_name", base_name},
                            {"base", base},
                            {"adapter", adapter},
                            {"data", data},
                            {"evaluation", evaluation_to_json(evaluation)},
                            {"initial_evaluation", evaluation_to_json(initial_evaluation)},
                            {"kind", form ? name_of(form->kind) : ""},
                            {"type", form ? recorded_name(form->type) : ""}};
  // The base's name comes from a path, which need not be UTF-8.
  return root.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::optional<Provenance> Provenance::from_json(const std::string& json) {
  try {
    const auto root = nlohmann::json::parse(json);
    return Provenance{.run = root.at("run"),
                      .setup = root.at("setup"),
                      .step = root.at("step"),
                      .dtype = recorded_type(root.at("dtype")),
                      .base_name = root.at("base_name"),
                      .base = root.at("base"),
                      .adapter = root.at("adapter"),
                      .data = root.at("data"),
                      .evaluation = evaluation_from_json(root.at("evaluation")),
                      .initial_evaluation = evaluation_from_json(root.at("initial_evaluation")),
                      .form = form_from_json(root)};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

std::optional<Provenance> provenance_in(const Notes& notes) {
  const auto note = notes.find(provenance_note);
  return note != notes.end() ? Provenance::from_json(note->second) : std::nullopt;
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
