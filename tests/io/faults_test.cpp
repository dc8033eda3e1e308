// Each file call and each copy fails in turn while a model or a checkpoint is saved or loaded.
#include <functional>
#include <set>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "megatrain/memory/device_arena.hpp"
#include "model_files.hpp"
#include "support/fault_case.hpp"
#include "support/faulty_backend.hpp"
#include "support/file_faults.hpp"
#include "support/guarded_backend.hpp"

namespace megatrain::test::file_faults {
namespace {

using Files = std::map<std::string, std::string>;

Files entries_in(const fs::path& folder) {
  Files files;
  for (const auto& entry : fs::recursive_directory_iterator(folder))
    files[entry.path().lexically_relative(folder)] = entry.is_directory() ? "a folder" : read_file(entry);
  return files;
}

bool is_partial(const Files::value_type& file) { return file.first.find(".partial-") != std::string::npos; }

/// One way to go wrong. The n-th call of the device fails if there is no `error`.
struct Trouble {
  const char* name;
  int error = 0;
  bool lasting = false;
  bool late = false;
  bool exchanges = true;
};

constexpr Trouble troubles[] = {
    {.name = "a full disk", .error = ENOSPC},
    {.name = "a disk that has gone", .error = EIO, .lasting = true},
    {.name = "a full network disk", .error = ENOSPC, .exchanges = false},
    {.name = "a network disk that has gone", .error = EIO, .lasting = true, .exchanges = false},
    {.name = "a copy that is refused"},
    {.name = "a copy that fails later", .late = true}};

/// A store with a tile in each tier, and a folder for what is saved.
class Site {
 public:
  static Architecture architecture() {
    return Architecture(nlohmann::json::parse(R"({
      "model_type": "llama", "vocab_size": 600, "hidden_size": 2, "num_hidden_layers": 1,
      "num_attention_heads": 1, "intermediate_size": 1, "tie_word_embeddings": true})"));
  }

  TempDir dir{fast_folder()};

  /// Its numbers tell the step. A stream that has failed stays so, and so each store is new.
  ParameterStore store(Index step) {
    ParameterStore store(backend_, layouts_, tiles_);
    for (const detail::StateArray& array : detail::state_arrays(store)) {
      const std::vector<float> values(static_cast<std::size_t>(array.stored.size), static_cast<float>(step));
      array.write(store, 0, view_of(values));
    }
    return store;
  }

  /// -1 if its numbers are not those of one step. `moments` says whether these count too.
  static Index step_in(const ParameterStore& store, bool moments = true) {
    std::set<float> seen;
    for (const detail::StateArray& array : detail::state_arrays(store)) {
      std::vector<float> values(static_cast<std::size_t>(array.stored.size));
      array.read(store, 0, view_of(values));
      if (moments || array.kind == detail::StateArray::Kind::weights)
        seen.insert(values.begin(), values.end());
    }
    return seen.size() == 1 ? static_cast<Index>(*seen.begin()) : -1;
  }

  /// For each trouble and each n: calls `prepare`, `work` on a store of step 2 with the n-th call failing,
  /// and `check(store, whether work threw, its warnings)`.
  void sweep(const std::function<void()>& prepare, const std::function<void(ParameterStore&)>& work,
             const std::function<void(ParameterStore&, bool, const std::string&)>& check) {
    for (const Trouble& trouble : troubles) {
      Index nth = 1;
      for (bool failed = true; failed; ++nth) {
        INFO(std::string(trouble.name), ", call ", nth);
        const FaultCase guard;
        prepare();
        ParameterStore working = store(2);
        std::optional<std::string> error;
        bool fails_while_writing = false;
        {
          const FileFault fault({.nth = trouble.error != 0 ? nth : 0,
                                 .error = trouble.error,
                                 .lasting = trouble.lasting,
                                 .exchanges = trouble.exchanges});
          backend_.fault.set({.nth = trouble.error != 0 ? 0 : nth, .late = trouble.late});
          error = error_of([&] { work(working); });
          failed = fault.failed() || backend_.fault.failed();
          fails_while_writing = backend_.fault.failed() || fault.failed() == FileCall::write ||
                                fault.failed() == FileCall::read ||
                                (fault.failed() == FileCall::reserve && error);
          backend_.fault.set({.nth = 0});
        }
        const std::string said = error.value_or("") + guard.warnings();
        CAPTURE(said);
        const std::string cause =
            trouble.error != 0 ? std::generic_category().message(trouble.error) : injected_fault;
        CHECK((failed || said.empty()));
        if (error) CHECK(error->find(cause) != std::string::npos);
        if (error && trouble.error != 0) CHECK(error->find("/megatrain-test-") != std::string::npos);
        if (failed && trouble.error == 0) CHECK(error);
        const Files left = entries_in(dir.path());
        if (std::ranges::any_of(left, is_partial)) CHECK(said.find(".partial-") != std::string::npos);
        for (const auto& file : left) {
          // The earlier content leaves its name only where folders cannot be exchanged, and never silently.
          if (file.first.find(".being-replaced-") != std::string::npos)
            CHECK((!trouble.exchanges && said.find(".being-replaced-") != std::string::npos));
        }
        if (fails_while_writing) CHECK(std::ranges::none_of(left, is_partial));
        check(working, error.has_value(), guard.warnings());
      }
      CHECK(nth > 3);
    }
  }

