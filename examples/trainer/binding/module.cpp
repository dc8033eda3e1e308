// The extension module `megatrain._native`, which offers session.hpp to the Python package. Its types are
// described in python/megatrain/_native.pyi. Only this file compiles nanobind.
//
// Every call that may take long releases Python's lock, and each call back into Python takes it again. Paths
// and messages need not be UTF-8, so they cross as the file system's encoding has it.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "app/reports/failure.hpp"
#include "binding/session.hpp"

namespace command {
namespace {

namespace nb = nanobind;

std::string_view view_of_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::object to_python(const std::string& native) {
  return nb::module_::import_("os").attr("fsdecode")(nb::bytes(native.data(), native.size()));
}

nb::list to_python(const Words& words) {
  nb::list list;
  for (const std::string& word : words) list.append(to_python(word));
  return list;
}

std::string string_from_python(nb::handle word) {
  return std::string(view_of_bytes(nb::cast<nb::bytes>(nb::module_::import_("os").attr("fsencode")(word))));
}

Words words_from_python(const nb::list& list) {
  Words words;
  for (const nb::handle word : list) words.push_back(string_from_python(word));
  return words;
}

/// Arrays cross as their bytes, which NumPy reads and writes without help.
template <class Number>
nb::bytes array_to_python(const std::vector<Number>& numbers) {
  return nb::bytes(numbers.data(), numbers.size() * sizeof(Number));
}

template <class Number>
std::vector<Number> array_from_python(nb::handle array) {
  const auto bytes = nb::cast<nb::bytes>(array);
  std::vector<Number> numbers(bytes.size() / sizeof(Number));
  std::copy_n(bytes.c_str(), numbers.size() * sizeof(Number), reinterpret_cast<char*>(numbers.data()));
  return numbers;
}

/// Each image is its height, its width, its first token and its pixels.
std::vector<megatrain::Image> images_from_python(nb::handle list) {
  std::vector<megatrain::Image> images;
  for (const nb::handle image : list) {
    images.push_back({.height = nb::cast<Index>(image[0]),
                      .width = nb::cast<Index>(image[1]),
                      .pixels = array_from_python<std::uint8_t>(nb::object(image[3])),
                      .first_token = nb::cast<Index>(image[2])});
  }
  return images;
}

std::vector<TokenSample> samples_from_python(const nb::list& list) {
  std::vector<TokenSample> samples;
  for (const nb::handle sample : list) {
    samples.push_back({.inputs = array_from_python<megatrain::Token>(nb::object(sample[0])),
                       .targets = array_from_python<megatrain::Token>(nb::object(sample[1])),
                       .images = images_from_python(nb::object(sample[2]))});
  }
  return samples;
}

/// Returns the result of `work`, during which other Python threads run.
template <class Work>
auto without_lock(const Work& work) {
  const nb::gil_scoped_release released;
  return work();
}

/// Calls the methods of a `megatrain._host.Host`. An exception in one of them becomes that object's
/// `failure`.
class PythonHost final : public Host {
 public:
  explicit PythonHost(nb::object host) : host_(std::move(host)) {}

  void write(const std::string& lines, bool is_aside) override {
    guarded([&, this] { host_.attr("write")(to_python(lines), is_aside); });
  }
  void show_task(const std::string& task, double share) override {
    guarded([&, this] { host_.attr("show_task")(to_python(task), share); });
  }
  void begin_steps(Index taken, Index steps) override {
    guarded([&, this] { host_.attr("begin_steps")(taken, steps); });
  }
  void report_step(const std::string& metrics) override {
    guarded([&, this] { host_.attr("report_step")(to_python(metrics)); });
  }
  std::string ask_rewards(const std::string& request) override {
    std::string reply = R"({"error": "the rewards were interrupted"})";
    guarded([&, this] {
      const nb::object answer = host_.attr("ask_rewards")(nb::bytes(request.data(), request.size()));
      reply = view_of_bytes(nb::cast<nb::bytes>(answer));
    });
    return reply;
  }
  void request_stop(int cause) override {
    guarded([&, this] { host_.attr("request_stop")(cause); });
  }
  /// Running Python's code also runs its signal handlers, which have been waiting for that.
  int stop_cause() override {
    int cause = 1;  // A call that fails is itself a cause to stop.
    guarded([&, this] { cause = nb::cast<int>(host_.attr("stop_cause")()); });
    return cause;
  }

 private:
  template <class Call>
  void guarded(const Call& call) {
    const nb::gil_scoped_acquire lock;
    try {
      call();
    } catch (const nb::python_error& error) {
      // Setting an attribute runs no Python code, so no further signal can make it fail.
      if (host_.attr("failure").is_none()) host_.attr("failure") = error.value();
    }
  }

  nb::object host_;
};

/// `objective` is None, or takes the bytes of an array of floats, and returns the loss and those of an array
/// of doubles. It must outlive the result. Its exception passes through the training code as it is.
SampleObjective objective_from_python(nb::handle objective) {
  if (objective.is_none()) return {};
  return [objective](const std::vector<float>& log_probabilities) -> SampleLoss {
    const nb::gil_scoped_acquire lock;
    const nb::object value = objective(array_to_python(log_probabilities));
    return {.loss = nb::cast<double>(value[0]), .slopes = array_from_python<double>(nb::object(value[1]))};
  };
}

/// Owns a `HostTrainer` until it is closed, and the host that it reports to.
class BoundTrainer {
 public:
  BoundTrainer(const nb::list& options, nb::object host) : host_(std::move(host)) {
    const Words words = words_from_python(options);
    trainer_ = without_lock([&, this] { return std::make_unique<HostTrainer>(words, host_); });
  }

