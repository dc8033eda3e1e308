// A checkpoint's counts of updates reach the right tensors, however those are grouped when it is loaded.
#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "megatrain/io/checkpoints/checkpoint_folder.hpp"
#include "model_files.hpp"

namespace megatrain::test {
namespace {

/// Two layers of 16 experts, with adapters on the experts and a trained router. So every segment has a
/// trained group and a frozen one.
class MixtureStore {
 public:
  explicit MixtureStore(Index experts_per_segment) : store_(make(experts_per_segment)) {
    store_.fill([](const Param& /*tensor*/, Index /*offset*/,
                   HostView<float> values) { std::ranges::fill(values, 0.5F); },
                1);
  }

  ParameterStore& operator*() { return store_; }

  /// Gives each trained group the count `updates(tile, segment)`.
  void set_counts(const std::function<Index(Index, int)>& updates) {
    for (Index tile = 0; tile < store_.tiles(); ++tile) {
      const auto& groups = store_.layout(tile).groups();
      for (std::size_t group = 0; group < groups.size(); ++group) {
        const ParamGroup& kind = groups[group].kind;
        if (!kind.frozen) store_.set_updates(tile, updates(tile, kind.segment), group);
      }
    }
  }

  /// The count of every group, as versions 1 and 2 listed them.
  [[nodiscard]] std::vector<Index> counts_by_position() const {
    std::vector<Index> counts;
    for (Index tile = 0; tile < store_.tiles(); ++tile) {
      for (std::size_t group = 0; group < store_.layout(tile).groups().size(); ++group)
        counts.push_back(store_.updates(tile, group));
    }
    return counts;
  }

  [[nodiscard]] std::map<std::string, Index> counts_by_tensor() const {
    std::map<std::string, Index> counts;
    for (Index tile = 0; tile < store_.tiles(); ++tile) {
      const Layout& layout = store_.layout(tile);
      for (std::size_t i = 0; i < layout.params().size(); ++i) {
        const Param& tensor = layout.params()[i];
        if (tensor.size() > 0) counts[tensor.name] = store_.updates(tile, layout.group_of(i));
      }
    }
    return counts;
  }

 private:
  ParameterStore make(Index experts_per_segment) {
    const Experts experts{.router = {2, {{"router", 16}}},
                          .expert = {{2, {{"up", 2}}}, Activation::gelu, {2, {{"down", 2}}}},
                          .segment_parameters = 8 * experts_per_segment};
    const Tuning tuning{.lora = Lora{1, 1, {"up"}}, .unfreeze = {"*router*"}};
    const std::vector<Layout> layouts =
        tune({Layout(experts.params(), "0."), Layout(experts.params(), "1.")}, tuning);
    REQUIRE(layouts[0].segments() == 1 + 16 / experts_per_segment);
    std::vector<TileStorage> groups;
    for (const Layout& layout : layouts) {
      for (const Layout::Group& group : layout.groups()) {
        groups.push_back(TileStorage::allocate(arena_, group.size, DType::fp32, 0));
        groups.back().frozen = group.kind.frozen;
      }
    }
    return {backend_, layouts, groups};
  }

  CpuBackend backend_{{.threads = 1}};
  HostArena<CpuBackend> arena_{backend_, MiB};
  ParameterStore store_;
};

/// Rewrites a checkpoint's manifest as version 2, with this list of counts.
void make_version_2(const TempDir& dir, const fs::path& checkpoint, const std::vector<Index>& counts) {
  Json manifest = Json::parse(read_file(checkpoint / "manifest.json"));
  manifest.erase("crc32c");
  manifest.erase("updates_by_tensor");
  manifest.update({{"version", 2}, {"updates", counts}});
  const std::string rest = manifest.dump().substr(1);
  dir.write(checkpoint / "manifest.json", detail::manifest_seal(rest) + rest);
}

Index by_layer(Index tile, int /*segment*/) { return 8 + tile; }
Index by_layer_and_segment(Index tile, int segment) { return 10 * tile + segment; }

}  // namespace

TEST_CASE("a checkpoint restores each tensor's count of updates into segments of another size") {
  for (const int version : {2, 3}) {
    for (const auto& [saved_size, loaded_size] : {std::pair{2, 2}, {4, 1}, {4, 2}, {1, 4}}) {
      INFO(detail::concat("version ", version, ", from ", saved_size, " experts to ", loaded_size));
      MixtureStore saved(saved_size);
      // Segments that are joined can keep their counts only if those agree.
      saved.set_counts(loaded_size <= saved_size ? by_layer_and_segment : by_layer);
      const TempDir dir;
      const fs::path path = CheckpointFolder(dir.path()).save(*saved, {.step = 20});
      if (version == 2) make_version_2(dir, path, saved.counts_by_position());

      MixtureStore loaded(loaded_size);
      loaded.set_counts([](Index, int) { return 99; });
      Checkpoint(path).load(*loaded);
      CHECK(loaded.counts_by_tensor() == saved.counts_by_tensor());
    }
  }
}

TEST_CASE("segments that are joined go on from the higher of their counts") {
  MixtureStore saved(2);
  saved.set_counts(by_layer_and_segment);
  const TempDir dir;
  MixtureStore loaded(4);
  Checkpoint(CheckpointFolder(dir.path()).save(*saved, {.step = 20})).load(*loaded);
  CHECK(loaded.counts_by_tensor().at("1.experts.0.up.lora_A.weight") == 12);
  CHECK(loaded.counts_by_tensor().at("1.experts.15.up.lora_A.weight") == 18);
}

TEST_CASE("a list of counts that fits no size of segment is used only if no update was skipped") {
  MixtureStore store(4);
  const TempDir dir;
  const fs::path path = CheckpointFolder(dir.path()).save(*store, {.step = 7});
  make_version_2(dir, path, {7, 0, 6});
  CHECK_THROWS_WITH_AS(Checkpoint(path).load(*store), Contains("3 groups"), InvalidArgument);
  make_version_2(dir, path, {7, 0, 7});
  Checkpoint(path).load(*store);
  CHECK(store.counts_by_tensor().at("0.router.weight") == 7);
  CHECK(store.counts_by_tensor().at("1.experts.9.up.lora_B.weight") == 7);
  CHECK(store.counts_by_tensor().at("1.experts.9.up.weight") == 0);
}

// These files never change. They were saved with four experts in a segment.
TEST_CASE("checkpoints of version 3 can be read") {
  MixtureStore loaded(2);
  const Checkpoint checkpoint(fs::path(__FILE__).parent_path() / "fixtures/checkpoint-3");
  checkpoint.load(*loaded);
  CHECK(checkpoint.state().step == 9);
  CHECK((*loaded).read("1.experts.3.up.lora_B.weight") == std::vector{1.25F, -3.0F});
  const auto counts = loaded.counts_by_tensor();
  CHECK(counts.at("0.router.weight") == 8);
  CHECK(counts.at("0.experts.11.up.lora_A.weight") == 9);
  CHECK(counts.at("0.experts.12.up.lora_A.weight") == 8);
  CHECK(counts.at("1.router.weight") == 9);
}

}  // namespace megatrain::test
