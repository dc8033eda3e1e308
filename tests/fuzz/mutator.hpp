// Seeded changes to an input. Most keep JSON well-formed, which changes to single bytes seldom do.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/core/random.hpp"

namespace megatrain::test::fuzz {

class Mutator {
 public:
  /// `words` must outlive this. One that ends in a comma is a member of an object.
  Mutator(std::string input, const std::vector<std::string>& words, Random random)
      : text_(std::move(input)), words_(&words), random_(random) {}

  std::string mutate() && {
    for (std::size_t changes = below(2) == 0 ? 1 : 1 + below(3); changes > 0; --changes) {
      const std::vector<Range> values = json_values();
      values.size() < 4 || below(4) == 0 ? change_bytes() : change_json(values);
    }
    return std::move(text_);
  }

 private:
  struct Range {
    std::size_t at, size;
  };

  std::size_t below(std::size_t bound) {
    return static_cast<std::size_t>(random_.below(draws_++, static_cast<Index>(bound)));
  }
  template <class T>
  const T& any_of(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }

  /// What looks like a number, a constant or a string, and is no key.
  [[nodiscard]] std::vector<Range> json_values() const {
    std::vector<Range> values;
    for (auto at = text_.find_first_of(":[,"); at != std::string::npos;) {
      const auto end = text_.find_first_of(":[,]{}", ++at);
      if (end != std::string::npos && end > at &&
          std::string_view(",]}").find(text_[end]) != std::string::npos)
        values.push_back({at, end - at});
      at = text_.find_first_of(":[,", end);
    }
    return values;
  }

  void change_json(const std::vector<Range>& values) {
    const Range value = any_of(values);
    const std::string& word = any_of(*words_);
    const std::size_t member = text_.find_last_of(",{", value.at) + 1;
    const std::size_t kind = below(5);
    if (kind == 0) {
      text_.erase(member, value.at + value.size + 1 - member);
    } else if (kind == 1) {
      text_.replace(value.at, value.size, std::to_string(below(10)));
    } else if (kind == 2) {
      const Range other = any_of(values);
      text_.replace(value.at, value.size, text_.substr(other.at, other.size));
    } else if (word.ends_with(',')) {
      text_.insert(member, word);
    } else {
      text_.replace(value.at, value.size, word);
    }
  }

  void change_bytes() {
    // Headers are at the start, and the boundaries of samples at the end.
    const std::size_t near = below(std::min<std::size_t>(text_.size(), 48) + 1);
    const std::size_t at = any_of(std::vector{near, text_.size() - near, below(text_.size() + 1)});
    const std::string& word = any_of(*words_);
    const std::size_t kind = below(8);
    if (kind == 0) {
      text_.resize(at);
    } else if (kind == 1) {
      text_.erase(at, 1 + below(8));
    } else if (kind == 2) {
      text_.insert(at, word);
    } else if (kind == 3) {
      text_.replace(at / 4 * 4, word.size(), word);
    } else if (at < text_.size()) {
      text_[at] = static_cast<char>(text_[at] ^ (1 << below(8)));
    }
  }

  std::string text_;
  const std::vector<std::string>* words_;
  Random random_;
  Index draws_ = 0;
};

}  // namespace megatrain::test::fuzz
