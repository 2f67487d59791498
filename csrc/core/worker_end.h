// The worker's side of a segment: it reads tasks, allocates blocks and writes results.
// Not thread-safe, except for take_free(), wait(), ordered() and stop(). The leases that it gives
// out are.
#pragma once

#include <chrono>
#include <functional>
#include <mutex>

#include "core/arena.h"
#include "core/lease.h"
#include "core/message.h"

namespace shmloader {

// One part of a result, before it is sent.
struct Outgoing {
  Bytes bytes;
  std::shared_ptr<Lease> block;  // The arena block that holds the bytes, if any. It owns them.
  Route route;

  // Room to copy into: `block`, or with none, private memory that will be streamed.
  static Outgoing blank(std::shared_ptr<Lease> block, std::size_t size);
};

class WorkerEnd {
 public:
  // Returns why the host cannot spare so many more bytes, or "" if it can. It may call back in.
  using Budget = std::function<std::string(std::size_t)>;

  // With no budget, the arena is what the file holds now and never grows.
  WorkerEnd(Segment segment, std::size_t control_bytes, Doorbell own_bell, Doorbell trainer_bell,
            Budget budget);

  // Returns null if there is no room. Never waits.
  std::shared_ptr<Lease> allocate(std::size_t size);
  // The two halves of that. Only make_room() grows the arena, and so calls the budget.
  void make_room(std::size_t size);
  std::shared_ptr<Lease> take_free(std::size_t size);
  Outgoing copy_of(std::span<const std::byte> bytes);
  // The block from allocate() that holds all of `bytes`, if any.
  std::shared_ptr<Lease> block_holding(std::span<const std::byte> bytes) const;

  // Queues a result. A block goes to the trainer as it is only if nothing else in the worker
  // refers to it; otherwise its bytes are copied. So no block is ever open to both sides.
  void post(std::vector<Outgoing> parts);
  // Returns true once all that was posted is in the ring; if not, wait() and call again.
  bool pump() { return results_.pump(); }

  // Returns nothing if no whole task is there yet; then wait() if arm() says so, and call again.
  std::optional<Message> next_task();
  bool arm() { return tasks_.ring().arm(); }
  void wait(int timeout_ms) const { own_bell_.wait(timeout_ms); }

  bool ordered(Order order) const {
    return (header().orders.load(std::memory_order_acquire) & order) != 0;
  }
  // Acts as if the trainer had ordered a stop. Safe on any thread.
  void stop() const;
  // Safe in a signal handler.
  void count_interrupt() const {
    header().status.interrupts.fetch_add(1, std::memory_order_relaxed);
  }
  void enter(Phase phase);
  const Segment& segment() const { return segment_; }
  // Whether this object is a forked child's copy, which must not be used.
  bool inherited() const { return owner_ != this_process(); }

 private:
  using Clock = std::chrono::steady_clock;

  Header& header() const { return control_.header(); }
  void note_shortage(const std::string& reason);
  Part hand_over(Outgoing part);

  pid_t owner_ = this_process();
  Segment segment_;
  std::shared_ptr<Mapping> control_mapping_;
  Control control_;
  Doorbell own_bell_;
  Doorbell trainer_bell_;
  MessageReader tasks_;
  MessageWriter results_;

  Budget budget_;
  std::shared_ptr<Ledger> ledger_;
  std::mutex arena_mutex_;  // Guards the rest of this group. Not held while the budget runs.
  Arena arena_;
  std::shared_ptr<Mapping> mapping_;  // Covers the arena. Leases keep earlier, shorter ones alive.
  std::size_t prefaulted_;            // In mapping_, up to this offset.
  std::size_t refused_step_ = 0;
  Clock::time_point retry_at_;

  std::uint64_t tasks_taken_ = 0;
  Phase phase_ = Phase::kStartUp;
  Clock::time_point phase_start_ = Clock::now();
};

}  // namespace shmloader
