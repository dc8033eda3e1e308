// Turns values into bytes and back, for the messages between ranks. The format follows from a value's type.
//
// A value may be a number, an enumeration, or any nesting of `std::string`, `std::vector`, `std::map`,
// `std::optional`, `std::pair` and plain structs. Anything else, such as a pointer or a function, does not
// compile. All ranks run the same program, so numbers keep the byte order of the machine.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "megatrain/core/error.hpp"
#include "training/team/members.hpp"

namespace command {

/// A type whose bytes are its whole value.
template <class T>
concept PlainValue = std::is_arithmetic_v<T> || std::is_enum_v<T>;

/// Appends values to a message. A container is written as its size, followed by its elements.
class MessageWriter {
 public:
  [[nodiscard]] const std::string& bytes() const { return bytes_; }

  template <class T>
  void write(const T& value) {
    if constexpr (PlainValue<T>) {
      write_plain(&value, 1);
    } else {
      static_assert(std::is_aggregate_v<T>, "a value of this type cannot be sent to other ranks");
      for_each_member(value, [this](const auto& member) { this->write(member); });
    }
  }

  void write(const std::string& text) {
    write(text.size());
    write_plain(text.data(), text.size());
  }

  template <class T>
  void write(const std::vector<T>& values) {
    write(values.size());
    if constexpr (PlainValue<T>) {
      write_plain(values.data(), values.size());
    } else {
      for (const T& value : values) write(value);
    }
  }

  template <class Key, class T, class Less>
  void write(const std::map<Key, T, Less>& entries) {
    write(entries.size());
    for (const auto& entry : entries) write(entry);
  }

  template <class T>
  void write(const std::optional<T>& value) {
    write(value.has_value());
    if (value) write(*value);
  }

  template <class First, class Second>
  void write(const std::pair<First, Second>& pair) {
    write(pair.first);
    write(pair.second);
  }

 private:
  template <PlainValue T>
  void write_plain(const T* values, std::size_t count) {
    if (count > 0) bytes_.append(reinterpret_cast<const char*>(values), count * sizeof(T));
  }

  std::string bytes_;
};

/// Reads what a `MessageWriter` has written, in the same order. Each read replaces all of its argument.
class MessageReader {
 public:
  /// The bytes must outlive the reader.
  explicit MessageReader(std::string_view bytes) : unread_(bytes) {}

  template <class T>
  void read(T& value) {
    if constexpr (PlainValue<T>) {
      read_plain(&value, 1);
    } else {
      for_each_member(value, [this](auto& member) { this->read(member); });
    }
  }

  void read(std::string& text) {
    text.resize(next<std::size_t>());
    read_plain(text.data(), text.size());
  }

  template <class T>
  void read(std::vector<T>& values) {
    values.resize(next<std::size_t>());
    if constexpr (PlainValue<T>) {
      read_plain(values.data(), values.size());
    } else {
      for (T& value : values) read(value);
    }
  }

  template <class Key, class T, class Less>
  void read(std::map<Key, T, Less>& entries) {
    entries.clear();
    for (auto left = next<std::size_t>(); left > 0; --left) entries.insert(next<std::pair<Key, T>>());
  }

  template <class T>
  void read(std::optional<T>& value) {
    value.reset();
    if (next<bool>()) value = next<T>();
  }

  template <class First, class Second>
  void read(std::pair<First, Second>& pair) {
    read(pair.first);
    read(pair.second);
  }

  /// Reads and returns a value of a type that the caller names.
  template <class T>
  T next() {
    T value{};
    read(value);
    return value;
  }

 private:
  template <PlainValue T>
  void read_plain(T* values, std::size_t count) {
    const std::size_t size = count * sizeof(T);
    if (size > unread_.size())
      throw megatrain::Error("a message between the ranks ends early; give all ranks the same megatrain");
    unread_.copy(reinterpret_cast<char*>(values), size);
    unread_.remove_prefix(size);
  }

  std::string_view unread_;
};

}  // namespace command
