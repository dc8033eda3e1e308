// The forward passes of generation, which place the trainer's weights in a way of their own.
//
// A decoding step computes little with each weight. A step of a 7B model takes 5 ms if its weights are on the
// device, and 300 ms if they cross the link. So the memory in which training keeps activations, sums and
// rings is used for weights instead, and only what finds no room there is streamed:
//
//   training     | resident weights and state | activations, scratch | sums, gradients, rings | reserve |
//   generation   | resident weights and state | weights that stay    | rings | cache, decoder's buffers |
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <span>
#include <utility>
#include <vector>

#include "megatrain/engine/generation/step_replay.hpp"
#include "megatrain/engine/generation/weight_cycle.hpp"
#include "megatrain/engine/streamed_passes.hpp"

namespace megatrain::detail {

/// Writes each element's own number into it.
struct NumberRows {
  DeviceView<Token> numbers;

  MEGATRAIN_HOST_DEVICE void operator()(Index i) const { numbers[i] = static_cast<Token>(i); }
};

/// Borrows the working memory of a trainer's passes for as long as it lives. They refuse all work meanwhile,
/// so no weight can change, and the copies that stay on the device are never stale.
///
/// Making one finishes the pending updates, and uploads the weights that stay. All ranks make theirs
/// together, and call `forward` equally often.
template <Backend B, Scalar T>
class GenerationPasses {
 public:
  using Stream = typename B::Stream;
  using Body = std::function<void(const BoundTile<T>&)>;

  /// `idle_memory` is the trainer's. A forecast that needs more gets a block of its own. The backend, the
  /// passes and the workload must outlive this object.
  GenerationPasses(B& backend, StreamedPassesBase<B, T>& passes, const Workload& workload,
                   const GenerationForecast& forecast, DeviceView<std::byte> idle_memory)
      : loan_(borrow(passes)),
        context_(PassAccess::context(passes)),
        disk_(&PassAccess::disk_ring(passes)),
        plan_(forecast.plan),
        is_tied_(workload.tied),
        own_memory_(backend, forecast.gpu_bytes > idle_memory.size ? forecast.gpu_bytes : 0),
        buffers_(backend,
                 forecast.gpu_bytes > idle_memory.size
                     ? own_memory_.template allocate<std::byte>("generation", forecast.gpu_bytes)
                     : idle_memory,
                 workload, context_.buffers.routes, plan_),
        on_device_(context_.groups),
        cycles_{make_cycle(SegmentKind::first), make_cycle(SegmentKind::later),
                make_cycle(SegmentKind::tower)},
        rows_uploaded_(backend.make_event()),
        replay_(stream()),
        finish_{this} {
    for (const Segment& segment : buffers_->segments) bring_what_stays(segment);
    context_.pipeline.order(context_.pipeline.upload, stream());
    if (needs_host_tokens()) prepare_rows();
  }

  /// The device memory that is left for the decoder. It is not zeroed, and may be used only on `stream()`.
  [[nodiscard]] DeviceView<std::byte> memory() const { return buffers_.rest(); }
  /// The stream on which all work is queued.
  [[nodiscard]] Stream& stream() { return context_.pipeline.compute; }

  /// Calls `body` for every tile, from the table to the head, but for those of the tower only if it
  /// `visits_tower`. If that throws, no further pass can be made, but the trainer takes no harm.
  void forward(const Body& body, bool visits_tower = false) {
    require(!std::exchange(busy_, true), "a pass of generation is under way, or an earlier one has failed");
    std::span<const Segment> rest(buffers_->segments);
    while (!rest.empty()) {
      const auto segments = static_cast<std::size_t>(rest.front().groups.front().segments);
      if (visits_tower || rest.front().kind != SegmentKind::tower) visit(rest.first(segments), body);
      rest = rest.subspan(segments);
    }
    busy_ = false;
  }

  /// Whether the token table is on the host. If so, `select_rows` must come before each pass.
  [[nodiscard]] bool needs_host_tokens() const { return !buffers_->rows.empty(); }

