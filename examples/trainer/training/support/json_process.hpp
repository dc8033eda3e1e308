// A Python program that stays running, and answers one request after the other.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>

#include "training/support/text.hpp"

namespace command {

/// Owns a child process, which gets each request as a line of JSON on its standard input and answers with one
/// on its standard output. `serve` in python/megatrain/prepare/serving.py is that side.
///
///     JsonProcess process("megatrain-prepare", words);
///     const nlohmann::json texts = process.ask({{"do", "decode"}, ...}, "decode the tokens");
///
/// The child gets none of the terminal's signals, so it still answers while a run saves itself after Ctrl-C.
/// It ends with this object, or with the thread that made it.
class JsonProcess {
 public:
  /// Starts the program and returns at once. `words` begin with its path, and messages call it `name`.
  JsonProcess(std::string name, const Words& words);
  JsonProcess(const JsonProcess&) = delete;
  JsonProcess& operator=(const JsonProcess&) = delete;
  ~JsonProcess();

  /// Waits for the answer. If the program refuses the request, this throws `InvalidArgument` with the
  /// program's message. If the program has ended, it throws an error in which `task` completes "cannot ...".
  nlohmann::json ask(const nlohmann::json& request, const std::string& task);
  /// Fills `bytes` with what the program writes behind its last answer. It fails as `ask` does.
  void receive_bytes(std::span<std::uint8_t> bytes, const std::string& task);

  /// Ends the program. Another thread may call this, to make a call that waits for the program throw.
  void kill() const;

 private:
  [[nodiscard]] bool send_line(const std::string& line) const;
  bool receive_line(std::string& line);
  [[noreturn]] void fail(const std::string& task);

  std::string name_;
  int socket_ = -1;  // Writing to a socket whose reader has gone can fail without a signal, unlike a pipe.
  std::atomic<pid_t> child_ = 0;  // It is 0 once the child has been waited for.
  int status_ = 0;
  std::string unread_;  // What has come behind the last line.
};

}  // namespace command
