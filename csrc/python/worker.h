// A worker's endpoint, for Python. The GIL is its lock, and is released only to sleep or by the
// Python code that it calls.
#pragma once

#include "ipc/board_seat.h"
#include "python/arena_alloc/zero_copy_check.h"

namespace shmloader {

class PyWorkerEndpoint {
 public:
  PyWorkerEndpoint(std::shared_ptr<WorkerEndpoint> connected, py::function owned_bytes)
      : endpoint(std::move(connected)), zero_copy_check_(std::move(owned_bytes)) {}

  // Completes the last task. Returns false if `seconds` pass before take_task() has an answer.
  bool await_task(double seconds);
  // The next task, or None if there will be no more.
  py::object take_task();

  // Returns false, having sent nothing, unless `item` is plain: see BatchEncoder::add_plain().
  bool send_plain(py::handle item);
  // Sends `item`, which `encoder` has encoded. Throws ValueError, having sent nothing, if a tensor
  // has lost its bytes.
  void send(py::handle item, BatchEncoder& encoder, std::optional<std::int64_t> task_id,
            bool is_batch);
  // Closes the arena allocator until the next task, and posts the staged result.
  void flush();

  // A new block in the arena. Nothing if `size` is too small to gain from one, or there is no room.
  std::optional<Bytes> block(std::size_t size);
  // A tensor over such a block, or None.
  py::object empty(const std::vector<std::int64_t>& shape, py::handle dtype);

  const std::shared_ptr<WorkerEndpoint> endpoint;
  std::shared_ptr<BoardSeat> seat;  // With one, await_task() also waits for a job on the board.

 private:
  void check_owner() const;
  void post_staged();

  // A result with a block that was filled in place waits here. torch's worker loop refers to it
  // until just before it asks for a task. Only then can we tell whether the dataset kept it too.
  std::vector<Outgoing> staged_;
  ZeroCopyCheck zero_copy_check_;
  Spinner spinner_;
};

void bind_worker(py::module_& m);

}  // namespace shmloader
