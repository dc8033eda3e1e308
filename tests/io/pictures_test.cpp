// Token files with pictures, and the datasets that read them.
#include <doctest/doctest.h>

#include <map>
#include <set>

#include "megatrain/io/data/dataset.hpp"
#include "megatrain/io/data/labelled_dataset.hpp"
#include "megatrain/io/data/pair_dataset.hpp"
#include "support/temp_dir.hpp"
#include "support/token_files.hpp"

namespace megatrain::test {
namespace {

constexpr Index picture_vocabulary = 100;
constexpr Index image_token = 99;

/// A view is one row of tokens, each of 2 x 2 pixels. Its file is named after its digest.
struct TestView {
  Index first_token = 0;  ///< It is counted in the file.
  Index tokens = 0;
  Index digest = 0;
  Index piece = 0;
};

std::string file_with_pictures(const std::vector<Sample>& samples, const std::vector<TestView>& views,
                               const std::string& notes = "", const std::string& folder = "/pictures/") {
  std::string table;
  std::string references;
  for (const auto& [first_token, tokens, digest, piece] : views) {
    if (piece == 0) references += folder + std::to_string(digest) + '\0' + "row 7";
    table += integers({first_token, tokens, 2, 2 * tokens, piece, digest, 10, detail::count(folder),
                       detail::count(references)},
                      8);
  }
  std::string bytes = sample_file(samples, picture_vocabulary);
  bytes.replace(8, 4, integers({3}, 4));
  bytes.replace(40, 24, integers({detail::count(notes), detail::count(views), detail::count(references)}, 8));
  return bytes + table + references + notes;
}

/// Returns a file of samples that all ask the same, each about the picture of one digest, which has 3 tokens.
std::string file_of_questions(const std::vector<Index>& digests, const std::string& folder = "/pictures/") {
  std::vector<TestView> views;
  for (const Index digest : digests) views.push_back({6 * detail::count(views) + 1, 3, digest});
  const Sample question{{1, image_token, image_token, image_token, 2, 3}, 5};
  return file_with_pictures(std::vector(digests.size(), question), views, "", folder);
}

DatasetOptions picture_options(Index seq_len, Index batch_size = 1) {
  return {.seq_len = seq_len, .batch_size = batch_size, .vocabulary = picture_vocabulary};
}

/// The images must cover exactly the batch's image tokens, and be the views of the pictures.
void check_images(const Batch& batch, const Pictures& pictures) {
  std::vector<Index> covered;
  for (const Image& image : batch.images) {
    for (const Index token : counting(PatchGrid{.patch_size = 2}.tokens(image), image.first_token))
      covered.push_back(token);
  }
  std::vector<Index> expected;
  for (Index token = 0; token < detail::count(batch.tokens); ++token) {
    if (batch.tokens[token] == image_token) expected.push_back(token);
  }
  CHECK(covered == expected);
  CHECK(std::ranges::equal(batch.images, images_of(pictures), {}, &Image::first_token, &Image::first_token));
}

std::multiset<std::uint64_t> digests_of(const Dataset& data) {
  std::multiset<std::uint64_t> digests;
  for (Index index = 0; index < data.evaluation_batches(); ++index) {
    for (const Picture& picture : data.evaluation_pictures(index)) digests.insert(picture.digest);
  }
  return digests;
}

}  // namespace

TEST_CASE("the reader opens a file with pictures that megatrain-prepare has written") {
  const TokenFile file(std::filesystem::path(__FILE__).parent_path() /
                       "../prepare/fixtures/pictures-3.tokens");
  REQUIRE(file.samples() == 2);
  CHECK(file.notes().starts_with(R"({"vocabulary")"));
  const Picture cat = file.pictures_of(0).at(0);
  CHECK(cat.file == "/data/cat.png");
  CHECK(cat.digest == 0xFEDCBA9876543210);
  const auto [first_token, tokens, height, width] = cat.views.at(0);
  CHECK(std::vector{first_token, tokens, height, width, cat.file_bytes, cat.file_nanoseconds} ==
        std::vector<Index>{1, 2, 4, 8, 321, 1700000000000000001});
  const Picture split = file.pictures_of(1).at(0);
  CHECK(split.reference == R"({"row": 3})");
  CHECK(split.views.at(1).first_token == 7);
}

TEST_CASE("pictures pack with text, across files, and stay with their samples") {
  const TempDir dir;
  // A sample's first token tells its picture's digest. The second file's picture is split in two.
  const auto first =
      dir.write("first", file_with_pictures({{{11, 99, 99, 2, 3}, 4}, {{5, 6, 7}, 1}, {{12, 99, 2}, 2}},
                                            {{1, 2, 11}, {9, 1, 12}}));
  const auto text = dir.write("text", sample_file({{{8, 9, 4}, 1}}, picture_vocabulary));
  const auto split =
      dir.write("split", file_with_pictures({{{13, 99, 99, 4, 99, 2, 3}, 6}}, {{1, 2, 13}, {4, 1, 13, 1}}));
  const Dataset data({first, text, split}, picture_options(8, 2));
  const ImageSummary& images = data.summary().images;
  CHECK(std::vector{images.pictures, images.views, images.tokens} == std::vector<Index>{3, 4, 6});
  CHECK(images.limits.tokens_per_sequence == 4);
  CHECK(images.limits.tokens_per_image == 2);

  for (Index step = 1; step <= 4; ++step) {
    const Batch batch = data.batch(step);
    const Pictures pictures = data.pictures(step);
    REQUIRE(pictures.size() == 3);
    check_images(batch, pictures);
    for (const Picture& picture : pictures) {
      CHECK(batch.tokens[picture.views.front().first_token - 1] == picture.digest);
      CHECK(picture.file == "/pictures/" + std::to_string(picture.digest));
      CHECK(picture.reference == "row 7");
      CHECK(picture.views.size() == (picture.digest == 13 ? 2 : 1));
    }
  }
}

TEST_CASE("a sample is cut before a picture, and never inside it or between its views") {
  const TempDir dir;
  const auto path =
      dir.write("a", file_with_pictures({{{1, 2, 3, 99, 99, 4, 99, 5, 6}, 0}}, {{3, 2, 7}, {6, 1, 7, 1}}));
  for (const auto& [seq_len, inputs] :
       std::map<Index, Index>{{2, 2}, {3, 3}, {4, 3}, {5, 3}, {6, 3}, {7, 7}, {9, 8}}) {
    const Dataset data({path}, picture_options(seq_len));
    CHECK(data.batch(1).real_tokens() == inputs);
    CHECK(data.summary().images.views == (inputs > 3 ? 2 : 0));
    check_images(data.batch(1), data.pictures(1));
  }

  // A sample's last token is no input, so a picture that ends there is left out.
  const Dataset ending({dir.write("b", file_with_pictures({{{1, 2, 99, 99}, 0}}, {{2, 2, 7}}))},
                       picture_options(8));
  CHECK(ending.batch(1).real_tokens() == 2);
  CHECK(ending.batch(1).images.empty());
}

TEST_CASE("the same text with another picture is another sample, and a picture's place does not count") {
  const TempDir dir;
  const auto fingerprint = [&](const std::string& bytes) {
    return Dataset({dir.write("a", bytes)}, picture_options(8)).fingerprint();
  };
  const std::uint64_t original = fingerprint(file_of_questions({1, 2}));
  CHECK(fingerprint(file_of_questions({1, 2}, "/another/folder/")) == original);
  CHECK(fingerprint(file_of_questions({1, 3})) != original);

  const auto all = dir.write("all", file_of_questions({1, 2, 2, 3}));
  DatasetOptions options = picture_options(8);
  options.exclude = {dir.write("held", file_of_questions({2}, "/held/"))};
  CHECK(digests_of(Dataset({all}, options)) == std::multiset<std::uint64_t>{1, 3});

  options = picture_options(8);
  options.held_out = 2;
  std::multiset<std::uint64_t> both = digests_of(Dataset({all}, options));
  options.takes_held_out = true;
  const std::multiset<std::uint64_t> held = digests_of(Dataset({all}, options));
  CHECK(held.count(2) != 1);
  both.insert(held.begin(), held.end());
  CHECK(both == std::multiset<std::uint64_t>{1, 2, 2, 3});
}

TEST_CASE("pairs and labelled answers have their prompts' pictures") {
  const TempDir dir;
  // The second pair's sides differ only in their pictures, and the third has a picture within its answers.
  const auto path = dir.write(
      "pairs", file_with_pictures({{{1, 99, 99, 2, 3}, 4},
                                   {{1, 99, 99, 2, 4}, 4},
                                   {{1, 99, 2, 5}, 3},
                                   {{1, 99, 2, 5}, 3},
                                   {{1, 6, 99, 99, 99, 7}, 1},
                                   {{1, 8, 99, 99, 99, 7}, 1}},
                                  {{1, 2, 1}, {6, 2, 1}, {11, 1, 2}, {15, 1, 3}, {20, 3, 4}, {26, 3, 4}},
                                  R"({"pairs": true})"));
  const PairDataset pairs({path}, picture_options(6, 3));
  CHECK(pairs.summary().rows == 3);
  CHECK(pairs.summary().images.pictures == 6);
  check_images(pairs.batch(1).batch, pairs.pictures(1));

  const LabelledDataset answers({path}, picture_options(6, 6));
  for (Index step = 1; step <= 6; ++step) {
    const LabelledBatch labelled = answers.batch(step);
    CHECK(labelled.pictures.size() == 6);
    check_images(labelled.batch, labelled.pictures);
    check_images(labelled.mismatched, labelled.mismatched_pictures);
  }
}

TEST_CASE("a damaged table of pictures is refused") {
  const TempDir dir;
  const std::vector<Sample> samples{{{1, 99, 99, 2}, 3}, {{1, 99, 2}, 2}};
  const std::vector<std::vector<TestView>> damaged{{{1, 4, 7}},
                                                   {{5, 1, 7}, {1, 2, 7}},
                                                   {{1, 2, 7}, {2, 1, 7}},
                                                   {{1, 2, 7}, {5, 1, 7, 1}},
                                                   {{1, 0, 7}},
                                                   {{1, 2, 7, 1}},
                                                   {{7, 1, 7}},
                                                   {{-1, 1, 7}}};
  for (const std::vector<TestView>& views : damaged) {
    CHECK_THROWS_WITH_AS(TokenFile(dir.write("bad", file_with_pictures(samples, views))),
                         doctest::Contains("bad is damaged: view"), InvalidArgument);
  }
  const std::string whole = file_with_pictures(samples, {{1, 2, 7}});
  const auto open_with = [&](Index offset, Index value) {
    write_at(dir.write("bad", whole), offset, integers({value}, 8));
    return TokenFile(dir / "bad");
  };
  const Index table = detail::count(sample_file(samples, picture_vocabulary));
  CHECK_THROWS_WITH(open_with(48, 8), doctest::Contains("count of views"));
  CHECK_THROWS_WITH(open_with(56, -1), doctest::Contains("size of references"));
  CHECK_THROWS_WITH(open_with(table + 16, Index{1} << 40), doctest::Contains("is damaged: view 0"));
  CHECK_THROWS_WITH(open_with(table + 64, 1000), doctest::Contains("is damaged: view 0"));
}

}  // namespace megatrain::test
