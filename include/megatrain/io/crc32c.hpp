// CRC-32C (Castagnoli), as iSCSI, ext4 and cloud storage use it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace megatrain::detail {

/// Table k gives the effect of a byte that k more bytes follow.
inline constexpr auto crc32c_tables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1U) ^ ((crc & 1U) * 0x82F63B78U);
      table[byte] = crc;
    }
  }
  return tables;
}();

/// `add_word(crc, word)` takes in eight bytes.
template <class AddWord>
std::uint32_t crc32c_by_words(std::string_view bytes, AddWord add_word) {
  std::uint64_t crc = 0xFFFFFFFFU;
  const char* at = bytes.data();
  for (std::size_t words = bytes.size() / 8; words > 0; --words, at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, at, 8);
    crc = add_word(crc, word);
  }
  for (const char byte : std::string_view(at, bytes.size() % 8))
    crc = (crc >> 8U) ^ crc32c_tables[0][(crc ^ static_cast<unsigned char>(byte)) & 0xFFU];
  return ~static_cast<std::uint32_t>(crc);
}

inline std::uint32_t portable_crc32c(std::string_view bytes) {
  return crc32c_by_words(bytes, [](std::uint64_t crc, std::uint64_t word) {
    const auto term = [x = crc ^ word](unsigned i) { return crc32c_tables[7 - i][(x >> (8 * i)) & 0xFFU]; };
    return term(0) ^ term(1) ^ term(2) ^ term(3) ^ term(4) ^ term(5) ^ term(6) ^ term(7);
  });
}

inline std::uint32_t crc32c(std::string_view bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) {
    return crc32c_by_words(bytes, [](std::uint64_t crc, std::uint64_t word) {
      asm volatile("crc32q %1, %0" : "+r"(crc) : "r"(word));
      return crc;
    });
  }
#endif
  return portable_crc32c(bytes);
}

/// The product of two polynomials modulo the checksum's, whose highest bit is the constant term.
inline std::uint32_t crc32c_product(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (std::uint32_t term = 1U << 31U; term != 0; term >>= 1U) {
    if ((a & term) != 0) product ^= b;
    b = (b >> 1U) ^ ((b & 1U) * 0x82F63B78U);
  }
  return product;
}

/// The checksum of two strings joined, from those of each. Every byte that follows the first string
/// multiplies its checksum by x^8, and the power is found by squaring.
inline std::uint32_t crc32c_of_joined(std::uint32_t first, std::uint32_t second, std::int64_t second_bytes) {
  for (std::uint32_t power = 1U << 23U; second_bytes > 0; second_bytes /= 2) {
    if (second_bytes % 2 == 1) first = crc32c_product(first, power);
    power = crc32c_product(power, power);
  }
  return first ^ second;
}

}  // namespace megatrain::detail
