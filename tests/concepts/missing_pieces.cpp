// Types that each miss one piece of a concept, handed to the library as a user would. This file must not
// compile: test_missing_pieces.py cuts the compiler's output at each EXPECT, and looks for its text there.
#include <memory>
#include <variant>
#include <vector>

#include "megatrain/cpu/backend.hpp"
#include "megatrain/engine/trainer.hpp"
#include "megatrain/layers/gradient_check.hpp"

#define EXPECT(text) static_assert(false, "EXPECT " text)

using namespace megatrain;

template <class... Pieces>
struct With : Pieces... {};

// clang-format off
struct Params { std::vector<Param> params() const; };
struct NonConstParams { std::vector<Param> params(); };
struct Forwards { template <class S, class T> void forward(ForwardPass<S, T>&) const; };
struct ForwardsOnCpu { void forward(ForwardPass<CpuStream, float>&) const; };
struct Backwards { template <class S, class T> void backward(BackwardPass<S, T>&) const; };
struct Embeds { template <class S, class T> void forward(EmbedPass<S, T>&) const; };
struct EmbedsBack { template <class S, class T> void backward(EmbedBackwardPass<S, T>&) const; };
struct Tied { bool tied; };
struct Loses { template <class S, class T> void loss(LossPass<S, T>&) const; };
struct Predicts { template <class S, class T> void predict(PredictPass<S, T>&, Matrix<float>) const; };
struct Owns { std::unique_ptr<int> state; };

struct Moments { static constexpr int moments = 1; };
struct RunTimeMoments { int moments; };
template <class Rule> struct Gives { Rule rule(const UpdateContext&) const; };
struct Moves { void operator()(float&, float, float*) const; };
struct MovesACopy { void operator()(float, float, float*) const; };
struct MovesNonConst { void operator()(float&, float, float*); };
struct StateSize { static Index state_size(const Param&); };
struct ScratchBytes { static Index scratch_bytes(const Param&); };
struct Checks { void check() const; };
struct Updates { template <class S> void update(S&, Scratch, const TensorUpdate&) const; };
struct UpdatesOnCpu { void update(CpuStream&, Scratch, const TensorUpdate&) const; };

struct NoEvent { using Stream = CpuStream; };
struct NoUnpin : CpuBackend { void unpin() = delete; };
struct NoInfo : CpuBackend { void info() = delete; };
struct NoSort : CpuBackend { struct Stream : CpuStream { void sort() = delete; }; };
struct NoLabel : CpuBackend { struct Stream : CpuStream { void label() = delete; }; };
struct NoReached : CpuBackend { struct Event : CpuEvent { void reached() = delete; }; };
// clang-format on

using Input = With<Params, Embeds, EmbedsBack>;
using Block = With<Params, Forwards, Backwards>;
using Head = With<Params, Tied, Loses, Predicts>;
using Whole = Model<Input, Head, Block>;
using Element = With<Moments, Gives<Moves>>;
using Tensor = With<StateSize, ScratchBytes, Checks, Updates>;

static_assert(Optimizer<std::variant<Element, Tensor>>);
// Asking a concept is no error.
static_assert(!Layer<int> && !InputLayer<Block> && !HeadLayer<Block> && !Backend<NoUnpin> &&
              !Optimizer<Block> && !ElementOptimizer<Tensor> && !TensorOptimizer<Element> &&
              !Optimizer<std::variant<Element, int>>);

