#include <fstream>
#include <set>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "megatrain/memory/device_arena.hpp"
#include "model_files.hpp"
#include "support/file_faults.hpp"
#include "support/guarded_backend.hpp"

namespace megatrain::test {
namespace {

struct StoreKind {
  DType type = DType::bf16;
  Rounding rounding = Rounding::none;
  Tier tier = Tier::host;
  int moments = 2;
  Index columns = 3;
};

/// Two tiles of three tensors, the first with a tensor optimizer's state.
class SmallStore {
 public:
  explicit SmallStore(const StoreKind& kind = {}) : store_(make(kind)) {}

  ParameterStore& operator*() { return store_; }

  /// Element i of array a, in the order of `detail::state_arrays`, becomes `value(a, i)`.
  template <class F>
  SmallStore& fill(F value) {
    Index number = 0;
    for (const detail::StateArray& array : detail::state_arrays(store_)) {
      std::vector<float> values;
      for (Index i = 0; i < array.stored.size; ++i) values.push_back(value(number, i));
      array.write(store_, 0, view_of(values));
      ++number;
    }
    return *this;
  }

  SmallStore& draw(Index seed) {
    store_.set_updates(0, seed);
    store_.set_updates(1, seed + 1);
    return fill([&](Index array, Index i) { return Random(1).fork(seed).fork(array).uniform(i); });
  }

  /// Read without the checkpoint's own list of arrays.
  std::vector<float> everything() {
    std::vector<float> all{static_cast<float>(store_.updates(0)), static_cast<float>(store_.updates(1))};
    const auto more = [&](Index size) {
      all.resize(all.size() + static_cast<std::size_t>(size));
      return view_of(all).slice(detail::count(all) - size, size);
    };
    for (const Param& tensor : store_.tensors()) {
      store_.read(tensor.name, 0, more(tensor.size()));
      for (int i = 0; i < store_.storage_of(tensor.name).moment_count; ++i)
        store_.read_moment(tensor.name, i, 0, more(tensor.size()));
      store_.read_state(tensor.name, 0, more(store_.state_size(tensor.name)));
    }
    return all;
  }

 private:
  ParameterStore make(const StoreKind& kind) {
    const std::vector<Layout> layouts{Layout({{"table", {5, kind.columns}}}),
                                      Layout({{"gain", {3}}, {"absent", {0}}, {"bias", {1}}})};
    const auto place = [&](auto& arena, std::size_t tile) {
      return TileStorage::allocate(arena, layouts[tile].size(), kind.type, kind.moments, kind.rounding);
    };
    return {backend_,
            layouts,
            {kind.tier == Tier::host ? place(host_, 0) : place(device_, 0), place(host_, 1)},
            {{device_.allocate<float>("state", 7)}, {{}, {}, {}}}};
  }

  GuardedBackend backend_{{.threads = 1}};
  HostArena<GuardedBackend> host_{backend_, MiB};
  DeviceArena<GuardedBackend> device_{backend_, MiB};
  ParameterStore store_;
};

void flip_byte(const fs::path& file, Index at) {
  std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
  const auto byte = static_cast<char>(stream.seekg(at).get() ^ 1);
  stream.seekp(at).put(byte);
}

std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  for (const fs::path& entry : detail::entries_of(folder)) names.insert(entry.filename());
  return names;
}

struct Saving {
  fs::path save(Index step) { return folder.save(*saved.draw(step), {.step = step}); }

  /// The step that a new process resumes from, whose values it must get.
  Index resumed_step() {
    folder = CheckpointFolder(path);
    const Index step = folder.resume(*loaded).step;
    CHECK(loaded.everything() == saved.draw(step).everything());
    return step;
  }

  TempDir dir;
  fs::path path = dir / "run/checkpoints";
  CheckpointFolder folder{path};
  SmallStore saved;
  SmallStore loaded;
};

}  // namespace

TEST_CASE("CRC-32C gives the published values, with and without the instruction") {
  for (const auto crc : {detail::crc32c, detail::portable_crc32c}) {
    CHECK(crc("") == 0);
    CHECK(crc("123456789") == 0xE3069283);
    CHECK(crc(std::string(32, '\0')) == 0x8A9136AA);
    CHECK(crc(std::string(32, '\xFF')) == 0x62A8AB43);
  }
  const std::string bytes = bytes_of(random_values(1000, 1)).substr(3);
  CHECK(detail::crc32c(bytes) == detail::portable_crc32c(bytes));
}

