#include "python/trainer.h"

#include "ipc/storage_segment.h"
#include "ipc/warm_arena.h"
#include "python/board.h"
#include "python/codec/leaves.h"
#include "python/segment.h"

namespace shmloader {

static py::handle decode_error;

void PyTrainerEndpoint::send(BatchEncoder& task) const {
  task.locate();
  if (live()) live()->post(pack_flat(task.batch()));
}

std::shared_ptr<PyTrainerEndpoint> Inbox::connect(std::size_t index, Segment segment,
                                                  std::shared_ptr<TrainerArena> arena) {
  auto endpoint = std::make_unique<TrainerEndpoint>(std::move(segment), std::move(arena), bell_,
                                                    Doorbell(reopenable_));
  std::shared_ptr<PyTrainerEndpoint> worker(new PyTrainerEndpoint{std::move(endpoint)});
  return index < workers_.size() ? workers_[index] = worker : workers_.emplace_back(worker);
}

py::object Inbox::receive(std::optional<double> timeout) {
  if (owner_.inherited()) return py::none();
  const Deadline deadline(timeout);
  for (bool waited = false; ready_ || !std::exchange(interrupted_, false); waited = true) {
    if (!ready_) ready_ = poll();
    if (ready_) {
      if (waited) spinner_.learn_from(deadline);
      // Let a pending signal raise now. Just after we return, it would lose the result.
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      return std::exchange(ready_, {});
    }
    const int ms = deadline.remaining_ms();
    if (ms == 0) {
      spinner_.learn_from(deadline);
      break;
    }
    if (spinner_.spin(deadline)) continue;
    const bool quiet = std::ranges::all_of(
        workers_, [](const auto& worker) { return !worker->live() || worker->live()->arm(); });
    // Release the GIL even when we do not sleep. A large batch takes many turns of this loop, and
    // other threads and signal handlers must run between them.
    without_gil([&] {
      if (quiet) bell_->wait(ms);
    });
    for (const auto& worker : workers_) {
      if (worker->live()) worker->live()->disarm();
    }
  }
  return py::none();
}

void Inbox::interrupt() {
  interrupted_ = true;
  bell_->ring();
}

void Inbox::wake(bool all) const {
  for (const auto& worker : workers_) {
    if (worker->live() && worker->live()->wake() && !all) return;
  }
}

void Inbox::begin_wait() const {
  if (Arena* const live = arena()) live->demand().set_trainer_waits(true);
}

bool Inbox::end_wait() {
  if (Arena* const live = arena()) live->demand().set_trainer_waits(false);
  return std::exchange(shortage_, false);
}

Arena* Inbox::arena() const {
  for (const auto& worker : workers_) {
    if (worker->live()) return &worker->live()->arena()->arena();
  }
  return nullptr;
}

// Polls the workers in turn, so that a fast one cannot starve the others.
py::object Inbox::poll() {
  for (std::size_t tried = 0; tried < workers_.size(); ++tried) {
    const std::size_t index = (next_ + tried) % workers_.size();
    TrainerEndpoint* const endpoint = workers_[index]->live();
    if (const std::optional<Message> message = endpoint ? endpoint->poll() : std::nullopt) {
      next_ = index + 1;
      return decode_result(index, *message);
    }
  }
  return {};
}

py::object Inbox::decode_result(std::size_t index, const Message& message) {
  // Another thread may replace the worker while we decode.
  const std::shared_ptr<PyTrainerEndpoint> held = workers_[index];
  PyTrainerEndpoint& worker = *held;
  if (!shortage_seen_ && !worker.live()->shortage().empty()) shortage_ = shortage_seen_ = true;
  const double began = monotonic_seconds();
  DecodedBatch batch = unpack(message);
  Route route = route_of(message);
  // A program expects a NumPy array to be private memory, which a forked child does not share.
  for (View& view : batch.views) {
    if (!is_array(view) || view.region == View::kNoRegion) continue;
    Bytes& region = batch.regions[view.region];
    if (region.size < kInlineBytes) continue;
    region = worker.live()->arena()->as_private(std::move(region));
    if (view.data != region.data + view.offset) route = std::max(route, Route::kCopied);
    view.data = region.data + view.offset;
  }
  py::object item;
  try {
    item = decode(batch);
  } catch (py::error_already_set& error) {
    // A KeyboardInterrupt loses the batch. We cannot decode twice: __setstate__ may work in place.
    if (!error.matches(PyExc_Exception)) throw;
    const py::object failure = decode_error(index, batch.header.task_id);
    if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
    PyException_SetCause(failure.ptr(), error.value().inc_ref().ptr());
    py::set_error(decode_error, failure);
    throw py::error_already_set();
  }
  worker.receiving_seconds += monotonic_seconds() - began;
  if (batch.header.is_batch) {
    ++worker.batches[static_cast<std::size_t>(route)];
    for (const Part& part : message) worker.bytes += part.bytes.size;
  }
  return item;
}

static void bind_segments(py::module_& m) {
  m.attr("MIN_CONTROL_BYTES") = kMinControlBytes;
  m.def("arena_table_bytes", Arena::table_bytes);

  py::class_<TrainerArena, std::shared_ptr<TrainerArena>>(m, "TrainerArena")
      .def(py::init([](const PySegment& file, std::size_t size, bool grows, std::size_t depth) {
        const Arena::Shape shape{size, grows, depth};
        return keep_warm_after_use(std::make_unique<TrainerArena>(
            Segment::open(file.segment.handle(), shape.segment_bytes()), shape));
      }))
      .def("fileno", [](const TrainerArena& self) { return self.arena().segment()->handle(); })
      .def("claims_bytes",
           [](const TrainerArena& self) { return Claims::bytes_for(self.arena().granules()); })
      .def("shape", [](const TrainerArena& self) {
        const auto [size, grows, depth] = self.arena().shape();
        return std::tuple(size, grows, depth);
      });

  m.def("take_warm_arena",
        [](std::size_t size, std::size_t depth) { return take_warm_arena({size, true, depth}); });
  m.def("drop_warm_arena", drop_warm_arena);

  const auto allocate = [](std::shared_ptr<StorageSegment> self, std::size_t size) {
    return std::make_unique<StorageBlock>(std::move(self), size);
  };
  py::class_<StorageSegment, std::shared_ptr<StorageSegment>>(m, "StorageSegment")
      .def(py::init([](NativeHandle file, std::size_t capacity, std::size_t unit) {
        reap_forks();  // Free the blocks that waited for a child, before taking more memory.
        return new StorageSegment(Segment::open(file, whole_pages(capacity)), unit);
      }))
      .def("fileno", &StorageSegment::handle)
      .def("used", &StorageSegment::used)
      .def("room", &StorageSegment::room)
      // The segment's Python object lives as long as its blocks, so that it can be held weakly.
      .def("allocate", allocate, py::keep_alive<0, 1>());

  py::class_<StorageBlock>(m, "StorageBlock", py::buffer_protocol())
      .def_readonly("segment", &StorageBlock::segment)
      .def_readonly("size", &StorageBlock::size)
      .def_property_readonly("offset", [](const StorageBlock& self) { return self.place.offset; })
      .def("starts_at",
           [](const StorageBlock& self, std::uintptr_t at) {
             return reinterpret_cast<std::uintptr_t>(self.data()) == at;
           })
      .def_buffer([](const StorageBlock& self) {
        return py::buffer_info(reinterpret_cast<std::uint8_t*>(self.data()),
                               static_cast<py::ssize_t>(self.size));
      });
}

void bind_trainer(py::module_& m) {
  bind_segments(m);
  decode_error = PyErr_NewException("shmloader._core.DecodeError", nullptr, nullptr);
  m.attr("DecodeError") = decode_error;

  py::class_<WorkerStatus>(m, "WorkerStatus")
      .def_readonly("phase", &WorkerStatus::phase)
      .def_readonly("interrupts", &WorkerStatus::interrupts)
      .def_readonly("nanoseconds", &WorkerStatus::nanoseconds)
      .def_readonly("sample_place", &WorkerStatus::sample_place)
      .def_readonly("timed_out", &WorkerStatus::timed_out)
      .def_readonly("handled_signal", &WorkerStatus::handled_signal)
      .def_readonly("board_task", &WorkerStatus::board_task)
      .def_readonly("delay_ms", &WorkerStatus::delay_ms)
      .def_readonly("private_bytes", &WorkerStatus::private_bytes)
      .def_readonly("grown_bytes", &WorkerStatus::grown_bytes)
      .def_readonly("copied_bytes", &WorkerStatus::copied_bytes)
      .def_readonly("tasks_waiting", &WorkerStatus::tasks_waiting)
      .def_readonly("results_waiting", &WorkerStatus::results_waiting)
      .def_readonly("control_bytes", &WorkerStatus::control_bytes)
      .def_readonly("arena_peak_used", &WorkerStatus::arena_peak_used)
      .def_readonly("arena_peak_bytes", &WorkerStatus::arena_peak_bytes);

  using Self = PyTrainerEndpoint;
  py::class_<Self, std::shared_ptr<Self>> endpoint(m, "TrainerEndpoint");
  endpoint.def("send", &Self::send).def("status", &Self::status);
  endpoint.def("batches", [](Self& self) { return self.batches; });
  endpoint.def("bytes", [](Self& self) { return self.bytes; });
  endpoint.def("arena", [](Self& self) { return self.live() ? self.live()->arena() : nullptr; });
  endpoint.def("drained", [](Self& self) { return self.live() && self.live()->drained(); });
  // Returns false, having sent nothing, unless `task` is plain: see BatchEncoder::add_plain().
  endpoint.def("send_plain", [](Self& self, py::handle task) {
    BatchEncoder encoder;
    if (!encoder.add_plain(task)) return false;
    self.send(encoder);
    return true;
  });
  endpoint.def("command", [](Self& self, Command command) {
    if (self.live()) self.live()->command(command);
  });
  endpoint.def("probe", [](Self& self) {
    if (self.live()) self.live()->probe();
  });
  endpoint.def("note_start", [](Self& self) {
    if (self.live()) self.live()->note_start();
  });
  endpoint.def("note_exit", [](Self& self) {
    if (self.live()) self.live()->note_exit();
  });
  endpoint.def("expect_claims", [](Self& self, const PySegment& file) {
    if (self.live()) self.live()->expect_claims(file.segment);
  });
  // Closes in the same call, as the pin thread must not receive a block that has been freed.
  endpoint.def("close_after_death", [](Self& self) {
    if (self.live()) self.live()->clear_up_after_death();
    self.close();
  });
  endpoint.def("close", &Self::close).def("timing", &Self::timing);
  endpoint.def("receiving_seconds", [](Self& self) { return self.receiving_seconds; });
  endpoint.def("has_results", [](Self& self) { return self.live() && self.live()->has_results(); });
  endpoint.def("shortage", [](Self& self) {
    return py::bytes(self.live() ? self.live()->shortage() : "").attr("decode")("utf-8", "replace");
  });
  endpoint.def("current_task", [](Self& self) {
    std::optional<Bytes> task = self.live() ? self.live()->current_task() : std::nullopt;
    return task ? decode_task(std::move(*task)) : py::none();
  });
  endpoint.def("worker_fds", [](Self& self) {
    if (!self.live()) throw py::value_error("the endpoint is closed");
    return self.live()->handles();
  });

  py::class_<Inbox> inbox(m, "Inbox");
  inbox.def(py::init<bool>()).def("receive", &Inbox::receive).def("interrupt", &Inbox::interrupt);
  inbox.def("begin_wait", &Inbox::begin_wait).def("end_wait", &Inbox::end_wait);
  inbox.def("connect", [](Inbox& self, std::size_t index, const PySegment& file,
                          std::shared_ptr<TrainerArena> arena) {
    return self.connect(index, Segment::open(file.segment.handle(), file.committed),
                        std::move(arena));
  });
  inbox.def("note_copies", [](Inbox& self) {
    if (Arena* arena = self.arena()) arena->demand().note_copies();
  });
  inbox.def("note_last_task", [](Inbox& self) {
    if (Arena* arena = self.arena()) arena->demand().note_last_task();
  });
  inbox.def("forget_earlier_need", [](Inbox& self) {
    if (Arena* arena = self.arena()) {
      arena->demand().forget_earlier_need();
      arena->trim();
    }
  });
  inbox.def("allow_reserve", [](Inbox& self, bool allowed) {
    if (Arena* arena = self.arena()) {
      arena->demand().allow_reserve(allowed);
      arena->trim();
    }
  });
  bind_board(m);
}

}  // namespace shmloader
