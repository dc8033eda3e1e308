#include "training/run/open_teacher.hpp"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "megatrain/io/mapped_file.hpp"
#include "training/model/model_identity.hpp"
#include "training/model/newest_weights.hpp"
#include "training/run/run_identity.hpp"
#include "training/support/files.hpp"
#include "training/support/suggested_commands.hpp"
#include "training/tokens/vocabulary.hpp"

namespace command {
namespace {

ModelRequest request_teacher(const DistillOptions& distill, const ModelRequest& student) {
  const Options named{.model = {.name = distill.teacher,
                                .preset = distill.teacher_preset,
                                .frozen_format = distill.teacher_format}};
  // A run's folder stands for its newest export, as it does for a model that is trained.
  const std::optional<ModelOptions> newest = newest_weights_of_run(named, ModelUse::training);
  ModelOptions source = newest.value_or(named.model);
  source.allow_other_base = student.source.allow_other_base;
  return {.use = student.use == ModelUse::planning ? ModelUse::planning : ModelUse::inference,
          .source = std::move(source),
          .stands_for_run = newest.has_value(),
          .seed = student.seed + 1,  // With the student's seed, a preset could be the student itself.
          .dtype = student.dtype,
          .threads = student.threads,
          .is_teacher = true};
}

void refuse_checkpoint_as_teacher(const megatrain::Checkpoint& checkpoint) {
  throw UsageError(text(checkpoint.path().string(), " is a checkpoint. This gives a folder for --teacher:",
                        suggested_export(checkpoint.path())));
}

/// There is no option for a teacher's adapter, so a folder that has only that cannot be used as it is.
void refuse_adapter_as_teacher(const std::filesystem::path& folder) {
  std::error_code missing;
  if (!std::filesystem::exists(folder / "adapter_config.json", missing) ||
      std::filesystem::exists(folder / "config.json", missing))
    return;
  throw UsageError(
      text(folder.string(), " has only an adapter. Merge it with its base, and give the result as --teacher:",
           suggested_command({"export", "--model", "BASE", "--adapter", folder, "--out", "merged"})));
}

/// A model's messages name the options of the trained model. This puts the teacher's in their place.
std::string about_teacher(std::string message) {
  constexpr std::string_view of_model = "--frozen-format";
  for (auto at = message.find(of_model); at != std::string::npos; at = message.find(of_model, at))
    message.replace(at, of_model.size(), "--teacher-format");
  return "the teacher: " + message;
}

/// A resume needs the teacher as it was, so no export of the run may take its place.
void refuse_teacher_among_outputs(const ModelSource& teacher, const std::filesystem::path& run) {
  if (run.empty()) return;
  for (const std::filesystem::path& folder : {teacher.origin().model, teacher.origin().adapter}) {
    if (folder.empty()) continue;
    const auto is_the_folder = [&](const char* name) { return is_same_file(folder, run / name); };
    if (is_the_folder("model") || is_the_folder("adapter") || is_the_folder("best") ||
        is_same_file(folder / "..", run / "exports")) {
      throw UsageError(
          text("the run would replace its teacher, ", folder.string(), "; choose another --out"));
    }
  }
}

/// Names a token to which the two vocabularies give different ids, or returns "" if there is none.
std::string describe_first_difference(const TokenIds& student, const TokenIds& teacher) {
  for (const auto& [token, id] : student) {
    const auto found = teacher.find(token);
    if (found == teacher.end()) return text("only the student has the token '", printable(token), "'");
    if (found->second == id) continue;
    return text("the token '", printable(token), "' is ", id, " to the student and ", found->second,
                " to the teacher");
  }
  for (const auto& [token, id] : teacher) {
    if (!student.contains(token)) return text("only the teacher has the token '", printable(token), "'");
  }
  return "";
}

/// Without a tokenizer.json, a tokenizer has its tokens in one of these files.
bool have_same_vocabulary_file(const std::filesystem::path& student, const std::filesystem::path& teacher) {
  const auto is_same = [&](const char* name) {
    return std::filesystem::exists(student / name) && std::filesystem::exists(teacher / name) &&
           megatrain::MappedFile(student / name).text() == megatrain::MappedFile(teacher / name).text();
  };
  return is_same("tokenizer.model") || is_same("tiktoken.model") || is_same("vocab.json");
}

/// Returns "" if every token id means the same to both models. The sizes of their tables do not matter.
std::string describe_difference_of_tokenizers(const ModelSource& student, const ModelSource& teacher) {
  // A plan needs no tokenizer, and a preset in it stands for the published model.
  const bool only_plans = student.request().use == ModelUse::planning;
  if (student.tokenizes() != teacher.tokenizes()) {
    if (only_plans) return "";
    return text("only the ", student.tokenizes() ? "student" : "teacher", " has a tokenizer");
  }
  if (!student.tokenizes()) return "";

  const std::optional<Vocabulary> of_student = read_vocabulary(student.folder());
  const std::optional<Vocabulary> of_teacher = read_vocabulary(teacher.folder());
  if (of_student && of_teacher) return describe_first_difference(of_student->ids, of_teacher->ids);
  if (only_plans || have_same_vocabulary_file(student.folder(), teacher.folder())) return "";
  return "they have no file of tokens in common";
}

}  // namespace

std::shared_ptr<const ModelSource> open_teacher(const Options& options, const ModelSource& student,
                                                Listener& listener) {
  const ModelRequest request = request_teacher(options.objective.distill, student.request());
  if (!request.source.name.empty()) {
    use_checkpoint(request.source.name, refuse_checkpoint_as_teacher);
    refuse_adapter_as_teacher(request.source.name);
  }
  std::shared_ptr<const ModelSource> teacher;
  try {
    teacher = std::make_shared<const ModelSource>(request, nullptr, listener);
  } catch (const UsageError& error) {
    throw UsageError(about_teacher(error.what()));
  }
  if (request.use != ModelUse::planning) check_adapter_base(*teacher, listener);
  refuse_teacher_among_outputs(*teacher, options.output.folder);

  const std::string difference = describe_difference_of_tokenizers(student, *teacher);
  if (difference.empty()) return teacher;
  throw UsageError(text("the teacher ", teacher->name(), " has another tokenizer than ", student.name(), ": ",
                        difference,
                        ". Their distributions can be compared only over the same tokens. Choose models that "
                        "share a tokenizer, or have the teacher write answers with megatrain generate, and "
                        "train on those"));
}

Notes note_teacher(const Workload& workload, Listener& listener) {
  if (!workload.has_teacher()) return {};
  return {{"--teacher",
           "a model with the fingerprint " + hash_identity(note_model(*workload.frozen_model, listener))}};
}

}  // namespace command
