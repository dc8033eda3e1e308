// Rank 0 runs the command as a lone process does, and the others follow its orders. So it alone prepares
// data, reports and writes, and no verb knows of ranks.
#pragma once

#include <filesystem>

namespace command {

class Job;

/// On rank 0 of a team: has all ranks open `job`'s model and call its `open_device`. From then on, each call
/// of `job.device` or of its engines is an order. `checkpoint` is the one that the model comes from, if any.
/// It throws if the ranks have opened different models.
void lead(Job& job, const std::filesystem::path& checkpoint);
/// Lets the others go. It does nothing on any but rank 0 of a team.
void end_orders();

/// What the other ranks do in place of a verb. Returns their exit status.
int follow_orders(int argc, const char* const* argv);

}  // namespace command