  [[nodiscard]] nb::dict facts() const {
    const TrainerFacts facts = open_trainer().facts();
    nb::dict all;
    all["name"] = to_python(facts.name);
    all["tokenizer_folder"] = to_python(facts.tokenizer_folder);
    all["prepare_arguments"] = to_python(facts.prepare_arguments);
    all["vocabulary"] = facts.vocabulary;
    all["seq_len"] = facts.seq_len;
    all["batch_size"] = facts.batch_size;
    all["cuts_samples"] = facts.cuts_samples;
    all["has_adapters"] = facts.has_adapters;
    all["exports"] = facts.exports;
    all["learning_rate"] = facts.learning_rate;
    return all;
  }

  nb::object step(const nb::list& samples, const nb::str& notes, double learning_rate, nb::handle objective) {
    const std::vector<TokenSample> tokens = samples_from_python(samples);
    const std::string json = notes.c_str();
    const SampleObjective loss = objective_from_python(objective);
    HostTrainer& trainer = open_trainer();
    return to_python(without_lock([&] { return trainer.step(tokens, json, learning_rate, loss); }));
  }

  nb::bytes log_probabilities(const nb::list& samples, const nb::str& notes) {
    const std::vector<TokenSample> tokens = samples_from_python(samples);
    const std::string json = notes.c_str();
    HostTrainer& trainer = open_trainer();
    return array_to_python(without_lock([&] { return trainer.log_probabilities(tokens, json); }));
  }

  nb::object generate(const nb::str& request, const nb::list& images) {
    PromptImages of_prompts;
    for (const nb::handle list : images) of_prompts.push_back(images_from_python(list));
    const std::string json = request.c_str();
    HostTrainer& trainer = open_trainer();
    return to_python(without_lock([&] { return trainer.generate(json, std::move(of_prompts)); }));
  }

  void export_to(const nb::str& folder, bool merges, bool overwrites) {
    const std::string path = string_from_python(folder);
    HostTrainer& trainer = open_trainer();
    without_lock([&] { trainer.export_to(path, merges, overwrites); });
  }

  void close() {
    const nb::gil_scoped_release released;
    trainer_.reset();
  }

 private:
  [[nodiscard]] HostTrainer& open_trainer() const {
    if (!trainer_) throw UsageError("the trainer is closed");
    return *trainer_;
  }

  PythonHost host_;
  std::unique_ptr<HostTrainer> trainer_;
};

class BoundFollower {
 public:
  BoundFollower(const nb::list& options, const nb::str& verb, nb::object host)
      : host_(std::move(host)), follower_(words_from_python(options), verb.c_str(), host_) {}

  void follow() {
    const nb::gil_scoped_release released;
    follower_.follow();
  }

 private:
  PythonHost host_;
  Follower follower_;
};

template <std::string (*run_verb)(const Words&, Host&)>
nb::object call_verb(const nb::list& options, nb::object python_host) {
  const Words words = words_from_python(options);
  PythonHost host(std::move(python_host));
  return to_python(without_lock([&] { return run_verb(words, host); }));
}

nb::list gather_bytes(const nb::bytes& message) {
  const std::string own(view_of_bytes(message));
  nb::list all;
  for (const std::string& each : without_lock([&] { return gather_from_ranks(own); }))
    all.append(nb::bytes(each.data(), each.size()));
  return all;
}

void release_for_python(nb::object python_host) {
  PythonHost host(std::move(python_host));
  without_lock([&] { release_followers(host); });
}

/// Raises the exception that `megatrain.errors` has for the command's exit status, with the command's
/// message.
void raise_in_python(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception&) {
    const Failure failure = describe_failure();
    const nb::object type = nb::module_::import_("megatrain.errors").attr("type_of_status")(failure.status);
    PyErr_SetObject(type.ptr(), to_python(failure.message).ptr());
  }
}

void define_module(nb::module_& module) {
  // A trainer that a program never closes may outlive the interpreter's last collection, which does no harm.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(raise_in_python);

  module.def("open_session", [](const nb::list& launcher) {
    const Words words = words_from_python(launcher);
    without_lock([&] { open_session(words); });
  });
  module.def("close_session", close_session, nb::call_guard<nb::gil_scoped_release>());
  module.def("rank", own_rank);
  module.def("ranks", number_of_ranks);
  module.def("gather", gather_bytes);
  module.def("release_followers", release_for_python);
  module.def("flag_names", [] { return to_python(flag_names()); });
  module.def("list_names", [] { return to_python(list_names()); });
  module.def("train", call_verb<train_for_host>);
  module.def("plan", call_verb<plan_for_host>);
  module.def("generate", call_verb<generate_for_host>);

  nb::class_<BoundTrainer>(module, "Trainer")
      .def(nb::init<const nb::list&, nb::object>())
      .def("facts", &BoundTrainer::facts)
      .def("step", &BoundTrainer::step, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("log_probabilities", &BoundTrainer::log_probabilities)
      .def("generate", &BoundTrainer::generate)
      .def("export", &BoundTrainer::export_to)
      .def("close", &BoundTrainer::close);
  nb::class_<BoundFollower>(module, "Follower")
      .def(nb::init<const nb::list&, const nb::str&, nb::object>())
      .def("follow", &BoundFollower::follow);
}

}  // namespace
}  // namespace command

NB_MODULE(_native, module) { command::define_module(module); }  // NOLINT: the names are Python's.
