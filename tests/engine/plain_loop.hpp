// The loop that the engine must equal: everything on the device, one stream, the whole batch at once, all
// results saved, and the rule written out in double precision. It shares only the layers with the engine.
#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "engine/fixtures.hpp"
#include "engine/plain_rules.hpp"
#include "support/device.hpp"

namespace megatrain::test {

class PlainLoop {
 public:
  PlainLoop(LanguageModel model, Tensors weights, double clip, std::vector<AnyOptimizer> optimizers)
      : model_(std::move(model)),
        trained_layouts_(model_.layouts()),
        layouts_(without_token_rows(model_).layouts()),
        weights_(std::move(weights)),
        clip_(clip),
        optimizers_(std::move(optimizers)) {}

  Run run(const std::vector<Batch>& batches) {
    Run run{.losses = {}, .norms = {}, .before = weights_, .after = {}};
    for (const Batch& batch : batches) {
      Tensors gradients;
      run.losses.push_back(differentiate(batch, gradients));
      run.norms.push_back(update(gradients));
    }
    run.after = weights_;
    return run;
  }

 private:
  using Stream = TestBackend::Stream;

  static LanguageModel without_token_rows(LanguageModel model) {
    if (!model.tuning.token_rows.empty()) model.tuning = {.lora = model.tuning.lora};
    return model;
  }

  /// Calls `f(rows, i, at)` for each element `i` of each tensor of trained token rows, which stands in for
  /// element `at` of its table.
  template <class F>
  void for_each_trained_row_element(F f) const {
    for (const Param& rows : tensors_of(trained_layouts_)) {
      for (Index i = 0; rows.rows_of && i < rows.size(); ++i)
        f(rows, i, view_of(rows.rows_of->ids)[i / model_.width()] * model_.width() + i % model_.width());
    }
  }

  template <class F>
  static void for_each_tensor(const Layout& layout, F f) {
    for (std::size_t i = 0; i < layout.params().size(); ++i) {
      if (layout.params()[i].size() > 0) f(layout.params()[i], i);
    }
  }

  static Sequences sequences_of(Device& device, const Batch& batch, std::vector<Token>& starts) {
    for (std::size_t i = 0; i < batch.positions.size(); ++i) {
      if (batch.positions[i] == 0) starts.push_back(static_cast<Token>(i));
    }
    starts.push_back(static_cast<Token>(batch.tokens.size()));
    return {batch.sequences, batch.length, device.vector(batch.positions), view_of(starts),
            device.vector(starts)};
  }

