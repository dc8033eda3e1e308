#include "job/model_changes.hpp"

#include <string>

#include "job/model_source.hpp"
#include "megatrain/io/checkpoints/checkpoint.hpp"
#include "megatrain/io/models/added_tokens.hpp"
#include "megatrain/io/models/longer_context.hpp"
#include "reports/text.hpp"

namespace command {
namespace {

/// A run that began with a table of `rows` can go on with no other.
bool resumes_with(const Options& options, Index rows) {
  bool same = false;
  if (!options.resume || options.out.empty()) return same;
  use_checkpoint(options.out, [&](const megatrain::Checkpoint& checkpoint) {
    const auto& notes = checkpoint.state().notes;
    const auto note = notes.find("the model's vocab_size");
    same = note != notes.end() && note->second == text(rows);
  });
  return same;
}

}  // namespace

megatrain::Architecture with_added_tokens(const megatrain::Architecture& model,
                                          const std::filesystem::path& folder, const Options& options) {
  if (options.keep_vocabulary) return model;
  const Index rows = megatrain::rows_for_added_tokens(folder);
  if (rows <= model.model().vocabulary() || resumes_with(options, model.model().vocabulary())) return model;
  return model.with({{"vocab_size", rows}});
}

megatrain::Architecture with_context(const megatrain::Architecture& model, const Options& options) {
  try {
    return options.yarn ? megatrain::with_yarn(model, *options.yarn) : model;
  } catch (const megatrain::InvalidArgument& error) {
    throw UsageError(text("--yarn: ", error.what()));
  }
}

void warn_of_frozen_rows(const std::vector<megatrain::Param>& tensors, Index vocabulary) {
  std::vector<std::string> frozen;
  for (const megatrain::Param& tensor : tensors) {
    if (tensor.group.frozen && tensor.shape.front() == vocabulary) frozen.push_back(tensor.name);
  }
  if (!frozen.empty())
    warn("the rows of the added tokens are frozen, so they learn nothing; add --unfreeze " +
         join(frozen, " "));
}

}  // namespace command