TEST_CASE("a checkpoint of many shards and chunks restores every bit, in another tier") {
  for (const Rounding rounding : {Rounding::none, Rounding::stochastic}) {
    for (const Tier tier : {Tier::host, Tier::device}) {
      const TempDir dir;
      SmallStore saved({.rounding = rounding, .tier = tier, .columns = 1001});
      SmallStore loaded(
          {.rounding = rounding, .tier = tier == Tier::host ? Tier::device : Tier::host, .columns = 1001});
      const RunState state{7, {{"seed", "3"}}, {{"empty", ""}, {"inner/large", std::string(9000, 'x')}}};
      detail::CheckpointWriter(*saved.draw(7), state, {.chunk_bytes = 4096, .shard_bytes = 21'000})
          .write(dir.path());
      CHECK(fs::exists(dir / "state-00002.safetensors"));
      CHECK(SafetensorsReader(dir / "state-00001.safetensors").find("table")->type ==
            (rounding == Rounding::none ? "F32" : "BF16"));

      const Checkpoint checkpoint(dir.path());
      fs::remove_all(dir.path());
      checkpoint.load(*loaded);
      CHECK(loaded.everything() == saved.everything());
      CHECK(checkpoint.state().notes == state.notes);
      CHECK(checkpoint.state().files == state.files);
      std::vector<float> part(5000);
      checkpoint.read("table", 5, view_of(part));
      const std::vector<float> table = (*saved).read("table");
      CHECK(part == std::vector(table.begin() + 5, table.end()));
      CHECK_THROWS_AS(checkpoint.read("table", 6, view_of(part)), InvalidArgument);
    }
  }
}

// These files never change. A new version adds its own.
TEST_CASE("checkpoints of version 1 can be read") {
  for (const Rounding rounding : {Rounding::none, Rounding::stochastic}) {
    const fs::path folder = fs::path(__FILE__).parent_path() / "fixtures/checkpoint-1" /
                            (rounding == Rounding::none ? "fp32" : "bf16");
    SmallStore expected({.rounding = rounding});
    expected.fill([](Index array, Index i) { return static_cast<float>(16 * array + i) + 0x1p-10F; });
    (*expected).set_updates(0, 6);
    (*expected).set_updates(1, 7);
    SmallStore loaded({.rounding = rounding});
    const Checkpoint checkpoint(folder);
    checkpoint.load(*loaded);
    CHECK(loaded.everything() == expected.everything());
    CHECK((*loaded).read("bias") == std::vector{rounding == Rounding::none ? 48.0009765625F : 48.0F});
    CHECK(checkpoint.state().step == 7);
    CHECK(checkpoint.state().notes == std::map<std::string, std::string>{{"seed", "3"}});
    CHECK(checkpoint.state().files == std::map<std::string, std::string>{{"inner/file.txt", "text\n"}});
  }
}

TEST_CASE_FIXTURE(Saving, "only the newest checkpoints stay, and a step may be saved again") {
  CHECK(folder.resume(*loaded).step == 0);
  CHECK(!fs::exists(path));
  for (const Index step : {9, 10, 123'456'789, 123'456'789}) save(step);
  CHECK(names_in(path) == std::set<std::string>{"step-00000010", "step-123456789"});
  CHECK(resumed_step() == 123'456'789);
  CHECK_THROWS_WITH(save(11), Contains("holds a later checkpoint"));
  dir.write(path / "notes.txt", "mine");
  folder.clear();
  CHECK(names_in(path) == std::set<std::string>{"notes.txt"});
}

TEST_CASE_FIXTURE(Saving, "a half-written checkpoint is never chosen, and the next save removes it") {
  fs::rename(save(1), path / "step-00000001.being-replaced-1");
  for (const char* name : {"step-00000002.partial-1", "step-00000000.removed"})
    dir.write(path / name / "x", "");
  dir.write(path / "step-00000002.partial-copy/x", "mine");
  CHECK(resumed_step() == 1);
  save(1);
  CHECK(names_in(path) == std::set<std::string>{"step-00000001", "step-00000002.partial-copy"});
}

TEST_CASE_FIXTURE(Saving, "what only has the name of a checkpoint is neither used, removed nor replaced") {
  const std::vector<fs::path> others{
      dir.write(path / "step-500/model.pt", "theirs"), dir.write(path / "step-00000003/manifest.json", "{}"),
      dir.write(path / "step-7", "a file"), dir.write(path / "step-8.removed/model.pt", "theirs")};
  CHECK(folder.steps().empty());
  CHECK(folder.foreign(3) == std::vector{path / "step-7", path / "step-500"});
  CHECK_THROWS_WITH_AS(save(3), Contains("step-00000003 is no checkpoint"), IoError);
  save(4);
  CHECK(resumed_step() == 4);
  folder.clear();
  CHECK(names_in(path).size() == others.size());
  for (const fs::path& file : others) CHECK(fs::exists(file));
}

TEST_CASE_FIXTURE(Saving, "files that others put into a checkpoint outlast it") {
  const RunState state{.step = 1, .files = {{"inner/own", "x"}}};
  const fs::path first = folder.save(*saved, state);
  dir.write(first / "inner/scores.json", "mine");
  folder.save(*saved, state);
  CHECK(names_in(first / "inner") == std::set<std::string>{"own", "scores.json"});
  SUBCASE("it gets too old") { save(2); }
  SUBCASE("its manifest is damaged") {
    save(2);
    flip_byte(first / "manifest.json", 40);
  }
  folder.save(*saved, {.step = 3, .files = state.files});
  CHECK(folder.steps() == std::vector<Index>{2, 3});
  CHECK(names_in(first) == std::set<std::string>{"inner"});
  CHECK(names_in(first / "inner") == std::set<std::string>{"scores.json"});
}

TEST_CASE_FIXTURE(Saving, "the old checkpoint goes only once the new one is durable") {
  save(1);
  for (Index nth = 1, step = 1;; ++nth) {
    const FileFault fault({.calls = {FileCall::sync}, .nth = nth});
    try {
      CheckpointFolder(path, {.keep = 1}).save(*saved.draw(step + 1), {.step = step + 1});
    } catch (const IoError&) {
      CHECK(std::ranges::count(folder.steps(), step) == 1);
      step = resumed_step();
      continue;
    }
    CHECK(nth > 4);  // The shard, the manifest, their folder, and the folder's name.
    CHECK(folder.steps() == std::vector<Index>{step + 1});
    break;
  }
}

TEST_CASE_FIXTURE(Saving, "a flipped byte is caught wherever it lies") {
  const fs::path checkpoint = folder.save(*saved.draw(1), {1, {{"seed", "3"}}, {{"config.json", "{}"}}});
  for (const fs::path& file : detail::entries_of(checkpoint)) {
    for (Index at = 0; at < static_cast<Index>(fs::file_size(file)); ++at) {
      flip_byte(file, at);
      CHECK_THROWS_AS(Checkpoint(checkpoint).load(*loaded), DamagedCheckpoint);
      flip_byte(file, at);
    }
  }
  CHECK(resumed_step() == 1);
}

TEST_CASE_FIXTURE(Saving, "a damaged checkpoint gives way to the one before, and is not among those kept") {
  save(1);
  const fs::path shard = save(3) / "state-00001.safetensors";
  SUBCASE("flipped") { flip_byte(shard, 20); }
  SUBCASE("cut short") { fs::resize_file(shard, 100); }
  SUBCASE("missing") { fs::remove(shard); }
  SUBCASE("a link that leads outside") {
    fs::rename(shard, dir / "outside");
    fs::create_symlink(dir / "outside", shard);
  }
  CHECK(resumed_step() == 1);
  CHECK(fs::exists(shard.parent_path()));
  save(2);
  CHECK(names_in(path) == std::set<std::string>{"step-00000001", "step-00000002"});
}

TEST_CASE_FIXTURE(Saving, "damage to all checkpoints is an error every time, and so is a later version") {
  const fs::path first = save(1) / "manifest.json";
  const fs::path second = save(2) / "manifest.json";
  std::string rest = read_file(second).substr(detail::manifest_seal("").size());
  rest.replace(rest.find("\"version\": 3"), 12, "\"version\": 4");
  dir.write(second, detail::manifest_seal(rest) + rest);
  CHECK_THROWS_WITH_AS(resumed_step(), Contains("has version 4"), InvalidArgument);
  for (const fs::path& file : {first, second}) flip_byte(file, 40);
  CHECK_THROWS_WITH_AS(resumed_step(), Contains("every checkpoint in"), DamagedCheckpoint);
  CHECK_THROWS_WITH_AS(folder.resume(*loaded), Contains("every checkpoint in"), DamagedCheckpoint);
}

TEST_CASE_FIXTURE(Saving, "a store of another model or optimizer is refused, and stays as it was") {
  save(1);
  for (const StoreKind& kind :
       {StoreKind{.rounding = Rounding::stochastic}, {.moments = 1}, {.moments = 3}, {.columns = 4}}) {
    SmallStore other(kind);
    const auto before = other.draw(5).everything();
    CHECK_THROWS_WITH_AS(folder.resume(*other), Contains("another model or optimizer"), InvalidArgument);
    CHECK(other.everything() == before);
  }
}

TEST_CASE_FIXTURE(Saving, "what could not be read back is refused before anything is written") {
  for (const char* name : {"../x", "/x", "a/../x", "a/b/c", "", "manifest.json", "state-00001.safetensors"})
    CHECK_THROWS_AS(folder.save(*saved, {.files = {{name, "x"}}}), InvalidArgument);
  CHECK_THROWS_WITH(folder.save(*saved, {.notes = {{"name", "\xFF"}}}), Contains("UTF-8"));
  CHECK_THROWS_WITH(folder.save(*saved, {.step = -1}), Contains("not -1"));
  CHECK(!fs::exists(path));
}

}  // namespace megatrain::test
