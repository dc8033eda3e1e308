#include "megatrain/io/mapped_file.hpp"

#include <doctest/doctest.h>

#include "support/temp_dir.hpp"

namespace megatrain::test {

using doctest::Contains;

TEST_CASE("a mapped file gives its bytes, also after a move and after its name is gone") {
  const TempDir dir;
  MappedFile first(dir.write("a", "x\x01\x02yz"));
  const std::string_view text = first.text();
  const MappedFile second = std::move(first);
  std::filesystem::remove(dir / "a");
  CHECK(text == "x\x01\x02yz");
  CHECK(second.size() == 5);
  CHECK(second.load<std::uint16_t>(1) == 0x0201);
}

TEST_CASE("a file that cannot be mapped is named, with the cause") {
  const TempDir dir;
  CHECK_THROWS_WITH_AS(MappedFile(dir / "absent"), Contains("absent: No such file"), IoError);
  CHECK_THROWS_WITH_AS(MappedFile(dir.path()), Contains("is a folder"), IoError);
  CHECK_THROWS_WITH_AS(MappedFile(dir.write("blank", "")), Contains("blank is empty"), InvalidArgument);

  REQUIRE(::mkfifo((dir / "queue").c_str(), 0600) == 0);
  CHECK_THROWS_WITH_AS(MappedFile(dir / "queue"), Contains("queue is a pipe"), IoError);
}

// Permissions do not bind root.
TEST_CASE("an unreadable file is named" * doctest::skip(::geteuid() == 0)) {
  const TempDir dir;
  std::filesystem::permissions(dir.write("locked", "x"), std::filesystem::perms::none);
  CHECK_THROWS_WITH_AS(MappedFile(dir / "locked"), Contains("locked: Permission denied"), IoError);
}

}  // namespace megatrain::test
