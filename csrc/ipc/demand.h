// What the workers of one iterator are doing, and how much spare memory that is worth.
//
// A spare block is free but still committed. Filling one is several times faster than filling new
// memory, but the stock DataLoader keeps no such memory. So blocks stay spare only while a worker
// is likely to need them, apart from a reserve that is small compared with the job.
//
// Demand lies in the arena's header. No batch depends on it, so every access is relaxed.
#pragma once

#include <algorithm>
#include <atomic>

#include "ipc/bytes.h"

namespace shmloader {

// Less spare memory than this is not worth a system call while a loader runs.
inline constexpr std::size_t kSlackBytes = 4 * MiB;

enum class Activity {
  kBetweenTasks,
  kLoading,
  kResting,  // The worker has had no task for a while: the prefetch is full, or the epoch over.
};

class Demand {
 public:
  void change(Activity from, Activity to) {
    if (from == Activity::kLoading) loading_.fetch_sub(1, kRelaxed);
    if (from == Activity::kResting) resting_.fetch_sub(1, kRelaxed);
    if (to == Activity::kResting) resting_.fetch_add(1, kRelaxed);
    if (to == Activity::kLoading) {
      loading_.fetch_add(1, kRelaxed);
      tasks_.fetch_add(1, kRelaxed);
    }
  }
  std::size_t loading() const { return loading_.load(kRelaxed); }
  std::uint64_t tasks() const { return tasks_.load(kRelaxed); }
  // Lets only the reserve stay spare, for as long as tasks() stays at `tasks`.
  void expire(std::uint64_t tasks) { expired_at_.store(tasks + 1, kRelaxed); }

  // The size to expect of the next batch. It rises at once with a large batch, and falls slowly.
  std::size_t batch_bytes() const { return batch_bytes_.load(kRelaxed); }
  void note_batch(std::size_t bytes) {
    batch_bytes_.store(std::max(bytes, batch_bytes() / 8 * 7), kRelaxed);
  }

  // Notes that the trainer holds batches as copies, whose memory comes on top of any spare blocks.
  void note_copies() { copies_.store(true, kRelaxed); }
  // The most that the host's free memory allows to be spare.
  void cap_spare(std::size_t bytes) { spare_cap_.store(bytes, kRelaxed); }

  // The reserve may stay spare however idle the loader is. One loader per trainer is allowed one.
  void set_reserve(std::size_t bytes) { reserve_.store(bytes, kRelaxed); }
  void allow_reserve(bool allowed) { may_reserve_.store(allowed, kRelaxed); }

  // Notes that no more tasks will come, after which other workers may get the arena.
  void note_last_task() { winding_down_.store(true, kRelaxed); }
  // Forgets the workers of an iterator that has ended. What they needed may stay spare until the
  // next iterator's first batch shows what that one needs.
  void start_over(std::size_t depth) {
    if (batch_bytes() > 0) inherited_need_.store(depth * batch_bytes(), kRelaxed);
    for (auto* count : {&loading_, &resting_, &may_reserve_, &copies_, &winding_down_}) {
      count->store(0, kRelaxed);
    }
    for (auto* count : {&expired_at_, &batch_bytes_}) count->store(0, kRelaxed);
    set_trainer_waits(true);
  }

  void forget_earlier_need() { inherited_need_.store(0, kRelaxed); }

  // How many bytes may stay spare now. `depth` is how many batches can be in flight at once.
  std::size_t spare_limit(std::size_t depth, std::size_t used) const {
    const bool expired = expired_at_.load(kRelaxed) == tasks() + 1;
    const std::uint64_t needed = expired ? 0 : soon_needed(depth, used) + kSlackBytes;
    const std::uint64_t reserve = may_reserve_.load(kRelaxed) ? reserve_.load(kRelaxed) : 0;
    return std::min(std::max(needed, reserve), spare_cap_.load(kRelaxed));
  }

  // Whether the training loop is in next(). When memory is short, workers load only at such times.
  bool trainer_waits() const { return trainer_waits_.load(kRelaxed); }
  void set_trainer_waits(bool waits) { trainer_waits_.store(waits, kRelaxed); }

 private:
  static constexpr std::memory_order kRelaxed = std::memory_order_relaxed;

  std::size_t soon_needed(std::size_t depth, std::size_t used) const {
    const std::size_t batch = batch_bytes(), all = depth * batch;
    if (batch == 0) return inherited_need_.load(kRelaxed);
    const std::size_t frugal = (loading() + 1) * batch;
    if (copies_.load(kRelaxed)) return frugal;
    if (resting_.load(kRelaxed) == 0) return all;
    // The epoch's last batches leave their blocks to the next epoch. That raises no peak.
    const bool winding_down = winding_down_.load(kRelaxed) && loading() == 0;
    return winding_down ? std::max(frugal, all - std::min(all, used)) : frugal;
  }

  std::atomic<std::uint32_t> loading_;
  std::atomic<std::uint32_t> resting_;
  std::atomic<std::uint64_t> tasks_;
  std::atomic<std::uint64_t> expired_at_;
  std::atomic<std::uint64_t> batch_bytes_;
  std::atomic<std::uint64_t> inherited_need_;
  std::atomic<std::uint64_t> spare_cap_;
  std::atomic<std::uint64_t> reserve_;
  std::atomic<std::uint32_t> may_reserve_;
  std::atomic<std::uint32_t> copies_;
  std::atomic<std::uint32_t> winding_down_;
  alignas(kLine) std::atomic<std::uint32_t> trainer_waits_;
};

}  // namespace shmloader
