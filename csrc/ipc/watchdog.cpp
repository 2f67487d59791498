#include "ipc/watchdog.h"

#include <cstdio>

#include "os/signals.h"
#include "os/thread.h"

namespace shmloader {
namespace {

struct SignalPolicy {
  std::shared_ptr<const WorkerEndpoint> endpoint;
  ProcessId trainer;
  // Many handlers uninstall themselves at the first signal, perhaps before we look at the trainer.
  bool trainer_survived_at_start;
};

// Never freed, as a signal may come until the process is gone.
std::atomic<const SignalPolicy*> signal_policy{nullptr};

bool survive(JobSignal signal) {
  const SignalPolicy& policy = *signal_policy.load(std::memory_order_acquire);
  // A process that the dataset forked inherits this handler, but is not a worker.
  if (policy.endpoint->inherited()) return false;
  if (signal == JobSignal::kInterrupt) {
    policy.endpoint->count_interrupt();
    return true;
  }
  if (policy.endpoint->commanded(kTerminate)) exit_this_process();
  // If this is wrong and the signal does end the trainer, the watchdog ends the worker.
  return policy.trainer_survived_at_start || survives_sigterm(policy.trainer);
}

}  // namespace

void start_watchdog(std::shared_ptr<const WorkerEndpoint> endpoint, ProcessId trainer,
                    std::vector<std::string> leftovers) {
  start_background_thread("shmloader_watch", [=] {
    wait_for_exit(trainer);
    for (const std::string& path : leftovers) std::remove(path.c_str());
    endpoint->stop();
    std::this_thread::sleep_for(std::chrono::milliseconds(500));
    kill_this_process();
  }).detach();
}

void answer_probes(std::shared_ptr<const WorkerEndpoint> endpoint, std::function<void()> answer) {
  start_background_thread("shmloader_probe", [=] {
    WakeWord& probes = endpoint->probes();
    for (std::uint32_t answered = 0;;) {
      wait_on_word(probes, answered);
      const std::uint32_t asked = probes.value.load(std::memory_order_relaxed);
      if (std::exchange(answered, asked) != asked) answer();
    }
  }).detach();
}

void end_with(ProcessId parent) {
  start_background_thread("shmloader_watch", [parent] {
    wait_for_exit(parent);
    kill_this_process();
  }).detach();
}

void leave_signals_to_trainer(std::shared_ptr<const WorkerEndpoint> endpoint, ProcessId trainer) {
  const SignalPolicy* policy = signal_policy.load(std::memory_order_acquire);
  if (policy == nullptr || policy->endpoint != endpoint) {
    policy = new SignalPolicy{std::move(endpoint), trainer, survives_sigterm(trainer)};
    signal_policy.store(policy, std::memory_order_release);
  }
  // Catch the signals rather than ignore them: programs that the dataset runs inherit "ignore".
  catch_job_signals(survive);
}

}  // namespace shmloader
