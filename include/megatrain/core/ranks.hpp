// The processes that train one model together, and how an array is divided among them. See docs/ranks.md.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <vector>

#include "megatrain/core/error.hpp"
#include "megatrain/core/view.hpp"

namespace megatrain {

/// Rank r has the elements from `bounds[r]` up to `bounds[r + 1]`. A share may be empty.
struct Shares {
  std::vector<Index> bounds{0, 0};

  /// In whole `unit`s, and equal but for the last ones, which get what is left.
  static Shares even(Index size, int ranks, Index unit = 1) {
    const Index each = detail::round_up(detail::ceil_div(size, ranks), unit);
    Shares shares{{}};
    for (Index rank = 0; rank <= ranks; ++rank) shares.bounds.push_back(std::min(rank * each, size));
    return shares;
  }

  [[nodiscard]] int ranks() const { return static_cast<int>(bounds.size()) - 1; }
  [[nodiscard]] Index whole() const { return bounds.back(); }
  [[nodiscard]] Index begin(int rank) const { return view_of(bounds)[rank]; }
  [[nodiscard]] Index end(int rank) const { return begin(rank + 1); }
  [[nodiscard]] Index size(int rank) const { return end(rank) - begin(rank); }

  template <class T, Space S>
  [[nodiscard]] View<T, S> of(View<T, S> all, int rank) const {
    return all.slice(begin(rank), size(rank));
  }
  template <detail::ViewableVector V>
  [[nodiscard]] auto of(V& all, int rank) const {
    return of(view_of(all), rank);
  }

  /// The same shares, of elements that are `factor` times smaller.
  [[nodiscard]] Shares times(Index factor) const {
    Shares scaled = *this;
    for (Index& bound : scaled.bounds) bound *= factor;
    return scaled;
  }
};

/// What ranks tell each other on the host. Every call blocks until it is done. `MpiRanks` implements it.
class Ranks {
 public:
  Ranks() = default;
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  virtual ~Ranks() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  /// Those on this rank's machine, itself included, in rising order.
  [[nodiscard]] virtual std::vector<int> neighbours() const = 0;
  /// This rank's place among them.
  [[nodiscard]] int local_rank() const {
    return static_cast<int>(
        std::ranges::count_if(neighbours(), [&, this](int other) { return other < rank(); }));
  }

  /// Messages between two ranks arrive in order. Threads may talk to different ranks at once.
  virtual void send(int to, HostView<const std::byte> message) = 0;
  /// `message` has the size of what was sent.
  virtual void receive(int from, HostView<std::byte> message) = 0;

  /// All ranks call it, each with a string or a vector of plain values, and get those of all.
  template <class Values>
  std::vector<Values> exchange(const Values& own) {
    using Value = typename Values::value_type;
    std::vector<Values> all;
    for (const std::string& bytes :
         exchange_bytes({reinterpret_cast<const char*>(own.data()), own.size() * sizeof(Value)})) {
      Values& values = all.emplace_back(bytes.size() / sizeof(Value), Value{});
      std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
    }
    return all;
  }

  /// All ranks call it, and it calls `work`. If that throws on any, it throws on all: the others get an
  /// error of the same family that names the rank. `work` itself must not wait for a rank that may fail.
  template <class Work>
  void together(Work work) {
    std::exception_ptr failure;
    try {
      work();
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    const std::vector<std::string> reports = exchange(describe(failure));
    if (failure) std::rethrow_exception(failure);
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      if (!reports[rank].empty())
        raise(reports[rank].front(), message_prefix(static_cast<int>(rank)) + reports[rank].substr(1));
    }
  }

  /// The error that `together` throws for the failure of another rank begins with this.
  static std::string message_prefix(int rank) { return detail::concat("rank ", rank, ": "); }

  /// Prints `cause` and ends all ranks with status 1. It is for a failure that leaves them waiting for each
  /// other, and any thread may call it. Unless it is overridden, it exits and leaves the rest to the
  /// launcher.
  [[noreturn]] virtual void end_all(const std::string& cause) const {
    print_cause(cause);
    std::_Exit(1);
  }

 protected:
  /// It goes past `std::cerr`, which programs tend to silence on all ranks but one.
  static void print_cause(const std::string& cause) {
    std::fputs(("megatrain: error: " + cause + '\n').c_str(), stderr);
  }

  virtual std::vector<std::string> exchange_bytes(const std::string& own) = 0;

 private:
  /// A letter for its family, and its message.
  static std::string describe(const std::exception_ptr& failure) {
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const std::exception& error) {
      return detail::concat(dynamic_cast<const InvalidArgument*>(&error) != nullptr ? 'a'
                            : dynamic_cast<const OutOfMemory*>(&error) != nullptr   ? 'm'
                            : dynamic_cast<const DeviceError*>(&error) != nullptr   ? 'd'
                            : dynamic_cast<const IoError*>(&error) != nullptr       ? 'i'
                                                                                    : 'e',
                            error.what());
    }
    return "";
  }

  [[noreturn]] static void raise(char family, const std::string& message) {
    if (family == 'a') throw InvalidArgument(message);
    if (family == 'm') throw OutOfMemory(message);
    if (family == 'd') throw DeviceError(message);
    if (family == 'i') throw IoError(message);
    throw Error(message);
  }
};

}  // namespace megatrain
