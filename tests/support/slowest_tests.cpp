// Ends each run of a test binary with its slowest test cases.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <iomanip>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

namespace megatrain::test {
namespace {

class SlowestTests : public doctest::IReporter {
 public:
  explicit SlowestTests(const doctest::ContextOptions& /*options*/) {}

  void test_case_start(const doctest::TestCaseData& test) override { name_ = test.m_name; }
  void test_case_end(const doctest::CurrentTestCaseStats& stats) override {
    if (stats.seconds >= least_seconds) durations_.emplace_back(stats.seconds, name_);
  }
  void test_run_end(const doctest::TestRunStats& /*stats*/) override {
    std::ranges::sort(durations_, std::greater());
    durations_.resize(std::min(durations_.size(), most_shown));
    for (const auto& [seconds, name] : durations_)
      std::cout << "[slowest] " << std::fixed << std::setprecision(1) << seconds << " s: " << name << '\n';
  }

  void report_query(const doctest::QueryData& /*query*/) override {}
  void test_run_start() override {}
  void test_case_reenter(const doctest::TestCaseData& /*test*/) override {}
  void test_case_exception(const doctest::TestCaseException& /*exception*/) override {}
  void test_case_skipped(const doctest::TestCaseData& /*test*/) override {}
  void subcase_start(const doctest::SubcaseSignature& /*subcase*/) override {}
  void subcase_end() override {}
  void log_assert(const doctest::AssertData& /*assertion*/) override {}
  void log_message(const doctest::MessageData& /*message*/) override {}

 private:
  static constexpr double least_seconds = 1;
  static constexpr std::size_t most_shown = 10;

  std::string name_;
  std::vector<std::pair<double, std::string>> durations_;
};

DOCTEST_REGISTER_LISTENER("slowest", 1, SlowestTests);

}  // namespace
}  // namespace megatrain::test
