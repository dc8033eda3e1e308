// Lets a block choose a part at run time, or do without it.
//
// In the place of its mixer or of its feed-forward part, a `Block` takes a part, `NoPart`, or a
// `std::variant` of these. The functions here let the block treat all three alike.
#pragma once

#include <concepts>
#include <type_traits>
#include <variant>
#include <vector>

#include "megatrain/memory/layout.hpp"

namespace megatrain {

/// Stands in for a mixer or a feed-forward part that a block does not have. The residual stream passes that
/// branch unchanged.
struct NoPart {
  static std::vector<Param> params() { return {}; }
};

namespace detail {

template <class Part>
inline constexpr bool is_variant = false;
template <class... Parts>
inline constexpr bool is_variant<std::variant<Parts...>> = true;

/// Returns `use(part)`. If `place` is a variant, `part` is the alternative that it holds; otherwise it is
/// `place` itself.
template <class Place, class Use>
auto visit_part(Place& place, Use use) {
  if constexpr (is_variant<std::remove_const_t<Place>>) {
    return std::visit(use, place);
  } else {
    return use(place);
  }
}

template <class Part>
concept IsNoPart = std::same_as<std::remove_cvref_t<Part>, NoPart>;

/// Whether `place` holds a real part, and not `NoPart`.
template <class Place>
bool holds_part(const Place& place) {
  return visit_part(place, [](const auto& part) { return !IsNoPart<decltype(part)>; });
}

}  // namespace detail
}  // namespace megatrain
