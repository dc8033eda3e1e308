// The weights that a run exports on its way: every so many steps, and the best so far.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "cli/folder/run_folder.hpp"
#include "training/engine/engine.hpp"
#include "training/saving/exports.hpp"

namespace command {

/// Writes an engine's weights, and tells the user.
void export_from(Engine& engine, const Export& result, const std::filesystem::path& folder,
                 const Provenance& provenance);

/// One that cannot be written gets a warning, since ending the run would lose more.
class Snapshots {
 public:
  /// The first three must outlive it. `format` is empty if the options ask for none. A snapshot always leaves
  /// `reserved_bytes` on the disk, for the final export.
  Snapshots(const Options& options, const RunFolder& folder, const std::optional<Export>& format,
            Index reserved_bytes)
      : options_(&options),
        folder_(&folder),
        format_(format ? &*format : nullptr),
        reserved_bytes_(reserved_bytes) {}

  /// Takes up the weights in best/, if they record that `run` wrote them and evaluated them on `data`.
  void find_best(const std::string& run, const std::string& data);

  /// Whether `write_due` would write these weights anywhere.
  [[nodiscard]] bool is_due(const Provenance& weights) const {
    return is_periodic(weights) || is_best(weights);
  }
  void write_due(Engine& engine, const Provenance& weights);
  /// The same for the step that a run resumes from, whose snapshot may be there already.
  void write_missing(Engine& engine, const Provenance& weights);

  /// A line for the user, or nothing.
  [[nodiscard]] std::string describe_best() const;

 private:
  [[nodiscard]] bool is_periodic(const Provenance& weights) const;
  [[nodiscard]] bool is_best(const Provenance& weights) const;
  void write_if_best(Engine& engine, const Provenance& weights);
  bool try_export(Engine& engine, const std::filesystem::path& folder, const Provenance& weights,
                  bool may_replace) const;

  const Options* options_;
  const RunFolder* folder_;
  const Export* format_;
  Index reserved_bytes_;
  std::optional<Provenance> best_;  // It always has an evaluation.
};

}  // namespace command
