// Matches the tensors in a folder with those of a model.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "megatrain/io/models/architecture.hpp"
#include "megatrain/io/models/hub_cache.hpp"
#include "megatrain/io/models/mxfp4.hpp"
#include "megatrain/io/safetensors_writer.hpp"
#include "megatrain/memory/parameter_store.hpp"

namespace megatrain::detail {

inline std::filesystem::path weights_file(const std::filesystem::path& folder) {
  for (const char* name : {single_weights_name, weights_index_name}) {  // In the order of transformers.
    if (is_present(folder / name)) return folder / name;
  }
  for (const char* name : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    require(!is_present(folder / name), folder.string(), " has its weights only as a pickle (", name,
            "), which is not read; load it with transformers and call save_pretrained to get safetensors");
  }
  throw IoError(concat(folder.string(), " has no weights: neither ", single_weights_name, " nor ",
                       weights_index_name, download_advice(folder)));
}

/// The folder's `architecture`, with its head tied where transformers would tie it. Most vision-language
/// configs tie by default, whatever their text model says. Published folders with a head of their own leave
/// the key out too, and transformers keeps that head. So without the key, the weights decide.
inline Architecture tied_as_stored(const Architecture& architecture, const std::filesystem::path& folder) {
  if (!architecture.leaves_tying_open()) return architecture;
  try {
    const SafetensorsReader weights(weights_file(folder));
    const auto is_head = [&](const StoredTensor& stored) {
      return architecture.text_name(stored.name) == "lm_head.weight";
    };
    if (std::ranges::any_of(weights.tensors(), is_head)) return architecture;
  } catch (const Error&) {
    return architecture;  // A plan needs no weights. Whatever does need them will report the fault.
  }
  return architecture.with({{"tie_word_embeddings", true}});
}

/// A folder's weights, checked against its configuration. Only headers are read on construction.
class ModelWeights {
 public:
  ModelWeights(const std::filesystem::path& folder, const Architecture& architecture)
      : folder_(folder.string()), reader_(std::make_shared<SafetensorsReader>(open(folder))) {
    for (const StoredTensor& stored : reader_->tensors()) {
      const auto name = architecture.text_name(stored.name);
      if (!name) others_.push_back(stored);
      require(!name || by_text_name_.emplace(*name, &stored).second, folder_, " has the tensor ",
              excerpt(stored.name), " under two names");
    }
    const std::vector<Param> tensors = tensors_of(architecture.model().layouts());
    const bool tied = architecture.model().head.tied;
    const StoredTensor* head = find(head_name);
    require(tied || head != nullptr, folder_, " has no tensor '", head_name,
            "', and config.json does not tie it to the embedding (tie_word_embeddings)");

    std::set<const StoredTensor*> used{head};
    for (const Param& tensor : tensors) {
      const StoredTensor* stored = find(tensor.name);
      if (tied && &tensor == &tensors.front() && head != nullptr) {
        check(tensor, head);
        if (stored == nullptr) stored = head;  // Either name may be the one that was kept.
        if (stored != head) tied_copies_ = {stored, head};
      }
      const auto& fused = architecture.composition().fused;
      const auto slice = stored == nullptr ? fused.find(tensor.name) : fused.end();
      if (slice == fused.end()) check(tensor, stored);
      const Source& source = sources_[tensor.name] =
          slice == fused.end() ? Source{stored, tensor.shape}
                               : within(tensor, slice->second, architecture.family());
      used.insert({source.stored, source.scales});
      if (const auto whole = fused.find(tensor.name); whole != fused.end()) {
        const std::string &own = whole->second.name, &found = source.stored->name;
        fused_names_[own] = found.substr(0, found.rfind("layers.")) + own.substr(own.find("layers."));
      }
    }
    for (const auto& [name, stored] : by_text_name_) {
      require(used.contains(stored) || is_buffer(name), folder_, " has the tensor ", excerpt(stored->name),
              ", for which the model in config.json has no place");
    }
  }

  /// Reads both copies of a tied weight, if there are two.
  void check_tied_copies() const {
    const auto [table, head] = tied_copies_;
    if (table == nullptr) return;
    std::vector<TensorPiece> pieces;
    cut_into_pieces(pieces, 0, table->size);
    for (const TensorPiece& piece : pieces) {
      require(read(*table, piece) == read(*head, piece), folder_, ": config.json ties '", head_name, "' to '",
              table->name, "', but their values differ; set tie_word_embeddings to false to train both");
    }
  }

  /// Makes an export keep this folder's names, and the tensors that are no part of the text model.
  [[nodiscard]] SafetensorsOptions export_options() const {
    SafetensorsOptions options{.carried = others_, .carried_from = reader_};
    for (const auto& [name, source] : sources_) {
      if (source.stored != find(head_name) || name == head_name) options.renamed[name] = source.stored->name;
    }
    for (const auto& [name, stored] : fused_names_) options.renamed[name] = stored;
    return options;
  }

  void read(const Param& tensor, Index offset, HostView<float> values) const {
    const Source& source = source_of(tensor);
    if (source.scales == nullptr) return read(*source.stored, source.offset + offset, values);
    mxfp4_->read(*reader_, *source.stored, *source.scales, source.offset + offset, values);
    check_finite(*source.stored, source.offset + offset, values);
  }

