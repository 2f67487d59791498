// Who owns an arena block.
//
// At any moment a block has one Lease, in one process. The worker holds it while it fills the
// block, and surrenders it with the message; the trainer's then lasts as long as anything refers
// to the memory. A lease owns its mapping, so it may outlive the loader.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/forks.h"
#include "core/layout.h"
#include "core/segment.h"

namespace shmloader {

class Lease;

// The blocks that one side holds. Thread-safe: a tensor may be freed on any thread, or inside the
// garbage collector, so nothing under the lock waits or calls out.
class Ledger : public std::enable_shared_from_this<Ledger> {
 public:
  explicit Ledger(std::shared_ptr<Mapping> control) : control_(std::move(control)) {}

  // Throws CorruptSegment if the range overlaps one that is already leased.
  std::shared_ptr<Lease> lease(std::shared_ptr<Mapping> mapping, Slot slot, std::size_t offset,
                               std::size_t size);
  // The live lease whose memory holds all of `bytes`, if any.
  std::shared_ptr<Lease> find(std::span<const std::byte> bytes) const;
  // The bytes under live leases. Blocks that only wait for a forked child do not count.
  std::size_t held_bytes() const { return held_bytes_.load(std::memory_order_relaxed); }

  // Gives the host every page from `begin` on that is not leased, and the rest as leases end.
  void close(const Segment& segment, std::size_t begin);

 private:
  friend class Lease;

  struct Entry {
    std::size_t size;
    Slot slot;
    std::shared_ptr<Mapping> mapping;
    std::weak_ptr<Lease> lease;
  };

  void release(std::size_t offset);
  void forget(std::size_t offset);

  mutable std::mutex mutex_;
  std::shared_ptr<Mapping> control_;              // Null once closed.
  std::map<std::size_t, Entry> entries_;          // By offset.
  std::vector<std::weak_ptr<Mapping>> mappings_;  // Those that entries may lie in.
  std::atomic<std::size_t> held_bytes_{0};
};

class Lease {
 public:
  Lease(std::shared_ptr<Ledger> ledger, std::byte* data, Slot slot, std::size_t offset,
        std::size_t size);
  ~Lease();

  std::byte* data() const { return data_; }
  Slot slot() const { return slot_; }
  std::size_t offset() const { return offset_; }
  std::size_t size() const { return size_; }

  // Whether a forked child may be looking at the block.
  bool seen_by_fork() const { return watch_.forked(); }
  // Leaves the block allocated when this lease ends, for the other side to release.
  void surrender() { surrendered_ = true; }

 private:
  ForkWatch watch_;
  std::shared_ptr<Ledger> ledger_;  // Its entry for us holds the mapping.
  std::byte* data_;
  Slot slot_;
  std::size_t offset_;
  std::size_t size_;
  bool surrendered_ = false;
};

}  // namespace shmloader
