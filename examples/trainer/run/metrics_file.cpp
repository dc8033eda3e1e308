#include "run/metrics_file.hpp"

#include <array>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>

#include "reports/records.hpp"
#include "reports/text.hpp"

namespace command {
namespace {

/// A line that is too long to be a step's comes back empty. False at the end of the file.
bool read_line(std::istream& in, std::string& line) {
  std::array<char, 4096> buffer{};
  line = in.getline(buffer.data(), buffer.size()) ? buffer.data() : "";
  if (in.gcount() == 0 || in.bad()) return false;
  if (in.fail()) {
    in.clear();
    in.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return true;
}

}  // namespace

void rewind_metrics(const std::filesystem::path& path, Index step,
                    const std::function<std::optional<Scores>()>& evaluate,
                    const std::function<void(Index, double)>& seen) {
  std::ifstream in(path, std::ios::binary);
  OutputFile kept(path.string() + ".partial");
  Index last = 0;
  Index lines = 0;
  for (std::string line; last < step && read_line(in, line);) {
    auto record = nlohmann::ordered_json::parse(line, nullptr, false);
    if (!record.is_object() || !record["step"].is_number_integer()) continue;
    const Index number = record["step"];
    if (number <= last || number > step) continue;
    if (number == step && !record.contains("eval_loss")) {
      if (const auto scores = evaluate()) {
        for (const auto& [name, value] : figures_of(*scores, "eval_")) record[name] = value;
        line = record.dump();
      }
    }
    if (record["initial_eval_loss"].is_number()) seen(0, record["initial_eval_loss"]);
    if (record["eval_loss"].is_number()) seen(number, record["eval_loss"]);
    kept.write(line + '\n');
    last = number;
    ++lines;
  }
  if (in.bad() || (!in.is_open() && std::filesystem::exists(path)))
    throw megatrain::IoError("cannot read " + path.string());
  kept.rename(path);
  if (lines < step)
    warn(text(path.string(), " lacks ", step - lines, " of the ", counted(step, "step"), " so far"));
}

}  // namespace command