  /// Sets all but LoRA's adapters. Trained token rows get the values of their table.
  void load(ParameterStore& store, int threads) const {
    const std::vector<Param>& tensors = store.tensors();
    std::vector<TensorPiece> pieces;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (tensors[i].is_adapter && !tensors[i].rows_of) continue;
      if (!tensors[i].is_adapter) static_cast<void>(source_of(tensors[i]));
      cut_into_pieces(pieces, i, tensors[i].size());
    }
    const TensorSource source = with_table_rows(
        [this](const Param& tensor, Index offset, HostView<float> values) { read(tensor, offset, values); });
    ThreadPool(io_threads(threads)).parallel_for(count(pieces), 1, [&](Index i, Index /*end*/) {
      const TensorPiece& piece = pieces[static_cast<std::size_t>(i)];
      std::vector<float> values(static_cast<std::size_t>(piece.size));
      source(tensors[piece.tensor], piece.offset, view_of(values));
      store.write(tensors[piece.tensor].name, piece.offset, view_of(values));
    });
  }

 private:
  static constexpr std::string_view head_name = "lm_head.weight";

  /// Where one of the model's tensors lies: in a stored one of its own, or within a fused one.
  struct Source {
    const StoredTensor* stored = nullptr;
    std::vector<Index> shape{};
    Index offset = 0;
    const StoredTensor* scales = nullptr;  // If it is in MXFP4.
  };

  [[nodiscard]] Source within(const Param& tensor, const TensorSlice& slice, const Family& family) const {
    const StoredTensor* whole = find(slice.name);
    const StoredTensor* blocks = find(slice.name + "_blocks");
    if (whole != nullptr || blocks == nullptr || !family.reads_mxfp4) {
      check(whole != nullptr || family.stores_fused ? Param{slice.name, slice.shape} : tensor, whole);
      return {whole, tensor.shape, slice.offset};
    }
    const StoredTensor* scales = find(slice.name + "_scales");
    if (scales == nullptr) check({slice.name + "_scales", {}}, nullptr);
    Mxfp4Reader::check(*blocks, *scales, slice.shape, folder_);
    return {blocks, tensor.shape, slice.offset, scales};
  }

  [[nodiscard]] const Source& source_of(const Param& tensor) const {
    const auto found = sources_.find(tensor.name);
    if (found == sources_.end() || found->second.shape != tensor.shape)
      check(tensor, found == sources_.end() ? nullptr : found->second.stored);
    return found->second;
  }

  static SafetensorsReader open(const std::filesystem::path& folder) {
    const std::filesystem::path file = weights_file(folder);
    try {
      return SafetensorsReader(file);
    } catch (const IoError& error) {
      throw IoError(error.what() + download_advice(folder));
    }
  }

  /// Causal masks and RoPE frequencies, which older files store and every reader computes anew.
  static bool is_buffer(std::string_view name) {
    return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
           name.ends_with("rotary_emb.inv_freq");
  }

  /// A model saved without its head lacks the first part of each name.
  [[nodiscard]] const StoredTensor* find(std::string_view name) const {
    auto found = by_text_name_.find(name);
    if (found == by_text_name_.end() && (name.starts_with("transformer.") || name.starts_with("model.")))
      found = by_text_name_.find(name.substr(name.find('.') + 1));
    return found == by_text_name_.end() ? nullptr : found->second;
  }

  void check(const Param& tensor, const StoredTensor* stored) const {
    if (stored == nullptr)
      throw InvalidArgument(concat(folder_, " has no tensor '", tensor.name, "', which the model needs"));
    require(is_readable_type(stored->type), folder_, ": tensor '", stored->name, "' is ", stored->type,
            ", and only F32, F16 and BF16 can be trained; use the unquantized model");
    require(stored->shape == tensor.shape, folder_, ": tensor '", stored->name, "' has the shape ",
            excerpt(stored->shape), ", where config.json calls for ", excerpt(tensor.shape));
  }

  void read(const StoredTensor& stored, Index offset, HostView<float> values) const {
    reader_->read(stored.name, offset, values);
    check_finite(stored, offset, values);
  }

  void check_finite(const StoredTensor& stored, Index offset, HostView<float> values) const {
    const float* bad = std::ranges::find_if(values, [](float x) { return !std::isfinite(x); });
    require(bad == values.end(), folder_, ": element ", offset + (bad - values.begin()), " of tensor '",
            stored.name, "' is infinite or NaN");
  }

  [[nodiscard]] std::vector<float> read(const StoredTensor& stored, const TensorPiece& piece) const {
    std::vector<float> values(static_cast<std::size_t>(piece.size));
    read(stored, piece.offset, view_of(values));
    return values;
  }

  std::string folder_;
  std::shared_ptr<const SafetensorsReader> reader_;
  std::shared_ptr<Mxfp4Reader> mxfp4_ = std::make_shared<Mxfp4Reader>();
  std::map<std::string, const StoredTensor*, std::less<>> by_text_name_;
  std::vector<StoredTensor> others_;
  std::map<std::string, Source> sources_;  // By the model's names.
  std::map<std::string, std::string>
      fused_names_;  // With this folder's prefix, whether or not it fuses them.
  std::pair<const StoredTensor*, const StoredTensor*> tied_copies_;
};

}  // namespace megatrain::detail
