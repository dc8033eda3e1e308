// The way from the names in --data or --eval-data to files that a dataset can read. This is the entrance to
// the folder, whose other files each do one of its steps:
//
//     data_names.hpp         finds the user's files behind the names
//     data_preparation.hpp   finds their tokens in the cache, or has megatrain-prepare make them
//     token_notes.hpp        checks the token files against the model, and gathers what they say
//
// image_loader.hpp later gets the pixels of the pictures to which those files refer.
#pragma once

#include <vector>

#include "training/events/listener.hpp"
#include "training/model/model_source.hpp"
#include "training/support/notes.hpp"
#include "training/tokens/data_request.hpp"
#include "training/tokens/token_notes.hpp"

namespace command {

/// The prepared files of one request. Each is a token file, or a text whose bytes are its tokens.
class DataFiles {
 public:
  /// Finds the files, tokenizes those that need it, which may take long, and checks them against the model.
  DataFiles(const DataRequest& request, const ModelSource& model, Listener& listener);

  /// Returns the files in groups, none of which is empty. With `keeps_names_apart` there is one group for
  /// each name, in order. Otherwise many names may share a group.
  [[nodiscard]] const std::vector<Paths>& paths_by_name() const { return paths_by_name_; }
  /// Returns the files of all groups, in order.
  [[nodiscard]] Paths all_paths() const;

  [[nodiscard]] const TokenNotes& notes() const { return notes_; }
  /// Returns the notes that the run must store, so that a resume finds the same tokens.
  [[nodiscard]] const Notes& remembered() const { return remembered_; }

 private:
  std::vector<Paths> paths_by_name_;
  Notes remembered_;
  TokenNotes notes_;
};

}  // namespace command
