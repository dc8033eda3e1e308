// A LoRA adapter in PEFT's format, checked against a model. This header needs nlohmann/json.
//
//   const AdapterFolder adapter("run/adapter", folder.architecture());
//   model.tuning = adapter.tuning();
//   ...                                                           // a trainer for that model
//   trainer.parameters().fill(adapter.over(folder.weights()));
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/io/models/adapter_changes.hpp"
#include "megatrain/io/models/merging.hpp"

namespace megatrain {

struct AdapterOptions {
  /// The caller builds its model from `adapted_architecture`, so the adapter may resize the vocabulary, untie
  /// the head or stretch the positions. Otherwise such an adapter is refused.
  bool may_change_architecture = false;
  /// The caller only runs the model, and exports nothing. So what the adapter does to a part that the model
  /// goes without, such as its tower, may be left out. Otherwise such an adapter is refused.
  bool text_only = false;
};

/// Whether the adapter in a folder changes more than the text model, so that `base` needs its tower for it.
inline bool adapter_needs_tower(const std::filesystem::path& path, const Architecture& base) {
  if (base.has_tower() || !base.takes_images()) return false;
  return !detail::AdapterTensors(path, base).change_beside_text().empty();
}

class AdapterFolder {
 public:
  /// Reads the config and the weights' header. A missing, extra or misshapen tensor is refused by name, as is
  /// an option that is not implemented.
  AdapterFolder(const std::filesystem::path& path, const Architecture& base, AdapterOptions options = {})
      : name_(path.string()), names_(base) {
    const detail::AdapterConfig config(path);
    tensors_ = std::make_shared<detail::AdapterTensors>(path, base);
    const std::string beside = options.text_only ? "" : tensors_->change_beside_text();
    const bool lacks_tower = base.takes_images() && !base.has_tower();
    detail::require(beside.empty(), name_, " adapts ", detail::excerpt(beside),
                    lacks_tower        ? ", which is no part of the text model; open the model with_tower()"
                    : base.has_tower() ? ", but only the text model and the tower are trained"
                                       : ", but only the text model is trained",
                    lacks_tower ? "" : "; make an adapter without it, or merge this one with PEFT");
    if (detail::is_set(config.keys()["lora_dropout"]))
      notes_.emplace_back("the adapter sets lora_dropout, but training uses no dropout");

    find_changes(path, config, base);
    detail::require(
        options.may_change_architecture || (extras_.vocabulary == 0 && !extras_.untied && extras_.yarn == 0),
        name_,
        " changes its base's vocabulary, tied head or positions; open it with "
        "may_change_architecture, and build the model from adapted_architecture");
    const Architecture architecture = adapted_architecture(base, extras_);
    const std::vector<Param> plain = tensors_of(architecture.layouts());
    embedding_ = plain.front();
    tuning_.lora = config.general();
    choose_parameters(config, architecture, plain);
    choose_modules(config, architecture, plain);
    choose_whole_tensors(config, architecture, plain);
    choose_rows(config, base);
    read_embedding_adapter(config);
    config.keys().check(!tuning_.lora->targets.empty(), "target_modules",
                        "none of them is a linear layer of this model");
    check_tensors(architecture);
    choose_frozen_format(config);
  }

  /// Its ranks, scales, targets and token rows. The modules that it trains whole are unfrozen. If it was
  /// trained on a rounded base, `encoding` rounds the base in the same way.
  [[nodiscard]] const Tuning& tuning() const { return tuning_; }

  /// For `adapted_architecture`, and for `ExportOptions::extras` when the adapter is exported again.
  [[nodiscard]] const AdapterExtras& extras() const { return extras_; }

  /// Where training it differs from what PEFT would do: a sentence each, to show the user.
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

  /// Its own tensors, and all others from `base`. The result holds the file open. It also answers for token
  /// rows that the caller has added to the tuning, with the rows of their table.
  [[nodiscard]] TensorSource over(TensorSource base) const {
    const TensorSource tables = with_table_rows(
        [self = *this, base = std::move(base)](const Param& tensor, Index offset, HostView<float> values) {
          self.read(base, tensor, offset, values);
        });
    return [self = *this, tables](const Param& tensor, Index offset, HostView<float> values) {
      tables(tensor, offset, values);
      if (tensor.rows_of) self.read_trained_rows(tensor, offset, values);
    };
  }

 private:
  void find_changes(const std::filesystem::path& path, const detail::AdapterConfig& config,
                    const Architecture& base) {
    extras_.text_names = base.wrapped() && tensors_->has_text_names();
    if (const Index rows = detail::stored_vocabulary(*tensors_, names_); rows != base.model().vocabulary())
      extras_.vocabulary = rows;
    extras_.untied = base.model().head.tied && detail::settle_tie(*tensors_, config, names_, name_);
    extras_.yarn = detail::adapter_yarn(path, config, base);
  }

