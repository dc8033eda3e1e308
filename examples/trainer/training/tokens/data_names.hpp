// Finds the files behind the names in --data or --eval-data.
#pragma once

#include <vector>

#include "training/events/listener.hpp"
#include "training/tokens/data_request.hpp"

namespace command {

/// Returns the files of each of the request's names.
///
/// Training data loses the files that `held_out_names` leads to, by whichever path, so a name may be left
/// with no file. The function throws if all names are.
std::vector<Paths> find_named_files(const DataRequest& request, Listener& listener);

}  // namespace command
