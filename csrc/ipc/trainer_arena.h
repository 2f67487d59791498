// The trainer's side of an arena. It decides whether a batch is read in place or copied out. Not
// thread-safe, but the Bytes that it gives out may be dropped on any thread.
#pragma once

#include "ipc/lease.h"
#include "ipc/message.h"

namespace shmloader {

class TrainerArena {
 public:
  // `segment` is new, and committed as `shape` needs.
  TrainerArena(Segment segment, Arena::Shape shape);
  // Gives back all memory that is not leased. Does nothing in a forked child.
  ~TrainerArena();

  // Fills in the bytes of each part of `message` that lies in the arena.
  // `claims` are those of the worker that sent it, if that worker keeps any.
  void attach(Message& message, const Claims* claims = nullptr);
  // Returns memory that a forked child will not share: `bytes`, made copy-on-fork, or a copy.
  Bytes as_private(Bytes bytes);

  // Call as each worker's endpoint closes. `cleanly` says that the worker signed off and has
  // exited.
  void note_worker_left(bool cleanly) { all_left_cleanly_ &= cleanly; }
  // Once no worker is left, frees each block that the trainer does not hold. Returns whether the
  // arena is safe to use again, and has enough spare memory to be worth keeping.
  bool reclaim();
  // After reclaim(), readies the arena for another iterator. False if it does not suit `wanted`.
  bool resume(Arena::Shape wanted);

  Arena& arena() const { return *arena_; }

 private:
  bool may_lease(Range block) const;

  Owner owner_;
  std::shared_ptr<Arena> arena_;
  std::shared_ptr<LeaseTable> leases_;
  std::size_t batch_bytes_ = 0;  // Of the last message.
  std::size_t uses_ = 0;         // How many iterators have had the arena before the present one.
  bool may_keep_segment_open_;
  bool all_left_cleanly_ = true;
};

}  // namespace shmloader
