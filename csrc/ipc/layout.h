// The layout of a worker's control segment. It is private to one build, and never stored.
//
//   0          sizeof(Header)                        Header::segment_bytes
//   | Header   | task ring       | result ring       |
//
// Large tensors lie in another segment, which all the workers share: see arena.h.
#pragma once

#include <array>
#include <atomic>

#include "ipc/bytes.h"
#include "ipc/meter.h"
#include "os/event.h"

namespace shmloader {

static_assert(std::atomic<std::uint64_t>::is_always_lock_free,
              "an atomic with a hidden lock cannot be shared between processes");

struct RingControl {
  alignas(kLine) std::atomic<std::uint64_t> written;   // Only grows. Stored by the writer.
  alignas(kLine) std::atomic<std::uint64_t> consumed;  // Only grows. Stored by the reader.
  alignas(kLine) std::atomic<std::uint32_t> reader_asleep;
  alignas(kLine) WakeWord writer_asleep;  // The writer sleeps on this word.

  // Whether the reader has consumed all that the writer has published.
  bool empty() const {
    return written.load(std::memory_order_acquire) == consumed.load(std::memory_order_relaxed);
  }
};

// Bits that the trainer sets for the worker. Being flags, they arrive however full the ring is.
enum Command : std::uint32_t {
  kFinish = 1,     // No more tasks will come.
  kStop = 2,       // Nobody will read results any more.
  kTerminate = 4,  // The next SIGTERM is the trainer's own.
};

enum class Phase : std::uint32_t { kStartUp, kIdle, kLoading, kSending };
inline constexpr std::size_t kPhases = 4;

// What the dataset is loading. All zeros if it is loading nothing.
struct alignas(8) SampleMark {
  std::uint32_t serial = 0;  // Tells one call of the dataset from the next.
  // One more than the sample's position in its task. Or, for a call that loads several samples at
  // once, minus their number.
  std::int32_t place = 0;

  std::int64_t samples() const { return place > 0 ? 1 : -std::int64_t{place}; }
  bool operator==(const SampleMark&) const = default;
};
static_assert(std::atomic<SampleMark>::is_always_lock_free);

// The worker writes this, and the trainer reads it for diagnostics. No batch depends on it.
struct Status {
  std::atomic<std::uint32_t> phase;
  std::atomic<std::uint32_t> interrupts;      // How many SIGINTs the worker has survived.
  std::atomic<std::uint32_t> handled_signal;  // The last for which the program's handler ran.
  std::atomic<std::uint64_t> tasks_taken;
  std::atomic<std::uint64_t> results_posted;
  std::atomic<std::uint64_t> board_task;  // One more than its id, if the last task was the board's.
  std::atomic<SampleMark> sample;
  std::atomic<SampleMark> timed_out;    // The sample for which the worker has killed itself.
  std::atomic<std::uint32_t> activity;  // As the worker has told the arena's Demand.
  std::array<std::atomic<std::uint64_t>, kPhases> nanoseconds;
  std::atomic<std::uint64_t> private_bytes;
  std::atomic<std::uint64_t> grown_bytes;      // How much of that is growth, if it keeps growing.
  std::atomic<std::uint64_t> copied_bytes;     // How much of that is copies of inherited pages.
  std::atomic<std::uint64_t> delay_ms;         // How long the current task has waited for memory.
  std::atomic<std::uint32_t> shortage_length;  // Stored once, after `shortage`.
  std::array<char, 400> shortage;  // A text that says which lack of memory slowed the worker down.
};

// New shared memory is all zeros, which is the initial state of every atomic here.
struct Header {
  RingControl tasks;
  RingControl results;
  alignas(kLine) std::atomic<std::uint32_t> commands;
  WakeWord probes;  // How many times the trainer has asked for the worker's stacks.
  std::atomic<std::uint64_t> tasks_posted;  // To the task ring, or to its backlog.
  std::uint64_t segment_bytes;  // How much is committed. Stored before the worker starts.
  // Set by a worker that has ended its work in good order: see WorkerEndpoint::sign_off().
  std::atomic<std::uint32_t> signed_off;
  // Set by a worker just before it forks, if it holds a block that the child could then reach.
  std::atomic<std::uint32_t> forked_with_blocks;
  alignas(kLine) Status status;
  Timing timing;
};

inline constexpr std::size_t kMinControlBytes = 8 * KiB;
static_assert(sizeof(Header) + KiB <= kMinControlBytes);

// A mapping of the first `size` bytes of a control segment, and the parts in it.
class Control {
 public:
  Control(const Segment& segment, std::size_t size) {
    if (size < kMinControlBytes || size % page_size() != 0 ||
        size > segment.accessible_bytes(size)) {
      throw CorruptSegment("its size must be whole committed pages, and 8 KiB or more");
    }
    mapping_ = segment.map(size);
  }

  Header& header() const { return *reinterpret_cast<Header*>(mapping_->data()); }
  std::size_t size() const { return mapping_->size(); }
  std::span<std::byte> task_ring() const { return rings().first(task_bytes()); }
  std::span<std::byte> result_ring() const { return rings().subspan(task_bytes()); }

  // Gives back the pages of the rings. The header stays.
  void discard_rings() const {
    const std::size_t first = whole_pages(sizeof(Header));
    if (first < mapping_->size()) mapping_->discard({first, mapping_->size() - first});
  }

  // Release: pairs with WorkerEndpoint::commanded. We always ring, so no wake-up can be lost.
  void command(Command command, const Doorbell& worker) const {
    header().commands.fetch_or(command, std::memory_order_release);
    worker.ring();
  }

 private:
  std::span<std::byte> rings() const {
    return std::span(mapping_->data(), mapping_->size()).subspan(sizeof(Header));
  }
  std::size_t task_bytes() const { return round_up(rings().size() / 4, kLine); }

  std::shared_ptr<Mapping> mapping_;
};

}  // namespace shmloader
