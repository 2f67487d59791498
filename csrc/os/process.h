// Watching other processes, and ending this one.
#pragma once

#include <cstddef>

namespace shmloader {

using ProcessId = int;

// Whether a process exists and has not yet exited. It need not be a child of this process.
bool process_running(ProcessId process);

// Whether `process` catches or ignores SIGTERM. True if the system does not say. Safe in a signal
// handler.
bool survives_sigterm(ProcessId process);

// This process's resident memory, or 0 if the system does not say.
std::size_t resident_bytes();

// Sleeps until `process` has exited.
void wait_for_exit(ProcessId process);

// Both end this process at once, with no clean-up. The parent sees the exit code 0 after the first,
// which is safe in a signal handler, and a kill after the second.
[[noreturn]] void exit_this_process();
[[noreturn]] void kill_this_process();

}  // namespace shmloader
