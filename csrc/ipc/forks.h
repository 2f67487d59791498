// Keeps batches right when the program forks. A child inherits our shared mappings, and with them
// every batch that was live at the fork. Both classes are thread-safe.
#pragma once

#include <functional>

#include "os/fork.h"
#include "os/shared_memory.h"

namespace shmloader {

// Notices the forks that happen during its life. A child holds no lease that we could see, so a
// block that was live at a fork must not be reused until that child is gone.
class ForkWatch : public Owner {
 public:
  ForkWatch();
  ForkWatch(ForkWatch&&) = delete;
  ~ForkWatch();

  // Whether this process has forked since construction.
  bool forked() const;
  // Runs `action` once the children of those forks, and all their descendants, have exited or
  // called exec. That is either now, or in a later reap_forks().
  void after_children(std::function<void()> action) const;

 private:
  std::uint64_t forks_at_birth_;
};

// From now on, sets `flag` before each fork during a ForkWatch's life. Null ends that.
void flag_watched_forks(std::atomic<std::uint32_t>* flag);

// Runs the actions whose children are gone.
void reap_forks();
// The same for hot paths. It looks only if an action is waiting, and at most every 20 ms.
void reap_forks_lazily();

// Makes some shared memory behave as private memory does across a fork, as a program expects of a
// NumPy array. Just before a fork the memory is remapped as copy-on-write; until then, no cost.
// No other process may write to that part of the segment while this one or its children use it.
class CopyOnFork {
 public:
  // `mapped` shows `segment` from `offset` on. The segment stays open until undo(). `use` tells one
  // iterator's use of the segment from another's.
  CopyOnFork(std::shared_ptr<const Segment> segment, std::size_t offset,
             std::span<std::byte> mapped, std::size_t use = 0);
  CopyOnFork(CopyOnFork&&) = delete;
  ~CopyOnFork();

  // Makes the memory show the segment again, for good. Returns false if the kernel refuses.
  bool undo();
  // How many segments these objects keep open, each counted once for each use.
  static std::size_t segments();

 private:
  static const ForkRegistration hooks_;
  static void remap_all();

  Owner owner_;
  std::shared_ptr<const Segment> segment_;  // Null after undo().
  std::size_t offset_;
  std::span<std::byte> mapped_;
  std::size_t use_;
  bool remapped_ = false;
};

}  // namespace shmloader
