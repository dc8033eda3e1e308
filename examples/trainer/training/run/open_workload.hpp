// The quick first half of resolving the options: it opens the model and the device, and reads no data.
#pragma once

#include <filesystem>

#include "training/events/listener.hpp"
#include "training/events/stop_request.hpp"
#include "training/model/model_request.hpp"
#include "training/ranks/orders.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// Returns the workload with a batch that is not yet fitted to any data. With a `checkpoint`, which must
/// outlive the result, the model is the one that was saved there.
///
/// Among several ranks only rank 0 calls this, and it has the others call `open_follower`. From then on,
/// every call to the workload's device reaches all ranks. `stop` must outlive that device.
Workload open_workload(const Options& options, const ModelRequest& request,
                       const megatrain::Checkpoint* checkpoint, Listener& listener, StopRequest& stop);

/// Opens the same for a rank other than 0, from that rank's own options and files, and reports nothing.
/// `checkpoint` is the folder that rank 0 has named, and may be empty.
FollowerSetup open_follower(const Options& options, ModelUse use, const std::filesystem::path& checkpoint);

}  // namespace command