  void choose_frozen_format(const detail::AdapterConfig& config) {
    const ConfigKeys note = config.keys().section("auto_mapping");
    const std::string format = note.text(detail::frozen_format_key, "");
    if (format.empty()) return;
    note.check(std::ranges::count(frozen_format_names, format) > 0, detail::frozen_format_key,
               "this version cannot round the base to that format");
    const DType type = note[detail::frozen_type_key] == "float32" ? DType::fp32 : DType::bf16;
    extras_.rounding = {format, type};
    tuning_.encoding = frozen_format(format, type);
  }

  /// Adapts a weight with the rank and the alpha of `own`. All experts of a layer are one target.
  void add_target(const Param& weight, const Lora& own) {
    Lora& lora = *tuning_.lora;
    const std::string target = weight.fused.empty() ? module_of(weight.name) : weight.fused;
    const auto [earlier, is_new] = sizes_.emplace(target, std::pair(own.rank, own.alpha));
    detail::require(earlier->second == std::pair(own.rank, own.alpha), name_, " gives the parts of '", target,
                    "' different ranks or alphas, which is not implemented; merge it with PEFT");
    if (!is_new) return;
    lora.targets.push_back(target);
    if (own.rank != lora.rank) lora.ranks[target] = own.rank;
    if (own.alpha != lora.alpha) lora.alphas[target] = own.alpha;
  }

  /// PEFT reaches routers and experts through `target_parameters`, and stacks the adapters of the experts.
  void choose_parameters(const detail::AdapterConfig& config, const Architecture& architecture,
                         const std::vector<Param>& plain) {
    if (!detail::is_set(config.keys()["target_parameters"])) return;
    const auto& fused = architecture.composition().fused;
    std::map<std::string, Lora> by_parameter;
    std::vector<Param> adapted;
    for (const Param& tensor : plain) {
      const std::string& parameter = fused.contains(tensor.name) ? fused.at(tensor.name).name : tensor.name;
      if (!config.lists("target_parameters", parameter)) continue;
      config.keys().check(fused.contains(tensor.name) && tensor.projection, "target_parameters",
                          "only routers' and experts' matrices are implemented");
      if (!by_parameter.contains(parameter)) by_parameter[parameter] = config.of(parameter);
      add_target(tensor, by_parameter[parameter]);
      adapted.push_back(tensor);
    }
    if (adapted.empty()) return;
    std::map<std::string, std::vector<Index>> shapes;
    for (const Param& tensor : detail::tuned_tensors(architecture, tuning_))
      shapes[tensor.name] = tensor.shape;
    tensors_->unstack(detail::parameter_adapters(architecture, adapted, *tuning_.lora), shapes);
    for (const Param& tensor : adapted) parameters_.insert(tensor.name);
  }

  /// Linear layers. Under transformers 4, each router and each matrix of an expert was one too.
  void choose_modules(const detail::AdapterConfig& config, const Architecture& architecture,
                      const std::vector<Param>& plain) {
    const Param* previous = nullptr;
    for (const Param& tensor : plain) {
      const Param* sibling = std::exchange(previous, &tensor);
      if (!tensor.projection || parameters_.contains(tensor.name) || config.saves(tensor.name)) continue;
      const std::string module = module_of(tensor.name);
      const auto [a, b] = adapter_names(tensor.name);
      const bool stored = tensors_->find(a) != nullptr || tensors_->find(b) != nullptr;
      // A short target fits the tower too, but PEFT has not seen that if it was given the text model alone.
      const bool by_list = config.lists_all_targets() && !tensor.is_in_tower &&
                           !architecture.composition().fused.contains(tensor.name);
      // With `ensure_weight_tying`, PEFT adapts a head that the list does not name.
      const bool wanted =
          by_list ? config.lists("target_modules", module) || (stored && tensor.name == names_.head) : stored;
      if (!wanted) continue;

      Lora own = config.of(module);
      const bool is_second_half = !tensor.fused.empty() && tensor.joined;
      if (is_second_half) tensors_->share_a(*sibling, tensor, own.rank);
      if (is_second_half || is_first_half(tensor, plain)) {
        own.rank *= 2;
        own.alpha *= own.rank_stabilized ? std::sqrt(2.0) : 2;
      }
      add_target(tensor, own);
    }
  }

  /// Whether the next of `all` is fused with this one of them, as an expert's up projection is with its gate.
  static bool is_first_half(const Param& tensor, const std::vector<Param>& all) {
    const auto next = static_cast<std::size_t>(&tensor - all.data()) + 1;
    return !tensor.fused.empty() && next < all.size() && all[next].joined && all[next].fused == tensor.fused;
  }