  /// Queues the upload of these tokens' rows of the table, and returns each token's row in the bound table.
  DeviceView<const Token> select_rows(HostView<const Token> tokens) {
    require(tokens.size <= buffers_->row_numbers.size, "a pass has room for the table's rows of ",
            buffers_->row_numbers.size, " tokens, not of ", tokens.size);
    const Group& table = context_.groups.table();
    const Index vocabulary = table.layout.params()[0].shape[0];
    const Index row_bytes = buffers_->rows.size / buffers_->row_numbers.size;
    const View<std::byte> stored = context_.storage(table).weights;

    rows_uploaded_.synchronize();
    for (Index i = 0; i < tokens.size; ++i) {
      require(tokens[i] >= 0 && tokens[i] < vocabulary, "the table has no row ", tokens[i]);
      std::memcpy(&buffers_->host_rows[i * row_bytes], &stored[tokens[i] * row_bytes],
                  static_cast<std::size_t>(row_bytes));
    }
    const Index bytes = tokens.size * row_bytes;
    copy(stream(), buffers_->rows.first(bytes), buffers_->host_rows.first(bytes));
    stream().record(rows_uploaded_);
    return buffers_->row_numbers.first(tokens.size);
  }

  /// Queues a decoding step, as a graph where the plan has them. `queue_step` is then called only twice for
  /// each key. So all steps with one key must have the same kernels, sizes and addresses.
  void replay(Index key, const std::function<void()>& queue_step) {
    if (plan_.graphs) {
      replay_.run(key, queue_step);
    } else {
      queue_step();
    }
  }

  /// The batch to which a decoding step of so many sequences should be padded.
  [[nodiscard]] Index padded_batch(Index sequences) const {
    return plan_.graphs ? graph_batch(sequences, plan_.shape.sequences) : sequences;
  }

  /// How many steps have been launched as graphs.
  [[nodiscard]] Index replays() const { return replay_.replays(); }

  /// Waits for all queued work. A failure of that work is left for the trainer's next call to report.
  void finish() noexcept {
    const auto try_to = [](const auto& wait) {
      try {
        wait();
      } catch (...) {
        return;
      }
    };
    for (Stream* each : {&context_.pipeline.upload, &context_.pipeline.compute})
      try_to([each] { each->synchronize(); });
    try_to([this] { disk_->flush(); });
  }

 private:
  using Segment = GenerationBuffers::Segment;

  /// Calls `finish` before any memory is freed, even if the constructor fails.
  struct Finish {
    GenerationPasses* passes;

    explicit Finish(GenerationPasses* owner) : passes(owner) {}
    Finish(const Finish&) = delete;
    Finish& operator=(const Finish&) = delete;
    ~Finish() { passes->finish(); }
  };

  static IdleMemoryLoan borrow(StreamedPassesBase<B, T>& passes) {
    passes.parameters();  // This finishes all updates.
    return passes.lend_working_memory();
  }

  /// The disk's few slots cannot serve two cycles that both read ahead. The later segments have priority, and
  /// the tower has none.
  WeightCycle<B> make_cycle(SegmentKind kind) {
    std::vector<const Segment*> segments;
    for (const Segment& segment : buffers_->segments) {
      if (!segment.streamed.empty() && segment.kind == kind) segments.push_back(&segment);
    }
    const SegmentKind reading_ahead =
        buffers_->ring(SegmentKind::later).empty() ? SegmentKind::first : SegmentKind::later;
    const int slots = GenerationBuffers::slots(kind, plan_);
    return {context_, *disk_, std::move(segments), buffers_->ring(kind), slots, kind == reading_ahead};
  }

  WeightCycle<B>& cycle_of(const Segment& segment) {
    return cycles_.at(static_cast<std::size_t>(segment.kind));
  }

  /// Uploads the groups of a segment that stays, and expands them if they stay expanded.
  void bring_what_stays(const Segment& segment) {
    auto& pipeline = context_.pipeline;
    for (const Group& group : segment.groups) {
      const bool expands_once = segment.stay == Stay::expanded && group.encoded();
      if (!context_.route(group).binds_copy) {
        on_device_[group] = context_.storage(group).weights;
      } else if (segment.stay != Stay::streamed) {
        const DeviceView<std::byte> place = expands_once ? memory() : buffers_->staying[group];
        upload_whole_group(context_, *disk_, group, place);
        on_device_[group] = place;
      }
      if (!expands_once) continue;
      pipeline.order(pipeline.upload, stream());
      expand(group);
      pipeline.order(stream(), pipeline.upload);  // The next group may be uploaded to the same place.
    }
  }

