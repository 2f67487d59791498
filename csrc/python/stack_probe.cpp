#include "python/stack_probe.h"

#include <Python.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <thread>
#include <tuple>

namespace shmloader {
namespace {

using Handler = void (*)(int);

Handler handler_of(int signal) {
  struct sigaction action{};
  ::sigaction(signal, nullptr, &action);
  return action.sa_handler;
}

// One request, answered by whichever thread claims it first.
struct Request {
  int signal;
  int report_fd;
  std::atomic<bool> claimed{false};
  std::promise<void> answered{};

  void answer() {
    if (claimed.exchange(true, std::memory_order_acq_rel)) return;
    sigset_t only;
    ::sigemptyset(&only);
    ::sigaddset(&only, signal);
    ::pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
    ::raise(signal);  // Goes to this thread alone.
    ::pthread_sigmask(SIG_BLOCK, &only, nullptr);
    std::ignore = ::write(report_fd, "", 1);
    answered.set_value();
  }
};

}  // namespace

std::function<void()> make_stack_probe(int signal, int report_fd) {
  return [signal, report_fd, faulthandler = handler_of(signal)] {
    if (handler_of(signal) != faulthandler || !Py_IsInitialized()) return;
    // faulthandler takes no lock, so the stacks must stand still. They do while we hold the GIL.
    // If we cannot get it, its holder is stuck in C, and they stand still as well.
    const auto request = std::make_shared<Request>(signal, report_fd);
    const std::future<void> answered = request->answered.get_future();
    try {
      std::thread([request] {
        const PyGILState_STATE state = PyGILState_Ensure();
        request->answer();
        PyGILState_Release(state);
      }).detach();
    } catch (const std::system_error&) {
      return;
    }
    if (answered.wait_for(std::chrono::milliseconds(400)) != std::future_status::ready) {
      request->answer();
    }
  };
}

}  // namespace shmloader
