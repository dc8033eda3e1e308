// The right to use a trainer's working memory between its calls.
#pragma once

#include <functional>
#include <utility>

namespace megatrain {

/// While a loan lasts, the trainer refuses all calls, and its idle memory is the borrower's. The borrower's
/// work on that memory must have finished before the loan ends. The trainer must outlive the loan.
///
///   {
///     const IdleMemoryLoan loan = student.lend_idle_memory();
///     scores = teacher.token_log_probabilities(batch);  // The teacher was given `student.idle_memory()`.
///   }
///   student.step(batch, learning_rate);
class [[nodiscard]] IdleMemoryLoan {
 public:
  /// Made by the lender. `give_back` must not throw.
  explicit IdleMemoryLoan(std::function<void()> give_back) : give_back_(std::move(give_back)) {}
  IdleMemoryLoan(IdleMemoryLoan&& other) noexcept : give_back_(std::exchange(other.give_back_, nullptr)) {}
  IdleMemoryLoan(const IdleMemoryLoan&) = delete;
  IdleMemoryLoan& operator=(const IdleMemoryLoan&) = delete;
  IdleMemoryLoan& operator=(IdleMemoryLoan&&) = delete;

  ~IdleMemoryLoan() {
    if (give_back_) give_back_();
  }

 private:
  std::function<void()> give_back_;
};

}  // namespace megatrain
