// --objective sft: the loss is the mean cross-entropy of the targets, in text and in samples alike.
#include <utility>

#include "megatrain/io/data/dataset.hpp"
#include "training/data/objectives.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

class SftData final : public Data {
 public:
  explicit SftData(const DataSource& source) : Data(source), dataset_(source.files, source.options) {}

  [[nodiscard]] const megatrain::DatasetOptions& options() const override { return dataset_.options(); }
  [[nodiscard]] const megatrain::DatasetSummary& summary() const override { return dataset_.summary(); }

  [[nodiscard]] std::vector<std::string> describe() const override {
    const megatrain::DatasetSummary& counts = summary();
    const std::string left_over =
        counts.unused_tokens > 0 ? ", " + grouped(counts.unused_tokens) + " left over" : "";
    std::vector<std::string> lines{text(counted(counts.tokens, "token"),
                                        byte_level() ? " (bytes of text)" : "", " in ",
                                        counted(counts.rows, "sequence"), left_over)};
    if (counts.samples + counts.dropped > 0) {
      const std::string padding =
          percent(static_cast<double>(counts.padding), static_cast<double>(counts.tokens + counts.padding));
      lines.push_back(text(counted(counts.samples, "sample"), ", ", grouped(counts.truncated), " truncated, ",
                           grouped(counts.dropped), " dropped; ", counted(counts.targets, "target"), "; ",
                           padding, " padding"));
    }
    if (counts.excluded_samples > 0)
      lines.push_back(counted(counts.excluded_samples, "sample") +
                      " taken out, which the held-out data has too");
    if (counts.excluded_tokens > 0) {
      lines.push_back(counted(counts.excluded_tokens, "token") +
                      " of text taken out, which the held-out data has too");
    }
    return lines;
  }

  [[nodiscard]] std::vector<megatrain::Token> first_tokens() const override {
    return dataset_.evaluation_batch(0).tokens;
  }

  [[nodiscard]] Index most_sequences(Index /*steps*/) const override { return options().batch_size; }

  [[nodiscard]] megatrain::BatchMakeup makeup() const override {
    const megatrain::DatasetSummary& counts = summary();
    const auto tokens = static_cast<double>(counts.tokens + counts.padding);
    // To attention, a window of text is one sample.
    return {.target_share = static_cast<double>(counts.targets) / tokens,
            .sample_length = tokens / static_cast<double>(counts.samples + counts.windows)};
  }

  [[nodiscard]] Step step(Index number, Engine& /*engine*/) override {
    return [batch = load_batch(number)](Engine& engine, double learning_rate, Figures& /*figures*/) mutable {
      return engine.run(calls::Step{.batch = std::move(batch), .learning_rate = learning_rate});
    };
  }

  Scores evaluate(Engine& engine, const BatchLoop& loop) const override {
    const Tally sums = tally(engine, loop);
    return {.loss = sums.loss_sum / static_cast<double>(sums.targets), .targets = sums.targets};
  }

  Tally tally(Engine& engine, const BatchLoop& loop) const override {
    Tally sums = tally_of_cuts(summary());
    loop.run("evaluating", dataset_.evaluation_batches(), [&](Index number) {
      const megatrain::Evaluation of_batch = engine.run(calls::Evaluate{load_evaluation_batch(number)});
      sums.loss_sum += of_batch.loss_sum;
      sums.targets += of_batch.targets;
      sums.correct_targets += of_batch.correct;
    });
    return sums;
  }

 private:
  [[nodiscard]] std::uint64_t whole_fingerprint() const override { return dataset_.fingerprint(); }
  [[nodiscard]] std::uint64_t sampled_fingerprint() const override { return dataset_.sampled_fingerprint(); }

  // These two return a batch with its pixels, and have those of the next one decoded meanwhile.

  [[nodiscard]] megatrain::Batch load_batch(Index step) const {
    megatrain::Batch batch = dataset_.batch(step);
    if (has_images())
      batch.images = image_loader().load(dataset_.pictures(step), dataset_.pictures(step + 1));
    return batch;
  }

  [[nodiscard]] megatrain::Batch load_evaluation_batch(Index index) const {
    megatrain::Batch batch = dataset_.evaluation_batch(index);
    if (!has_images()) return batch;
    const Index next = (index + 1) % dataset_.evaluation_batches();
    batch.images =
        image_loader().load(dataset_.evaluation_pictures(index), dataset_.evaluation_pictures(next));
    return batch;
  }

  megatrain::Dataset dataset_;
};

}  // namespace

std::unique_ptr<Data> open_for_sft(const DataSource& source, const ObjectiveOptions& /*options*/) {
  return std::make_unique<SftData>(source);
}

}  // namespace command
