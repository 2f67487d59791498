// The trainer's side of one worker's segment: it writes tasks and reads results, and never waits.
// Not thread-safe. The bytes that it gives out may be dropped on any thread.
#pragma once

#include <string>

#include "core/lease.h"
#include "core/message.h"

namespace shmloader {

// A copy of the worker's Status.
struct WorkerStatus {
  Phase phase = Phase::kStartUp;
  std::uint32_t interrupts = 0;
  std::array<std::uint64_t, kPhases> nanoseconds{};
  std::uint64_t peak_bytes = 0;
  std::uint64_t segment_bytes = 0;
};

class TrainerEnd {
 public:
  // `segment` is committed to `control_bytes` or more. A consumer that holds more than `depth`
  // batches of this worker is taken to be hoarding.
  TrainerEnd(Segment segment, std::size_t control_bytes, std::shared_ptr<Doorbell> own_bell,
             std::size_t depth);
  // Stops the worker and gives back all memory that is not leased. Does nothing in a forked child.
  ~TrainerEnd();

  int segment_fd() const { return segment_.fd(); }
  int worker_bell_fd() const { return worker_bell_.fd(); }
  int own_bell_fd() const { return own_bell_->fd(); }
  bool inherited() const { return owner_ != this_process(); }

  // What does not fit waits in a backlog, which poll() sends on.
  void post(Bytes task);
  void order(Order order);

  // Returns a whole result, with the bytes of every part, or nothing.
  std::optional<Message> poll();
  // Asks the worker to ring our bell. Returns false if there is something to poll already.
  bool arm() { return results_.ring().arm(); }
  void disarm() { results_.ring().disarm(); }

  WorkerStatus status() const;
  // The task that the worker took last.
  std::optional<Bytes> current_task() const;
  // Whether the worker waits for a task with nothing on its way in either direction.
  bool drained() const;
  // Why the worker's arena could not grow, or "".
  std::string shortage() const;

 private:
  Header& header() const { return control_.header(); }
  bool hoarding(const Message& message);
  void check(const PartRecord& record);
  void attach(Part& part, bool copy_out);

  pid_t owner_ = this_process();
  Segment segment_;
  std::shared_ptr<Mapping> control_mapping_;
  Control control_;
  std::shared_ptr<Doorbell> own_bell_;
  Doorbell worker_bell_;
  MessageWriter tasks_;
  MessageReader results_;

  std::deque<Bytes> recent_tasks_;  // From the worker's current one on, for reports.
  std::uint64_t tasks_posted_ = 0;

  std::shared_ptr<Ledger> ledger_;
  std::shared_ptr<Mapping> mapping_;
  std::size_t known_size_;  // Of the file, which only grows.
  std::size_t depth_;
  std::size_t allowance_;  // How many bytes the consumer may hold before we copy out.
};

}  // namespace shmloader
