#include "training/run/reference_file.hpp"

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "training/run/run_identity.hpp"
#include "training/support/field_hash.hpp"
#include "training/support/output_file.hpp"

namespace command {
namespace {

constexpr int reference_version = 2;

bool needs_reference(const Datasets& data) { return data.training && !data.training->reference().empty(); }

/// Returns the notes of a run's identity that decide the starting model's scores.
Notes notes_on_starting_model(Notes identity) {
  const std::set<std::string> options{"--model",  "--adapter",       "--seed",   "--dtype",
                                      "--matmul", "--frozen-format", "--seq-len"};
  std::erase_if(identity, [&](const auto& note) {
    return !note.first.starts_with("the ") && !options.contains(note.first);
  });
  return identity;
}

/// The seal is a checksum of all else in the file.
std::string seal_of(nlohmann::json root) {
  root.erase("seal");
  FieldHash hash;
  hash.add(root.dump());
  return hash.hex();
}

/// Returns whether the file's scores are those of this run's starting model. Throws if the file is damaged.
bool is_of_this_model(const nlohmann::json& root, const RunSpec& spec, Listener& listener) {
  Notes stored = root.at("model");
  const StoredRun* resumed = spec.workload.resumed();
  // Version 1 of the file has no seal, and spells the model as version 0.1 of the command did.
  if (root.at("version") == 1 && began_in_version_0_1(resumed)) {
    const std::string config = resumed->files.contains("config.json") ? resumed->files.at("config.json") : "";
    stored = comparable_notes(stored, config, *spec.workload.model, listener);
  } else if (root.at("version") != reference_version || root.at("seal") != seal_of(root)) {
    throw megatrain::InvalidArgument("it does not match its checksum");
  }
  return describe_changes(stored, notes_on_starting_model(spec.identity)).empty();
}

/// The file lists each data set's scores under this key.
std::string scores_key(const Data& data) { return text(std::hex, data.fingerprint()); }

void restore_scores(const nlohmann::json& scores_by_key, Data& data) {
  if (!scores_by_key.contains(scores_key(data))) return;
  std::vector<double> scores;
  for (const nlohmann::json& score : scores_by_key.at(scores_key(data)))
    scores.push_back(score.is_null() ? NAN : score.get<double>());  // It is null if it was not computed yet.
  data.restore_reference(scores);
}

}  // namespace

void read_reference(const std::filesystem::path& file, const RunSpec& spec, Datasets& data,
                    Listener& listener) {
  if (!needs_reference(data) || !std::filesystem::exists(file)) return;
  try {
    const auto root = nlohmann::json::parse(std::ifstream(file));
    if (!is_of_this_model(root, spec, listener)) return;
    restore_scores(root.at("log_probabilities"), *data.training);
    if (data.held_out) restore_scores(root.at("log_probabilities"), *data.held_out);
  } catch (const std::exception&) {
    listener.on_warning(file.string() + " is damaged, so the starting model scores the data again");
  }
}

void write_reference(const std::filesystem::path& file, const Notes& identity, const Datasets& data,
                     Listener& listener) {
  if (!needs_reference(data)) return;
  nlohmann::json root{{"version", reference_version}, {"model", notes_on_starting_model(identity)}};
  for (const Data* each : {data.held_out.get(), data.training.get()}) {
    if (each != nullptr) root["log_probabilities"][scores_key(*each)] = each->reference();
  }
  root["seal"] = seal_of(root);
  try {
    replace_file(file, root.dump() + '\n');
  } catch (const megatrain::IoError& error) {
    listener.on_warning(text(error.what(), "; a resume would have to score the data again"));
  }
}

}  // namespace command
