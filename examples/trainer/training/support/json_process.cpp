#include "training/support/json_process.hpp"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <nlohmann/json.hpp>
#include <string_view>
#include <system_error>
#include <utility>

#include "training/support/child_process.hpp"
#include "training/support/python_programs.hpp"

namespace command {

JsonProcess::JsonProcess(std::string name, const Words& words) : name_(std::move(name)) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw megatrain::IoError("cannot run " + name_ + ": " + std::generic_category().message(errno));
  try {
    child_ = start_child(words, {.input = ends[1], .output = ends[1], .detached = true});
  } catch (const megatrain::IoError&) {
    for (const int end : ends) ::close(end);
    throw;
  }
  ::close(ends[1]);
  socket_ = ends[0];
}

JsonProcess::~JsonProcess() {
  // The child has no work to save, and Python would take a good part of a second to end by itself.
  if (child_ != 0) {
    kill();
    while (::waitpid(child_, nullptr, 0) < 0 && errno == EINTR) continue;
  }
  ::close(socket_);
}

nlohmann::json JsonProcess::ask(const nlohmann::json& request, const std::string& task) {
  const std::string question = request.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n';
  std::string line;
  if (child_ == 0 || !send_line(question) || !receive_line(line)) fail(task);
  nlohmann::json reply = nlohmann::json::parse(line, nullptr, false);
  if (reply.contains("error")) throw megatrain::InvalidArgument(reply["error"].get<std::string>());
  if (!reply.contains("answer")) {
    throw megatrain::IoError(text("cannot ", task, ": ", name_, " has written '",
                                  printable(line.substr(0, 200)), "' in place of an answer"));
  }
  return std::move(reply["answer"]);
}

void JsonProcess::receive_bytes(std::span<std::uint8_t> bytes, const std::string& task) {
  const std::size_t at_hand = std::min(unread_.size(), bytes.size());
  std::copy_n(unread_.begin(), at_hand, bytes.begin());
  unread_.erase(0, at_hand);
  for (bytes = bytes.subspan(at_hand); !bytes.empty();) {
    const ssize_t received = ::recv(socket_, bytes.data(), bytes.size(), MSG_WAITALL);
    if (received == 0 || (received < 0 && errno != EINTR)) fail(task);
    if (received > 0) bytes = bytes.subspan(static_cast<std::size_t>(received));
  }
}

void JsonProcess::kill() const {
  if (const pid_t child = child_; child != 0) ::kill(child, SIGKILL);
}

bool JsonProcess::send_line(const std::string& line) const {
  for (std::string_view unsent = line; !unsent.empty();) {
    const ssize_t sent = ::send(socket_, unsent.data(), unsent.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) unsent.remove_prefix(static_cast<std::size_t>(sent));
  }
  return true;
}

bool JsonProcess::receive_line(std::string& line) {
  std::array<char, 16384> block{};
  std::size_t end = unread_.find('\n');
  while (end == std::string::npos) {
    const ssize_t received = ::recv(socket_, block.data(), block.size(), 0);
    if (received == 0 || (received < 0 && errno != EINTR)) return false;
    if (received < 0) continue;
    const std::size_t searched = unread_.size();
    unread_.append(block.data(), static_cast<std::size_t>(received));
    end = unread_.find('\n', searched);
  }
  line = unread_.substr(0, end + 1);
  unread_.erase(0, end + 1);
  return true;
}

void JsonProcess::fail(const std::string& task) {
  if (child_ != 0) status_ = wait_for_child(child_.exchange(0));
  if (!WIFEXITED(status_) || WEXITSTATUS(status_) == status_not_started)
    require_success(name_, status_, task, "");
  throw megatrain::IoError(text("cannot ", task, ": ", name_, " has ended with status ", WEXITSTATUS(status_),
                                " and no answer; if it gave a cause, that is above"));
}

}  // namespace command
