// The arena is the segment that holds the large parts of batches, for all the workers of one
// iterator. Any worker can take any free block, so a loader needs no more blocks than batches.
//
//   | Header | a Word for each 64 granules | blocks, each a run of granules ... |
//
// Every process has an Arena object over the same segment. They share no lock: a block belongs to
// whoever set its bits, so a stopped or killed process holds up only its own blocks. A granule is
// *spare* if it is committed but not taken. Thread-safe, except for reclaim(), resume() and
// close().
#pragma once

#include <optional>
#include <vector>

#include "ipc/claims.h"
#include "ipc/demand.h"
#include "os/shared_memory.h"

namespace shmloader {

// The unit in which blocks are allocated.
inline std::size_t granule() { return std::max(16 * KiB, page_size()); }

// Batches of varying size leave gaps. This much may stay spare, or an eighth of what is in use.
inline constexpr std::size_t kFragmentBytes = 16 * MiB;

class Arena {
 public:
  // Each process is told the shape, so none has to trust the shared memory for it.
  struct Shape {
    std::size_t size;   // The most bytes that the table and the blocks may take together.
    bool grows;         // If false, the whole segment is committed from the start and stays so.
    std::size_t depth;  // How many batches can be in flight at once.

    // The segment's capacity. A tiny arena has no blocks, but still needs its table.
    std::size_t segment_bytes() const { return std::max(size, table_bytes(size)); }
  };

  // The offset of the first block. The segment must be committed at least this far.
  static std::size_t table_bytes(std::size_t size);

  Arena(Segment segment, Shape shape);
  // The trainer calls this once, before any other process has the segment.
  void initialise();

  // A block, or nothing if there is no room. If `may_grow` is false, only spare granules are used.
  std::optional<Range> allocate(std::size_t size, bool may_grow = true);
  // Call before any use of a new block. `mapped` is the block's address, if it has one. Throws
  // HostError if the host refuses the pages, and the caller must then release the block.
  void commit(Range block, std::byte* mapped = nullptr);
  // Frees a block, or any whole granules of one. They stay committed until trim().
  void release(Range block);
  // Discards the spare memory that demand() does not justify.
  void trim() { trim_to(demand().spare_limit(shape_.depth, used())); }
  // A worker calls this before its first allocate(), if the trainer may replace it.
  void keep_claims(const Segment& segment) { claims_.emplace(segment, granules_); }
  // The trainer calls this for each block that it receives from such a worker.
  void forget_claim(const Claims& claims, Range block) const;
  // Frees what a worker that has died held.
  void release_claims(const Claims& claims);
  // Frees all but the `kept` blocks. No other process may be using the arena.
  void reclaim(const std::vector<Range>& kept);
  // Starts the peaks anew, for another iterator. They leave out what is taken or committed now.
  void resume(std::size_t depth);
  // Call after the release of a block that was taken before resume().
  void note_inherited_release(std::size_t bytes) { header_.used.subtract_inherited(bytes); }
  // Discards all but the `kept` blocks, which must be sorted. No process can allocate afterwards.
  void close(const std::vector<Range>& kept);

  // The whole granules around `bytes`. Throws CorruptSegment if they are not inside the arena.
  Range block_around(Range bytes);

  Demand& demand() const { return header_.demand; }
  const Shape& shape() const { return shape_; }
  const std::shared_ptr<Segment>& segment() const { return segment_; }
  // Whether the host can discard pages in the middle of a segment. gVisor cannot.
  bool punches_holes() const { return header_.punches_holes.load(std::memory_order_relaxed); }
  // A count that rises whenever any process discards pages.
  std::uint64_t discards() const { return header_.discards.load(std::memory_order_relaxed); }

  std::size_t granules() const { return granules_; }
  std::size_t capacity() const { return granules_ * granule(); }
  std::size_t used() const { return header_.used.now(); }
  std::size_t spare() const;
  std::size_t peak_used() const { return header_.used.peak(); }
  std::size_t peak_committed() const;

 private:
  // A count of bytes and its peak. Only policy and statistics read it, never a bounds check.
  class Gauge {
   public:
    void add(std::size_t bytes);
    void subtract(std::size_t bytes) { now_.fetch_sub(bytes, std::memory_order_relaxed); }
    void set(std::size_t bytes) { now_.store(bytes, std::memory_order_relaxed); }
    // The peak starts at 0 again, and from now on counts only what is beyond the present bytes.
    void inherit();
    void subtract_inherited(std::size_t bytes) {
      inherited_.fetch_sub(bytes, std::memory_order_relaxed);
    }
    std::size_t now() const { return now_.load(std::memory_order_relaxed); }
    std::size_t peak() const { return peak_.load(std::memory_order_relaxed); }

   private:
    std::atomic<std::uint64_t> now_;
    std::atomic<std::uint64_t> inherited_;
    std::atomic<std::uint64_t> peak_;
  };

  struct Header {
    alignas(kLine) Demand demand;
    alignas(kLine) Gauge used;
    Gauge committed;
    std::atomic<std::uint64_t> reach;  // No granule from here on is committed.
    std::atomic<std::uint64_t> discards;
    std::atomic<std::uint32_t> punches_holes;
    std::atomic<std::uint32_t> closed;
    std::atomic<std::uint32_t> truncating;
  };

  // Two bits for each of 64 granules.
  struct Word {
    std::atomic<std::uint64_t> taken;
    std::atomic<std::uint64_t> committed;  // Only whoever has taken a granule changes this bit.
    std::uint64_t spare() const {
      return committed.load(std::memory_order_relaxed) & ~taken.load(std::memory_order_relaxed);
    }
  };

  // Consecutive granules.
  struct Run {
    std::size_t first;
    std::size_t count;

    std::size_t end() const { return first + count; }
  };

  Range bytes_of(Run run) const { return {begin_ + run.first * granule(), run.count * granule()}; }
  Run run_of(Range block) const {
    return {(block.offset - begin_) / granule(), block.size / granule()};
  }
  std::size_t reach() const;
  std::size_t end_of_taken() const;
  template <class Bits>
  std::optional<Run> first_run(Run within, std::size_t least, std::size_t most, Bits bits) const;
  std::optional<Run> find_room(std::size_t count, bool may_grow) const;
  bool claim(Run run);
  void unclaim(Run run);
  bool outlast_truncation();
  void mark(Run run, bool committed);
  void trim_to(std::size_t bytes, std::size_t owed = 0);
  void punch_spare(std::size_t count);
  void truncate_spare(std::size_t count);

  std::shared_ptr<Segment> segment_;  // Null once closed.
  Shape shape_;
  std::size_t begin_;
  std::size_t granules_;
  std::shared_ptr<Mapping> table_;
  Header& header_;
  Word* words_;
  std::optional<Claims> claims_;
  std::atomic<std::size_t> known_accessible_{0};  // Spares block_around() a system call.
  std::atomic<int> truncation_waits_{0};
};

}  // namespace shmloader
