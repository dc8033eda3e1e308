// A hash over a list of texts. Users' files store its results, so it must never change.
#pragma once

#include <cstdint>
#include <iomanip>
#include <sstream>
#include <string>
#include <string_view>

namespace command {

/// The 64-bit FNV-1a hash. Each field is hashed with its length in front, so "ab", "c" differs from "a",
/// "bc".
class FieldHash {
 public:
  void add(std::string_view field) {
    mix(std::to_string(field.size()) + ':');
    mix(field);
  }

  /// Returns the hash of the fields so far, as 16 hexadecimal digits.
  [[nodiscard]] std::string hex() const {
    std::ostringstream digits;
    digits << std::hex << std::setfill('0') << std::setw(16) << hash_;
    return digits.str();
  }

 private:
  static constexpr std::uint64_t offset_basis = 0xCBF29CE484222325ULL;
  static constexpr std::uint64_t prime = 0x100000001B3ULL;

  void mix(std::string_view bytes) {
    for (const char byte : bytes) hash_ = (hash_ ^ static_cast<unsigned char>(byte)) * prime;
  }

  std::uint64_t hash_ = offset_basis;
};

}  // namespace command
