// Rows for the tokens that were added to a model's tokenizer after its training. This header needs
// nlohmann/json.
#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "megatrain/io/models/architecture.hpp"
#include "megatrain/memory/tensor_source.hpp"

namespace megatrain {
namespace detail {

/// Null if the file is missing or no JSON: whatever tokenizes with it says so.
inline Json read_tokenizer_file(const std::filesystem::path& file) {
  if (std::error_code error; !std::filesystem::is_regular_file(file, error)) return nullptr;
  // The vocabulary and the merges would take hundreds of megabytes.
  const auto is_wanted = [](int depth, Json::parse_event_t event, const Json& key) {
    return depth != 1 || event != Json::parse_event_t::key || key != "model";
  };
  Json root = Json::parse(std::ifstream(file), is_wanted, false);
  return root.is_object() ? root : Json();
}

/// A tensor with a row for each token, as it is stored.
struct StoredTable {
  Param tensor;
  std::once_flag averaged{};
  std::vector<float> mean{};

  void average(const TensorSource& source) {
    const Index width = tensor.size() / tensor.shape[0];
    std::vector<double> sums(static_cast<std::size_t>(width));
    std::vector<float> rows;
    for (Index at = 0; at < tensor.size(); at += count(rows)) {
      rows.resize(static_cast<std::size_t>(std::min(64 * width, tensor.size() - at)));
      source(tensor, at, view_of(rows));
      for (std::size_t i = 0; i < rows.size(); ++i) sums[i % sums.size()] += rows[i];
    }
    for (const double sum : sums)
      mean.push_back(static_cast<float>(sum / static_cast<double>(tensor.shape[0])));
  }
};

}  // namespace detail

/// How many rows a table needs for the added tokens of the tokenizer in `folder`; 0 if it has none.
inline Index rows_for_added_tokens(const std::filesystem::path& folder) {
  Index rows = 0;
  const auto note = [&](const detail::Json& id) {
    if (id.is_number_unsigned())
      rows = std::max(rows, std::min(id.get<Index>(), detail::most_table_rows) + 1);
  };
  const detail::Json tokenizer = detail::read_tokenizer_file(folder / "tokenizer.json");
  for (const detail::Json& token : detail::member(tokenizer, "added_tokens"))
    note(detail::member(token, "id"));
  for (const detail::Json& id : detail::read_tokenizer_file(folder / "added_tokens.json")) note(id);
  const detail::Json config = detail::read_tokenizer_file(folder / "tokenizer_config.json");
  for (const auto& token : detail::member(config, "added_tokens_decoder").items())
    note(detail::Json::parse(token.key(), nullptr, false));
  return rows;
}

/// The `weights` of a model of the architecture `stored`, for that model with another vocabulary. New rows
/// of the embedding and of an untied head are the mean of the old, around which transformers draws them too.
/// If `stored` ties its head, a head that is asked for has the embedding's values.
inline TensorSource with_mean_rows(TensorSource weights, const Architecture& stored) {
  const auto tables = std::make_shared<std::map<std::string, detail::StoredTable>>();
  const Index vocabulary = stored.model().vocabulary();
  for (const Param& tensor : tensors_in(stored.layouts())) {
    if (!tensor.is_in_tower && tensor.shape.front() == vocabulary) (*tables)[tensor.name].tensor = tensor;
  }
  if (const LossHead& head = stored.model().head; head.tied)
    (*tables)[head.name].tensor = stored.layouts().front().params().front();
  return [weights = std::move(weights), tables](const Param& tensor, Index offset, HostView<float> values) {
    const auto found = tables->find(tensor.name);
    if (found == tables->end() || tensor.shape.size() != 2 ||
        tensor.shape[1] != found->second.tensor.shape.back())
      return weights(tensor, offset, values);
    detail::StoredTable& table = found->second;
    const Index old = std::clamp<Index>(table.tensor.size() - offset, 0, values.size);
    if (old > 0) weights(table.tensor, offset, values.first(old));
    if (old < values.size) std::call_once(table.averaged, [&] { table.average(weights); });
    for (Index i = old; i < values.size; ++i)
      values[i] = table.mean[static_cast<std::size_t>(offset + i) % table.mean.size()];
  };
}

}  // namespace megatrain
