// FNV-1a over fields, each with its length in front.
#pragma once

#include <cstdint>
#include <iomanip>
#include <sstream>
#include <string>
#include <string_view>

namespace command {

class FieldHash {
 public:
  void add(std::string_view field) {
    mix(std::to_string(field.size()) + ':');
    mix(field);
  }

  [[nodiscard]] std::string hex() const {
    std::ostringstream text;
    text << std::hex << std::setfill('0') << std::setw(16) << hash_;
    return text.str();
  }

 private:
  void mix(std::string_view bytes) {
    for (const char byte : bytes) hash_ = (hash_ ^ static_cast<unsigned char>(byte)) * 0x100000001B3ULL;
  }

  std::uint64_t hash_ = 0xCBF29CE484222325ULL;
};

}  // namespace command
