// shmloader._core. Its Python signatures are in shmloader/_core.pyi.
#include <pybind11/functional.h>
#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include "core/interrupt_hold.h"
#include "core/pipe.h"
#include "core/watchdog.h"
#include "python/buffer.h"
#include "python/columns.h"
#include "python/stack_probe.h"
#include "python/storage_blocks.h"
#include "python/torch_names.h"
#include "python/trainer_link.h"
#include "python/worker_link.h"

namespace shmloader {
namespace {

void bind_errors(py::module_& m) {
  Inbox::decode_error = PyErr_NewException("shmloader._core.DecodeError", nullptr, nullptr);
  m.attr("DecodeError") = Inbox::decode_error;
  static const py::handle segment_error =
      py::object(py::module_::import("shmloader._errors").attr("SegmentError")).release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const HostError& error) {
      py::set_error(segment_error, error.what());
    } catch (const CorruptSegment& error) {
      py::set_error(segment_error, error.what());
    }
  });
}

void bind_basics(py::module_& m) {
  m.attr("MIN_CONTROL_BYTES") = kMinControlBytes;
  m.attr("INLINE_BYTES") = kInlineBytes;
  m.attr("BareLeaf") = py::handle(reinterpret_cast<PyObject*>(&PyCapsule_Type));
  m.def("bind_torch", bind_torch);
  m.def("process_running", process_running);
  m.def("call_uninterrupted", [](const py::function& function) {
    const InterruptHold hold;
    function();
  });

  py::native_enum<Order>(m, "Order", "enum.Enum")
      .value("FINISH", kFinish)
      .value("STOP", kStop)
      .value("TERMINATE", kTerminate)
      .finalize();
  py::native_enum<Phase>(m, "Phase", "enum.IntEnum")
      .value("START_UP", Phase::kStartUp)
      .value("IDLE", Phase::kIdle)
      .value("LOADING", Phase::kLoading)
      .value("SENDING", Phase::kSending)
      .finalize();

  py::class_<Segment>(m, "Segment")
      .def(py::init([](const std::optional<std::string>& directory) {
        return directory ? Segment::in_directory(*directory) : Segment::in_memory();
      }))
      .def("fileno", &Segment::fd)
      .def("commit", &Segment::commit);
  py::class_<Doorbell, std::shared_ptr<Doorbell>>(m, "Doorbell")
      .def(py::init<>())
      .def("fileno", &Doorbell::fd)
      .def("ring", &Doorbell::ring);
  py::class_<Pipe>(m, "Pipe")
      .def(py::init<>())
      .def("fileno", &Pipe::read_fd)
      .def("write_fd", &Pipe::write_fd)
      .def("close_write_end", &Pipe::close_write_end);
  py::class_<Draft>(m, "Draft")
      .def(py::init<>())
      .def("add_leaf", &Draft::add_leaf)
      .def("write", &Draft::write);
}

