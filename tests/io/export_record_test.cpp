#include "megatrain/io/models/export_record.hpp"

#include <cmath>

#include "megatrain/io/models/export_ownership.hpp"
#include "megatrain/io/models/weights_fingerprint.hpp"
#include "model_files.hpp"

namespace megatrain::test {

TEST_CASE("the checksum of a file is that of its bytes, from whatever pieces it is joined") {
  const TempDir dir;
  const std::string content = bytes_of(random_values(1'100'000, 1)) + "odd";
  CHECK(FileChecksum::of_file(dir.write("file", content), 3) == FileChecksum::of(content));
  CHECK(FileChecksum::of_file(dir.write("empty", "")) == FileChecksum{});
  CHECK(detail::crc32c_of_joined(detail::crc32c("1234"), detail::crc32c("56789"), 5) == 0xE3069283U);
}

TEST_CASE("every finite number of half precision is written as it was read, and others are rounded") {
  Index wrong = 0;
  for (std::uint32_t bits = 0; bits < 0x10000U; ++bits) {
    const float value = detail::from_half(static_cast<std::uint16_t>(bits));
    wrong += std::isfinite(value) && detail::to_half(value) != bits ? 1 : 0;
  }
  CHECK(wrong == 0);
  CHECK(detail::from_half(detail::to_half(2047.6F)) == 2048);
  CHECK(detail::from_half(detail::to_half(-65536.0F)) == -65504);
}

TEST_CASE("an export records what it is told and all of its files, whole or sharded") {
  const TempDir dir;
  const Architecture architecture(small_config("qwen2"));
  HostModel model(architecture);
  model.store().initialize(1, 1);
  for (const Index shard_bytes : {GiB, Index{1}}) {
    ModelExport(architecture, {.shard_bytes = shard_bytes}).write(model.store(), dir / "out", {{"step", 7}});
    const ExportRecord record = ExportRecord::read(dir / "out").value_or(ExportRecord{});
    CHECK(record.about == Json{{"step", 7}});
    CHECK(record.files.size() + 1 == detail::entries_of(dir / "out").size());
    for (const auto& [name, file] : record.files)
      CHECK(file == FileChecksum::of(read_file(dir / "out" / name)));
    CHECK(record.describes(dir / "out"));
  }

  dir.write("out/notes.txt", "mine");
  dir.write("out/config.json", "edited");
  CHECK(foreign_model_files(dir / "out", {}) == std::vector{dir / "out/config.json"});
  remove_export(dir / "out");
  CHECK(detail::entries_of(dir / "out").size() == 2);
}

TEST_CASE("a record that was edited is none") {
  const TempDir dir;
  ExportRecord record;
  record.about["step"] = 7;
  record.files["config.json"] = FileChecksum::of("{}");
  std::string text = record.text();
  dir.write(ExportRecord::file_name, text);
  CHECK(ExportRecord::read(dir.path()).has_value());
  dir.write(ExportRecord::file_name, text.replace(text.find(": 7"), 3, ": 8"));
  CHECK_FALSE(ExportRecord::read(dir.path()).has_value());
}

TEST_CASE("a bf16 export keeps the mean of what an fp32 run has, and the very weights of a bf16 run") {
  const Param tensor{"weight", {100'000}};
  const float master = 1 + 0x1p-10F;  // An eighth of the way to the next bf16.
  const TensorSource source = [&](const Param&, Index, HostView<float> values) {
    std::ranges::fill(values, master);
  };
  std::vector<float> values(100'000);
  merged_in_bf16({tensor}, source, DType::fp32)(tensor, 0, view_of(values));
  const auto ups = std::ranges::count(values, 1 + 0x1p-7F);
  CHECK(ups + std::ranges::count(values, 1.0F) == 100'000);
  CHECK(std::abs(ups - 12'500) < 500);

  std::vector<float> part(100);
  merged_in_bf16({tensor}, source, DType::fp32)(tensor, 777, view_of(part));
  CHECK(std::ranges::equal(part, view_of(values).slice(777, 100)));
  merged_in_bf16({tensor}, source, DType::bf16)(tensor, 0, view_of(values));
  CHECK(std::ranges::count(values, 1.0F) == 100'000);
}

TEST_CASE("the exact fingerprint sees one bit of one weight, and not the order of the tensors") {
  const std::vector<Param> tensors{{"a", {300'000}}, {"b", {5}}};
  const auto with_change_at = [](Index changed) -> TensorSource {
    return [changed](const Param&, Index offset, HostView<float> values) {
      for (Index i = 0; i < values.size; ++i)
        values[i] = offset + i == changed ? std::nextafter(1.0F, 2.0F) : 1;
    };
  };
  const std::uint64_t plain = exact_fingerprint(tensors, with_change_at(-1), 1);
  CHECK(exact_fingerprint({tensors[1], tensors[0]}, with_change_at(-1), 3) == plain);
  CHECK(exact_fingerprint(tensors, with_change_at(299'999)) != plain);
}

}  // namespace megatrain::test
