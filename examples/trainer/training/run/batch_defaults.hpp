// Chooses the batch before the data is known. batch_fitting.hpp then fits it to the data.
#pragma once

#include "training/events/listener.hpp"
#include "training/model/model_source.hpp"
#include "training/options/options.hpp"
#include "training/tokens/data_request.hpp"
#include "training/workload/workload.hpp"

namespace command {

/// What a batch is chosen by, apart from the data.
struct BatchRules {
  const ModelSource* model = nullptr;
  BatchSpec usual{};  ///< The model's batch for plenty of data whose samples are short.
  Index ranks = 1;    ///< Each rank needs a row of the batch.
  RecordKind records = RecordKind::samples;
  Index sequences_per_record = 1;   ///< Each unit of --batch-size fills at most so many sequences.
  Index least_batch_size = 1;       ///< No default is below this.
  bool chooses_seq_len = false;     ///< Whether --seq-len was left out.
  bool chooses_batch_size = false;  ///< Whether --batch-size was left out.
};

/// `model` must outlive the result.
BatchRules batch_rules(const Options& options, const ModelSource& model, const ObjectiveOptions& objective);

/// Returns whether the model is one of the presets for trying things out.
bool is_tiny_preset(const ModelOptions& model);

/// Returns the batch that was typed. What was not typed is that of the resumed run, or else the usual value.
BatchSpec initial_batch(const BatchOptions& typed, const BatchRules& rules, Listener& listener);

/// Returns the batch size at which sequences of `seq_len` give a step about as many tokens as `other` has. It
/// is never above that of `other`, unless `least` is.
Index batch_size_at(Index seq_len, const BatchSpec& other, Index least);

/// Refuses a step that is too large, and sequences that are longer than the model can take.
void check_batch(const BatchSpec& batch, const BatchRules& rules, Listener& listener);

/// Returns `options` with every option of the batch spelled out.
Options with_batch(Options options, const BatchSpec& batch);

}  // namespace command
