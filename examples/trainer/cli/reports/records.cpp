#include "cli/reports/records.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <nlohmann/json.hpp>
#include <string_view>
#include <system_error>
#include <utility>

#include "cli/folder/run_folder.hpp"
#include "training/support/text.hpp"
#include "training/workload/workload.hpp"

namespace command {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr std::string_view trace_start =
    R"({"traceEvents":[{"ph":"M","pid":1,"name":"process_name","args":{"name":"megatrain"}})";
constexpr const char* trace_end = "\n]}\n";

/// Names come from paths and drivers, and need not be UTF-8.
std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

[[noreturn]] void fail_to_write(const fs::path& path, int cause) {
  const std::string message = "cannot write " + path.string() + ": " + std::generic_category().message(cause);
  if (cause == ENOSPC || cause == EDQUOT) throw megatrain::DiskFull(message);
  throw megatrain::IoError(message);
}

Json allocations_json(const std::vector<megatrain::Allocation>& allocations) {
  Json list = Json::array();
  for (const auto& [name, bytes] : allocations) list.push_back({{"name", name}, {"bytes", bytes}});
  return list;
}

const char* name_of(megatrain::Tier tier) {
  if (tier == megatrain::Tier::disk) return "disk";
  return tier == megatrain::Tier::host ? "host" : "gpu";
}

const char* updater_of(const megatrain::TilePlan& tile) {
  using megatrain::UpdateSite;
  if (tile.tier == megatrain::Tier::device || tile.update == UpdateSite::device) return "gpu";
  return tile.update == UpdateSite::host ? "host" : "shared";
}

Json rates_json(const megatrain::Machine& m) {
  return {{"machine", m.name},
          {"measured", m.measured},
          {"bf16_flops", m.bf16_flops},
          {"fp32_flops", m.fp32_flops},
          {"fp8_flops", m.fp8_flops},
          {"memory_bandwidth", m.memory_bandwidth},
          {"link_bandwidth", m.link_bandwidth},
          {"busy_link_bandwidth", m.busy_link_bandwidth},
          {"host_updates", m.host_updates},
          {"peer_bandwidth", m.gpus > 1 ? Json(m.peer_rate()) : Json()}};
}

Json placements_json(const megatrain::Plan& plan) {
  Json list = Json::array();
  for (const megatrain::TilePlan& tile : plan.tiles) {
    list.push_back({{"tile", list.size()},
                    {"weights", name_of(tile.tier)},
                    {"update", updater_of(tile)},
                    {"save_level", tile.save_level},
                    {"activations", name_of(tile.activations)}});
    if (tile.resident_segments > 0) list.back()["resident_segments"] = tile.resident_segments;
  }
  return list;
}

}  // namespace

OutputFile::OutputFile(fs::path path, std::ios::openmode mode)
    : path_(std::move(path)), file_(path_, mode | std::ios::binary) {
  check();
}

void OutputFile::write(const std::string& content, const std::string& ending) {
  file_ << content << ending << std::flush;
  if (!ending.empty()) file_.seekp(-std::ssize(ending), std::ios::cur);
  check();
}

void OutputFile::sync() const {
  const int id = ::open(path_.c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC);
  if (id < 0) return;  // It was moved or removed, which is no reason to fail a checkpoint.
  const int cause = ::fsync(id) == 0 ? 0 : errno;
  ::close(id);
  if (cause == 0 || cause == EINVAL || cause == ENOTSUP) return;
  fail_to_write(path_, cause);
}

void OutputFile::rename(const fs::path& path) {
  sync();
  fs::rename(path_, path);
  path_ = path;
}

void OutputFile::check() const {
  if (!file_) fail_to_write(path_, errno);
}

void replace_file(const fs::path& path, const std::string& content) {
  OutputFile partial(path.string() + ".partial");
  partial.write(content);
  partial.rename(path);
}

void TraceFile::check_target(const fs::path& path) {
  require_writable(fs::absolute(path).parent_path(), "--trace");
  if (!fs::exists(path)) return;
  if (fs::is_regular_file(path)) {
    std::string start(trace_start.size(), '\0');
    std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
    if (start == trace_start || fs::is_empty(path)) return;
  }
  throw megatrain::IoError(path.string() + " exists and is not a trace; give --trace another name");
}

TraceFile::TraceFile(const fs::path& path) : file_(path) { file_.write(std::string(trace_start), trace_end); }

void TraceFile::append(const std::vector<megatrain::TimelineSpan>& spans) {
  std::string events;
  const auto add = [&](const Json& event) { events += ",\n" + dump(event); };
  const auto microseconds = [](double seconds) { return std::round(seconds * 1e9) / 1e3; };
  for (const megatrain::TimelineSpan& span : spans) {
    const auto [lane, is_new] = lanes_.try_emplace(span.lane, std::ssize(lanes_) + 1);
    const Index thread = lane->second;
    if (is_new) {
      add({{"ph", "M"},
           {"pid", 1},
           {"tid", thread},
           {"name", "thread_name"},
           {"args", {{"name", span.lane}}}});
    }
    add({{"ph", "X"},
         {"pid", 1},
         {"tid", thread},
         {"name", span.name},
         {"ts", microseconds(span.begin)},
         {"dur", microseconds(span.end - span.begin)}});
  }
  file_.write(events, trace_end);
}

