#include "training/run/reference_file.hpp"

#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "cli/reports/records.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/field_hash.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

constexpr int reference_version = 2;

/// All of a run's identity that decides the starting model's numbers.
Notes starting_model(Notes identity) {
  const std::set<std::string> options{"--model", "--adapter", "--seed", "--dtype", "--matmul", "--seq-len"};
  std::erase_if(identity, [&](const auto& note) {
    return !note.first.starts_with("the ") && !options.contains(note.first);
  });
  return identity;
}

/// It covers all of the file but the seal itself.
std::string seal_of(nlohmann::json root) {
  root.erase("seal");
  FieldHash hash;
  hash.add(root.dump());
  return hash.hex();
}

/// Whether the file's scores are those of this run's starting model. Throws `InvalidArgument` if it is
/// damaged.
bool is_of_this_model(const nlohmann::json& root, const Job& job, const Notes& identity) {
  Notes model = root.at("model");
  // Version 1 has no seal, and spells the model as version 0.1 of the command did.
  if (root.at("version") == 1 && began_in_version_0_1(job.options)) {
    const auto& files = job.options.resumed->files;
    model = comparable_notes(model, files.contains("config.json") ? files.at("config.json") : "", job);
  } else if (root.at("version") != reference_version || root.at("seal") != seal_of(root)) {
    throw megatrain::InvalidArgument("it does not match its checksum");
  }
  return describe_changes(model, starting_model(identity)).empty();
}

std::string key_of(const Data& data) { return text(std::hex, data.fingerprint()); }

}  // namespace

void read_reference(const std::filesystem::path& file, const Job& job, const Notes& identity,
                    Lessons& lessons) {
  if (!lessons.data || lessons.data->reference.empty() || !std::filesystem::exists(file)) return;
  try {
    const auto root = nlohmann::json::parse(std::ifstream(file));
    if (!is_of_this_model(root, job, identity)) return;
    for (Data* data : {lessons.data.get(), lessons.held_out.get()}) {
      if (data == nullptr || !root.at("log_probabilities").contains(key_of(*data))) continue;
      std::vector<double> values;
      for (const auto& value : root["log_probabilities"][key_of(*data)])
        values.push_back(value.is_null() ? NAN : value.get<double>());
      if (values.size() == data->reference.size()) data->reference = values;
    }
  } catch (const std::exception&) {
    warn(file.string() + " is damaged, so the starting model scores the pairs again");
  }
}

void write_reference(const std::filesystem::path& file, const Notes& identity, const Lessons& lessons) {
  if (!lessons.data || lessons.data->reference.empty()) return;
  nlohmann::json root{{"version", reference_version}, {"model", starting_model(identity)}};
  for (const Data* data : {lessons.held_out.get(), lessons.data.get()}) {
    if (data != nullptr) root["log_probabilities"][key_of(*data)] = data->reference;
  }
  root["seal"] = seal_of(root);
  try {
    replace_file(file, root.dump() + '\n');
  } catch (const megatrain::IoError& error) {
    warn(text(error.what(), "; a resume would have to score the pairs again"));
  }
}

}  // namespace command
