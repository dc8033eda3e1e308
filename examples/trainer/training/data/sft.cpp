// --objective sft: the mean cross-entropy of the targets.
#include "cli/reports/progress.hpp"
#include "megatrain/io/data/dataset.hpp"
#include "training/data/data.hpp"
#include "training/support/text.hpp"

namespace command {
namespace {

class SftData final : public Data {
 public:
  SftData(const std::vector<std::filesystem::path>& files, const megatrain::DatasetOptions& options)
      : set_(files, options) {}

  [[nodiscard]] const megatrain::DatasetSummary& summary() const override { return set_.summary(); }
  [[nodiscard]] const megatrain::DatasetOptions& options() const override { return set_.options(); }
  [[nodiscard]] Index most_sequences(Index /*steps*/) const override { return set_.options().batch_size; }
  [[nodiscard]] std::vector<megatrain::Token> first_tokens() const override {
    return set_.evaluation_batch(0).tokens;
  }

  [[nodiscard]] megatrain::BatchMakeup makeup() const override {
    const megatrain::DatasetSummary& s = summary();
    const auto tokens = static_cast<double>(s.tokens + s.padding);
    return {static_cast<double>(s.targets) / tokens, tokens / static_cast<double>(s.samples + s.windows)};
  }

  [[nodiscard]] std::string describe(std::string_view label) const override {
    const megatrain::DatasetSummary& s = summary();
    std::string lines =
        field(label, text(counted(s.tokens, "token"), byte_level ? " (bytes of text)" : "", " in ",
                          counted(s.rows, "sequence"),
                          s.unused_tokens > 0 ? ", " + grouped(s.unused_tokens) + " left over" : ""));
    if (s.samples + s.dropped > 0) {
      const std::string padding =
          percent(static_cast<double>(s.padding), static_cast<double>(s.tokens + s.padding));
      lines += field("", text(counted(s.samples, "sample"), ", ", grouped(s.truncated), " truncated, ",
                              grouped(s.dropped), " dropped; ", counted(s.targets, "target"), "; ", padding,
                              " padding"));
    }
    if (s.excluded_samples > 0)
      lines +=
          field("", counted(s.excluded_samples, "sample") + " taken out, which the held-out data has too");
    if (s.excluded_tokens > 0)
      lines += field(
          "", counted(s.excluded_tokens, "token") + " of text taken out, which the held-out data has too");
    return lines;
  }

  [[nodiscard]] Step step(Index number) const override {
    return [batch = set_.batch(number)](Engine& engine, double learning_rate, Figures&) {
      return engine.step(batch, learning_rate, {});
    };
  }

  Scores evaluate(Engine& engine) const override {
    const Tally sums = tally(engine);
    return {.loss = sums.loss_sum / static_cast<double>(sums.targets), .targets = sums.targets};
  }

  Tally tally(Engine& engine) const override {
    Tally sums = tally_of_cuts(summary());
    for_each_batch("evaluating", set_.evaluation_batches(), [&](Index number) {
      const megatrain::Evaluation part = engine.evaluate(set_.evaluation_batch(number));
      sums.loss_sum += part.loss_sum;
      sums.targets += part.targets;
      sums.correct_targets += part.correct;
    });
    return sums;
  }

 private:
  [[nodiscard]] std::uint64_t whole_fingerprint() const override { return set_.fingerprint(); }
  [[nodiscard]] std::uint64_t sampled_fingerprint() const override { return set_.sampled_fingerprint(); }

  megatrain::Dataset set_;
};

}  // namespace

std::unique_ptr<Data> open_for_sft(const std::vector<std::filesystem::path>& files,
                                   const megatrain::DatasetOptions& options) {
  return std::make_unique<SftData>(files, options);
}

}  // namespace command