Figures figures_of(const Scores& scores, const std::string& prefix) {
  Figures all{{prefix + "loss", scores.loss}};
  for (const auto& [name, value] : scores.others) all.emplace_back(prefix + name, value);
  return all;
}

std::string describe_figures(const Figures& figures) {
  std::string all;
  for (const auto& [name, value] : figures) all += text("  ", name, ' ', fixed(value, 3));
  return all;
}

std::string describe_scores(const Scores& scores) {
  return fixed(scores.loss, 4) + describe_figures(scores.others);
}

std::string metrics_json(const StepRecord& record) {
  const megatrain::StepResult& result = record.result;
  const megatrain::TimeSplit& time = result.time;
  Json line{{"step", record.step},
            {"loss", result.loss},
            {"grad_norm", result.grad_norm},
            {"lr", record.lr},
            {"tokens", result.tokens},
            {"seconds", record.seconds},
            {"tokens_per_s", record.tokens_per_second()},
            {"tflops", record.tflops()},
            {"gpu_wait_s", time.upload_wait + time.optimizer_wait + time.download_wait + time.disk_wait},
            {"gpu_bytes", record.usage.gpu_bytes},
            {"host_bytes", record.usage.peak_host_bytes},
            {"targets", result.targets},
            {"compute_s", time.compute},
            {"upload_wait_s", time.upload_wait},
            {"optimizer_wait_s", time.optimizer_wait},
            {"download_wait_s", time.download_wait},
            {"disk_wait_s", time.disk_wait},
            {"predicted_s", record.predicted_seconds},
            {"planned_gpu_bytes", record.planned_gpu_bytes},
            {"planned_host_bytes", record.planned_host_bytes}};
  if (result.skipped()) {
    line["skipped"] = true;
    line["updated_tiles"] = result.updated_tiles;
    line["tiles"] = result.tiles;
  }
  if (record.experts) {
    line["router_loss"] = record.experts->router_loss;
    line["expert_load"] = record.experts->largest;
  }
  const auto add = [&](const Figures& figures) {
    for (const auto& [name, value] : figures) line[name] = value;
  };
  add(record.figures);
  if (record.initial_evaluation) add(figures_of(*record.initial_evaluation, "initial_eval_"));
  if (record.evaluation) add(figures_of(*record.evaluation, "eval_"));
  return dump(line) + '\n';
}

std::string plan_json(const Job& job, const megatrain::Forecast& forecast, std::optional<Index> steps) {
  const Index tokens = job.sequences() * job.seq_len();
  const double seconds = forecast.fits ? forecast.step_seconds : NAN;
  return dump({{"model", job.model.name()},
               {"params", job.model.shape().parameters},
               {"trainable_params", job.model.shape().trainable},
               {"active_params", job.model.shape().active},
               {"fits", forecast.fits},
               {"problem", forecast.fits ? Json() : Json(forecast.problem)},
               {"backend", job.machine().is_gpu ? "cuda" : "cpu"},
               {"device", job.device ? Json(job.machine().name) : Json()},
               {"gpus", job.machine().gpus},
               {"dtype", job.options.dtype},
               {"matmul", job.options.matmul == "fp8" ? "fp8" : job.options.dtype},
               {"seq_len", job.seq_len()},
               {"batch_size", job.batch_size()},
               {"tokens_per_step", tokens},
               {"gpu_bytes", forecast.gpu_bytes},
               {"host_bytes", forecast.host_bytes},
               {"disk_bytes", forecast.disk_bytes},
               {"checkpoint_bytes", job.checkpoint_bytes()},
               {"gpu_budget", forecast.gpu_budget},
               {"host_budget", forecast.host_budget},
               {"disk_budget", forecast.disk_budget},
               {"flops_per_token", forecast.flops_per_token},
               {"predicted_step_seconds", seconds},
               {"predicted_tokens_per_s", static_cast<double>(tokens) / seconds},
               {"steps", steps ? Json(*steps) : Json()},
               {"predicted_total_seconds", steps ? static_cast<double>(*steps) * seconds : NAN},
               {"micro_batch", forecast.plan.micro_batch},
               {"waves", forecast.plan.waves},
               {"holds", forecast.plan.holds},
               {"ring_depth", forecast.plan.ring_depth},
               {"rates", rates_json(job.measured_machine())},
               {"gpu_allocations", allocations_json(forecast.gpu_allocations)},
               {"host_allocations", allocations_json(forecast.host_allocations)},
               {"disk_allocations", allocations_json(forecast.disk_allocations)},
               {"placements", placements_json(forecast.plan)}}) +
         '\n';
}

}  // namespace command