  /// The model's own tensors that the adapter has too. PEFT trains those of `modules_to_save`, and biases if
  /// `bias` says so. It loads any other over the base's, and leaves it frozen.
  void choose_whole_tensors(const detail::AdapterConfig& config, const Architecture& architecture,
                            const std::vector<Param>& plain) {
    const bool trains_biases = config.keys().text("bias", "none") != "none";
    const bool tied = architecture.model().head.tied;
    for (const Param& tensor : plain) {
      const std::string loaded = detail::unfused_name(architecture, tensor);
      if (const detail::AdapterTensor* stored = tensors_->find(loaded);
          stored != nullptr && loaded != tensor.name) {
        tensors_->set(tensor.name, *stored);
        tensors_->erase(loaded);
      }
      const bool stored = tensors_->find(tensor.name) != nullptr;
      if (tensor.is_in_tower && !stored) continue;
      if (config.saves(loaded) || (tied && tensor.name == names_.embedding && config.saves(names_.head))) {
        extras_.saved.insert(tensor.name);
        if (!tensor.is_constant) tuning_.unfreeze.push_back(tensor.name);
      } else if (stored) {
        extras_.replaced.insert(tensor.name);
        if (trains_biases && tensor.name.ends_with(".bias")) tuning_.unfreeze.push_back(tensor.name);
      }
    }
  }

  void choose_rows(const detail::AdapterConfig& config, const Architecture& base) {
    TokenRows& rows = tuning_.token_rows = config.token_rows(names_.embedding, names_.head);
    if (!base.model().head.tied || rows == TokenRows{}) return;
    config.keys().check(!extras_.untied && (rows.head.empty() || rows.head == rows.embedding),
                        "trainable_token_indices",
                        "on a tied model, that is implemented only while the head and the embedding stay "
                        "equal; merge the adapter with PEFT");
    rows.head.clear();
  }

  /// The engine has no adapter for the embedding, so that one is merged into the table as it is read.
  void read_embedding_adapter(const detail::AdapterConfig& config) {
    if (tensors_->find(names_.embedding_a) == nullptr && tensors_->find(names_.embedding_b) == nullptr)
      return;
    const Lora own = config.of(module_of(names_.embedding));
    const auto transposed = [&](const std::string& name, Index rows, Index cols) {
      const std::vector<float> values = tensors_->get(name, {rows, cols}).values();
      std::vector<float> turned(values.size());
      for (Index i = 0; i < rows * cols; ++i)
        view_of(turned)[i % cols * rows + i / cols] = view_of(values)[i];
      tensors_->erase(name);
      return turned;
    };
    embedding_change_ = std::make_shared<detail::LowRank>(
        detail::LowRank{.rank = own.rank,
                        .scale = own.scale(),
                        .left = transposed(names_.embedding_a, own.rank, embedding_.shape.at(0)),
                        .right = transposed(names_.embedding_b, embedding_.shape.at(1), own.rank)});
    // Only a copy leaves alone the head that the base ties to the embedding.
    extras_.replaced.erase(names_.embedding);
    (extras_.untied ? extras_.saved : extras_.replaced).insert(names_.embedding);
    notes_.emplace_back("the adapter on the embedding is merged into it, and is not trained further");
  }

  void check_tensors(const Architecture& architecture) const {
    const std::vector<Param> tuned = detail::tuned_tensors(architecture, tuning_);
    tensors_->refuse_all_but(tuned);
    for (const Param& tensor : tuned) {
      if (!tensor.group.frozen || tensors_->find(tensor.name) != nullptr)
        static_cast<void>(tensors_->get(tensor.name, tensor.shape));
    }
  }

  void read(const TensorSource& base, const Param& tensor, Index offset, HostView<float> values) const {
    if (const detail::AdapterTensor* own = tensors_->find(tensor.name)) {
      own->read(offset, values);
    } else {
      base(extras_.untied && tensor.name == names_.head ? embedding_ : tensor, offset, values);
    }
    if (embedding_change_ && tensor.name == names_.embedding) embedding_change_->add(offset, values);
  }

  /// Overwrites those rows among `values` that the adapter has trained.
  void read_trained_rows(const Param& tensor, Index offset, HostView<float> values) const {
    const TokenRows& rows = tuning_.token_rows;
    const std::vector<Token>& trained = tensor.rows_of->table == names_.head ? rows.head : rows.embedding;
    const Index width = tensor.shape.at(1);
    for (Index done = 0; done < values.size;) {
      const Index column = (offset + done) % width;
      const HostView<float> part = values.slice(done, std::min(width - column, values.size - done));
      const auto found = std::ranges::find(trained, view_of(tensor.rows_of->ids)[(offset + done) / width]);
      if (found != trained.end())
        tensors_->find(tensor.name)->read((found - trained.begin()) * width + column, part);
      done += part.size;
    }
  }

  std::string name_;
  detail::TableNames names_;
  Param embedding_;
  std::shared_ptr<detail::AdapterTensors> tensors_;
  std::shared_ptr<const detail::LowRank> embedding_change_;
  std::map<std::string, std::pair<Index, double>> sizes_;  // The rank and the alpha of each target.
  std::set<std::string> parameters_;                       // The weights of `target_parameters`.
  Tuning tuning_;
  AdapterExtras extras_;
  std::vector<std::string> notes_;
};

}  // namespace megatrain
