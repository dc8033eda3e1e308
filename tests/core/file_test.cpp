#include "megatrain/core/file.hpp"

#include <doctest/doctest.h>

#include <filesystem>
#include <string>

#include "support/file_faults.hpp"
#include "support/temp_dir.hpp"

namespace megatrain::test {

TEST_CASE("a failed file call names the path and the cause") {
  const TempDir dir;
  const std::string path = dir / "file";
  Index nth = 0;
  for (const FileCall call :
       {FileCall::open, FileCall::reserve, FileCall::write, FileCall::sync, FileCall::open, FileCall::read}) {
    const FileFault fault({.nth = ++nth, .error = ENOSPC});
    const auto write_and_read = [&] {
      const auto file = detail::File::create(path);
      file.reserve(4);
      file.write(0, "text", 4);
      file.sync();
      detail::read_whole_file(path, 4);
    };
    CHECK_THROWS_WITH_AS(write_and_read(), doctest::Contains((path + ": No space left on device").c_str()),
                         IoError);
    CHECK(fault.failed() == call);
    std::filesystem::remove(path);
  }
}

TEST_CASE("interrupted and partial reads and writes are completed") {
  const TempDir dir;
  for (const FileCall call : {FileCall::write, FileCall::read}) {
    const FileFault fault({.calls = {call}, .nth = 2, .error = EINTR, .most_bytes = 4});
    detail::write_new_file(dir / "file", "0123456789");
    CHECK(detail::read_whole_file(dir / "file", 10) == "0123456789");
    CHECK(fault.calls() == 4);
    std::filesystem::remove(dir / "file");
  }
}

TEST_CASE("file faults reach std::filesystem, and can last") {
  const TempDir dir;
  const auto file = dir.write("file", "text");
  const FileFault fault({.calls = {FileCall::make_folder, FileCall::rename}, .nth = 2, .lasting = true});
  CHECK(std::filesystem::create_directory(dir / "first"));
  CHECK_THROWS_AS(std::filesystem::rename(file, dir / "moved"), std::filesystem::filesystem_error);
  CHECK_THROWS_AS(std::filesystem::create_directory(dir / "second"), std::filesystem::filesystem_error);
  CHECK(fault.failed() == FileCall::rename);
}

}  // namespace megatrain::test
