// Reads the JSON that comes with the calls of a `HostTrainer`, whose declarations describe it.
#pragma once

#include <string>

#include "training/run/sample_trainer.hpp"

namespace command {

SampleNotes read_sample_notes(const std::string& json);

struct GenerateRequest {
  Prompts prompts{};
  AnswerRequest answers{};
};

/// Throws `UsageError` if an option has a wrong value.
GenerateRequest read_generate_request(const std::string& request, const PromptImages& images);

}  // namespace command
