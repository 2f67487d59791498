// The trainer's side of one worker's control segment. It writes tasks and reads results, and never
// waits. Not thread-safe, but the Bytes that it gives out may be dropped on any thread.
#pragma once

#include <string_view>
#include <tuple>

#include "ipc/sender.h"
#include "ipc/trainer_arena.h"

namespace shmloader {

// A copy of the worker's Status.
struct WorkerStatus {
  Phase phase = Phase::kStartUp;
  std::uint32_t interrupts = 0;
  std::array<std::uint64_t, kPhases> nanoseconds{};
  std::int32_t sample_place = 0;  // As SampleMark::place.
  bool timed_out = false;
  std::uint32_t handled_signal = 0;
  std::uint64_t board_task = 0;
  std::uint64_t delay_ms = 0;
  std::uint64_t private_bytes = 0;
  std::uint64_t grown_bytes = 0;
  std::uint64_t copied_bytes = 0;
  std::uint64_t control_bytes = 0;
  std::uint64_t tasks_waiting = 0;  // Posted, and not yet taken.
  std::uint64_t results_waiting = 0;
  // Peaks for the whole arena, which all of an iterator's workers share.
  std::uint64_t arena_peak_used = 0;
  std::uint64_t arena_peak_bytes = 0;
};

class TrainerEndpoint : public Owner {
 public:
  // `segment` is new, and committed up to its capacity.
  TrainerEndpoint(Segment segment, std::shared_ptr<TrainerArena> arena,
                  std::shared_ptr<Doorbell> own_bell, Doorbell worker_bell = Doorbell());
  // Stops the worker. Does nothing in a forked child.
  ~TrainerEndpoint();

  const std::shared_ptr<TrainerArena>& arena() const { return arena_; }
  // What a WorkerEndpoint needs: the segment, the worker's doorbell and the trainer's doorbell.
  std::tuple<NativeHandle, Doorbell::Handles, Doorbell::Handles> handles() const {
    return {segment_.value().handle(), worker_bell_.handles(), own_bell_->handles()};
  }
  // Call once the worker has those. It frees the segment's handle.
  void note_start() { segment_.reset(); }

  void post(Bytes task);
  void command(Command command) const { control_.command(command, worker_bell_); }

  // Wakes the worker if it waits for a task, and returns whether it did.
  bool wake() const {
    if (!take_flag(header().tasks.reader_asleep)) return false;
    worker_bell_.ring();
    return true;
  }

  // Asks for the worker's stacks.
  void probe() const {
    header().probes.value.fetch_add(1, std::memory_order_seq_cst);
    wake_word(header().probes);
  }

  // Returns a whole result, with the bytes of every part, or nothing.
  std::optional<Message> poll();
  // Asks the worker to ring our bell. Returns false if there is something to poll already.
  bool arm() { return results_.ring().arm(); }
  void disarm() { results_.ring().disarm(); }

  // Call once the worker's process has ended. Without this call, the arena is not used again.
  void note_exit() { worker_exited_ = true; }
  // `segment` is where the worker will record its blocks: see Arena::keep_claims().
  void expect_claims(const Segment& segment) {
    claims_.emplace(segment, arena_->arena().granules());
  }
  // Call once, after the worker has died. Frees its blocks, so poll() must not be called again.
  void clear_up_after_death();

  WorkerStatus status() const;
  TimingCopy timing() const { return copy_of(header().timing); }
  // The task that the worker took last.
  std::optional<Bytes> current_task() const;
  bool has_results() const { return !header().results.empty(); }
  // Whether the worker is idle, with no task or result in either ring.
  bool drained() const;
  // The worker's Status::shortage. Empty if the worker has had all the memory that it needed.
  std::string_view shortage() const;

 private:
  Header& header() const { return control_.header(); }

  std::optional<Segment> segment_;
  Control control_;
  std::shared_ptr<Doorbell> own_bell_;
  Doorbell worker_bell_;
  Sender tasks_;
  MessageReader results_;

  std::deque<Bytes> recent_tasks_;  // The worker's current task and later ones, for diagnostics.
  std::uint64_t tasks_posted_ = 0;
  std::uint64_t results_taken_ = 0;

  std::shared_ptr<TrainerArena> arena_;
  std::optional<Claims> claims_;
  bool worker_exited_ = false;
};

}  // namespace shmloader
