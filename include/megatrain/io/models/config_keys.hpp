// Typed access to the keys of config.json. Every error names the file and the key.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <iterator>
#include <memory>
#include <string>
#include <utility>

#include "megatrain/io/json.hpp"

namespace megatrain {
namespace detail {

inline constexpr Index most_config_bytes = 4 * MiB;
inline constexpr Index most_config_keys = 4096;  // In one object that is read. Each lookup may visit all.
inline constexpr Index most_layers = 4096;
inline constexpr Index most_experts = 300'000;  // In all layers. A folder can hold three tensors of each.
inline constexpr Index most_extent = Index{1} << 20;  // With these, no count of bytes overflows.
inline constexpr Index most_table_rows = Index{1} << 24;
inline constexpr Index most_positions = (Index{1} << 31) - 1;

/// Whether Python takes a value as true.
inline bool is_set(const Json& value) {
  return !value.empty() && value != false && value != 0 && value != "";
}

/// Whether `given` is `key`, perhaps in another letter case or with other separators. One that begins with
/// an underscore is transformers' own note, and no misspelling.
inline bool is_spelling_of(const std::string& given, const std::string& key) {
  const auto letters = [](const std::string& text) {
    std::string result;
    for (const unsigned char c : text) {
      if (std::isalnum(c) != 0) result += static_cast<char>(std::tolower(c));
    }
    return result;
  };
  return !given.starts_with('_') && given.size() <= 2 * key.size() && letters(given) == letters(key);
}

/// Returns the double that prints as the float does: 1e-05 rather than 9.999999747378752e-06.
inline double shortest_decimal(float value) {
  std::array<char, 32> text{};
  double result = 0;
  std::from_chars(text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr, result);
  return result;
}

/// Erases a key together with its misspellings. The reader ignores those only while the key itself is there.
inline void erase_key(Json& root, const std::string& key) {
  for (auto entry = root.begin(); entry != root.end();)
    entry = is_spelling_of(entry.key(), key) ? root.erase(entry) : std::next(entry);
}

}  // namespace detail

/// Reads the keys of a JSON object, which must outlive it. A key that is absent or null takes the fallback. A
/// bad value throws `InvalidArgument`, with the file, the key and the value:
///
///     const Index heads = keys.integer("num_attention_heads", 32);
///     keys.check(width % heads == 0, "num_attention_heads", "it must divide the width");
class ConfigKeys {
 public:
  /// `where` starts every message, and is followed directly by the key.
  ConfigKeys(const nlohmann::json& object, std::string where) : object_(&object), where_(std::move(where)) {
    detail::require(detail::count(object) <= detail::most_config_keys,
                    where_.substr(0, where_.find_last_not_of(":. ") + 1), " has more than ",
                    detail::most_config_keys, " keys");
  }

  /// Returns the same keys, with `defaults` for those that are absent.
  [[nodiscard]] ConfigKeys with_defaults(nlohmann::json defaults) const {
    for (const auto& entry : defaults.items())
      static_cast<void>((*this)[entry.key()]);  // The lookup refuses misspelt keys.
    defaults.update(*object_);
    return owning(std::move(defaults));
  }

  /// Returns the same keys, with `changes` in place of what the file says.
  [[nodiscard]] ConfigKeys with_changes(const nlohmann::json& changes) const {
    nlohmann::json changed = *object_;
    changed.update(changes);
    return owning(std::move(changed));
  }

  /// Whether the key is there, even as null.
  [[nodiscard]] bool has(const std::string& key) const {
    return !(*this)[key].is_null() || object_->contains(key);
  }

  /// A key in another letter case or with other separators is refused: it would silently take its default.
  const nlohmann::json& operator[](const std::string& key) const {
    if (object_->is_object() && !object_->contains(key)) {
      for (const auto& entry : object_->items()) {
        if (detail::is_spelling_of(entry.key(), key))
          throw InvalidArgument(
              detail::concat(where_, detail::excerpt(entry.key()), " must be spelled \"", key, '"'));
      }
    }
    return detail::member(*object_, key);
  }

  /// Returns the keys of a nested object, which are none if it is absent.
  [[nodiscard]] ConfigKeys section(const std::string& key) const {
    check((*this)[key].is_object() || !detail::is_set((*this)[key]), key, "it must be an object or null");
    return {(*this)[key], where_ + key + '.'};
  }

  [[nodiscard]] Index integer(const std::string& key, Index fallback, Index most = detail::most_extent,
                              Index least = 1) const {
    const nlohmann::json& value = (*this)[key];
    if (value.is_null()) return fallback;
    const double x = value.is_number() ? value.get<double>() : std::nan("");
    check(x >= static_cast<double>(least) && x <= static_cast<double>(most) && x == std::floor(x), key,
          detail::concat("it must be a whole number from ", least, " to ", most));
    return static_cast<Index>(x);
  }

  [[nodiscard]] double positive(const std::string& key, double fallback) const {
    const nlohmann::json& value = (*this)[key];
    if (value.is_null()) return fallback;
    check(value.is_number() && value >= 1e-30 && value <= 1e30, key, "it must be a positive number");
    return value.get<double>();
  }

  [[nodiscard]] double positive(const std::string& key) const {
    check(!(*this)[key].is_null(), key, "it must be a positive number");
    return positive(key, 0);
  }

  /// Null is false, as in Python.
  [[nodiscard]] bool flag(const std::string& key, bool fallback) const {
    const nlohmann::json& value = (*this)[key];
    check(value.is_null() || value.is_boolean(), key, "it must be true or false");
    return has(key) ? value == true : fallback;
  }

  [[nodiscard]] std::string text(const std::string& key, const std::string& fallback) const {
    const nlohmann::json& value = (*this)[key];
    check(value.is_null() || value.is_string(), key, "it must be a string");
    return value.is_null() ? fallback : value.get<std::string>();
  }

  /// Throws unless `valid`. The message gives the key's value, and then the `reason`.
  void check(bool valid, const std::string& key, const std::string& reason) const {
    if (valid) return;
    const std::string value =
        object_->contains(key) ? detail::excerpt(detail::member(*object_, key)) : "missing";
    throw InvalidArgument(detail::concat(where_, key, " is ", value, "; ", reason));
  }

 private:
  [[nodiscard]] ConfigKeys owning(nlohmann::json object) const {
    const auto owned = std::make_shared<const nlohmann::json>(std::move(object));
    ConfigKeys keys(*owned, where_);
    keys.owned_ = owned;
    return keys;
  }

  std::shared_ptr<const nlohmann::json> owned_;  // A changed copy owns its object.
  const nlohmann::json* object_;
  std::string where_;
};

}  // namespace megatrain