 private:
  std::vector<Layout> layouts_ = architecture().model().layouts();
  TempDir spill_{fast_folder()};
  FaultyBackend<GuardedBackend> backend_{{.threads = 1}};
  HostArena<FaultyBackend<GuardedBackend>> host_{backend_, 64 * KiB};
  DeviceArena<FaultyBackend<GuardedBackend>> device_{backend_, 64 * KiB};
  DiskArena disk_{spill_.path(), 64 * KiB};
  std::vector<TileStorage> tiles_{TileStorage::allocate(device_, layouts_[0].size(), DType::bf16, 1),
                                  TileStorage::allocate(host_, layouts_[1].size(), DType::bf16, 1),
                                  TileStorage::allocate(disk_, layouts_[2].size(), DType::bf16, 1)};
};

/// Lays files out without waiting for the disk.
void restore(const TempDir& dir, const Files& files) {
  for (const fs::path& entry : detail::entries_of(dir.path())) fs::remove_all(entry);
  for (const auto& [name, content] : files) {
    if (content != "a folder") dir.write(name, content);
  }
}

RunState state_of(Index step) { return {.step = step, .files = {{"more/notes", std::to_string(step)}}}; }

}  // namespace

TEST_CASE_FIXTURE(Site,
                  "faults: a save that fails leaves the checkpoint before it whole, and no half-made one") {
  const auto folder = [&] { return CheckpointFolder(dir / "run", {.keep = 1, .threads = 1}); };
  folder().save(store(1), state_of(1));
  const Files before = entries_in(dir.path());
  const Files first = entries_in(dir / "run/step-00000001");
  for (const Index step : {2, 1}) {  // The second takes the first one's place.
    CAPTURE(step);
    const auto check = [&](ParameterStore& /*saved*/, bool threw, const std::string& warnings) {
      ParameterStore loaded = store(0);
      const RunState state = folder().resume(loaded);
      const Index found = step_in(loaded);
      CHECK((found == 2 || (found == 1 && threw)));
      CHECK(state.files == state_of(found == 2 ? step : 1).files);
      if (found == 1) {
        folder().use_newest([&](const Checkpoint& kept) { CHECK(entries_in(kept.path()) == first); });
      }
      // One that is complete but could not be renamed stays until the next save.
      if (threw || !warnings.empty()) folder().save(loaded, state_of(3));
      CHECK(detail::entries_of(dir / "run").size() == 1);
    };
    sweep([&] { restore(dir, before); }, [&](ParameterStore& saved) { folder().save(saved, state_of(step)); },
          check);
  }
}

TEST_CASE_FIXTURE(
    Site, "faults: a resume that fails says so, or falls back on the step before, and changes no file") {
  for (const Index step : {3, 4}) CheckpointFolder(dir.path()).save(store(step), state_of(step));
  const Files before = entries_in(dir.path());
  RunState state;
  sweep([] {},
        [&](ParameterStore& loaded) { state = CheckpointFolder(dir.path(), {.threads = 1}).resume(loaded); },
        [&](ParameterStore& loaded, bool threw, const std::string& warnings) {
          CHECK(entries_in(dir.path()) == before);
          if (threw) return;
          CHECK(state.step == (warnings.empty() ? 4 : 3));
          CHECK(step_in(loaded) == state.step);
        });
}

TEST_CASE_FIXTURE(Site,
                  "faults: an export that fails leaves the old model or the new one, and the user's files") {
  const ModelExport model(architecture(), {.shard_bytes = 2400, .threads = 1});
  const auto exported = [&](Index step) {
    model.write(store(step), dir / "model");
    dir.write("model/notes.txt", "mine");
    return entries_in(dir.path());
  };
  const Files after = exported(2);
  const Files before = exported(1);
  REQUIRE(before.contains("model/model.safetensors.index.json"));
  sweep([&] { restore(dir, before); }, [&](ParameterStore& saved) { model.write(saved, dir / "model"); },
        [&](ParameterStore& /*saved*/, bool threw, const std::string& warnings) {
          // After a failure around the rename, the other model lies aside until a run tidies up.
          if (threw || !warnings.empty()) ModelExport::remove_leftovers(dir / "model");
          const Files now = entries_in(dir.path());
          CHECK((now == after || (threw && now == before)));
        });
}

TEST_CASE_FIXTURE(Site, "faults: loading a model gives its weights or an error") {
  ModelExport(architecture(), {.shard_bytes = 2400}).write(store(5), dir.path());
  sweep([] {}, [&](ParameterStore& loaded) { ModelFolder(dir.path()).load(loaded, 1); },
        [&](ParameterStore& loaded, bool threw, const std::string& warnings) {
          CHECK(warnings.empty());
          if (!threw) CHECK(step_in(loaded, false) == 5);
        });
}

}  // namespace megatrain::test::file_faults
