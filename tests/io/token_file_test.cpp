#include "megatrain/io/data/token_file.hpp"

#include <doctest/doctest.h>

#include "support/temp_dir.hpp"
#include "support/token_files.hpp"

namespace megatrain::test {
namespace {

using doctest::Contains;
using Tokens = std::vector<Token>;

Tokens read_tokens(const TokenFile& file, Index first, Index length, Index vocabulary = 200000) {
  Tokens tokens(length);
  file.read(first, view_of(tokens), vocabulary);
  return tokens;
}

}  // namespace

TEST_CASE("each kind of token file is recognised and read") {
  const TempDir dir;
  const auto check = [&](const char* name, const std::string& bytes, DataFormat format,
                         const Tokens& tokens) {
    CAPTURE(name);
    const TokenFile file(dir.write(name, bytes));
    CHECK(data_format(dir / name) == format);
    CHECK(file.samples() == 0);
    CHECK(read_tokens(file, 0, file.tokens()) == tokens);
    CHECK(file.supervised(0));
  };
  check("gpt2.bin", llmc_file({1, 65535, 3}, 2), DataFormat::llmc, {1, 65535, 3});
  check("llama3.data", llmc_file({1, 128000, 3}, 4), DataFormat::llmc, {1, 128000, 3});
  check("train.bin", integers({50256, 0, 7}, 2), DataFormat::nanogpt, {50256, 0, 7});
  check("own.bin", own_header(4, 151936, 2, 0) + integers({151935, 4}, 4), DataFormat::megatrain,
        {151935, 4});
  check("book.txt", "a\xC3\xA9", DataFormat::text, {97, 0xC3, 0xA9});
}

TEST_CASE("the reader opens what megatrain-prepare writes, and what it wrote before") {
  // tests/prepare/test_output.py checks that the program still writes exactly the last of these.
  std::string name = "samples.tokens";
  std::string notes;
  SUBCASE("version 1") {}
  SUBCASE("version 2") {
    name = "samples-2.tokens";
    notes = R"({"vocabulary": "b3db81a866ab1705", "added_tokens": {"</s>": 1}, "stop_tokens": [1], )"
            R"("chat_templates": {}, "warnings": []})";
  }
  const TokenFile file(std::filesystem::path(__FILE__).parent_path() / "../prepare/fixtures" / name);
  CHECK(file.notes() == notes);
  CHECK(file.vocabulary() == 8);
  REQUIRE(file.samples() == 2);
  CHECK(file.sample_start(1) == 4);
  CHECK(read_tokens(file, 0, file.tokens()) == Tokens{2, 3, 4, 1, 5, 6, 7, 2, 3, 4, 1});
  std::string mask;
  for (Index i = 0; i < file.tokens(); ++i) mask += file.supervised(i) ? '1' : '0';
  CHECK(mask == "00110001111");
}

TEST_CASE("supervised tokens are counted over any range") {
  const TempDir dir;
  const TokenFile file(dir.write("a", sample_file({{counting(70), 60}, {counting(130), 3}}, 200)));
  for (Index first = 0; first < 200; first += 3) {
    Index expected = 0;
    for (Index end = first; end < 200; ++end) {
      expected += (end >= 60 && end < 70) || end >= 73 ? 1 : 0;
      REQUIRE(file.count_supervised(first, end + 1 - first) == expected);
    }
  }
  CHECK_THROWS_AS((void)file.supervised(200), InvalidArgument);
}

TEST_CASE("a token file of the wrong size is refused by name") {
  const TempDir dir;
  for (const std::string& whole :
       {llmc_file({1, 2, 3}, 2), llmc_file({1, 2, 3}, 4), sample_file({{{1, 2, 3}, 1}, {{4, 5}, 1}}, 10)}) {
    for (const std::size_t size : {std::size_t{9}, std::size_t{63}, whole.size() - 4, whole.size() - 1}) {
      CHECK_THROWS_WITH_AS(TokenFile(dir.write("cut", whole.substr(0, size))), Contains("cut is truncated"),
                           InvalidArgument);
    }
    CHECK_THROWS_WITH_AS(TokenFile(dir.write("twice", whole + whole)), Contains("twice is too long"),
                         InvalidArgument);
  }
  CHECK_THROWS_WITH(TokenFile(dir.write("odd.bin", "abc")), Contains("odd.bin has an odd number of bytes"));
  CHECK_THROWS_WITH(TokenFile(dir.write("none.bin", llmc_file({}, 2))), Contains("none.bin holds no tokens"));
  CHECK_THROWS_WITH(TokenFile(dir.write("wide.bin", integers(counting(1000, 65000), 4))),
                    Contains("32-bit tokens"));
}

TEST_CASE("text under the name of nanoGPT tokens is refused") {
  const TempDir dir;
  for (const char* text : {"The ferry leaves at nine.\n", "{\"text\": \"caf\xC3\xA9\"}\r\n\t!"})
    CHECK_THROWS_WITH_AS(TokenFile(dir.write("a.bin", text)), Contains("a.bin seems to hold text"),
                         InvalidArgument);
  CHECK(TokenFile(dir.write("letters.bin", integers(counting(26, 'a'), 2))).tokens() == 26);
}

TEST_CASE("a damaged header or boundary is refused") {
  const TempDir dir;
  const std::string whole = sample_file({{{1, 2, 3}, 1}, {{4, 5}, 1}}, 10);
  const auto open_with = [&](const std::string& bytes, Index offset, Index value, int width) {
    write_at(dir.write("bad", bytes), offset, integers({value}, width));
    return TokenFile(dir / "bad");
  };
  CHECK_THROWS_WITH(open_with(whole, 8, 4, 4), Contains("version 4"));
  CHECK_THROWS_WITH(open_with(whole, 8, 0, 4), Contains("version 0"));
  CHECK(open_with(whole, 40, 5, 8).notes().empty());  // Version 1 reserves these bytes.
  const std::string second = whole.substr(0, 8) + integers({2}, 4) + whole.substr(12);
  CHECK_THROWS_WITH(open_with(second, 40, -1, 8), Contains("size of notes"));
  CHECK_THROWS_WITH(open_with(second, 40, (Index{64} << 20) + 1, 8), Contains("size of notes"));
  CHECK_THROWS_WITH(open_with(second, 40, Index{64} << 20, 8), Contains("is truncated"));
  CHECK_THROWS_WITH(open_with(whole, 12, 3, 4), Contains("bytes per token"));
  CHECK_THROWS_WITH(open_with(whole, 16, 65537, 8), Contains("vocabulary size"));
  CHECK_THROWS_WITH(open_with(whole, 24, Index{1} << 62, 8), Contains("token count"));
  CHECK_THROWS_WITH(open_with(whole, 32, -1, 8), Contains("sample count"));
  const Index bounds = detail::count(whole) - 24;
  CHECK_THROWS_WITH(open_with(whole, bounds, -1, 8), Contains("do not cover"));
  CHECK_THROWS_WITH(open_with(whole, bounds + 8, 9, 8), Contains("sample 1 runs from token 9 to 5"));
  CHECK_THROWS_WITH(open_with(whole, bounds + 16, 6, 8), Contains("do not cover"));
  CHECK_THROWS_WITH(open_with(llmc_file({1}, 2), 4, 7, 4), Contains("version 7"));
}

TEST_CASE("a token outside the vocabulary is refused with file and position") {
  const TempDir dir;
  const TokenFile file(dir.write("a.bin", llmc_file({1, 9, 10, 0xFFFFFFFF}, 4)));
  CHECK(read_tokens(file, 0, 2, 10) == Tokens{1, 9});
  CHECK_THROWS_WITH_AS(read_tokens(file, 1, 2, 10), Contains("a.bin: token 10 at position 2"),
                       InvalidArgument);
  CHECK_THROWS_WITH(read_tokens(file, 3, 1, Index{1} << 40), Contains("token 4294967295 at position 3"));
  CHECK_THROWS_WITH(read_tokens(file, 3, 2), Contains("cannot read 2 tokens"));
}

TEST_CASE("token files are read beyond 4 GiB and 2^32 tokens") {
  const TempDir dir;
  SUBCASE("llm.c") {
    constexpr Index tokens = (Index{1} << 30) + 100;
    write_at(dir.write("big", llmc_header(tokens, 4)), 1024 + 4 * (tokens - 2), integers({70000, 5}, 4));
    CHECK(read_tokens(TokenFile(dir / "big"), tokens - 3, 3) == Tokens{0, 70000, 5});
  }
  SUBCASE("samples") {
    constexpr Index tokens = (Index{1} << 32) + 64;
    const auto path = dir.write("big", own_header(2, 10, tokens, 2));
    write_at(path, 64 + 2 * (tokens - 2), integers({8, 9}, 2));
    write_at(path, 64 + 2 * tokens + tokens / 8 - 1, "\x80" + integers({0, tokens - 2, tokens}, 8));
    const TokenFile file(path);
    CHECK(read_tokens(file, file.sample_start(1), 2) == Tokens{8, 9});
    CHECK(!file.supervised(tokens - 2));
    CHECK(file.supervised(tokens - 1));
  }
}

}  // namespace megatrain::test
