// The bytes of token files, built from the formats' descriptions and not from the reader's constants.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <string>
#include <vector>

#include "megatrain/core/types.hpp"

namespace megatrain::test {

/// Little-endian integers of `width` bytes each.
inline std::string integers(const std::vector<Index>& values, int width) {
  std::string bytes;
  for (const Index value : values) {
    for (int byte = 0; byte < width; ++byte) bytes.push_back(static_cast<char>(value >> (8 * byte)));
  }
  return bytes;
}

inline std::vector<Index> counting(Index size, Index first = 0) {
  std::vector<Index> values(size);
  std::iota(values.begin(), values.end(), first);
  return values;
}

inline std::string padded(std::string bytes, Index multiple) {
  bytes.resize(detail::round_up(detail::count(bytes), multiple));
  return bytes;
}

inline std::string llmc_header(Index tokens, int width) {
  return padded(integers({width == 2 ? 20240520 : 20240801, width == 2 ? 1 : 7, tokens}, 4), 1024);
}

inline std::string llmc_file(const std::vector<Index>& tokens, int width) {
  return llmc_header(detail::count(tokens), width) + integers(tokens, width);
}

inline std::string own_header(int width, Index vocabulary, Index tokens, Index samples) {
  return padded("\x89MTTOK\r\n" + integers({1, width}, 4) + integers({vocabulary, tokens, samples}, 8), 64);
}

struct Sample {
  std::vector<Index> tokens;
  /// How many tokens at the start are not trained on.
  Index prompt = 0;
};

inline std::string sample_file(const std::vector<Sample>& samples, Index vocabulary) {
  std::vector<Index> tokens;
  std::vector<Index> mask;
  std::vector<Index> bounds{0};
  for (const Sample& sample : samples) {
    for (Index i = 0; i < detail::count(sample.tokens); ++i) {
      if (tokens.size() % 8 == 0) mask.push_back(0);
      if (i >= sample.prompt) mask.back() |= Index{1} << tokens.size() % 8;
      tokens.push_back(sample.tokens[i]);
    }
    bounds.push_back(detail::count(tokens));
  }
  const int width = vocabulary > 65536 ? 4 : 2;
  return own_header(width, vocabulary, detail::count(tokens), detail::count(samples)) +
         padded(integers(tokens, width), 8) + padded(integers(mask, 1), 8) + integers(bounds, 8);
}

/// Overwrites part of a file. Beyond its end, this leaves a hole that takes no disk space.
inline void write_at(const std::filesystem::path& file, Index offset, const std::string& bytes) {
  std::fstream out;
  out.exceptions(std::ios::failbit | std::ios::badbit);
  out.open(file, std::ios::binary | std::ios::in | std::ios::out);
  out.seekp(offset);
  out << bytes;
  out.close();
}

}  // namespace megatrain::test
