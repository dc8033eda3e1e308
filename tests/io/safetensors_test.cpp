#include "megatrain/io/safetensors.hpp"

#include <cmath>

#include "model_files.hpp"

namespace megatrain::test {
namespace {

std::vector<float> values_of(const SafetensorsReader& reader, const std::string& name, Index offset,
                             Index size) {
  std::vector<float> values(static_cast<std::size_t>(size));
  reader.read(name, offset, view_of(values));
  return values;
}

RawTensor scalar(float value) { return {{1}, bytes_of(std::vector{value})}; }

fs::path write_index(const TempDir& dir, const Json& map, const fs::path& folder = "") {
  return dir.write(folder / "model.safetensors.index.json", Json{{"weight_map", map}}.dump());
}

}  // namespace

TEST_CASE("safetensors: F32, F16 and BF16 are read exactly, from any element") {
  const TempDir dir;
  const SafetensorsReader reader(dir.write(
      "a.safetensors",
      safetensors_of(
          {{"a mask", {{3}, "\1\1\1", "BOOL"}},
           {"brain", {{3}, bytes_of<std::uint16_t>({0x3F80, 0xC049, 0x0001}), "BF16"}},
           {"empty", {{0, 5}, ""}},
           {"half",
            {{2, 3}, bytes_of<std::uint16_t>({0x3C00, 0xC100, 0x0001, 0x03FF, 0x7BFF, 0xFC00}), "F16"}},
           {"single", {{}, bytes_of<float>({0.1F})}}})));
  CHECK(values_of(reader, "half", 0, 6) ==
        std::vector<float>{1, -2.5F, 0x1p-24F, 1023 * 0x1p-24F, 65504, -INFINITY});
  CHECK(values_of(reader, "brain", 1, 2) == std::vector<float>{-3.140625F, 0x1p-133F});
  CHECK(values_of(reader, "single", 0, 1) == std::vector<float>{0.1F});
  CHECK(std::isnan(detail::from_half(0x7E00)));
  CHECK(reader.find("half")->shape == std::vector<Index>{2, 3});
  CHECK_THROWS_WITH(values_of(reader, "a mask", 0, 1), Contains("'a mask' is BOOL"));
  CHECK_THROWS_WITH(values_of(reader, "brain", 2, 2), Contains("has 3 elements"));
  CHECK_THROWS_WITH(values_of(reader, "other", 0, 1), Contains("no tensor 'other'"));
}

TEST_CASE("safetensors: a bad file is refused, with the cause") {
  const TempDir dir;
  const auto refused = [&](const std::string& content, const char* cause) {
    CHECK_THROWS_WITH_AS(SafetensorsReader(dir.write("bad.safetensors", content)), Contains(cause),
                         InvalidArgument);
  };
  const auto entry = [](const std::string& name, const std::string& shape, const std::string& range) {
    return '"' + name + R"(":{"dtype":"F32","shape":[)" + shape + R"(],"data_offsets":[)" + range + "]}";
  };
  const auto file = [](const std::string& entries, std::size_t bytes) {
    return raw_safetensors('{' + entries + '}', std::string(bytes, '\0'));
  };
  const std::string a = entry("a", "2", "0,8");