  double differentiate(const Batch& batch, Tensors& gradients) const {
    Device device;
    Stream& stream = device.stream;
    const Scratch scratch = device.scratch(4 * MiB);
    const Index tokens = batch.sequences * batch.length;
    std::vector<Tile<const float>> weights;
    std::vector<Tile<float>> grads;
    std::vector<Matrix<float>> states;
    std::vector<Saved> saved;
    Tensors values = weights_;
    for_each_trained_row_element([&](const Param& rows, Index i, Index at) {
      view_of(values.at(rows.rows_of->table))[at] = view_of(weights_.at(rows.name))[i];
    });
    for (const Layout& layout : layouts_) {
      float* memory = device.zeros(1, layout.size()).data;
      for_each_tensor(layout, [&](const Param& param, std::size_t i) {
        device.upload(Tile<float>(layout, memory, param.group.segment)[i], values.at(param.name));
      });
      weights.emplace_back(layout, memory);
      grads.emplace_back(layout, device.zeros(1, layout.size()).data);
      states.push_back(device.unset(tokens, model_.width()));
      saved.push_back({.memory = device.scratch(MiB / 2), .level = 100});
    }
    std::vector<Token> starts;
    const Sequences sequences = sequences_of(device, batch, starts);
    const auto ids = device.vector(batch.tokens);
    const std::size_t head = layouts_.size() - 1;

    EmbedPass<Stream, float> embed{stream, scratch, ids, weights[0][0], states[0]};
    model_.input.forward(embed);
    for (std::size_t i = 1; i < head; ++i) {
      ForwardPass<Stream, float> pass{{stream, scratch, saved[i], sequences, weights[i], states[i - 1]},
                                      states[i]};
      model_.with_layer(static_cast<Index>(i), [&](const auto& layer) { layer.forward(pass); });
    }
    const auto losses = device.unset(1, tokens);
    const auto targets = static_cast<float>(batch.supervised_tokens());
    Matrix<float> grad = device.unset(tokens, model_.width());
    LossPass<Stream, float> loss{{stream, scratch, weights[head], weights[0][0], states[head - 1]},
                                 device.vector(batch.targets),
                                 losses.flat(),
                                 1 / targets,
                                 grads[head],
                                 grads[0][0],
                                 grad};
    model_.head.loss(loss);
    for (std::size_t i = head - 1; i >= 1; --i) {
      saved[i].filled = true;
      const auto next = device.unset(tokens, model_.width());
      BackwardPass<Stream, float> pass{
          {stream, scratch, saved[i], sequences, weights[i], states[i - 1]}, grads[i], grad, next};
      model_.with_layer(static_cast<Index>(i), [&](const auto& layer) { layer.backward(pass); });
      grad = next;
    }
    EmbedBackwardPass<Stream, float> rows{stream, scratch, ids, grads[0][0], grad};
    model_.input.backward(rows);

    for (std::size_t tile = 0; tile <= head; ++tile) {
      for_each_tensor(layouts_[tile], [&](const Param& param, std::size_t i) {
        const Tile<float> own =
            param.group.segment > 0 ? grads[tile].segment(param.group.segment) : grads[tile];
        gradients[param.name] = device.download(own[i]);
      });
    }
    for_each_trained_row_element([&](const Param& rows, Index /*i*/, Index at) {
      gradients[rows.name].push_back(view_of(gradients.at(rows.rows_of->table))[at]);
    });
    for (const Param& tensor : tensors_of(trained_layouts_)) {
      if (tensor.group.frozen) gradients.erase(tensor.name);
    }
    const std::vector<float> each = device.download(losses);
    return std::accumulate(each.begin(), each.end(), 0.0) / targets;
  }

  /// Returns the norm.
  double update(const Tensors& gradients) {
    double squares = 0;
    for (const auto& entry : gradients) {
      for (const double g : entry.second) squares += g * g;
    }
    const double scale = clip_ > 0 ? std::min(1.0, clip_ / (std::sqrt(squares) + 1e-6)) : 1;
    for (const Layout& layout : trained_layouts_) {
      for_each_tensor(layout, [&](const Param& param, std::size_t /*number*/) {
        if (param.group.frozen) return;
        std::vector<double> gradient;
        for (const double g : gradients.at(param.name)) gradient.push_back(scale * g);
        std::visit(
            [&]<class O>(const O& optimizer) {
              if constexpr (std::same_as<O, Frozen> || std::same_as<O, Muon>) {
                FAIL("the plain loop has no statement of this optimizer");
              } else {
                rules_[param.name].update(optimizer, param, weights_.at(param.name), gradient, test_rate);
              }
            },
            view_of(optimizers_)[param.group.rule]);
      });
    }
    return std::sqrt(squares);
  }

  LanguageModel model_;
  std::vector<Layout> trained_layouts_;
  std::vector<Layout> layouts_;  // The layers see no trained token rows, but tables with their values.
  Tensors weights_;
  double clip_;
  std::vector<AnyOptimizer> optimizers_;
  std::map<std::string, PlainRule> rules_;
};

/// From the weights that a trainer starts with.
inline Run plain_run(const LanguageModel& model, double clip, const std::vector<Batch>& batches,
                     const AnyOptimizer& optimizer = test_adamw) {
  return PlainLoop(model, streamed_run(model, {}, {batches[0]}).before, clip, {optimizer}).run(batches);
}

}  // namespace megatrain::test
