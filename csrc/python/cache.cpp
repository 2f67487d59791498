#include "python/cache.h"

#include <pybind11/native_enum.h>

#include "ipc/cache_watch.h"

namespace shmloader {
namespace {

// Holds a contiguous buffer in place, also while the GIL is released.
class HeldBuffer {
 public:
  HeldBuffer(const py::buffer& object, bool is_writable) : info_(object.request(is_writable)) {
    if (!PyBuffer_IsContiguous(info_.view(), 'C')) throw py::value_error("the bytes have gaps");
  }

  std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(info_.ptr), static_cast<std::size_t>(info_.view()->len)};
  }

 private:
  py::buffer_info info_;
};

bool read_cached(const CacheStore& store, std::size_t offset, std::span<std::byte> into) {
  // Another thread may keep the GIL for far longer than a small copy takes.
  if (into.size() < 256 * KiB) return store.read(offset, into);
  bool is_kept = false;
  without_gil([&] { is_kept = store.read(offset, into); });
  return is_kept;
}

// The value's head and the offset of its other parts, or None.
py::object find_cached(const CacheStore& store, std::string_view key) {
  const std::optional<CachedValue> value = store.find(CacheStore::Key::of(key));
  if (!value) return py::none();
  const py::object head =
      checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(value->head_size)));
  auto* const bytes = reinterpret_cast<std::byte*>(PyBytes_AS_STRING(head.ptr()));
  if (!read_cached(store, value->offset, {bytes, value->head_size})) return py::none();
  return py::make_tuple(head, value->offset + value->head_size);
}

std::size_t add_cached(CacheStore& store, std::string_view key,
                       const std::vector<py::buffer>& parts, std::size_t allowed) {
  std::vector<HeldBuffer> held;
  std::vector<std::span<const std::byte>> value;
  for (const py::buffer& part : parts) value.push_back(held.emplace_back(part, false).bytes());
  std::size_t wanted = 0;
  without_gil([&] { wanted = store.add(CacheStore::Key::of(key), value, allowed); });
  return wanted;
}

using PyGaugeTerm = std::tuple<std::string, std::vector<std::string>, std::int64_t>;
using PyGauge = std::pair<std::int64_t, std::vector<PyGaugeTerm>>;

// The watch comes last, so that its thread has ended before the store goes.
struct PyCacheWatch {
  PyCacheWatch(py::object watched, const std::vector<PyGauge>& gauges, std::int64_t reserve)
      : store(std::move(watched)), watch(store.cast<CacheStore&>(), to_gauges(gauges), reserve) {}

  static std::vector<MemoryGauge> to_gauges(const std::vector<PyGauge>& given) {
    std::vector<MemoryGauge> gauges;
    for (const auto& [base, terms] : given) {
      gauges.push_back({base, {}});
      for (const auto& [path, names, factor] : terms)
        gauges.back().terms.push_back({path, names, factor});
    }
    return gauges;
  }

  py::object store;
  CacheWatch watch;
};

}  // namespace

void bind_cache(py::module_& m) {
  py::native_enum<CacheStore::Flag>(m, "CacheFlag", "enum.Enum")
      .value("STOPPED", CacheStore::kStopped)
      .value("TOLD_OF_GIVING_BACK", CacheStore::kToldOfGivingBack)
      .value("SAW_RANDOM_DRAW", CacheStore::kSawRandomDraw)
      .finalize();
  m.attr("CACHE_HEADER_BYTES") = CacheStore::kHeaderBytes;

  py::class_<CacheStore>(m, "CacheStore")
      .def(py::init(
          [](NativeHandle table, NativeHandle values, std::size_t table_bytes, std::size_t most) {
            return std::make_unique<CacheStore>(Segment::open(table, table_bytes),
                                                Segment::open(values, most), most);
          }))
      .def("handles",
           [](const CacheStore& self) {
             return std::pair(self.table_handle(), self.values_handle());
           })
      .def("find", find_cached)
      .def("read",
           [](const CacheStore& self, std::size_t offset, const py::buffer& into) {
             return read_cached(self, offset, HeldBuffer(into, true).bytes());
           })
      .def("add", add_cached)
      .def("written", &CacheStore::written)
      .def("has_given_back", &CacheStore::has_given_back)
      .def("raise_flag", &CacheStore::raise)
      .def("count", &CacheStore::count)
      .def("counts", [](const CacheStore& self) {
        const CacheStore::Counts now = self.counts();
        return std::tuple(now.hits, now.misses, now.items, now.bytes);
      });
  py::class_<PyCacheWatch>(m, "CacheWatch")
      .def(py::init<py::object, const std::vector<PyGauge>&, std::int64_t>());
}

}  // namespace shmloader
