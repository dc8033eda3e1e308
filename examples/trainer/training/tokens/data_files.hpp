// From --data or --eval-data to `Data`.
#pragma once

#include <cstdint>
#include <memory>

#include "training/data/data.hpp"
#include "training/model/model_source.hpp"
#include "training/options/options.hpp"

namespace command {

class DataFiles {
 public:
  enum class Role : std::uint8_t { training, held_out };

  /// Finds the files behind `names`, tokenizes those that need it, and checks them against the model.
  DataFiles(const std::vector<std::string>& names, Role role, const Options& options,
            const ModelSource& model);

  /// The token files, or texts that are read as bytes, in order. No group is empty. With --data-weights, and
  /// for the verb `eval`, there is one group for each of `names`. Otherwise many names may share a group.
  [[nodiscard]] const std::vector<std::vector<std::filesystem::path>>& paths_by_name() const {
    return paths_by_name_;
  }
  [[nodiscard]] const TokenNotes& notes() const { return notes_; }
  /// Notes for `Data::remembered` of the training data, by which a resume finds the same tokens.
  [[nodiscard]] const std::map<std::string, std::string>& remembered() const { return remembered_; }

 private:
  std::vector<std::vector<std::filesystem::path>> paths_by_name_;
  std::map<std::string, std::string> remembered_;
  TokenNotes notes_;
};

}  // namespace command
