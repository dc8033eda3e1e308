// Matches the weights in a folder with the tensors of a model. This header needs nlohmann/json.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/io/models/architecture.hpp"
#include "megatrain/io/models/stored_weights.hpp"
#include "megatrain/memory/parameter_store.hpp"

namespace megatrain::detail {

/// The folder's `architecture`, with its head tied where transformers would tie it. Most vision-language
/// configs tie by default, whatever their text model says. Published folders with a head of their own leave
/// the key out too, and transformers keeps that head. So without the key, the weights decide.
inline Architecture tied_as_stored(const Architecture& architecture, const std::filesystem::path& folder) {
  if (!architecture.leaves_tying_open()) return architecture;
  try {
    const SafetensorsReader weights(weights_file(folder));
    const auto is_head = [&](const StoredTensor& stored) {
      return architecture.text_name(weight_with_codes_in(stored.name)) == "lm_head.weight";
    };
    if (std::ranges::any_of(weights.tensors(), is_head)) return architecture;
  } catch (const Error&) {
    return architecture;  // A plan needs no weights. Whatever does need them will report the fault.
  }
  return architecture.with({{"tie_word_embeddings", true}});
}

/// How a folder says that it is quantized: in config.json, or else in the file that ModelOpt puts beside it.
inline Quantization folder_quantization(const std::filesystem::path& folder,
                                        const Architecture& architecture) {
  const std::filesystem::path own_file = folder / "hf_quant_config.json";
  if (is_set(architecture.quantization_config()) || !is_present(own_file)) {
    return read_quantization(architecture.quantization_config(),
                             (folder / "config.json").string() + ": quantization_config.");
  }
  const Json root = parse_json_object(read_whole_file(own_file, most_config_bytes), own_file.string(),
                                      RepeatedKeys::last_wins);
  return read_quantization(member(root, "quantization"), own_file.string() + ": quantization.");
}

/// A folder's weights under the model's names. Construction checks that the folder has exactly the model's
/// tensors, in their shapes, and reads little more than the headers. Several threads may then read at once.
class ModelWeights {
 public:
  /// Where one of the model's tensors lies: in a stored weight of its own, or within a fused one.
  struct Source {
    const StoredWeight* stored = nullptr;
    std::vector<Index> shape{};  ///< The model's.
    Index offset = 0;            ///< The elements of the stored weight that come before it.
    bool transposed = false;     ///< The model has it as [inputs, outputs].

    /// Its first row within a quantized weight.
    [[nodiscard]] Index first_row() const { return offset / stored->shape().back(); }
  };

  ModelWeights(const std::filesystem::path& folder, const Architecture& architecture)
      : architecture_(architecture),
        stored_(folder, folder_quantization(folder, architecture), transposed_in(architecture)) {
    for (const StoredWeight& weight : stored_.weights()) {
      const auto name = architecture.own_name(weight.name);
      if (!name) {
        others_.push_back(&weight);
      } else if (!by_own_name_.emplace(*name, &weight).second) {
        throw InvalidArgument(
            concat(stored_.folder(), " has the tensor ", excerpt(weight.name), " under two names"));
      }
    }
    const bool tied = architecture.model().head.tied;
    require(tied || head() != nullptr, stored_.folder(), " has no tensor '", head_name,
            "', and config.json does not tie it to the embedding (tie_word_embeddings)");

    const TensorList tensors = tensors_in(architecture.layouts());
    for (const Param& tensor : tensors) {
      const bool is_tied_table = tied && &tensor == &tensors.front().get();
      sources_[tensor.name] = is_tied_table ? locate_tied_table(tensor) : locate(tensor, architecture);
    }
    refuse_left_over();
  }

  [[nodiscard]] const Architecture& architecture() const { return architecture_; }
  [[nodiscard]] const StoredWeights& stored() const { return stored_; }
  /// Has each of the model's tensors, by its name.
  [[nodiscard]] const std::map<std::string, Source>& sources() const { return sources_; }
  /// The weights that are no part of the model, such as those of a tower that it goes without.
  [[nodiscard]] const std::vector<const StoredWeight*>& others() const { return others_; }
  /// Null if the folder does not store the head.
  [[nodiscard]] const StoredWeight* head() const { return find(head_name); }

