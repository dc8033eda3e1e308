// Sorts a layer's parameters into groups, and gives each its place. `Layout` is the interface to the result.
#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <mutex>
#include <numeric>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/memory/param.hpp"

namespace megatrain::detail {

/// The content of a `Layout`. It never changes, so all copies of a layout share one. A mixture's layer has
/// thousands of parameters in dozens of groups, so no step here compares each parameter with each group.
class Arrangement {
 public:
  static constexpr Index alignment = 128;
  static constexpr Index encoded_alignment = 256;

  struct Group {
    ParamGroup kind{};
    Index offset = 0;
    Index size = 0;
    Index encoded_bytes = 0;  ///< It is 0 for a plain group.

    /// The bytes that the weights take in their tier and on the link, if the compute type is `type`.
    [[nodiscard]] Index stored_bytes(DType type) const {
      return kind.encoding ? encoded_bytes : size * size_of(type);
    }
    /// The same in elements of `type`. Storage and shards count an encoded group's bytes in these too.
    [[nodiscard]] Index stored_size(DType type) const { return stored_bytes(type) / size_of(type); }
  };

  struct Place {
    std::size_t group = 0;  ///< An absent parameter counts as one of the first.
    Index offset = 0;
    Index encoded_offset = 0;
  };

  /// Each name starts with the layer's prefix, which has `prefix_size` characters.
  Arrangement(std::vector<Param> params, std::size_t prefix_size)
      : params_(std::move(params)), prefix_size_(prefix_size), places_(params_.size()) {
    // 1. Find the kinds of groups that there are. Segment 0 has a group even if it has no parameter.
    std::map<ParamGroup, std::size_t, GroupOrder> numbers;
    std::vector<const std::size_t*> number_of(params_.size());
    for (std::size_t i = 0; i < params_.size(); ++i) {
      check(params_[i]);
      if (params_[i].size() > 0) number_of[i] = &numbers[params_[i].group];
      if (!params_[i].is_teachers) parameters_ += params_[i].size();
    }
    if (numbers.empty() || numbers.begin()->first.segment > 0) numbers.try_emplace(ParamGroup{});

    // 2. Number the groups in their order, and give each its parameters.
    for (auto& [kind, number] : numbers) {
      number = groups_.size();
      groups_.push_back({.kind = kind});
    }
    members_.resize(groups_.size());
    for (std::size_t i = 0; i < params_.size(); ++i) {
      if (number_of[i] != nullptr) places_[i].group = *number_of[i];
      members_[places_[i].group].push_back(i);
    }

    // 3. Lay the groups end to end.
    for (std::size_t group = 0; group < groups_.size(); ++group) place(group);
  }

  [[nodiscard]] const std::vector<Param>& params() const { return params_; }
  [[nodiscard]] std::size_t prefix_size() const { return prefix_size_; }
  [[nodiscard]] const Place& place_of(std::size_t param) const { return places_.at(param); }
  [[nodiscard]] const std::vector<Group>& groups() const { return groups_; }
  /// The numbers of a group's parameters, in the order of their declaration.
  [[nodiscard]] const std::vector<std::size_t>& members(std::size_t group) const {
    return members_.at(group);
  }
  [[nodiscard]] Index parameters() const { return parameters_; }

  [[nodiscard]] bool adjoins(std::size_t param) const {
    return param > 0 && params_.at(param).joined && places_[param].group == places_[param - 1].group;
  }

  /// The number of the first parameter whose name, without the prefix, is `module` followed by `suffix`. Only
  /// a layout that a layer runs on is asked, so the names are sorted at the first call.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view module, std::string_view suffix) const {
    std::call_once(sorting_, [this] {
      by_name_.resize(params_.size());
      std::iota(by_name_.begin(), by_name_.end(), std::size_t{0});
      std::ranges::stable_sort(by_name_, {}, [this](std::size_t param) { return own_name(param); });
    });
    const auto compare = [&, this](std::size_t param) {
      const std::string_view name = own_name(param);
      const int by_module = name.substr(0, module.size()).compare(module);
      return by_module != 0 ? by_module : name.substr(module.size()).compare(suffix);
    };
    const auto found =
        std::ranges::partition_point(by_name_, [&](std::size_t param) { return compare(param) < 0; });
    if (found == by_name_.end() || compare(*found) != 0) return std::nullopt;
    return *found;
  }

 private:
  /// Groups lie by segment. Within one, the trained groups come first and the encoded ones last.
  struct GroupOrder {
    bool operator()(const ParamGroup& first, const ParamGroup& second) const {
      const auto rank = [](const ParamGroup& kind) {
        return std::pair(kind.segment, static_cast<bool>(kind.encoding));
      };
      return rank(first) != rank(second) ? rank(first) < rank(second) : first < second;
    }
  };

  [[nodiscard]] std::string_view own_name(std::size_t param) const {
    return std::string_view(params_[param].name).substr(prefix_size_);
  }

  /// Places a group behind the one before it, and its parameters within it.
  void place(std::size_t number) {
    Group& group = groups_[number];
    if (number > 0) group.offset = groups_[number - 1].offset + groups_[number - 1].size;
    Index end = group.offset;
    Index encoded_end = 0;
    for (const std::size_t i : members_[number]) {
      places_[i].offset = adjoins(i) ? end : round_up(end, alignment);
      end = places_[i].offset + params_[i].size() * (params_[i].keeps_fp32 ? Param::fp32_terms : 1);
      places_[i].encoded_offset = encoded_end;
      if (group.kind.encoding && params_[i].size() > 0) encoded_end += encoded_shape(params_[i]).bytes();
    }
    group.size = round_up(end, alignment) - group.offset;
    group.encoded_bytes = round_up(encoded_end, encoded_alignment);
  }

  static void check(const Param& param) {
    constexpr Index most = Index{1} << 48;
    require(!param.shape.empty(), "parameter '", param.name, "' has no shape");
    require(param.group.segment >= 0, "parameter '", param.name, "' has a negative segment");
    require(!param.group.encoding || param.group.frozen, "parameter '", param.name,
            "' has an encoding, so it must be frozen");
    require(!param.keeps_fp32 || (param.is_constant && param.group.frozen && param.shape.size() == 1),
            "parameter '", param.name, "' keeps fp32, so it must be a frozen, constant vector");
    Index elements = 1;
    for (const Index extent : param.shape) {
      require(extent >= 0 && extent <= most / elements, "parameter '", param.name,
              "' has an impossible extent: ", extent);
      elements *= greater<Index>(extent, 1);
    }
  }

  std::vector<Param> params_;
  std::size_t prefix_size_;
  std::vector<Place> places_;
  std::vector<Group> groups_;
  std::vector<std::vector<std::size_t>> members_;
  Index parameters_ = 0;
  mutable std::once_flag sorting_;
  mutable std::vector<std::size_t> by_name_;  // The parameters' numbers, in the order of their names.
};

}  // namespace megatrain::detail
