// The records behind the names of --data or of --eval-data. They are token files, or prompts that the model
// is to answer, and the code that fits a run to its data need not know which.
#pragma once

#include <vector>

#include "megatrain/io/data/data_lengths.hpp"
#include "training/data/data.hpp"
#include "training/events/listener.hpp"
#include "training/tokens/data_request.hpp"
#include "training/tokens/token_notes.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// The records are read once, and can then be opened with any batch, as often as fitting the batch takes.
struct NamedRecords {
  /// It has the files or the prompts, and no options yet.
  DataSource source{};
  /// With `DataRequest::keeps_names_apart`, this has the number of files or of prompts behind each name.
  std::vector<Index> sizes_by_name{};
  megatrain::DataLengths lengths{};
  Index wanted_length = 0;  ///< See `LengthsOfData::wanted`.
  TokenNotes notes{};
  Notes remembered{};  ///< The run must store these, so that a resume finds the same tokens.
};

/// Finds and tokenizes what `request` names, which may take long. `others` is null, or has the run's other
/// records, whose Python processes then serve these too.
NamedRecords read_named_records(const DataRequest& request, const Workload& workload,
                                const NamedRecords* others, Listener& listener);

}  // namespace command