  void prepare_rows() {
    const Layout& layout = context_.store.layout(0);
    std::vector<Param> params = layout.params();
    params[0].shape[0] = buffers_->row_numbers.size;
    rows_layout_ = layout.with(std::move(params));
    stream().for_each(buffers_->row_numbers.size, NumberRows{buffers_->row_numbers});
  }

  void expand(const Group& group) {
    group.expansion->queue(stream(), group.format.type, on_device_[group], buffers_->expanded[group]);
  }

  /// Makes the compute stream wait for the groups of a segment that are streamed.
  void bind(const Segment& segment) {
    if (segment.streamed.empty()) return;
    const DeviceView<std::byte> slot = cycle_of(segment).bind(segment);
    Index offset = 0;
    for (const Group* group : segment.streamed) {
      on_device_[*group] = slot.slice(offset, copy_bytes(*group));
      offset += copy_bytes(*group);
    }
  }

  void release(const Segment& segment) {
    if (!segment.streamed.empty()) cycle_of(segment).release();
  }

  /// Queues the expansion of a bound segment's encoded groups, unless they stay expanded.
  void expand(const Segment& segment) {
    for (const Group& group : segment.groups) {
      if (group.encoded() && segment.stay != Stay::expanded) expand(group);
    }
  }

  /// The plain weights of a segment that is bound and expanded.
  [[nodiscard]] SegmentMemory weights_of(const Segment& segment) const {
    SegmentMemory weights{&context_.store.layout(segment.groups.front().tile), segment.groups};
    for (std::size_t i = 0; i < segment.groups.size(); ++i) {
      const Group& group = segment.groups[i];
      weights.addresses.at(i) = group.encoded() ? buffers_->expanded[group].data : on_device_[group].data;
    }
    return weights;
  }

  /// Binds a tile, which has these segments, and calls `body` with it.
  void visit(std::span<const Segment> segments, const Body& body) {
    // 1. Bind segment 0. In place of a table that is on the host, the layer gets the selected rows.
    const Segment& first = segments.front();
    UntypedTile tile{.index = first.groups.front().tile};
    const bool has_rows = tile.index == 0 && needs_host_tokens();
    if (has_rows) on_device_[context_.groups.table()] = buffers_->rows;
    bind(first);
    expand(first);
    tile.first_segment.weights = weights_of(first);
    if (has_rows) tile.first_segment.weights.layout = &rows_layout_;
    if (is_tied_ && tile.index == context_.groups.tiles() - 1)
      tile.tied_table.weights = weights_of(buffers_->segments.front());

    // 2. The later segments are bound as the layer asks for them. Those that it skips pass through their ring
    //    all the same, because other ranks may need them.
    std::size_t bound = 0;
    const auto advance_to = [&, this](std::size_t number) {
      for (; bound < number; ++bound) {
        if (bound > 0) release(segments[bound]);
        if (bound + 1 < segments.size()) bind(segments[bound + 1]);
      }
    };
    if (segments.size() > 1) {
      tile.bind_segment = [&, this](int asked) {
        const auto number = static_cast<std::size_t>(asked);
        if (number < bound) {
          advance_to(segments.size());
          bound = 0;
        }
        if (number > bound) {
          advance_to(number);
          expand(segments[number]);
        }
        return BoundSegment{.weights = weights_of(segments[number])};
      };
    }

    // 3. Queue the layer's work, and refill the slots behind it.
    const TypedTile<T> typed(tile);
    body(typed.views());
    advance_to(segments.size());
    release(first);
  }

  // Members are destroyed from the last to the first: the streams finish, the memory is freed, the loan ends.
  IdleMemoryLoan loan_;
  PassContext<B> context_;
  DiskRing<B>* disk_;
  GenerationPlan plan_;
  bool is_tied_;
  DeviceArena<B> own_memory_;
  BorrowingBuffers<B, GenerationBuffers> buffers_;
  PerGroup<View<std::byte>> on_device_;   // Where each group lies as it is stored, while it is bound.
  std::array<WeightCycle<B>, 3> cycles_;  // There is one for each `SegmentKind`.
  Layout rows_layout_;  // The layout of the table's tile, with the selected rows in place of the table.
  typename B::Event rows_uploaded_;
  StepReplay<Stream> replay_;
  bool busy_ = false;
  Finish finish_;
};

}  // namespace megatrain::detail
