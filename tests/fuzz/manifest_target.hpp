// A checkpoint: its manifest, followed by two shards and an attached file.
//
// Checksums would stop nearly every change at the door. So a manifest without a seal gets one, and "#0" to
// "#2" in it stand for the true size and checksums of these files.
#pragma once

#include <cmath>

#include "fuzz/target.hpp"
#include "megatrain/cpu/backend.hpp"
#include "megatrain/io/checkpoints/checkpoint_writer.hpp"
#include "megatrain/memory/host_arena.hpp"

namespace megatrain::test::fuzz {

class ManifestTarget {
 public:
  TempDir dir{fast_folder()};

  static std::vector<std::string> seeds() {
    ManifestTarget source;
    const RunState state{.step = 7, .notes = {{"seed", "1"}}, .files = {{names[2], "text"}}};
    std::vector<std::string> seeds;
    for (ParameterStore& store : source.stores_) {
      const TempDir out;
      store.initialize(1, 1);
      store.set_updates(1, 4);
      // The first shard has two chunks.
      detail::CheckpointWriter(store, state, {.chunk_bytes = chunk_bytes, .shard_bytes = 3999})
          .write(out.path(), 1);
      std::string whole = read_file(out / detail::manifest_name);
      detail::Json manifest = detail::Json::parse(whole);
      manifest.erase("crc32c");
      std::string files;
      for (std::size_t i = 0; i < std::size(names); ++i) {
        const std::string content = read_file(out / names[i]);
        whole.append(next_file) += content;
        files.append(next_file) += i < 2 ? without_length(content) : content;
        manifest[i < 2 ? "shards" : "files"][names[i]] = detail::concat('#', i);
      }
      if (seeds.empty()) seeds.push_back(whole);
      seeds.push_back(manifest.dump() + files);
      manifest.update({{"version", 1}, {"updates", {3, 4}}});
      seeds.push_back(manifest.dump() + files);
    }
    return seeds;
  }

  static std::vector<std::string> words() {
    return json_words({"\"#0\"", "\"#1\"", "\"#2\"", "8192", "67108864", "\"F32\"", "\"BF16\"", "\"F16\"",
                       "../", R"({"bytes":0,"crc32c":""})", R"("state-00001.safetensors":"#0",)",
                       R"("notes":"#2",)", R"("z":{"dtype":"F32","shape":[0],"data_offsets":[0,0]},)"});
  }

  void use(std::string_view input) {
    const auto parts = split(input, next_file, 1 + std::size(names));
    std::string manifest(parts[0]);
    for (std::size_t i = 0; i + 1 < parts.size(); ++i) {
      const std::string content = with_length(parts[i + 1]);
      dir.write(names[i], content);
      const std::string mark = detail::concat("\"#", i, '"');
      const std::string entry = describe(content);
      for (auto at = manifest.find(mark); at != std::string::npos; at = manifest.find(mark, at))
        manifest.replace(at, mark.size(), entry);
    }
    if (!manifest.starts_with("{\"crc32c\": "))
      manifest.replace(0, 1, detail::manifest_seal(manifest.substr(!manifest.empty())));
    const std::string name = dir.write(detail::manifest_name, manifest);

    const Checkpoint checkpoint(dir.path());
    const detail::CheckpointManifest parsed = detail::parse_checkpoint_manifest(manifest, name);
    detail::CheckpointManifest latest = parsed;
    latest.updates_by_position.reset();  // Only earlier versions have it.
    promise(detail::parse_checkpoint_manifest(detail::manifest_text(latest), name) == latest,
            "a manifest that is written again reads alike");
    for (const auto& [file, content] : checkpoint.state().files)
      promise(content == read_file(dir / file), "an attached file has its content");
    load(checkpoint, stores_[input.find("BF16") == std::string_view::npos ? 0 : 1], parsed);
  }

 private:
  static constexpr Index chunk_bytes = 4096;
  static constexpr const char* names[] = {"state-00001.safetensors", "state-00002.safetensors", "more/text"};

  static std::string describe(std::string_view content) {
    std::vector<std::uint32_t> checksums;
    for (std::size_t at = 0; at < content.size(); at += chunk_bytes)
      checksums.push_back(detail::crc32c(content.substr(at, chunk_bytes)));
    return detail::Json{{"bytes", content.size()}, {"crc32c", detail::checksums_text(checksums)}}.dump();
  }

  /// The two ways to a checkpoint's weights agree.
  static void load(const Checkpoint& checkpoint, ParameterStore& store,
                   const detail::CheckpointManifest& parsed) {
    checkpoint.load(store, 1);
    const auto& list = parsed.updates_by_position;
    if (!list || list->size() == 2) {
      promise(store.updates(1) == (list ? list->at(1) : parsed.updates.of("gain")),
              "the counts of updates are restored");
    }
    const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    for (const Param& tensor : store.tensors()) {
      std::vector<float> values(static_cast<std::size_t>(tensor.size()));
      checkpoint.read(tensor.name, 0, view_of(values));
      promise(std::ranges::equal(values, store.read(tensor.name), same), "loading and reading agree");
    }
  }

  /// Its arrays take a little more than one shard.
  ParameterStore make_store(Rounding rounding) {
    const Index columns = rounding == Rounding::none ? 249 : 499;
    const std::vector<Layout> layouts{Layout({{"table", {2, columns}, Init::ones()}}),
                                      Layout({Param{"gain", {2}}})};
    std::vector<TileStorage> tiles;
    for (const Layout& layout : layouts)
      tiles.push_back(TileStorage::allocate(arena_, layout.size(), DType::bf16, 1, rounding));
    return {backend_, layouts, tiles};
  }

  CpuBackend backend_{{.threads = 1}};
  HostArena<CpuBackend> arena_{backend_, MiB};
  ParameterStore stores_[2] = {make_store(Rounding::none), make_store(Rounding::stochastic)};
};

}  // namespace megatrain::test::fuzz