  refused("", "has only 0 bytes");
  refused("version https://git-lfs.github.com/spec/v1\n", "git lfs pull");
  refused(bytes_of<std::uint64_t>({100'000'001}) + "{}", "the limit is 100000000");
  refused(bytes_of<std::uint64_t>({~std::uint64_t{0}}) + "{}", "the limit is 100000000");
  refused(bytes_of<std::uint64_t>({100'000'000}) + "{}", "ends inside its header");
  refused(raw_safetensors("{\"a\":"), "not valid JSON");
  refused(raw_safetensors("[]"), "must hold a JSON object");
  refused(raw_safetensors(std::string(100'000, '[')), "nested more than 32 deep");
  refused(file(a, 7), "is truncated");
  refused(file(a, 9), "is too long");
  refused(file(a + ',' + a, 8), "the key \"a\" twice");
  refused(file(a + ',' + entry("b", "2", "4,12"), 12), "\"b\" overlaps");
  refused(file(a + ',' + entry("b", "2", "12,20"), 20), "\"b\" has a gap");
  refused(file(entry("a", "3", "0,8"), 8), "needs 12 bytes");
  refused(file(entry("a", "2", "8,0"), 8), "needs 8 bytes");
  refused(file(entry("a", "2", "0"), 8), "two data_offsets");
  refused(file(entry("a", "-2", "0,8"), 8), "impossible shape");
  refused(file(entry("a", "2.0", "0,8"), 8), "impossible shape");
  refused(file(entry("a", "2", "0,18446744073709551615"), 8), "impossible data_offsets");
  refused(file(entry("a", "4294967296,4294967296", "0,0"), 0), "overflows");
  refused(file(R"("a":{"dtype":"Q4"})", 0), "unknown dtype \"Q4\"");
  refused(file(R"("a":3)", 0), "unknown dtype null");
  refused(file(R"("__metadata__":{"step":3})", 0), "strings to strings");

  std::string many = "\"a\":0";
  for (Index i = 0; i < 100'000; ++i) many += ",\"" + std::to_string(i) + "\":0";
  refused(file(many, 0), "unknown dtype null");  // For its first tensor, and not for their number.
}

TEST_CASE("safetensors: a header with any one byte changed is refused or stays inside its file") {
  const TempDir dir;
  const std::string whole = safetensors_of({{"a", scalar(1)}, {"b", {{2, 2}, std::string(8, 'x'), "BF16"}}});
  Index refused = 0;
  for (Index trial = 0; trial < 1000; ++trial) {
    std::string content = whole;
    content[static_cast<std::size_t>(Random(1).below(trial, detail::count(whole)))] =
        static_cast<char>(Random(2).below(trial, 256));
    try {
      const SafetensorsReader reader(dir.write("a.safetensors", content));
      for (const StoredTensor& tensor : reader.tensors()) CHECK(tensor.offset + tensor.bytes <= 12);
    } catch (const InvalidArgument&) {
      ++refused;
    }
  }
  CHECK(refused > 500);
}

TEST_CASE("safetensors: elements beyond 2^31 and bytes beyond 4 GiB are reached") {
  const TempDir dir;
  const std::string start =
      raw_safetensors(R"({"a":{"dtype":"BF16","shape":[3,1073741824],"data_offsets":[0,6442450944]}})");
  const fs::path path = dir.write("sparse.safetensors", start);
  fs::resize_file(path, start.size() + 6 * GiB - 2);
  std::ofstream(path, std::ios::app | std::ios::binary) << bytes_of<std::uint16_t>({0x4000});
  CHECK(values_of(SafetensorsReader(path), "a", 3 * GiB - 2, 2) == std::vector<float>{0, 2});
}

TEST_CASE("shards: the index decides, and what is missing is named") {
  const TempDir dir;
  dir.write("one", safetensors_of({{"a", scalar(1)}, {"b", scalar(-1)}}));
  dir.write("two", safetensors_of({{"a", scalar(-2)}, {"b", scalar(2)}, {"unlisted", scalar(3)}}));
  dir.write("model-00001-of-00001.safetensors", "stale");

  const SafetensorsReader reader(write_index(dir, {{"a", "one"}, {"b", "two"}}));
  CHECK(reader.tensors().size() == 2);
  CHECK(values_of(reader, "a", 0, 1)[0] == 1);
  CHECK(values_of(reader, "b", 0, 1)[0] == 2);

  CHECK_THROWS_WITH_AS(SafetensorsReader(write_index(dir, {{"a", "three"}})),
                       Contains("\"three\", which is missing"), IoError);
  CHECK_THROWS_WITH(SafetensorsReader(write_index(dir, {{"c", "one"}})),
                    Contains("\"c\" in one, which does not"));
  CHECK_THROWS_WITH(SafetensorsReader(write_index(dir, {{"a", 1}})), Contains("no shard for \"a\""));
  CHECK_THROWS_WITH(SafetensorsReader(write_index(dir, nullptr)), Contains("no weight_map"));
}

TEST_CASE("shards: a name cannot lead outside the folder, but the cache's links work") {
  const TempDir dir;
  const std::string content = safetensors_of({{"a", scalar(7)}});
  const fs::path folder = "models--org--name/snapshots/abc";
  const fs::path outside = dir.write("outside", content);
  dir.write("models--org--name/blobs/123", content);
  dir.write(folder / "sub/inside", content);
  const auto open = [&](const std::string& shard) {
    return SafetensorsReader(write_index(dir, {{"a", shard}}, folder));
  };

  for (const std::string& name : {outside.string(), std::string("../../../outside"), std::string(".."),
                                  std::string(), std::string("a\0b", 3)})
    CHECK_THROWS_WITH(open(name), Contains("not the name of a file in its folder"));

  fs::create_symlink("../../blobs/123", dir / folder / "cached");
  fs::create_symlink("sub/inside", dir / folder / "local");
  fs::create_symlink("../../blobs/../../outside", dir / folder / "escape");
  fs::create_symlink("escape", dir / folder / "chain");
  CHECK(values_of(open("cached"), "a", 0, 1)[0] == 7);
  CHECK(values_of(open("local"), "a", 0, 1)[0] == 7);
  CHECK_THROWS_WITH(open("escape"), Contains("leads outside its folder"));
  CHECK_THROWS_WITH(open("chain"), Contains("leads outside its folder"));

  // A blob may be a link within its cache. A folder that poses as a cache opens no way out.
  fs::create_symlink(dir.write("blobs/shared", content), dir / "models--org--name/blobs/456");
  fs::create_symlink("../../blobs/456", dir / folder / "shared");
  CHECK(values_of(open("shared"), "a", 0, 1)[0] == 7);
  fs::create_directories(dir / folder / "models--a/blobs");
  fs::create_symlink(outside, dir / folder / "models--a/blobs/1");
  fs::create_symlink("models--a/blobs/1", dir / folder / "posing");
  CHECK_THROWS_WITH(open("posing"), Contains("leads outside its folder"));
}

TEST_CASE("safetensors: the writer marks its format, aligns its data and rounds ties to even") {
  const TempDir dir;
  const std::vector<float> values{1 + 0x1p-8F, 1 + 0x3p-8F, -0.3F};
  const SafetensorsWriter writer({{"w", {3}}}, DType::bf16, MiB);
  writer.write(dir.path(),
               [&](const Param&, Index, HostView<float> out) { std::ranges::copy(values, out.data); });

  const std::string file = read_file(dir / "model.safetensors");
  CHECK(detail::count(file) == writer.bytes());
  CHECK((file.size() - 6) % 8 == 0);
  CHECK(Json::parse(file.substr(8, file.size() - 14)) == Json::parse(R"({"__metadata__": {"format": "pt"},
      "w": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]}})"));
  CHECK(file.ends_with(bytes_of<std::uint16_t>({0x3F80, 0x3F82, 0xBE9A})));
}

}  // namespace megatrain::test
