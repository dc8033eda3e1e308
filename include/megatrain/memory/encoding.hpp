// The Encoding concept: a format in which frozen matrices are stored in fewer bytes, and from which the
// device expands them each time that they are bound. docs/extending.md shows how to add one.
#pragma once

#include <algorithm>
#include <compare>
#include <concepts>
#include <cstddef>
#include <cstring>
#include <memory>
#include <string>
#include <type_traits>
#include <typeindex>
#include <utility>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/core/float_type.hpp"
#include "megatrain/core/pack.hpp"

namespace megatrain {

// One requirement a line: nvcc reports the one that fails by showing its first line.
// clang-format off

/// An encoding describes one row of a matrix, which has `cols` inputs of one output. Each row carries its own
/// copy of the scales that it needs. So rows of different origins can lie in one matrix, and the rings, the
/// disk and the ranks see nothing but an array of bytes. A row starts on a multiple of 8 bytes.
///
/// - `name()` is one word for the format, followed by every setting that changes the meaning of its bytes.
/// - `row_bytes(cols)` is the size of a row. It may throw if the settings cannot work.
/// - `decode(row, cols, col)` gives the 8 values from `col` on, where `col` is a multiple of 8. Values past
///   the row's end are ignored. It runs on the host and in a kernel, so it is MEGATRAIN_HOST_DEVICE.
///
/// These members are optional:
/// - `bool encode(HostView<const float> values, Index cols, std::byte* row)` rounds a row into zeroed bytes,
///   and returns false if the format cannot hold it. Without it, only published bytes can be loaded.
/// - `Index rows_together(Index cols)` makes `encode` get that many rows at once, or what is left of the
///   matrix. It is for a format whose scales span rows.
/// - `FloatType product` is the type to which the results of `decode` are rounded before all else.
/// - `static constexpr bool is_lossless = true` promises that every bf16 value comes back unchanged.
template <class E>
concept Encoding =
    std::is_trivially_copyable_v<E> &&
    requires(const E e) { { e.name() } -> std::convertible_to<std::string>; } &&
    requires(const E e, Index cols) { { e.row_bytes(cols) } -> std::convertible_to<Index>; } &&
    requires(const E e, const std::byte* row, Index i) { { e.decode(row, i, i) } -> std::same_as<Pack<>>; };
// clang-format on

/// Reads the number at byte `offset` of a row, for `decode`. The offset must be a multiple of its size.
template <class T>
MEGATRAIN_HOST_DEVICE T read_at(const std::byte* row, Index offset) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const T*>(row + offset);
#else
  T value;
  std::memcpy(&value, row + offset, sizeof(T));
  return value;
#endif
}

/// Writes a number at byte `offset` of a row, for `encode`.
template <class T>
void write_at(std::byte* row, Index offset, T value) {
  std::memcpy(row + offset, &value, sizeof(T));
}

namespace detail {

inline constexpr Index encoded_row_alignment = 8;  // In bytes.

template <class E>
concept LosslessFormat = E::is_lossless;

template <class E>
concept RoundsItsProduct = std::same_as<decltype(E::product), FloatType>;

template <Encoding E>
MEGATRAIN_HOST_DEVICE FloatType product_type([[maybe_unused]] const E& encoding) {
  if constexpr (RoundsItsProduct<E>) {
    return encoding.product;
  } else {
    return FloatType::fp32;
  }
}

struct MatrixRun;

/// The kernel of one encoding, compiled for one type of stream and one scalar type.
struct Expander {
  std::type_index encoding;
  std::type_index stream;
  DType type;
  void (*launch)(void* stream, const void* encoding, const MatrixRun& run, const std::byte* stored,
                 std::byte* expanded);
};

}  // namespace detail

/// The kernels that expand some encodings on some backend. `expanders_for` makes them.
using Expanders = std::vector<detail::Expander>;

/// Holds any `Encoding`, or none, which means that a matrix is plain. It is immutable and cheap to copy.
///
/// It knows the format's sizes, and decodes and encodes on the host. It compiles no kernel, so the planner
/// and the readers of files need no backend. `Tuning::expanders` adds the kernels.
class AnyEncoding {
 public:
  AnyEncoding() = default;

  template <Encoding E>
  AnyEncoding(const E& encoding) : format_(std::make_shared<FormatOf<E>>(encoding)) {}

  explicit operator bool() const { return format_ != nullptr; }

  /// The format and its settings, as in "int4 (groups of 32, bf16 scales)"; or "plain".
  [[nodiscard]] const std::string& name() const {
    static const std::string plain = "plain";
    return format_ ? format_->name : plain;
  }
  /// The first word of the name.
  [[nodiscard]] std::string format() const { return name().substr(0, name().find(' ')); }

  /// The encoding itself if it is an `E`, and otherwise null.
  template <Encoding E>
  [[nodiscard]] const E* get_if() const {
    return format_ && format_->type == typeid(E) ? static_cast<const E*>(format_->settings()) : nullptr;
  }

  /// The distance from one row to the next.
  [[nodiscard]] Index row_bytes(Index cols) const { return held().row_bytes(cols); }
  [[nodiscard]] Index rows_together(Index cols) const { return held().rows_together(cols); }
  [[nodiscard]] bool is_lossless() const { return format_ && format_->is_lossless; }
  [[nodiscard]] bool can_encode() const { return format_ && format_->has_encoder && !is_published_; }

