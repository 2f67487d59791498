// shmloader._core. Its Python signatures are in shmloader/_core.pyi.
#include <pybind11/native_enum.h>

#include <cstdint>
#include <cstring>
#include <tuple>
#include <vector>

#include "ipc/trial.h"
#include "ipc/watchdog.h"
#include "os/pipe.h"
#include "os/signals.h"
#include "os/system.h"
#include "python/cache.h"
#include "python/collate/collator.h"
#include "python/cpython.h"
#include "python/meter.h"
#include "python/records.h"
#include "python/segment.h"
#include "python/termination.h"
#include "python/torch_names.h"
#include "python/trainer.h"
#include "python/worker.h"

PYBIND11_MODULE(_core, m) {
  using namespace shmloader;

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

  m.attr("BACK_END") = kSystem.back_end;
  m.attr("PAGE_BYTES") = page_size();
  m.def("try_os_layer", try_os_layer);
  m.def("process_running", process_running);
  m.def("end_with", end_with);
  m.def("before_termination", call_before_termination);
  m.def("call_uninterrupted", [](const py::function& function) {
    const InterruptHold hold;
    function();
  });
  // As setattr, but also for a class that is written in C. `name` must not be a special method's.
  m.def("replace_method", [](const py::type& cls, const char* name, const py::function& method) {
    auto* const type = reinterpret_cast<PyTypeObject*>(cls.ptr());
    if (PyDict_SetItemString(type->tp_dict, name, method.ptr()) != 0) throw py::error_already_set();
    PyType_Modified(type);
  });
  m.def("memmove_all", [](const std::vector<std::tuple<uintptr_t, uintptr_t, size_t>>& copies) {
    without_gil([&] {
      for (const auto& [to, from, size] : copies) {
        std::memmove(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), size);
      }
    });
  });
  py::class_<Owner>(m, "Owner").def(py::init<>()).def("inherited", &Owner::inherited);
  py::class_<Pipe>(m, "Pipe")
      .def(py::init<>())
      .def("read", [](const Pipe& self) { return py::bytes(self.read()); })
      .def("write_fd", &Pipe::writer)
      .def("close_write_end", &Pipe::close_writer);

  py::native_enum<Command>(m, "Command", "enum.Enum")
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

  m.def("bind_torch", [] { torch(); });
  m.def("has_dlpack_exchange", [] { return torch().exchange != nullptr; });
  m.def("hook_torch_allocator", hook_torch_allocator);
  m.def("hook_numpy_allocator", hook_numpy_allocator);

  bind_segment(m);
  bind_codec(m);
  bind_records(m);
  bind_cache(m);
  bind_worker(m);
  bind_meter(m);
  bind_trainer(m);

  m.def("collate_columns",
        [](PyWorkerEndpoint* worker, bool only_to_send, py::handle samples, py::handle fallback) {
          return Collator{worker, only_to_send, fallback}.collate(samples);
        });
}