  /// The checks that need more than the headers. Until they have passed, each call reads all scales, and both
  /// copies of a tied weight.
  void check_values(int threads = 0, const ByteProgress& progress = {}) const {
    if (values_are_checked_) return;
    stored_.check_scales(threads, progress);
    for (const StoredWeight* bias : unused_biases_) {
      const std::vector<float> values = read_piece(*bias, {0, 0, bias->size()});
      if (std::ranges::any_of(values, [](float value) { return value != 0; })) refuse_as_left_over(*bias);
    }
    const auto [table, copy] = tied_copies_;
    std::vector<TensorPiece> pieces;
    if (table != nullptr) cut_into_pieces(pieces, 0, table->size());
    for (const TensorPiece& piece : pieces) {
      require(read_piece(*table, piece) == read_piece(*copy, piece), stored_.folder(), ": config.json ties '",
              head_name, "' to '", table->name,
              "', but their values differ; set tie_word_embeddings to false to train both");
    }
    values_are_checked_ = true;
  }

  /// Works as a `TensorSource`.
  void read(const Param& tensor, Index offset, HostView<float> values) const {
    const Source& source = source_of(tensor);
    if (source.stored->quantized && source.transposed) {
      stored_.read_transposed(*source.stored, source.first_row(), tensor, offset, values);
    } else {
      stored_.read(*source.stored, source.offset + offset, values);
    }
  }

  /// Works as an `EncodedSource`. It serves only a tensor whose encoding is marked as published: any other
  /// is to be rounded from its values, which need not be the folder's.
  bool read_encoded(const Param& tensor, Index first_row, HostView<std::byte> rows) const {
    const auto found = sources_.find(tensor.name);
    if (found == sources_.end() || found->second.shape != tensor.shape) return false;
    const std::optional<QuantizedWeight>& quantized = found->second.stored->quantized;
    if (!quantized || tensor.group.encoding != quantized->encoding.as_published()) return false;
    quantized->read_rows(found->second.first_row() + first_row, rows);
    return true;
  }

  /// Sets all but LoRA's adapters. Trained token rows get the values of their table.
  void load(ParameterStore& store, int threads) const {
    for (const Param& tensor : store.tensors()) {
      if (!tensor.is_adapter) static_cast<void>(source_of(tensor));  // A wrong model is refused unchanged.
    }
    const auto is_wanted = [](const Param& tensor) { return !tensor.is_adapter || tensor.rows_of; };
    store.fill(with_table_rows(std::bind_front(&ModelWeights::read, this)),
               std::bind_front(&ModelWeights::read_encoded, this), io_threads(threads), is_wanted);
  }

 private:
  static constexpr std::string_view head_name = "lm_head.weight";

  /// A folder may have fused experts either way round, and their shape tells which.
  static StoredWeights::IsTransposed transposed_in(const Architecture& architecture) {
    return [&architecture, shapes = architecture.transposed_stacks()](const StoredTensor& stack) {
      const auto found = shapes.find(architecture.text_name(stack.name).value_or(""));
      return found != shapes.end() && stack.shape == transposed_stack_shape(found->second);
    };
  }

  /// A model saved without its head lacks the first part of each name.
  [[nodiscard]] const StoredWeight* find(std::string_view name) const {
    auto found = by_own_name_.find(name);
    if (found == by_own_name_.end() && (name.starts_with("transformer.") || name.starts_with("model.")))
      found = by_own_name_.find(name.substr(name.find('.') + 1));
    return found == by_own_name_.end() ? nullptr : found->second;
  }

  /// A folder may store a tied table under the embedding's name, the head's, or both.
  Source locate_tied_table(const Param& tensor) {
    const StoredWeight* table = find(tensor.name);
    if (head() != nullptr) {
      check(tensor, head());
      if (table == nullptr) table = head();
      if (table != head()) tied_copies_ = {table, head()};
    }
    check(tensor, table);
    return {.stored = table, .shape = tensor.shape};
  }

  /// A router or an expert may lie under its own name, or within the tensor that transformers fuses it into.
  [[nodiscard]] Source locate(const Param& tensor, const Architecture& architecture) const {
    const bool transposed = tensor.projection && tensor.projection->transposed;
    const StoredWeight* own = find(tensor.name);
    const auto& fused = architecture.composition().fused;
    const auto slice = fused.find(tensor.name);
    if (own == nullptr && slice != fused.end()) {
      const StoredWeight* whole = find(slice->second.name);
      // If both are missing, the message has the name that the family's folders use.
      if (whole != nullptr || architecture.family().stores_fused) {
        check({.name = slice->second.name, .shape = slice->second.shape, .projection = tensor.projection},
              whole);
        return {
            .stored = whole, .shape = tensor.shape, .offset = slice->second.offset, .transposed = transposed};
      }
    }
    check(tensor, own);
    return {.stored = own, .shape = tensor.shape, .transposed = transposed};
  }

