// Measures the rates that differ most between machines: products, the GPU's memory, the link, and updates.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "megatrain/engine/planning/machine.hpp"
#include "megatrain/memory/owned_buffers.hpp"
#include "megatrain/optim/offloaded_optimizer.hpp"
#include "megatrain/pipeline/stream_pipeline.hpp"

namespace megatrain {
namespace detail {

/// Each buffer is larger than the caches that it passes. All fit in a plan's allowance for the runtime.
struct ProbeSizes {
  Index side = 4096;  // Of the square matrices.
  Index copy_bytes = 128 * MiB;
  Index parameters = 32 * MiB;
  double phase_seconds = 0.4;
};

/// Per second, as in `Machine`. Without an element-wise rule, the last two are 0.
struct Rates {
  double flops = 0, memory = 0, link = 0, busy_link = 0, updates = 0;
};

/// A GPU draws less power on zeros, and then runs faster than it would on a model.
template <Scalar T>
struct FillWithNoise {
  T* values;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const {
    const auto hash = static_cast<std::uint32_t>(i) * 0x9E3779B1U;
    values[i] = static_cast<T>(static_cast<float>((hash ^ hash >> 15U) * 0x85EBCA6BU) * 0x1p-32F - 0.5F);
  }
};

/// As in a step, the products, both directions of the link and the host's updates all run at once.
template <Backend B, Scalar T>
class Probe {
 public:
  Probe(B& backend, ProbeSizes sizes) : sizes_(sizes), buffers_(backend, {}, sizes), streams_(backend) {
    for (int i = 0; i < 3; ++i) watches_.push_back({backend.make_event(), backend.make_event()});
    streams_.compute.for_each(buffers_->matrices.size, FillWithNoise<T>{buffers_->matrices.data});
    multiply();  // The first one loads its kernel.
  }

  /// `update()` updates `sizes.parameters` on the host. It may be empty.
  Rates run(const std::function<void()>& update) {
    Rates rates = phase({});
    if (update) {
      const Rates busy = phase(update);
      rates = {busy.flops, 0, rates.link, std::min(rates.link, busy.link), busy.updates};
    }
    const auto copy_within = [&] { copy(streams_.compute, buffers_->arriving, buffers_->leaving); };
    queue(watches_[0], streams_.compute, 8, copy_within);
    rates.memory = 2 * static_cast<double>(sizes_.copy_bytes) / watches_[0].seconds_each();
    return rates;
  }

 private:
  struct Buffers {
    DeviceView<T> matrices;
    DeviceView<std::byte> arriving, leaving;
    HostView<std::byte> source, sink;

    template <class Arenas>
    Buffers(Arenas& arenas, const ProbeSizes& sizes)
        : matrices(arenas.device.template allocate<T>("probe", 3 * sizes.side * sizes.side)),
          arriving(arenas.device.template allocate<std::byte>("probe", sizes.copy_bytes)),
          leaving(arenas.device.template allocate<std::byte>("probe", sizes.copy_bytes)),
          source(arenas.host.template allocate<std::byte>("probe", sizes.copy_bytes)),
          sink(arenas.host.template allocate<std::byte>("probe", sizes.copy_bytes)) {}
  };

  struct Watch {
    typename B::Event begin, end;
    Index repeats = 0;

    [[nodiscard]] double seconds_each() const {
      end.synchronize();
      return std::max(end.seconds_since(begin), 1e-9) / static_cast<double>(repeats);
    }
  };

  template <class Work>
  static void queue(Watch& watch, typename B::Stream& stream, Index repeats, Work work) {
    watch.repeats = repeats;
    stream.record(watch.begin);
    for (Index i = 0; i < repeats; ++i) work();
    stream.record(watch.end);
  }

  void multiply() {
    const Index side = sizes_.side;
    const auto matrix = [&](Index i) { return Matrix<T>(&buffers_->matrices[i * side * side], side, side); };
    streams_.compute.gemm({.out = matrix(0), .a = matrix(1), .b = transposed(matrix(2))});
  }

  /// The medians of some rounds.
  Rates phase(const std::function<void()>& update) {
    std::vector<Rates> rounds;
    for (const double end = now() + sizes_.phase_seconds; rounds.empty() || now() < end;)
      rounds.push_back(round(update));
    const auto median = [&](double Rates::* rate) {
      std::ranges::sort(rounds, {}, rate);
      return rounds[rounds.size() / 2].*rate;
    };
    return {.flops = median(&Rates::flops), .link = median(&Rates::link), .updates = median(&Rates::updates)};
  }

