// Visits the members of a plain struct without naming them, so that no struct needs code of its own to be
// sent to other ranks. C++20 has no reflection, but it can count an aggregate's members, and bind that many
// names.
#pragma once

#include <cstddef>
#include <tuple>
#include <type_traits>

namespace command {

/// Stands for the initialiser of a member of any type. It appears only in expressions that are not evaluated.
struct AnyMember {
  template <class Member>
  operator Member() const;
};

/// Counts the members by adding initialisers for as long as the aggregate takes one more.
template <class Aggregate, class... Initialisers>
constexpr std::size_t count_members() {
  if constexpr (requires { Aggregate{Initialisers{}..., AnyMember{}}; }) {
    return count_members<Aggregate, Initialisers..., AnyMember>();
  } else {
    return sizeof...(Initialisers);
  }
}

/// Returns a tuple of references to the members. A wrong count could not go unnoticed, since a structured
/// binding does not compile unless it names every member.
template <class Aggregate>
auto tie_members([[maybe_unused]] Aggregate& aggregate) {
  constexpr std::size_t count = count_members<std::remove_const_t<Aggregate>>();
  static_assert(count <= 10, "add a branch for a struct with so many members");
  if constexpr (std::is_empty_v<Aggregate>) {
    return std::tuple<>();
  } else if constexpr (count == 1) {
    auto& [a] = aggregate;
    return std::tie(a);
  } else if constexpr (count == 2) {
    auto& [a, b] = aggregate;
    return std::tie(a, b);
  } else if constexpr (count == 3) {
    auto& [a, b, c] = aggregate;
    return std::tie(a, b, c);
  } else if constexpr (count == 4) {
    auto& [a, b, c, d] = aggregate;
    return std::tie(a, b, c, d);
  } else if constexpr (count == 5) {
    auto& [a, b, c, d, e] = aggregate;
    return std::tie(a, b, c, d, e);
  } else if constexpr (count == 6) {
    auto& [a, b, c, d, e, f] = aggregate;
    return std::tie(a, b, c, d, e, f);
  } else if constexpr (count == 7) {
    auto& [a, b, c, d, e, f, g] = aggregate;
    return std::tie(a, b, c, d, e, f, g);
  } else if constexpr (count == 8) {
    auto& [a, b, c, d, e, f, g, h] = aggregate;
    return std::tie(a, b, c, d, e, f, g, h);
  } else if constexpr (count == 9) {
    auto& [a, b, c, d, e, f, g, h, i] = aggregate;
    return std::tie(a, b, c, d, e, f, g, h, i);
  } else if constexpr (count == 10) {
    auto& [a, b, c, d, e, f, g, h, i, j] = aggregate;
    return std::tie(a, b, c, d, e, f, g, h, i, j);
  }
}

/// Calls `visit` with each member of `aggregate`, in the order of their declarations. The aggregate may have
/// no base class, and each of its members must have a default value or a default constructor.
template <class Aggregate, class Visitor>
void for_each_member(Aggregate& aggregate, [[maybe_unused]] const Visitor& visit) {
  std::apply([&](auto&... members) { (visit(members), ...); }, tie_members(aggregate));
}

}  // namespace command