void layers(CpuBackend& cpu, const Stack<Block>& stack) {
  EXPECT("params() const");
  repeat("", With<Forwards, Backwards>{}, 2);
  EXPECT("params() const");
  check_gradients(cpu, With<NonConstParams, Forwards, Backwards>{}, {});
  EXPECT("void forward(ForwardPass<Stream, T>&) const");
  check_gradients(cpu, With<Params, ForwardsOnCpu, Backwards>{}, {});
  EXPECT("void backward(BackwardPass<Stream, T>&) const");
  repeat("", With<Params, Forwards>{}, 2);
  EXPECT("a layer must be copyable");
  using Owning = Model<Input, Head, With<Block, Owns>>;

  EXPECT("void forward(EmbedPass<Stream, T>&) const");
  Model no_forward(With<Params, EmbedsBack>{}, Head{}, stack);
  EXPECT("void backward(EmbedBackwardPass<Stream, T>&) const");
  using NoBackward = Model<With<Params, Embeds>, Head, Block>;

  EXPECT("bool tied");
  using NoTied = Model<Input, With<Params, Loses, Predicts>, Block>;
  EXPECT("void loss(LossPass<Stream, T>&) const");
  using NoLoss = Model<Input, With<Params, Tied, Predicts>, Block>;
  EXPECT("void predict(PredictPass<Stream, T>&, Matrix<float> logits) const");
  Model no_predict(Input{}, With<Params, Tied, Loses>{}, stack);
}

void models(CpuBackend& cpu) {
  EXPECT("a Model, such as make_model(config) gives");
  Trainer only_a_layer(cpu, Block{}, Element{}, {});
}

void optimizers(CpuBackend& cpu, const Whole& model) {
  EXPECT("static constexpr int moments");
  Trainer no_moments(cpu, model, Gives<Moves>{}, {});
  EXPECT("static constexpr int moments");
  Trainer late_moments(cpu, model, With<RunTimeMoments, Gives<Moves>>{}, {});
  EXPECT("rule(const UpdateContext&) const");
  StreamedPasses<CpuBackend, Moments> no_rule(cpu, {}, {});
  EXPECT("operator()(float& weight, float gradient, float* moments) const");
  StreamedPasses by_value(cpu, {}, With<Moments, Gives<MovesACopy>>{});
  EXPECT("operator()(float& weight, float gradient, float* moments) const");
  StreamedPasses non_const(cpu, {}, With<Moments, Gives<MovesNonConst>>{});
  EXPECT("a rule must be trivially copyable");
  Trainer<CpuBackend, Whole, With<Moments, Gives<With<Moves, Owns>>>> owning_rule(cpu, model, {}, {});
  EXPECT("an optimizer must be copyable");
  Trainer owning(cpu, model, With<Element, Owns>{}, {});

  EXPECT("static Index state_size(const Param&)");
  Trainer no_size(cpu, model, With<ScratchBytes, Checks, Updates>{}, {});
  EXPECT("static Index scratch_bytes(const Param&)");
  Trainer no_scratch(cpu, model, With<StateSize, Checks, Updates>{}, {});
  EXPECT("void check() const");
  Trainer no_check(cpu, model, With<StateSize, ScratchBytes, Updates>{}, {});
  EXPECT("void update(Stream&, Scratch, const TensorUpdate&) const");
  StreamedPasses cpu_only(cpu, {}, With<StateSize, ScratchBytes, Checks, UpdatesOnCpu>{});
  EXPECT("void update(Stream&, Scratch, const TensorUpdate&) const");
  Trainer one_of_two(cpu, model, std::variant<Element, With<StateSize, ScratchBytes, Checks>>{}, {});
}

void backends(const Whole& model, NoEvent& a, NoUnpin& b, NoInfo& c, NoSort& d, NoLabel& e, NoReached& f) {
  EXPECT("typename B::Event");
  check_gradients(a, Block{}, {});
  EXPECT("backend.unpin(");
  Trainer no_unpin(b, model, Element{}, {});
  EXPECT("backend.info(");
  Trainer<NoInfo, Whole, Element> no_info(c, model, {}, {});
  EXPECT("stream.sort(");
  StreamedPasses no_sort(d, {}, Element{});
  EXPECT("stream.label(");
  check_gradients(e, Block{}, {});
  EXPECT("event.reached(");
  StreamedPasses<NoReached, Element> no_reached(f, {}, {});
}
