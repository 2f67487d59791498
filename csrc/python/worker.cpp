#include "python/worker.h"

#include "ipc/sample_clock.h"
#include "ipc/watchdog.h"
#include "python/codec/leaves.h"
#include "python/sample_tracker.h"
#include "python/stack_probe.h"

namespace shmloader {

void PyWorkerEndpoint::check_owner() const {
  if (!endpoint->inherited()) return;
  // This happens when a dataset forks, and the child returns into the worker loop.
  throw std::runtime_error("a process forked by a worker cannot act as it");
}

bool PyWorkerEndpoint::await_task(double seconds) {
  flush();
  const Deadline deadline(seconds);
  for (bool waited = false; !endpoint->commanded(kStop); waited = true) {
    const bool last_look = endpoint->commanded(kFinish);
    if (endpoint->task_ready() || (seat && seat->has_job())) {
      if (waited) spinner_.learn_from(deadline);
      return true;
    }
    endpoint->pause();
    if (spinner_.spin(deadline) || !endpoint->arm()) continue;
    if (last_look) break;
    const int patience = seat ? seat->patience_ms() : -1;
    if (patience == 0) continue;
    int ms = deadline.remaining_ms();
    if (ms == 0) {
      spinner_.learn_from(deadline);
      return false;
    }
    if (patience > 0 && (ms < 0 || patience < ms)) ms = patience;
    without_gil([&] { endpoint->wait(ms); });
  }
  return true;
}

py::object PyWorkerEndpoint::take_task() {
  if (endpoint->commanded(kStop) || !endpoint->task_ready()) return py::none();
  py::object task = decode_task(endpoint->take_task());
  ArenaAllocator::instance().open(endpoint);
  return task;
}

bool PyWorkerEndpoint::send_plain(py::handle item) {
  check_owner();
  endpoint->enter(Phase::kSending);
  if (!PyTuple_CheckExact(item.ptr()) || PyTuple_GET_SIZE(item.ptr()) != 2) return false;
  const py::handle task_id = PyTuple_GET_ITEM(item.ptr(), 0);
  BatchEncoder encoder(endpoint);
  try {
    if (!PyLong_CheckExact(task_id.ptr()) || !encoder.add_plain(item)) return false;
    send(item, encoder, task_id.cast<std::int64_t>(), true);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return false;  // The Pickler will meet the same error, and name the field.
  } catch (const py::builtin_exception&) {
    return false;
  }
  return true;
}

void PyWorkerEndpoint::send(py::handle item, BatchEncoder& encoder,
                            std::optional<std::int64_t> task_id, bool is_batch) {
  flush();
  endpoint->enter(Phase::kSending);
  encoder.batch().header = {task_id.value_or(BatchHeader::kNoTaskId), is_batch};
  encoder.locate();
  staged_ = pack(encoder.batch(), *endpoint);
  std::size_t bytes = 0;
  for (const Outgoing& part : staged_) bytes += part.bytes.size;
  if (is_batch) endpoint->note_batch(bytes);
  zero_copy_check_.begin(item, encoder, staged_);
  if (std::ranges::count(staged_, Route::kInPlace, &Outgoing::route) == 0) post_staged();
}

void PyWorkerEndpoint::flush() {
  check_owner();
  ArenaAllocator::instance().close();
  zero_copy_check_.settle(staged_, *endpoint);
  post_staged();
}

void PyWorkerEndpoint::post_staged() {
  if (!staged_.empty()) endpoint->post(to_message(std::exchange(staged_, {}), *endpoint));
}

std::optional<Bytes> PyWorkerEndpoint::block(std::size_t size) {
  if (size < kInlineBytes || size > kMaxPartBytes || endpoint->inherited()) return std::nullopt;
  std::shared_ptr<Lease> lease = endpoint->allocate(size);
  if (!lease) return std::nullopt;
  std::byte* const data = lease->data();
  return Bytes{data, size, std::move(lease)};
}

py::object PyWorkerEndpoint::empty(const std::vector<std::int64_t>& shape, py::handle dtype) {
  auto size = dtype.attr("itemsize").cast<std::uint64_t>();
  for (const std::int64_t length : shape) {
    const std::uint64_t each = std::exchange(size, 0);
    if (length < 0 || !add_product(size, each, static_cast<std::uint64_t>(length)))
      return py::none();
  }
  std::optional<Bytes> bytes = block(size);
  return bytes ? tensor_over(std::move(*bytes), dtype, Dims(shape)) : py::none();
}

void bind_worker(py::module_& m) {
  using Self = PyWorkerEndpoint;
  py::class_<Self> worker(m, "WorkerEndpoint");
  worker.def(py::init([](NativeHandle segment, const Doorbell::Handles& own_bell,
                         const Doorbell::Handles& trainer_bell, NativeHandle arena_segment,
                         std::tuple<std::size_t, bool, std::size_t> arena_shape,
                         py::function owned_bytes) {
    const auto [size, grows, depth] = arena_shape;
    const Arena::Shape shape{size, grows, depth};
    auto arena =
        std::make_shared<Arena>(Segment::open(arena_segment, shape.segment_bytes()), shape);
    return new Self(std::make_shared<WorkerEndpoint>(Segment::open(segment), std::move(arena),
                                                     Doorbell(own_bell), Doorbell(trainer_bell)),
                    std::move(owned_bytes));
  }));
  worker.def("await_task", &Self::await_task).def("take_task", &Self::take_task);
  worker.def("send_plain", &Self::send_plain).def("send", &Self::send).def("flush", &Self::flush);
  worker.def("empty", &Self::empty);
  worker.def("has_own_task", [](Self& self) {
    return self.endpoint->commanded(kStop | kFinish) || self.endpoint->task_ready();
  });
  worker.def("encoder", [](Self& self) { return BatchEncoder(self.endpoint); });

  worker.def("track", [](Self& self, py::handle indices) {
    return track_samples(self.endpoint.get(), nullptr, indices);
  });
  worker.def("begin_sample", [](Self& self, std::uint32_t at) { self.endpoint->begin_sample(at); });
  worker.def("begin_samples",
             [](Self& self, std::uint32_t count) { self.endpoint->begin_samples(count); });
  worker.def("end_sample", [](Self& self) { self.endpoint->end_sample(); });
  worker.def("sample_place", [](Self& self) {
    return self.endpoint->status().sample.load(std::memory_order_relaxed).place;
  });
  worker.def("keep_claims", [](Self& self, NativeHandle file) {
    self.endpoint->arena().keep_claims(Segment::open(file));
  });
  worker.def("limit_sample_time", [](Self& self, double seconds, int signal, NativeHandle report) {
    limit_sample_time(self.endpoint, seconds, StackProbe{signal, report});
  });

  worker.def("sign_off", [](Self& self) { self.endpoint->sign_off(); });
  worker.def("pause", [](Self& self) { self.endpoint->pause(); });
  worker.def("rest", [](Self& self) { self.endpoint->rest(); });
  worker.def("expire", [](Self& self) { self.endpoint->expire(); });
  worker.def("wanted", [](Self& self) { return self.endpoint->wanted(); });
  worker.def("note_shortage",
             [](Self& self, std::string why) { self.endpoint->note_shortage(why); });
  worker.def("note_handled", [](Self& self, std::uint32_t signal) {
    self.endpoint->status().handled_signal.store(signal, std::memory_order_relaxed);
  });
  worker.def("note_delay", [](Self& self, std::uint64_t ms) { self.endpoint->note_delay(ms); });
  worker.def("note_memory", [](Self& self, std::uint64_t private_bytes, std::uint64_t grown,
                               std::uint64_t copied) {
    self.endpoint->status().private_bytes.store(private_bytes, std::memory_order_relaxed);
    self.endpoint->status().grown_bytes.store(grown, std::memory_order_relaxed);
    self.endpoint->status().copied_bytes.store(copied, std::memory_order_relaxed);
  });
  worker.def("batch_bytes", [](Self& self) { return self.endpoint->demand().batch_bytes(); });
  worker.def("loading", [](Self& self) { return self.endpoint->demand().loading(); });
  worker.def("spare_bytes", [](Self& self) { return self.endpoint->arena().spare(); });
  worker.def("limit_spare", [](Self& self, std::size_t reserve, std::size_t most) {
    self.endpoint->demand().set_reserve(reserve);
    self.endpoint->demand().cap_spare(most);
    self.endpoint->arena().trim();
  });

  worker.def("stopped", [](Self& self) { return self.endpoint->commanded(kStop); });
  worker.def("may_exit", [](Self& self) { return self.endpoint->commanded(kStop | kFinish); });
  worker.def("leave_signals_to", [](Self& self, ProcessId trainer) {
    leave_signals_to_trainer(self.endpoint, trainer);
  });
  worker.def("watch", [](Self& self, ProcessId trainer, int signal, NativeHandle report,
                         std::vector<std::string> leftovers) {
    start_watchdog(self.endpoint, trainer, std::move(leftovers));
    answer_probes(self.endpoint, StackProbe{signal, report});
  });
}

}  // namespace shmloader