  /// Throws unless `stored` exists, can be read, and has the shape of `tensor`.
  void check(const Param& tensor, const StoredWeight* stored) const {
    if (stored == nullptr)
      throw InvalidArgument(
          concat(stored_.folder(), " has no tensor '", tensor.name, "', which the model needs"));
    const StoredTensor& first = *stored->components.front();
    const auto refuse = [&](const std::string& fault) {
      throw InvalidArgument(concat(stored_.folder(), ": tensor '", first.name, "' ", fault));
    };
    std::vector<Index> shape = stored->shape();
    if (!stored->quantized && !is_readable_type(first.type)) {
      refuse(concat("is ", first.type,
                    ", but has no scales of a quantization that is supported; use the "
                    "unquantized model"));
    }
    if (stored->quantized && tensor.projection && tensor.projection->transposed) {
      if (!stored->quantized->reads_transposed)
        refuse("is [inputs, outputs] in this model, which is not implemented for its quantization");
      std::swap(shape[shape.size() - 2], shape.back());
    }
    if (shape != tensor.shape) {
      refuse(concat(stored->quantized ? "expands to" : "has", " the shape ", excerpt(shape),
                    ", where config.json calls for ", excerpt(tensor.shape)));
    }
  }

  /// Every weight of the text model, and of a tower that is in use, must be one of the model's tensors, but
  /// for two kinds that change nothing.
  void refuse_left_over() {
    std::set<const StoredWeight*> used{head()};
    for (const auto& [name, source] : sources_) used.insert(source.stored);
    for (const auto& [name, weight] : by_own_name_) {
      if (used.contains(weight) || is_buffer(name)) continue;
      // AutoGPTQ gives every quantized module a bias, which is zero where the model has none.
      const StoredWeight* matrix = name.ends_with(".bias") ? find(module_of(name) + ".weight") : nullptr;
      if (matrix == nullptr || !matrix->quantized || weight->size() != matrix->shape().front())
        refuse_as_left_over(*weight);
      unused_biases_.push_back(weight);
    }
  }

  /// Older files store causal masks, positions and RoPE's frequencies, which every reader computes anew.
  static bool is_buffer(std::string_view name) {
    return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
           name.ends_with("rotary_emb.inv_freq") || name.ends_with("rotary_pos_emb.inv_freq") ||
           name.ends_with(".position_ids");
  }

  [[noreturn]] void refuse_as_left_over(const StoredWeight& weight) const {
    throw InvalidArgument(concat(stored_.folder(), " has the tensor ",
                                 excerpt(weight.components.front()->name),
                                 ", for which the model in config.json has no place"));
  }

  /// Throws for a tensor that is not the model's, or that has another shape there.
  [[nodiscard]] const Source& source_of(const Param& tensor) const {
    const auto found = sources_.find(tensor.name);
    if (found == sources_.end()) check(tensor, nullptr);
    if (found->second.shape != tensor.shape) {
      throw InvalidArgument(concat(stored_.folder(), ": tensor '", tensor.name, "' has the shape ",
                                   excerpt(found->second.shape), ", where the model calls for ",
                                   excerpt(tensor.shape)));
    }
    return found->second;
  }

  [[nodiscard]] std::vector<float> read_piece(const StoredWeight& weight, const TensorPiece& piece) const {
    std::vector<float> values(static_cast<std::size_t>(piece.size));
    stored_.read(weight, piece.offset, view_of(values));
    return values;
  }

  Architecture architecture_;
  StoredWeights stored_;
  std::map<std::string, const StoredWeight*, std::less<>> by_own_name_;
  std::map<std::string, Source> sources_;
  std::vector<const StoredWeight*> others_;
  std::vector<const StoredWeight*> unused_biases_;
  std::pair<const StoredWeight*, const StoredWeight*> tied_copies_;  // Null unless both are stored.
  mutable std::atomic<bool> values_are_checked_ = false;
};

}  // namespace megatrain::detail
