#pragma once

#include <cstdint>
#include <functional>

namespace shmloader {

// Puts off SIGINT's handler until the last InterruptHold is destroyed. A signal mask cannot do
// that: a mask covers one thread, and the kernel then picks another. A child that is forked during
// the hold gets the usual handler back. Only one thread may make these objects.
class InterruptHold {
 public:
  InterruptHold();
  ~InterruptHold();
  InterruptHold(const InterruptHold&) = delete;
  InterruptHold& operator=(const InterruptHold&) = delete;
};

// The signals that a terminal or a scheduler sends to every process of a job: SIGINT and SIGTERM.
// Windows has only the first.
enum class JobSignal { kInterrupt, kTerminate };

// From now on, calls `survive` inside a signal handler for each job signal from another process. If
// `survive` returns false, the signal ends the process as it would with no handler. A SIGTERM that
// the process sends to itself always ends it, and such a SIGINT has the effect that it had before.
void catch_job_signals(bool (*survive)(JobSignal));

// If SIGTERM has no handler now, it runs `last_words` on a thread of ours before it ends the
// process. Only the first function that a process gives is kept. A later handler replaces all this.
// `halt` is called first. If the process has signalled itself, that is inside the signal handler.
void before_termination(void (*halt)(), std::function<void()> last_words);

// The next two are for faulthandler. On Windows, where it handles exceptions and not signals, they
// ignore `signal`, and an exception is raised in its place.
//
// Identifies the current handler of `signal`, so that the caller can tell when it is replaced.
std::uintptr_t signal_handler_id(int signal);

// Runs the handler of `signal` on this thread alone. The thread has the signal blocked afterwards.
void raise_on_this_thread(int signal);

}  // namespace shmloader
