// The worker's side of its control segment and of the arena. It reads tasks, allocates blocks and
// writes results, and only wait() waits for the trainer. Leases are thread-safe, as are allocate(),
// block_holding(), wait(), commanded() and stop(). The rest is not. A forked child must not use it.
#pragma once

#include <chrono>
#include <mutex>

#include "ipc/lease.h"
#include "ipc/sender.h"

namespace shmloader {

class WorkerEndpoint final : public BlockAllocator, public Owner {
 public:
  WorkerEndpoint(const Segment& segment, std::shared_ptr<Arena> arena, Doorbell own_bell,
                 Doorbell trainer_bell);
  ~WorkerEndpoint() override { flag_watched_forks(nullptr); }

  std::shared_ptr<Lease> allocate(std::size_t size) override;
  std::shared_ptr<Lease> block_holding(std::span<const std::byte> bytes) const override {
    return leases_->find(bytes);
  }

  void post(Message result) {
    status().results_posted.fetch_add(1, std::memory_order_relaxed);
    results_.post(std::move(result));
  }
  // Tells the other workers what size of batch to expect.
  void note_batch(std::size_t bytes);

  // Ends the last task. Returns false if no whole task has arrived yet. In that case, call wait()
  // if arm() returns true, and ask again.
  bool task_ready();
  // Starts the task that is ready.
  Bytes take_task();
  // Starts on a task of the board.
  void begin_board_task(std::uint64_t id);
  // Whether the trainer has posted a task to our ring that we have not taken.
  bool is_behind() const {
    return header().tasks_posted.load(std::memory_order_relaxed) > tasks_taken_;
  }
  // These say what the dataset is loading: one sample of the task, several at once, or none.
  void begin_sample(std::uint32_t position) { mark(static_cast<std::int32_t>(position + 1)); }
  void begin_samples(std::uint32_t count) { mark(-static_cast<std::int32_t>(count)); }
  void end_sample() { status().sample.store({}, std::memory_order_relaxed); }
  // Counts the time from now on as idle, or as sending while a result waits for room in the ring.
  void pause();
  // Declares that this worker needs no spare memory until its next task.
  void rest();
  // If no worker has started a task since rest(), discards all spare memory but the reserve.
  void expire();
  // Whether the training loop waits, and has read all that this worker has loaded.
  bool wanted() const;

  // Call last. Says that once this process has exited, nothing of its making can reach a block. It
  // says nothing if a child that the worker forked may be using one.
  void sign_off();

  bool arm() { return tasks_.ring().arm(); }
  void wait(int timeout_ms) const { own_bell_.wait(timeout_ms); }

  // Whether the trainer has given any of `commands`. Acquire: pairs with Control::command.
  bool commanded(std::uint32_t commands) const {
    return (header().commands.load(std::memory_order_acquire) & commands) != 0;
  }
  // Acts as if the trainer had commanded kStop.
  void stop() const { control_.command(kStop, own_bell_); }
  // Safe in a signal handler.
  void count_interrupt() const {
    header().status.interrupts.fetch_add(1, std::memory_order_relaxed);
  }
  void enter(Phase phase);
  // Tells the trainer which lack of memory slowed this worker down. Only the first reason is kept.
  void note_shortage(const std::string& reason);
  void note_delay(std::uint64_t ms) {
    header().status.delay_ms.store(ms, std::memory_order_relaxed);
  }
  Status& status() const { return header().status; }
  WakeWord& probes() const { return header().probes; }
  Meter& meter() { return meter_; }
  Arena& arena() const { return *arena_; }
  Demand& demand() const { return arena_->demand(); }

 private:
  using Clock = std::chrono::steady_clock;

  Header& header() const { return control_.header(); }
  void begin_task(std::uint64_t board_task);
  void prefault_once(const Lease& block);
  void become(Activity next) {
    demand().change(std::exchange(activity_, next), next);
    status().activity.store(static_cast<std::uint32_t>(next), std::memory_order_relaxed);
  }
  void mark(std::int32_t place) {
    status().sample.store({++samples_begun_, place}, std::memory_order_relaxed);
  }

  Control control_;
  Doorbell own_bell_;
  Doorbell trainer_bell_;
  MessageReader tasks_;
  Sender results_;

  std::shared_ptr<Arena> arena_;
  std::shared_ptr<LeaseTable> leases_;
  std::mutex mutex_;  // Guards the rest of this group.
  Clock::time_point grow_again_at_;
  std::vector<bool> prefaulted_;        // By granule.
  std::uint64_t prefaulted_as_of_ = 0;  // discards() + mappings_made(), when last reset.
  std::size_t held_before_task_ = 0;
  std::size_t held_at_most_ = 0;  // The peak of leased bytes during the current task.

  Meter meter_{header().timing, true};
  std::uint32_t samples_begun_ = 0;
  std::atomic<bool> shortage_noted_{false};
  std::optional<Bytes> ready_task_;
  Activity activity_ = Activity::kBetweenTasks;
  std::uint64_t tasks_at_rest_ = 0;  // Demand::tasks() at the last rest().
  std::uint64_t tasks_taken_ = 0;
  Phase phase_ = Phase::kStartUp;
  double phase_start_ = monotonic_seconds();
};

}  // namespace shmloader
