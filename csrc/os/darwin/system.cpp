// All that is only macOS's. The rest of its back end is in posix/ and portable/.
#include <mach/mach.h>
#include <pthread.h>
#include <signal.h>
#include <sys/event.h>
#include <sys/mman.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <cerrno>

#include "os/event.h"
#include "os/portable/host.h"
#include "os/process.h"
#include "os/thread.h"

// macOS's futex. Its public form, os_sync_wait_on_address, needs macOS 14.4.
extern "C" int __ulock_wait(std::uint32_t operation, void* word, std::uint64_t value,
                            std::uint32_t timeout_us);
extern "C" int __ulock_wake(std::uint32_t operation, void* word, std::uint64_t value);

namespace shmloader {

constexpr std::uint32_t kSharedBetweenProcesses = 3;

// With the timeout and the pause, a call that misbehaves makes us neither hang nor spin.
void wait_on_word(WakeWord& word, std::uint32_t value) {
  const bool failed = __ulock_wait(kSharedBetweenProcesses, &word.value, value, 100'000) < 0;
  if (failed && errno != ETIMEDOUT && errno != EINTR) ::usleep(500);
}

void wake_word(WakeWord& word) { __ulock_wake(kSharedBetweenProcesses, &word.value, 0); }

// The object is anonymous memory, whose pages come as they are touched.
int allocate_pages(NativeHandle, Range) { return 0; }

bool advise_free(std::span<std::byte> pages) {
  return ::madvise(pages.data(), pages.size(), MADV_FREE) == 0;
}

void name_this_thread(const char* name) { ::pthread_setname_np(name); }

static std::optional<extern_proc> facts_about(ProcessId process) {
  int query[] = {CTL_KERN, KERN_PROC, KERN_PROC_PID, process};
  kinfo_proc facts{};
  std::size_t size = sizeof facts;
  if (::sysctl(query, 4, &facts, &size, nullptr, 0) != 0 || size == 0) return std::nullopt;
  return facts.kp_proc;
}

bool process_running(ProcessId process) {
  if (::kill(process, 0) != 0 && errno == ESRCH) return false;
  const auto facts = facts_about(process);
  return !facts || facts->p_stat != SZOMB;
}

bool runs_its_parents_program(ProcessId process) {
  const auto facts = facts_about(process);
  return process_running(process) && !(facts && (facts->p_flag & P_EXEC));
}

bool survives_sigterm(ProcessId process) {
  const auto facts = facts_about(process);
  return !facts || ((facts->p_sigignore | facts->p_sigcatch) >> (SIGTERM - 1) & 1) != 0;
}

std::size_t resident_bytes() {
  mach_task_basic_info usage{};
  mach_msg_type_number_t count = MACH_TASK_BASIC_INFO_COUNT;
  ::task_info(mach_task_self(), MACH_TASK_BASIC_INFO, reinterpret_cast<task_info_t>(&usage),
              &count);
  return usage.resident_size;
}

void wait_for_exit(ProcessId process) {
  const Handle queue(::kqueue());
  struct kevent event;
  EV_SET(&event, static_cast<uintptr_t>(process), EVFILT_PROC, EV_ADD, NOTE_EXIT, 0, nullptr);
  const bool watches = ::kevent(queue.get(), &event, 1, nullptr, 0, nullptr) == 0;
  const timespec second{1, 0};
  while (process_running(process)) {
    const int count = watches ? ::kevent(queue.get(), nullptr, 0, &event, 1, &second) : -1;
    if (count == 1) return;
    if (count < 0) ::usleep(200'000);
  }
}

}  // namespace shmloader
