// The board: a seeded loader's open tasks, whose samples any free worker may take.
//
// A task has a slot. One word there says which posting the slot holds, how many of its samples are
// unclaimed, and how many are unsettled. Every step is one compare-and-swap of that word, so there
// is no lock, and a step fails once the trainer has withdrawn the posting.
//
//   1. Workers claim samples one by one, and load them.
//   2. A worker that finds none left settles its own. Unless they are the last, it first copies
//      them to an arena block, its *piece*, which it keeps until the posting has ended.
//   3. The worker that settles the last samples reads the pieces, ends the posting, and collates.
//
// A withdrawn posting's bytes may be overwritten while a worker reads them. So a worker checks the
// word after it has read, and before it uses what it has read. verify/board.pml models all this.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "ipc/bytes.h"

namespace shmloader {

// One posting of a task.
struct Ticket {
  std::uint32_t slot = 0;
  std::uint32_t serial = 0;  // Even. The slot's serial is odd once the posting has ended.
};

// What decides who loads what. No batch depends on it, so every access but one is relaxed.
struct BoardHints {
  // Rises when there may be new work. Being seq_cst, it is the cursor of ring.h's handshake.
  std::atomic<std::uint64_t> changes;
  std::atomic<std::uint64_t> due;           // The task whose batch the trainer takes next.
  std::atomic<std::uint64_t> window;        // So many tasks from that one on may be started.
  std::atomic<std::uint32_t> is_starved;    // Whether the trainer waits. That lifts the window.
  std::atomic<std::uint32_t> samples_stay;  // In this epoch, one could not go into a piece.
  // Means for one sample, or 0 if not known: loading it, and sending it to another worker.
  std::atomic<double> loading_seconds, travel_seconds;
};

class Board {
 public:
  static constexpr std::size_t kMostSamples = UINT16_MAX;

  struct Shape {
    std::size_t workers, slots;

    std::size_t task_bytes() const;
    std::size_t slot_bytes() const;
    std::size_t bytes() const;
  };
  // A posting with unclaimed samples, as it was a moment ago.
  struct Offer {
    Ticket ticket;
    std::uint64_t id;
    std::uint32_t samples;
    bool is_started;
    double progress_at;  // When it was started, or a worker last went on to another of its samples.
  };
  struct Claim {
    std::uint32_t left;  // How many samples were unclaimed before this claim.
    std::uint32_t count;
  };
  enum class Settled { kWithdrawn, kNotLast, kLast };

  // `segment` has `shape.bytes()` committed. New memory is an empty board.
  Board(const Segment& segment, Shape shape);

  const Shape& shape() const { return shape_; }
  BoardHints& hints() const { return *reinterpret_cast<BoardHints*>(mapping_->data()); }

  // Only the trainer calls these three. Task `id` takes the place of task `id - slots`.
  // `task` has at most task_bytes(), and `samples` is from 1 to kMostSamples.
  void post(std::uint64_t id, std::uint32_t samples, std::span<const std::byte> task);
  void withdraw(std::size_t slot);
  // The task in this slot, if `worker` has had, or has tried for, any of its samples.
  std::optional<std::uint64_t> task_touched_by(std::size_t slot, std::size_t worker) const;

  bool has_unsettled() const;
  std::optional<Offer> offer(std::size_t slot) const;
  // The task that was posted last in its slot, if that is task `id`. Check is_open() afterwards.
  std::optional<Bytes> task(std::uint64_t id) const;

  // Call before a worker's first claim() of a posting.
  void enter(Ticket ticket, std::size_t worker) const;
  // Claims up to `most` samples. Claims none unless at least `least` are left.
  std::optional<Claim> claim(Ticket ticket, std::uint32_t least, std::uint32_t most) const;
  void note_progress(Ticket ticket, double now) const;
  void set_piece(Ticket ticket, std::size_t worker, Range piece) const;
  // With `only_if_last`, kNotLast means that nothing has changed.
  Settled settle(Ticket ticket, std::uint32_t count, bool only_if_last) const;
  // After kLast: the pieces of all workers but this one.
  std::vector<Range> pieces(Ticket ticket, std::size_t worker) const;
  // Whether the posting has not ended, so that all that was read of it until now is whole.
  bool is_open(Ticket ticket) const;
  // After kLast. Returns what is_open() would, and ends the posting.
  bool end(Ticket ticket) const;
  // Whether a piece of this posting may be freed.
  bool has_ended(Ticket ticket) const;

 private:
  struct Slot;
  struct Cell;

  Slot& slot_at(std::size_t slot) const;
  Cell& cell_at(std::size_t slot, std::size_t worker) const;
  std::atomic<std::uint64_t>* task_words(std::size_t slot) const;

  Shape shape_;
  std::shared_ptr<Mapping> mapping_;
};

}  // namespace shmloader
