// Ranks that are threads of one process, so that sanitizers see what passes between them.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <numeric>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "megatrain/core/collective.hpp"
#include "megatrain/cpu/stream.hpp"

namespace megatrain::test {

/// Queues of messages, by line, sender and receiver.
class Post {
 public:
  using Address = std::tuple<int, int, int>;

  void put(Address address, std::string message) {
    const std::scoped_lock lock(mutex_);
    boxes_[address].push_back(std::move(message));
    arrived_.notify_all();
  }

  std::string take(Address address) {
    std::unique_lock lock(mutex_);
    auto& box = boxes_[address];
    arrived_.wait(lock, [&] { return !box.empty() || closed_; });
    detail::require<Error>(!box.empty(), "another rank has failed");
    std::string message = std::move(box.front());
    box.pop_front();
    return message;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    arrived_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<Address, std::deque<std::string>> boxes_;
  bool closed_ = false;
};

/// Its own `Collective` too. It spoils what the concept leaves open, and refuses calls that do not match,
/// or that the ranks make in different orders.
class ThreadRanks final : public Ranks {
 public:
  ThreadRanks(Post& post, int rank, int size) : post_(&post), rank_(rank), size_(size) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] std::vector<int> neighbours() const override {
    std::vector<int> all(static_cast<std::size_t>(size_));
    std::iota(all.begin(), all.end(), 0);
    return all;
  }
  void send(int to, HostView<const std::byte> message) override {
    post_->put({direct, rank_, to}, text_of(message));
  }
  void receive(int from, HostView<std::byte> message) override {
    fill(message, post_->take({direct, from, rank_}));
  }

  Ranks& ranks() { return *this; }

  void all_gather(CpuStream& stream, DeviceView<std::byte> bytes, const Shares& shares) {
    calls += 'g';
    stream.call([this, bytes, shares, place = calls.size()] {
      const auto all = trade_in_order(gathers, place, text_of(shares.of(bytes, rank_)));
      for (int other = 0; other < size_; ++other) fill(shares.of(bytes, other), view_of(all)[other]);
    });
  }

  void reduce_scatter(CpuStream& stream, DeviceView<float> values, const Shares& shares) {
    all_reduce(stream, values);
    calls.back() = 's';
    stream.call([this, values, shares] {
      for (int other = 0; other < size_; ++other)
        std::fill_n(shares.of(values, other).data, other == rank_ ? 0 : shares.size(other), 1e30F);
    });
  }

  void all_reduce(CpuStream& stream, DeviceView<float> values) {
    calls += 'r';
    stream.call([this, values, place = calls.size()] {
      const auto all = trade_in_order(sums, place, text_of(values.as<std::byte>()));
      std::vector<float> part(static_cast<std::size_t>(values.size));
      std::fill_n(values.data, values.size, 0.0F);
      for (const std::string& bytes : all) {
        fill(view_of(part).as<std::byte>(), bytes);
        std::transform(part.begin(), part.end(), values.data, values.data, std::plus());
      }
    });
  }

  /// A letter for each collective so far: `g` for all_gather, `s` for reduce_scatter, `r` for all_reduce.
  std::string calls;

 private:
  enum Line : std::uint8_t { direct, control, gathers, sums };

  static std::string text_of(View<const std::byte> bytes) {
    return {reinterpret_cast<const char*>(bytes.data), static_cast<std::size_t>(bytes.size)};
  }

  static void fill(View<std::byte> to, const std::string& bytes) {
    detail::require<Error>(to.size == detail::count(bytes), "the ranks' calls do not match");
    std::ranges::copy(bytes, reinterpret_cast<char*>(to.data));
  }

  std::vector<std::string> trade(Line line, const std::string& own) {
    for (int other = 0; other < size_; ++other) post_->put({line, rank_, other}, own);
    std::vector<std::string> all(static_cast<std::size_t>(size_));
    for (int other = 0; other < size_; ++other) view_of(all)[other] = post_->take({line, other, rank_});
    return all;
  }

  /// `place` counts this rank's calls of all kinds.
  std::vector<std::string> trade_in_order(Line line, std::size_t place, const std::string& own) {
    const std::string heading = detail::concat(place, ':');
    std::vector<std::string> all = trade(line, heading + own);
    for (std::string& each : all) {
      detail::require<Error>(each.starts_with(heading), "the ranks make their calls in different orders");
      each.erase(0, heading.size());
    }
    return all;
  }

  std::vector<std::string> exchange_bytes(const std::string& own) override { return trade(control, own); }

  Post* post_;
  int rank_, size_;
};

/// Calls `work(ranks)` on so many threads, and returns each one's result.
template <class Work>
auto on_ranks(int size, Work work) {
  Post post;
  const auto run = [&](int rank) {
    try {
      ThreadRanks ranks(post, rank, size);
      return work(ranks);
    } catch (...) {
      post.close();
      throw;
    }
  };
  std::vector<std::future<decltype(run(0))>> running(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) view_of(running)[rank] = std::async(std::launch::async, run, rank);
  std::vector<decltype(run(0))> results;
  results.reserve(running.size());
  for (auto& rank : running) results.push_back(rank.get());
  return results;
}

}  // namespace megatrain::test
