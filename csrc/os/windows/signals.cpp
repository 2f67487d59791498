// Ctrl-C is a console event here, and nothing gives a process notice of its termination.
#include "os/signals.h"

#include <atomic>

#include "os/windows/win32.h"

namespace shmloader {
namespace {

std::atomic<bool (*)(JobSignal)> survive_job_signal;

BOOL WINAPI on_console_event(DWORD event) {
  return event == CTRL_C_EVENT &&
         survive_job_signal.load(std::memory_order_acquire)(JobSignal::kInterrupt);
}

// shmloader/_pool/diagnostics.py knows this number.
constexpr DWORD kStackRequest = 0xE0534D4C;

LONG WINAPI resume_after_stack_request(EXCEPTION_POINTERS* exception) {
  const bool is_ours = exception->ExceptionRecord->ExceptionCode == kStackRequest;
  return is_ours ? EXCEPTION_CONTINUE_EXECUTION : EXCEPTION_CONTINUE_SEARCH;
}

}  // namespace

// Only a fork needs a hold.
InterruptHold::InterruptHold() {}
InterruptHold::~InterruptHold() {}

void catch_job_signals(bool (*survive)(JobSignal)) {
  if (survive_job_signal.exchange(survive, std::memory_order_acq_rel)) return;
  ::SetConsoleCtrlHandler(on_console_event, TRUE);
  // A worker is started with Ctrl-C turned off, which the programs that it runs would inherit.
  ::SetConsoleCtrlHandler(nullptr, FALSE);
}

void before_termination(void (*)(), std::function<void()>) {}

std::uintptr_t signal_handler_id(int) { return 0; }

// faulthandler's handler is the first to see an exception. It writes the stacks and passes the
// exception on to ours, which is the last.
void raise_on_this_thread(int) {
  if (void* const handler = ::AddVectoredExceptionHandler(0, resume_after_stack_request)) {
    ::RaiseException(kStackRequest, 0, 0, nullptr);
    ::RemoveVectoredExceptionHandler(handler);
  }
}

}  // namespace shmloader
