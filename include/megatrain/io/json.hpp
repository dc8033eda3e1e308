// JSON from files of unknown origin. Limits are checked before a tree is built. See docs/file-limits.md.
#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "megatrain/core/error.hpp"

namespace megatrain::detail {

using Json = nlohmann::json;

inline constexpr Index most_json_depth = 32;
inline constexpr Index most_json_values = 10'000'000;

/// Python lets a repeated key's last value win, and people who edit config.json rely on that.
enum class RepeatedKeys : bool { refused, last_wins };

/// Text from a file, made safe and short enough for a message.
inline std::string excerpt(const Json& value) {
  constexpr std::size_t most = 200;
  const std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.size() <= most ? text : text.substr(0, most) + "...";
}

class JsonCheck final : public Json::json_sax_t {
 public:
  JsonCheck(std::string_view name, RepeatedKeys repeats) : name_(name), repeats_(repeats) {}

  bool null() override { return value(); }
  bool boolean(bool /*value*/) override { return value(); }
  bool number_integer(number_integer_t /*value*/) override { return value(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return value(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return value(); }
  bool string(string_t& /*value*/) override { return value(); }
  bool binary(binary_t& /*value*/) override { return value(); }
  bool start_object(std::size_t /*size*/) override { return enter(); }
  bool start_array(std::size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& text) override {
    if (repeats_ == RepeatedKeys::last_wins || keys_.back().insert(text).second) return true;
    throw InvalidArgument(concat(name_, " has the key ", excerpt(text), " twice"));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view cause = error.what();  // Begins with the exception's id, in brackets.
    throw InvalidArgument(concat(name_, " is not valid JSON: ", cause.substr(cause.find(' ') + 1, 300)));
  }

 private:
  bool value() {
    require(++values_ <= most_json_values, name_, " has more than ", most_json_values, " JSON values");
    return true;
  }
  bool enter() {
    require(count(keys_) < most_json_depth, name_, " is nested more than ", most_json_depth, " deep");
    keys_.emplace_back();
    return value();
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }

  std::string_view name_;
  RepeatedKeys repeats_;
  Index values_ = 0;
  std::vector<std::set<std::string>> keys_;  // Of each open object or array.
};

/// `name` says in messages where the text came from.
inline Json parse_json_object(std::string_view text, const std::string& name, RepeatedKeys repeats) {
  require(!text.empty(), name, " is empty");
  require(text.find('\0') == std::string_view::npos, name,
          " holds zero bytes, so it is damaged or was saved as UTF-16; it must be JSON in UTF-8");
  JsonCheck check(name, repeats);
  Json::sax_parse(text, &check);
  Json root = Json::parse(text);
  require(root.is_object(), name, " must hold a JSON object, in braces");
  return root;
}

/// The value of a key, or null where there is no such key or `object` is none.
inline const Json& member(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(std::string(key));
  return found == object.end() ? null : *found;
}

}  // namespace megatrain::detail
