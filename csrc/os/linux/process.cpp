#include "os/process.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <charconv>
#include <csignal>
#include <cstring>
#include <span>

#include "os/fork.h"
#include "os/handle.h"
#include "os/thread.h"

namespace shmloader {
namespace {

// Field `number` of /proc/PID/stat, as proc(5) counts them, from 3 on. Empty if it cannot be read.
// Safe in a signal handler.
std::string_view stat_field(ProcessId process, int number, std::span<char> buffer) {
  char path[32] = "/proc/";
  std::strcpy(std::to_chars(path + 6, path + 20, process).ptr, "/stat");
  const Handle file(::open(path, O_RDONLY | O_CLOEXEC));
  const ssize_t size = file ? ::read(file.get(), buffer.data(), buffer.size()) : -1;
  if (size <= 0) return {};
  std::string_view rest(buffer.data(), static_cast<std::size_t>(size));
  rest.remove_prefix(rest.rfind(')') + 1);  // The name, field 2, may hold any character.
  for (int at = 3; at <= number; ++at) {
    const std::size_t space = rest.find(' ');
    if (space == rest.npos) return {};
    rest.remove_prefix(space + 1);
  }
  return rest.substr(0, rest.find(' '));
}

}  // namespace

bool process_running(ProcessId process) {
  if (::kill(process, 0) != 0 && errno == ESRCH) return false;
  char buffer[1024];
  const std::string_view state = stat_field(process, 3, buffer);
  return state != "Z" && state != "X";
}

bool survives_sigterm(ProcessId process) {
  constexpr int kIgnored = 33, kCaught = 34;
  std::uint64_t handled = 0, mask = 0;
  for (const int number : {kIgnored, kCaught}) {
    char buffer[1024];
    const std::string_view digits = stat_field(process, number, buffer);
    if (digits.empty()) return true;
    std::from_chars(digits.data(), digits.data() + digits.size(), mask);
    handled |= mask;
  }
  // Python ignores SIGPIPE and catches SIGINT, so two empty masks mean that the kernel does not
  // report them, as gVisor does not.
  return handled == 0 || (handled >> (SIGTERM - 1) & 1) != 0;
}

std::size_t resident_bytes() {
  constexpr int kResidentPages = 24;
  char buffer[1024];
  const std::string_view digits = stat_field(this_process(), kResidentPages, buffer);
  std::size_t pages = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), pages);
  return pages * static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
}

void wait_for_exit(ProcessId process) {
  constexpr long kPidfdOpen = 434;  // The same on every architecture; older headers lack it.
  const Handle pidfd(static_cast<int>(::syscall(kPidfdOpen, process, 0)));
  pollfd exited{pidfd.get(), POLLIN, 0};
  while (process_running(process)) {
    ::poll(&exited, 1, exited.fd >= 0 ? -1 : 200);
    if (exited.revents & POLLIN) return;
    // A dataset may close descriptors that it does not own. Polling those would make us spin.
    if (exited.revents != 0) exited.fd = -1;
  }
}

void name_this_thread(const char* name) { ::pthread_setname_np(::pthread_self(), name); }

}  // namespace shmloader
