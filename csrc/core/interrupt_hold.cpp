#include "core/interrupt_hold.h"

#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>

namespace shmloader {
namespace {

enum State { kOpen, kHeld, kInterrupted };

std::atomic<State> state{kOpen};
int holds = 0;
struct sigaction usual;

void note_interrupt(int) {
  // The hold may have ended after the kernel chose this handler. Then the usual one is back.
  State seen = kHeld;
  if (!state.compare_exchange_strong(seen, kInterrupted, std::memory_order_seq_cst) &&
      seen == kOpen) {
    ::kill(::getpid(), SIGINT);
  }
}

// Returns whether a SIGINT is owed.
bool give_handler_back() {
  if (state.load(std::memory_order_seq_cst) == kOpen) return false;
  struct sigaction found{};
  ::sigaction(SIGINT, &usual, &found);
  // Someone set another during the hold, and that is the one to keep.
  if (found.sa_handler != note_interrupt) ::sigaction(SIGINT, &found, nullptr);
  return state.exchange(kOpen, std::memory_order_seq_cst) == kInterrupted;
}

void open_in_child() {
  holds = 0;
  give_handler_back();
}

}  // namespace

InterruptHold::InterruptHold() {
  [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, open_in_child);
  if (holds++ > 0) return;
  ::sigaction(SIGINT, nullptr, &usual);
  if (usual.sa_handler == SIG_DFL || usual.sa_handler == SIG_IGN) return;
  state.store(kHeld, std::memory_order_seq_cst);
  struct sigaction action{};
  action.sa_handler = note_interrupt;
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGINT, &action, nullptr);
}

InterruptHold::~InterruptHold() {
  if (holds > 0 && --holds == 0 && give_handler_back()) ::kill(::getpid(), SIGINT);
}

}  // namespace shmloader