  Rates round(const std::function<void()>& update) {
    constexpr Index copies = 6;
    auto& s = streams_;
    queue(watches_[1], s.upload, copies, [&] { copy(s.upload, buffers_->arriving, buffers_->source); });
    queue(watches_[2], s.download, copies, [&] { copy(s.download, buffers_->sink, buffers_->leaving); });
    queue(watches_[0], s.compute, products_, [&] { multiply(); });
    const double begin = now();
    double updated = 0;
    while (update && (updated == 0 || !watches_[1].end.reached())) {
      update();
      updated += static_cast<double>(sizes_.parameters);
    }
    const double updates = updated / std::max(now() - begin, 1e-9);
    const double product = watches_[0].seconds_each();
    const double transfer = (watches_[1].seconds_each() + watches_[2].seconds_each()) / 2;
    products_ = static_cast<Index>(std::clamp(copies * transfer / product, 1.0, 500.0));
    const auto side = static_cast<double>(sizes_.side);
    return {.flops = 2 * side * side * side / product,
            .link = static_cast<double>(sizes_.copy_bytes) / transfer,
            .updates = updates};
  }

  ProbeSizes sizes_;
  OwnedBuffers<B, Buffers> buffers_;
  StreamPipeline<B> streams_;
  std::vector<Watch> watches_;  // Of the products, the uploads and the downloads.
  Index products_ = 1;          // That last as long as a round's copies.
};

/// A tile that is there to be updated.
struct ProbeTile {
  TileStorage storage;
  HostView<std::byte> gradient;

  template <class Arenas>
  ProbeTile(Arenas& arenas, const StateFormat& format, Index size)
      : storage(TileStorage::allocate(arenas.host, size, format.type, format.moments, format.rounding)),
        gradient(arenas.host.template allocate<std::byte>("probe", size * size_of(format.type))) {}
};

template <Scalar T, Backend B, class Rule>
Rates measure_rates(B& backend, const Rule& rule, [[maybe_unused]] int threads, ProbeSizes sizes = {}) {
  Probe<B, T> probe(backend, sizes);
  if constexpr (ElementOptimizer<Rule> && !AlwaysFrozen<Rule>) {
    const OwnedBuffers<B, ProbeTile> tile(backend, {}, StateFormat::of(rule, dtype_of<T>).front(),
                                          sizes.parameters);
    OffloadedOptimizer optimizer(backend, rule, {.type = dtype_of<T>, .threads = threads});
    return probe.run([&] {
      optimizer.wait(optimizer.submit({.tile = tile->storage,
                                       .spans = {{.size = sizes.parameters}},
                                       .gradient = tile->gradient,
                                       .gradient_type = dtype_of<T>}));
    });
  } else {
    return probe.run({});
  }
}

/// A model's kernels stay a little below the rate of a plain copy.
inline Machine with_rates(Machine m, const Rates& rates, DType type) {
  if (type == DType::bf16) m.scale_tensor_cores(rates.flops / m.bf16_flops);
  if (type == DType::fp32) m.fp32_flops = rates.flops;
  m.memory_bandwidth = 0.9 * rates.memory;
  m.link_bandwidth = rates.link;
  m.busy_link_bandwidth = rates.updates > 0 ? rates.busy_link : rates.link;
  if (rates.updates > 0) m.host_updates = rates.updates;
  m.measured = true;
  return m;
}

/// Once in a process, so that all its plans agree. Empty if memory is too short even for the probe.
template <Scalar T, Backend B, class Rule>
std::optional<Rates> remembered_rates(B& backend, const Rule& rule, int threads) {
  static std::mutex mutex;
  static std::map<std::pair<std::string, int>, Rates> known;
  const std::scoped_lock lock(mutex);
  const std::pair key(backend.info().name, threads);
  try {
    if (!known.contains(key)) known[key] = measure_rates<T>(backend, rule, threads);
  } catch (const OutOfMemory&) {
    return std::nullopt;
  }
  return known[key];
}

}  // namespace detail

/// `describe_machine`, with a GPU's rates measured for products of `T` and the first rule of `optimizer`.
/// That takes about a second. A deterministic backend and the CPU's keep fixed rates, and so fixed plans.
template <Scalar T = bf16, Backend B, detail::CheckedOptimizer O>
Machine measure_machine(B& backend, const O& optimizer, int threads = 0,
                        const std::filesystem::path& disk = {}) {
  std::optional<detail::Rates> rates;
  if (const DeviceInfo info = backend.info(); info.is_gpu && !info.kernels.deterministic) {
    detail::for_each_optimizer(optimizer, [&](const auto& rule) {
      if (!rates) rates = detail::remembered_rates<T>(backend, rule, threads);
    });
  }
  const Machine described = describe_machine(backend, disk);  // Now, since libraries have taken some memory.
  return rates ? detail::with_rates(described, *rates, dtype_of<T>) : described;
}

}  // namespace megatrain
