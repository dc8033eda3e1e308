// The exceptions that the library throws. Every message names the cause and, where there is one, the way out.
#pragma once

#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>

#include "megatrain/core/types.hpp"

namespace megatrain {

/// The base of the family.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// An argument, an option or a file's content that cannot be used.
struct InvalidArgument : Error {
  using Error::Error;
};

/// A run or an allocation that does not fit its budget.
struct OutOfMemory : Error {
  using Error::Error;
};

/// A failed call to CUDA or one of its libraries.
struct DeviceError : Error {
  using Error::Error;
};

/// A file that cannot be opened, read or written.
struct IoError : Error {
  using Error::Error;
};

/// A write that found no room. It may succeed later.
struct DiskFull : IoError {
  using IoError::IoError;
};

/// Training whose gradients or weights are no longer finite.
struct NumericError : Error {
  using Error::Error;
};

/// A byte count for people: "512 B", "1.50 GiB".
inline std::string format_bytes(Index bytes) {
  if (bytes < KiB) return std::to_string(bytes) + " B";
  auto value = static_cast<double>(bytes);
  const char* unit = "";
  for (const char* next : {"KiB", "MiB", "GiB", "TiB"}) {
    if (value < 1024) break;
    value /= 1024;
    unit = next;
  }
  std::ostringstream text;
  text << std::fixed << std::setprecision(value < 100 ? 2 : 1) << value << ' ' << unit;
  return text.str();
}

namespace detail {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// Throws an `E` whose message is the parts joined, unless `condition` holds.
template <class E = InvalidArgument, class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) throw E(concat(parts...));
}

/// For a fallback that changes speed and never results.
inline void warn(const std::string& message) { std::cerr << "megatrain: warning: " + message + "\n"; }

}  // namespace detail
}  // namespace megatrain