void bind_trainer(py::module_& m) {
  py::class_<WorkerStatus>(m, "WorkerStatus")
      .def_readonly("phase", &WorkerStatus::phase)
      .def_readonly("interrupts", &WorkerStatus::interrupts)
      .def_readonly("nanoseconds", &WorkerStatus::nanoseconds)
      .def_readonly("peak_bytes", &WorkerStatus::peak_bytes)
      .def_readonly("segment_bytes", &WorkerStatus::segment_bytes);

  py::class_<TrainerLink, std::shared_ptr<TrainerLink>>(m, "TrainerLink")
      .def("send_plain", &TrainerLink::send_plain)
      .def("send", &TrainerLink::send)
      .def("order", &TrainerLink::order)
      .def("close", &TrainerLink::close)
      .def("status", &TrainerLink::status)
      .def("batches", [](const TrainerLink& link) { return link.received().batches; })
      .def("bytes", [](const TrainerLink& link) { return link.received().bytes; })
      .def("drained", [](const TrainerLink& link) { return link.drained(); })
      .def("shortage",
           [](const TrainerLink& link) {
             const py::bytes text(link.end() ? link.end()->shortage() : "");
             return text.attr("decode")("utf-8", "replace");
           })
      .def("current_task",
           [](const TrainerLink& link) {
             auto task = link.end() ? link.end()->current_task() : std::nullopt;
             return task ? decode_task(std::move(*task)) : py::none();
           })
      .def("worker_fds", [](const TrainerLink& link) {
        if (!link.end()) throw py::value_error("the link is closed");
        return std::tuple(link.end()->segment_fd(), link.end()->worker_bell_fd(),
                          link.end()->own_bell_fd());
      });

  py::class_<Inbox>(m, "Inbox")
      .def(py::init<>())
      .def("connect",
           [](Inbox& inbox, const Segment& segment, std::size_t control_bytes, std::size_t depth) {
             auto link = std::make_shared<TrainerLink>(std::make_unique<TrainerEnd>(
                 Segment(Descriptor::duplicate(segment.fd())), control_bytes, inbox.bell(), depth));
             inbox.add(link);
             return link;
           })
      .def("receive", &Inbox::receive)
      .def("interrupt", &Inbox::interrupt)
      .def("take_streamed", &Inbox::take_streamed);
}

void bind_worker(py::module_& m) {
  py::class_<WorkerLink>(m, "WorkerLink")
      .def(py::init([](int segment, int own_bell, int trainer_bell, std::size_t control_bytes,
                       WorkerEnd::Budget budget, py::function owned_bytes) {
        return WorkerLink(std::make_shared<WorkerEnd>(
                              Segment(Descriptor::duplicate(segment)), control_bytes,
                              Doorbell(Descriptor::duplicate(own_bell)),
                              Doorbell(Descriptor::duplicate(trainer_bell)), std::move(budget)),
                          Handover(std::move(owned_bytes)));
      }))
      .def("next_task", &WorkerLink::next_task)
      .def("send_plain", &WorkerLink::send_plain)
      .def("send",
           [](WorkerLink& link, Draft& draft, std::optional<std::int64_t> ticket, bool is_batch) {
             link.send(draft, {ticket.value_or(Label::kNoTicket), is_batch});
           })
      .def("flush", &WorkerLink::flush)
      .def("empty", &WorkerLink::empty)
      .def("stopped", [](const WorkerLink& link) { return link.end()->ordered(kStop); })
      .def("dismissed",
           [](const WorkerLink& link) {
             return link.end()->ordered(kStop) || link.end()->ordered(kFinish);
           })
      .def("leave_signals_to", [](const WorkerLink& link,
                                  pid_t trainer) { leave_signals_to_trainer(link.end(), trainer); })
      .def("watch", [](const WorkerLink& link, pid_t trainer, int probe, int stack_signal,
                       int report_fd, std::vector<std::string> leftovers) {
        start_watchdog(link.end(), trainer, Doorbell(Descriptor::duplicate(probe)),
                       make_stack_probe(stack_signal, report_fd), std::move(leftovers));
      });
}

void bind_collate(py::module_& m) {
  m.def("collate_columns",
        [](WorkerLink* link, bool only_to_send, py::handle samples, py::handle collate_other) {
          return collate_columns(samples, collate_other, {link, only_to_send});
        });
  m.def("stack_tensors", [](WorkerLink* link, const py::tuple& samples) {
    const py::object stacked = Stacker{link, false}.tensors(samples);
    return stacked ? stacked : py::none();
  });
}

}  // namespace
}  // namespace shmloader

PYBIND11_MODULE(_core, m) {
  using namespace shmloader;
  init_buffer_type();
  init_codec();
  bind_errors(m);
  bind_basics(m);
  bind_trainer(m);
  bind_worker(m);
  bind_collate(m);
  bind_storage_blocks(m);
}
