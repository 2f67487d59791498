// The trainer's endpoints, for Python. With pin_memory, one thread sends while another receives,
// and the GIL is their lock. We release it only to sleep or to decode, which use no endpoint.
#pragma once

#include "ipc/trainer_endpoint.h"
#include "python/codec/codec.h"

namespace shmloader {

// A TrainerEndpoint that can be closed. After that, and in a forked child, it ignores all requests.
struct PyTrainerEndpoint {
  std::unique_ptr<TrainerEndpoint> owned;
  WorkerStatus status_at_close{};
  TimingCopy timing_at_close{};
  double receiving_seconds = 0;
  std::array<std::uint64_t, 3> batches{};  // How many have arrived, by Route.
  std::uint64_t bytes = 0;                 // Their total size.

  // Null if requests must be ignored.
  TrainerEndpoint* live() const { return owned && !owned->inherited() ? owned.get() : nullptr; }
  WorkerStatus status() const { return live() ? live()->status() : status_at_close; }
  TimingCopy timing() const { return live() ? live()->timing() : timing_at_close; }
  void send(BatchEncoder& task) const;
  void close() {
    status_at_close = status();
    status_at_close.tasks_waiting = status_at_close.results_waiting = 0;
    timing_at_close = timing();
    owned.reset();
  }
};

// The results of all the workers of one iterator.
class Inbox {
 public:
  // `reopenable` is as for a Doorbell.
  explicit Inbox(bool reopenable) : reopenable_(reopenable) {}

  // The endpoint of worker `index`: the next one, or a successor in place of an earlier one.
  std::shared_ptr<PyTrainerEndpoint> connect(std::size_t index, Segment segment,
                                             std::shared_ptr<TrainerArena> arena);
  // Returns None at the timeout, after interrupt(), and at once in a forked child. If a result
  // cannot be decoded, raises DecodeError(the worker's index, task_id), chained to the cause.
  py::object receive(std::optional<double> timeout);
  void interrupt();
  // Wakes one worker that waits for a task, or all of them.
  void wake(bool all) const;
  // These tell the workers whether the training loop is waiting. end_wait() returns true once,
  // after the first result from a worker that has been short of memory.
  void begin_wait() const;
  bool end_wait();
  // Null once every endpoint is closed.
  Arena* arena() const;

 private:
  py::object poll();
  py::object decode_result(std::size_t index, const Message& message);

  Owner owner_;
  bool reopenable_;
  std::shared_ptr<Doorbell> bell_ = std::make_shared<Doorbell>(reopenable_);
  std::vector<std::shared_ptr<PyTrainerEndpoint>> workers_;
  py::object ready_;  // A decoded result, kept here so that a KeyboardInterrupt does not lose it.
  Spinner spinner_;
  std::size_t next_ = 0;  // The worker to poll first.
  bool interrupted_ = false, shortage_ = false, shortage_seen_ = false;
};

void bind_trainer(py::module_& m);

}  // namespace shmloader
