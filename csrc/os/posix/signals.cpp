#include "os/signals.h"

#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "os/event.h"
#include "os/fork.h"
#include "os/thread.h"

namespace shmloader {
namespace {

enum HoldState { kOpen, kHeld, kInterrupted };

std::atomic<HoldState> state{kOpen};
int holds = 0;
struct sigaction usual;  // SIGINT's action before the hold.

void run_handler(const struct sigaction& action, int number, siginfo_t* info, void* context) {
  if (action.sa_flags & SA_SIGINFO) return action.sa_sigaction(number, info, context);
  action.sa_handler(number);
}

// This handler may also run after the hold, as system() on another thread saves and restores it.
void note_interrupt(int number, siginfo_t* info, void* context) {
  HoldState seen = kHeld;
  state.compare_exchange_strong(seen, kInterrupted, std::memory_order_seq_cst);
  if (seen == kOpen) run_handler(usual, number, info, context);
}

// Ends the hold. Returns whether a SIGINT came during it.
bool restore_handler() {
  holds = 0;
  if (state.load(std::memory_order_seq_cst) == kOpen) return false;
  struct sigaction found{};
  ::sigaction(SIGINT, &usual, &found);
  // If the program set another handler during the hold, keep that one.
  if (found.sa_sigaction != note_interrupt) ::sigaction(SIGINT, &found, nullptr);
  return state.exchange(kOpen, std::memory_order_seq_cst) == kInterrupted;
}

const ForkRegistration hold_hooks(ForkStage::kInterruptHold,
                                  {.in_child = [] { restore_handler(); }});

std::atomic<bool (*)(JobSignal)> survive_job_signal;

struct sigaction own_interrupt;  // SIGINT's action before catch_job_signals().

void end_by(int number) {
  ::signal(number, SIG_DFL);
  ::raise(number);
}

void on_job_signal(int number, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  if (info->si_pid != ::getpid()) {
    const JobSignal signal = number == SIGINT ? JobSignal::kInterrupt : JobSignal::kTerminate;
    if (!survive_job_signal.load(std::memory_order_acquire)(signal)) end_by(number);
  } else if (number == SIGTERM || own_interrupt.sa_handler == SIG_DFL) {
    end_by(number);
  } else if (own_interrupt.sa_handler != SIG_IGN) {
    run_handler(own_interrupt, number, info, context);
  }
  errno = saved_errno;
}

std::atomic<pid_t> listener{0};  // The process that has a thread waiting for `terminated`.
WakeWord terminated{};
constexpr std::uint32_t kToHalt = 1, kHalted = 2;
std::atomic<void (*)()> halt_program;

// Uses this thread, as every other one may have the signal blocked.
void terminate_now() {
  ::signal(SIGTERM, SIG_DFL);
  raise_on_this_thread(SIGTERM);
}

void on_termination(int, siginfo_t* info, void*) {
  const int saved_errno = errno;
  if (listener.load(std::memory_order_relaxed) != ::getpid()) terminate_now();
  const bool is_own = info->si_pid == ::getpid();
  if (is_own) halt_program.load(std::memory_order_relaxed)();
  terminated.value.store(is_own ? kHalted : kToHalt, std::memory_order_seq_cst);
  wake_word(terminated);
  errno = saved_errno;
}

}  // namespace

InterruptHold::InterruptHold() {
  if (holds++ > 0) return;
  struct sigaction action{};
  ::sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  if (action.sa_sigaction != note_interrupt) usual = action;
  state.store(kHeld, std::memory_order_seq_cst);
  action.sa_sigaction = note_interrupt;
  action.sa_flags |= SA_SIGINFO;
  ::sigaction(SIGINT, &action, nullptr);
}

InterruptHold::~InterruptHold() {
  if (holds > 0 && --holds == 0 && restore_handler()) ::kill(::getpid(), SIGINT);
}

void catch_job_signals(bool (*survive)(JobSignal)) {
  survive_job_signal.store(survive, std::memory_order_release);
  struct sigaction action{};
  ::sigaction(SIGINT, nullptr, &action);
  if (action.sa_sigaction != on_job_signal) own_interrupt = action;
  action = {};
  action.sa_sigaction = on_job_signal;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  ::sigaction(SIGINT, &action, nullptr);
  ::sigaction(SIGTERM, &action, nullptr);
}

void before_termination(void (*halt)(), std::function<void()> last_words) {
  struct sigaction action{};
  ::sigaction(SIGTERM, nullptr, &action);
  // The first process of a container is not ended by SIGTERM.
  if ((action.sa_handler != SIG_DFL && action.sa_sigaction != on_termination) || ::getpid() == 1)
    return;
  if (listener.load(std::memory_order_relaxed) != ::getpid()) {
    halt_program.store(halt, std::memory_order_relaxed);
    terminated.value.store(0, std::memory_order_relaxed);
    start_background_thread("shmloader_term", [halt, run = std::move(last_words)] {
      while (terminated.value.load(std::memory_order_relaxed) == 0) wait_on_word(terminated, 0);
      if (terminated.value.load(std::memory_order_relaxed) == kToHalt) halt();
      run();
      terminate_now();
    }).detach();
    listener.store(::getpid(), std::memory_order_relaxed);
  }
  action.sa_sigaction = on_termination;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  ::sigaction(SIGTERM, &action, nullptr);
}

std::uintptr_t signal_handler_id(int signal) {
  struct sigaction action{};
  ::sigaction(signal, nullptr, &action);
  return reinterpret_cast<std::uintptr_t>(action.sa_handler);
}

void raise_on_this_thread(int signal) {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  ::pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  ::raise(signal);
  ::pthread_sigmask(SIG_BLOCK, &only, nullptr);
}

}  // namespace shmloader
