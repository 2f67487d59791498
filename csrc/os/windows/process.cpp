// Processes and their threads. No process forks here.
#include "os/process.h"

#include <cstdlib>

#include "os/fork.h"
#include "os/thread.h"
#include "os/windows/win32.h"

// This needs <windows.h> first.
#include <psapi.h>

namespace shmloader {
namespace {

Handle open_process(ProcessId process) {
  return Handle(from_win32(::OpenProcess(SYNCHRONIZE, FALSE, static_cast<DWORD>(process))));
}

[[noreturn]] void end_with_code(UINT code) {
  ::TerminateProcess(::GetCurrentProcess(), code);
  std::abort();
}

}  // namespace

ProcessId this_process() { return static_cast<ProcessId>(::GetCurrentProcessId()); }

bool process_running(ProcessId process) {
  const Handle handle = open_process(process);
  if (!handle) return ::GetLastError() != ERROR_INVALID_PARAMETER;
  return ::WaitForSingleObject(to_win32(handle.get()), 0) != WAIT_OBJECT_0;
}

bool survives_sigterm(ProcessId) { return true; }

std::size_t resident_bytes() {
  PROCESS_MEMORY_COUNTERS usage{};
  ::K32GetProcessMemoryInfo(::GetCurrentProcess(), &usage, sizeof usage);
  return usage.WorkingSetSize;
}

void wait_for_exit(ProcessId process) {
  const Handle handle = open_process(process);
  while (process_running(process)) {
    if (!handle || ::WaitForSingleObject(to_win32(handle.get()), INFINITE) == WAIT_FAILED)
      ::Sleep(200);
  }
}

void exit_this_process() { end_with_code(0); }

// multiprocessing kills with this code, and reports it as -SIGTERM.
void kill_this_process() { end_with_code(0x10000); }

std::thread start_background_thread(const char*, std::function<void()> body) {
  return std::thread(std::move(body));
}

ForkRegistration::ForkRegistration(ForkStage, ForkHooks) {}
ChildMonitor::ChildMonitor() = default;
void ChildMonitor::after_fork() const {}
void ChildMonitor::in_child() const {}
bool ChildMonitor::child_gone() const { return true; }

}  // namespace shmloader
