#include "python/meter.h"

#include "python/sample_tracker.h"
#include "python/worker.h"

namespace shmloader {

void PyMeter::lap(py::handle index) {
  if (const double seconds = meter().lap(); seconds > bar_) {
    const auto [bar, text] = on_slow_(index, seconds).cast<std::pair<double, std::string>>();
    bar_ = bar;
    meter().set_slowest(text);
    meter().lap();
  }
}

static py::list tasks_since(const TimingCopy& self, std::uint64_t first) {
  py::list tasks;
  // The oldest entry may be being overwritten.
  first = std::max(first, self.tasks - std::min<std::uint64_t>(self.tasks, Timing::kRecent - 1));
  for (; first < self.tasks; ++first) {
    const TimingCopy::Task& task = self.recent[first % Timing::kRecent];
    tasks.append(py::make_tuple(task.start, task.samples, task.collate, task.sending));
  }
  return tasks;
}

void bind_meter(py::module_& m) {
  py::class_<TimingCopy>(m, "Timing")
      .def_readonly("ready_at", &TimingCopy::ready_at)
      .def_readonly("tasks", &TimingCopy::tasks)
      .def_readonly("shares", &TimingCopy::shares)
      .def_readonly("samples", &TimingCopy::samples)
      .def_readonly("collate", &TimingCopy::collate)
      .def_readonly("sending", &TimingCopy::sending)
      .def_readonly("first_samples", &TimingCopy::first_samples)
      .def("probed",
           [](const TimingCopy& self) {
             const auto &samples = self.probed_samples, &collate = self.probed_collate;
             return std::tuple(samples.seconds, samples.io, samples.core_wait, collate.seconds,
                               collate.io, collate.core_wait);
           })
      .def("tasks_since", tasks_since)
      .def("slowest", [](const TimingCopy& self) {
        return py::bytes(reinterpret_cast<const char*>(self.slowest.data()), sizeof self.slowest);
      });

  py::class_<PyMeter>(m, "Meter")
      .def(py::init([](PyWorkerEndpoint* worker, py::function on_slow, double bar) {
        return new PyMeter(worker ? worker->endpoint : nullptr, std::move(on_slow), bar);
      }))
      .def("track",
           [](PyMeter& self, py::handle indices) {
             return track_samples(self.endpoint(), &self, indices);
           })
      .def("begin", [](PyMeter& self) { self.meter().begin_samples(); })
      .def("lap", &PyMeter::lap)
      .def("end", [](PyMeter& self) { self.meter().end_samples(); })
      .def("end_share", [](PyMeter& self) { self.meter().end_share(monotonic_seconds()); })
      .def("finish",
           [](PyMeter& self) {
             const double now = monotonic_seconds();
             self.meter().end_collate(now);
             self.meter().end_sending(now);
           })
      .def("timing", [](PyMeter& self) { return copy_of(self.meter().timing()); });
}

}  // namespace shmloader
