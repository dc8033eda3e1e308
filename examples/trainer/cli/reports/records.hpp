// The command's JSON: metrics, traces and plans. A number that is not finite becomes null.
#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "megatrain/models/mixture.hpp"
#include "training/data/data.hpp"

namespace command {

using megatrain::Index;

/// One line of metrics.jsonl.
struct StepRecord {
  Index step = 0;
  megatrain::StepResult result{};
  double lr = 0;
  double seconds = 0;  ///< Wall time, with building the batch, without evaluation and logging.
  double flops_per_token = 0;
  double predicted_seconds = 0;
  Index planned_gpu_bytes = 0;
  Index planned_host_bytes = 0;
  Usage usage{};
  Figures figures{};  ///< The objective's own.
  std::optional<Scores> evaluation{};
  std::optional<Scores> initial_evaluation{};  ///< Before step 1, whose line has it.
  std::optional<megatrain::ExpertLoad> experts{};

  [[nodiscard]] double tokens_per_second() const { return static_cast<double>(result.tokens) / seconds; }
  [[nodiscard]] double tflops() const { return tokens_per_second() * flops_per_token / 1e12; }
};

/// A file that is complete after every write, and whose failures name it.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path, std::ios::openmode mode = std::ios::trunc);

  /// The next write goes over `ending`.
  void write(const std::string& content, const std::string& ending = "");

  /// Makes what was written durable.
  void sync() const;
  /// Syncs, and replaces the file at `path`.
  void rename(const std::filesystem::path& path);

 private:
  void check() const;

  std::filesystem::path path_;
  std::ofstream file_;
};

/// After a failure or a kill, the file is either as it was or complete.
void replace_file(const std::filesystem::path& path, const std::string& content);

/// A timeline in the JSON of Chrome's trace events, which Perfetto opens. Each lane is a named thread.
class TraceFile {
 public:
  /// Throws if the file cannot be made, or exists and is not a trace.
  static void check_target(const std::filesystem::path& path);

  explicit TraceFile(const std::filesystem::path& path);
  void append(const std::vector<megatrain::TimelineSpan>& spans);

 private:
  OutputFile file_;
  std::map<std::string, Index> lanes_;
};

/// Their fields in the metrics, each name behind `prefix`.
Figures figures_of(const Scores& scores, const std::string& prefix);
/// "  reward_margin 0.120", for each.
std::string describe_figures(const Figures& figures);
/// The loss, and the others behind it.
std::string describe_scores(const Scores& scores);

std::string metrics_json(const StepRecord& record);

class Job;
std::string plan_json(const Job& job, const megatrain::Forecast& forecast, std::optional<Index> steps);

}  // namespace command
