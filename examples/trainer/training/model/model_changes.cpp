#include "training/model/model_changes.hpp"

#include "megatrain/io/models/added_tokens.hpp"
#include "megatrain/io/models/longer_context.hpp"
#include "training/stored/stored_run.hpp"
#include "training/support/text.hpp"

namespace command {

megatrain::Architecture with_added_tokens(const megatrain::Architecture& model,
                                          const std::filesystem::path& folder, const Options& options) {
  if (options.keep_vocabulary || folder.empty()) return model;
  const Index own = model.model().vocabulary();
  // A run that began without the rows can go on with no other table.
  if (options.resumed && options.resumed->integer("the model's vocab_size") == own) return model;
  const Index rows = megatrain::rows_for_added_tokens(folder);
  return rows > own ? model.with({{"vocab_size", rows}}) : model;
}

megatrain::Architecture with_context(const megatrain::Architecture& model, const Options& options) {
  try {
    return options.yarn ? megatrain::with_yarn(model, *options.yarn) : model;
  } catch (const megatrain::InvalidArgument& error) {
    throw UsageError(text("--yarn: ", error.what()));
  }
}

}  // namespace command