  /// The same encoding without its encoder. A store then takes published bytes only, so a mistake cannot
  /// round the weights a second time.
  [[nodiscard]] AnyEncoding as_published() const {
    AnyEncoding published = *this;
    published.is_published_ = true;
    return published;
  }

  /// Decodes the values of a row from column `first` on, which may be any.
  void decode(const std::byte* row, Index cols, Index first, HostView<float> values) const {
    held().decode(row, cols, first, values);
  }

  /// Rounds whole rows into zeroed bytes, and returns false if the format cannot hold them. The first row's
  /// number in its matrix must be a multiple of `rows_together`.
  [[nodiscard]] bool encode(HostView<const float> values, Index cols, std::byte* rows) const {
    detail::require(can_encode(), "values cannot be rounded to ", name(),
                    ", which is only read as published");
    const Index values_together = rows_together(cols) * cols;
    const Index stride = row_bytes(cols);
    for (Index done = 0; done < values.size; done += values_together) {
      const auto next = values.slice(done, std::min(values_together, values.size - done));
      if (!format_->encode(next, cols, rows + done / cols * stride)) return false;
    }
    return true;
  }

  /// The same encoding with kernels, among which `expander` looks for its own.
  [[nodiscard]] AnyEncoding with_expanders(std::shared_ptr<const Expanders> expanders) const {
    AnyEncoding equipped = *this;
    equipped.expanders_ = std::move(expanders);
    return equipped;
  }

  /// The kernel for this type of stream and this scalar type, or null.
  [[nodiscard]] const detail::Expander* expander(std::type_index stream, DType type) const {
    if (!expanders_) return nullptr;
    const auto found = std::ranges::find_if(*expanders_, [&, this](const detail::Expander& candidate) {
      return candidate.encoding == held().type && candidate.stream == stream && candidate.type == type;
    });
    return found == expanders_->end() ? nullptr : &*found;
  }
  /// The address of the encoding itself, which its kernel takes.
  [[nodiscard]] const void* settings() const { return held().settings(); }

  /// Two encodings are equal if they have the same type and name. Plain comes before all others.
  std::strong_ordering operator<=>(const AnyEncoding& other) const {
    if (format_ == other.format_) return std::strong_ordering::equal;
    if (!format_ || !other.format_) return static_cast<bool>(format_) <=> static_cast<bool>(other.format_);
    const std::strong_ordering by_name = name() <=> other.name();
    return std::is_neq(by_name) ? by_name : format_->type <=> other.format_->type;
  }
  bool operator==(const AnyEncoding& other) const { return std::is_eq(*this <=> other); }

 private:
  struct Format {
    std::string name;
    std::type_index type = typeid(void);
    bool has_encoder = false;
    bool is_lossless = false;

    virtual ~Format() = default;
    [[nodiscard]] virtual const void* settings() const = 0;
    [[nodiscard]] virtual Index row_bytes(Index cols) const = 0;
    [[nodiscard]] virtual Index rows_together(Index cols) const = 0;
    virtual void decode(const std::byte* row, Index cols, Index first, HostView<float> values) const = 0;
    virtual bool encode(HostView<const float> values, Index cols, std::byte* rows) const = 0;
  };

  template <Encoding E>
  struct FormatOf final : Format {
    static constexpr bool encodes = requires(const E e, HostView<const float> values, std::byte* rows) {
      e.encode(values, Index{}, rows);
    };

    E encoding;

    explicit FormatOf(const E& given) : encoding(given) {
      name = given.name();
      type = typeid(E);
      has_encoder = encodes;
      is_lossless = detail::LosslessFormat<E>;
    }

    [[nodiscard]] const void* settings() const override { return &encoding; }

    [[nodiscard]] Index row_bytes(Index cols) const override {
      return detail::round_up(encoding.row_bytes(cols), detail::encoded_row_alignment);
    }

    [[nodiscard]] Index rows_together([[maybe_unused]] Index cols) const override {
      if constexpr (requires { encoding.rows_together(cols); }) {
        return encoding.rows_together(cols);
      } else {
        return 1;
      }
    }

    void decode(const std::byte* row, Index cols, Index first, HostView<float> values) const override {
      const Index end = first + values.size;
      for (Index col = first - first % pack_size; col < end; col += pack_size) {
        const Pack<> pack =
            detail::rounded_to(detail::product_type(encoding), encoding.decode(row, cols, col));
        if (col >= first) {
          detail::write_pack(&values[col - first], end - col, pack);
        } else {
          std::copy(pack.lanes + (first - col), pack.lanes + std::min<Index>(pack_size, end - col),
                    values.data);
        }
      }
    }

    bool encode([[maybe_unused]] HostView<const float> values, [[maybe_unused]] Index cols,
                [[maybe_unused]] std::byte* rows) const override {
      if constexpr (encodes) {
        return encoding.encode(values, cols, rows);
      } else {
        return false;
      }
    }
  };

  [[nodiscard]] const Format& held() const {
    if (!format_) throw InvalidArgument("a plain matrix has no encoded rows");
    return *format_;
  }

  std::shared_ptr<const Format> format_;
  std::shared_ptr<const Expanders> expanders_;
  bool is_published_ = false;
};

}  // namespace megatrain
