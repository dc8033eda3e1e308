// Opens the teacher of a distillation, and tells it from all other models.
#pragma once

#include <memory>

#include "training/events/listener.hpp"
#include "training/support/notes.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// Opens the model that --teacher or --teacher-preset names. Throws `UsageError` unless a token id means the
/// same to it as to the `student`.
std::shared_ptr<const ModelSource> open_teacher(const Options& options, const ModelSource& student,
                                                Listener& listener);

/// Returns the teacher's share of a run's identity, which is empty without a teacher. The first call reads
/// all of the teacher's weights.
Notes note_teacher(const Workload& workload, Listener& listener);

}  // namespace command
