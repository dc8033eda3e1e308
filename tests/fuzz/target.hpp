// What libFuzzer and the quick mutation tests share. A target is a class with:
//
//   static std::vector<std::string> seeds();   inputs that the reader accepts
//   static std::vector<std::string> words();   pieces worth inserting
//   void use(std::string_view input);          lays the input out as files, opens them and uses the result
//
// Files lie in the target's `dir`, which is empty at each call. `use` throws the reader's error, or
// `BrokenPromise`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "megatrain/core/error.hpp"
#include "support/temp_dir.hpp"

namespace megatrain::test::fuzz {

/// The reader accepted an input, and then did not do what it promises.
struct BrokenPromise : std::logic_error {
  using std::logic_error::logic_error;
};

inline void promise(bool kept, const char* what) {
  if (!kept) throw BrokenPromise(what);
}

/// Whether the reader accepts the input. It may refuse only with one of the two errors that files cause, in
/// a message of modest length that says which file is meant. All else escapes.
template <class Target>
bool accepts(Target& target, std::string_view input) {
  const auto check = [&](std::string_view message) {
    if (message.find(target.dir.path().native()) == std::string_view::npos || message.size() > 2000)
      throw BrokenPromise("an unclear message: " + std::string(message));
  };
  for (const auto& entry : std::filesystem::directory_iterator(target.dir.path()))
    std::filesystem::remove_all(entry);
  try {
    target.use(input);
    return true;
  } catch (const InvalidArgument& error) {
    check(error.what());
  } catch (const IoError& error) {
    check(error.what());
  }
  return false;
}

/// Between the files of an input that stands for several.
inline constexpr std::string_view next_file = "<next file>";
/// Between the header and the data of a safetensors file that is written without its length. Otherwise
/// hardly any change that inserts or removes a byte would get past the first check.
inline constexpr std::string_view end_of_header = "<end of header>";

/// At most `most` parts; the last takes all the rest.
inline std::vector<std::string_view> split(std::string_view input, std::string_view mark, std::size_t most) {
  std::vector<std::string_view> parts;
  for (auto at = input.find(mark); at != std::string_view::npos && parts.size() + 1 < most;
       at = input.find(mark)) {
    parts.push_back(input.substr(0, at));
    input.remove_prefix(at + mark.size());
  }
  parts.push_back(input);
  return parts;
}

inline std::uint64_t header_length(std::string_view file) {
  std::uint64_t length = 0;
  file.copy(reinterpret_cast<char*>(&length), sizeof length);
  return length;
}

inline std::string without_length(const std::string& file) {
  return file.substr(8).insert(header_length(file), end_of_header);
}

/// Leaves a file without the mark as it is.
inline std::string with_length(std::string_view file) {
  const auto parts = split(file, end_of_header, 2);
  if (parts.size() == 1) return std::string(file);
  const std::uint64_t length = parts[0].size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(parts[0]).append(parts[1]);
}

/// Values at the edges of what JSON readers take.
inline std::vector<std::string> json_words(std::vector<std::string> more) {
  more.insert(more.end(), {"null", "true", "false", "-1", "0.5", "1e30", "1e-30", "1e999", "[]", "{}", "\"\"",
                           "\\u0000", "\\ud800", "1048576", "2147483647", "4294967296", "72057594037927936",
                           "9223372036854775807", "18446744073709551615"});
  return more;
}

}  // namespace megatrain::test::fuzz
