#include "python/leaves.h"

#include <pybind11/numpy.h>

#include <cstring>

#include "core/copy.h"
#include "python/buffer.h"

namespace shmloader {
namespace {

// A view's tag is its kind, plus a dtype: a position in Torch::dtypes, or NumPy's type number.
enum Kind : std::uint32_t { kTensor = 0, kArray = 1 << 16, kFortranArray = 2 << 16 };
constexpr std::uint32_t kDtypeMask = 0xffff;
constexpr std::size_t kNumpyDims = 32;  // The most that NumPy 1 allows.

// References that are never dropped: the interpreter may be gone before static destructors run.
struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object tensor = module.attr("Tensor");
  py::object strided = module.attr("strided");
  py::object uint8 = module.attr("uint8");
  py::object int64 = module.attr("int64");
  py::object empty = module.attr("empty");
  py::object from_numpy = module.attr("from_numpy");
  py::object frombuffer = module.attr("frombuffer");
  py::object empty_strided = module.attr("empty_strided");
  py::object ndarray = py::module_::import("numpy").attr("ndarray");
  py::object dtype_keyword = py::make_tuple(interned("dtype"));
  std::vector<py::object> dtypes;
  std::vector<std::size_t> item_sizes;
  std::vector<py::object> numpy_dtypes;  // None where NumPy has no such type.

  py::handle is_cpu = interned("is_cpu"), layout = interned("layout"),
             is_nested = interned("is_nested"), requires_grad = interned("requires_grad"),
             is_conj = interned("is_conj"), is_neg = interned("is_neg"), dtype = interned("dtype"),
             shape = interned("shape"), stride = interned("stride"),
             storage_offset = interned("storage_offset"),
             untyped_storage = interned("untyped_storage"), is_shared = interned("is_shared"),
             data_ptr = interned("data_ptr"), nbytes = interned("nbytes"),
             as_strided_ = interned("as_strided_"), set_ = interned("set_"),
             memory = interned("_shmloader_memory");
};

const Torch* torch = nullptr;

bool is_true(const py::object& flag) { return flag.ptr() == Py_True; }

std::int64_t to_int(py::handle number) {
  const long long value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

std::vector<std::int64_t> to_ints(const py::tuple& numbers, std::int64_t scale) {
  std::vector<std::int64_t> values;
  values.reserve(numbers.size());
  for (const py::handle number : numbers) values.push_back(to_int(number) * scale);
  return values;
}

py::tuple to_tuple(const std::vector<std::int64_t>& values, std::size_t unit = 1) {
  py::tuple numbers(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    PyTuple_SET_ITEM(numbers.ptr(), static_cast<Py_ssize_t>(i),
                     py::int_(values[i] / static_cast<std::int64_t>(unit)).release().ptr());
  }
  return numbers;
}

std::optional<std::uint32_t> tag_of(py::handle dtype) {
  const auto found = std::ranges::find(torch->dtypes, dtype.ptr(),
                                       [](const py::object& known) { return known.ptr(); });
  if (found == torch->dtypes.end()) return std::nullopt;
  return static_cast<std::uint32_t>(found - torch->dtypes.begin());
}

std::optional<View> describe_tensor(py::handle tensor, py::object& storage) {
  const Torch& t = *torch;
  if (!is_true(attribute(tensor, t.is_cpu)) || !attribute(tensor, t.layout).is(t.strided) ||
      is_true(attribute(tensor, t.is_nested)) || is_true(attribute(tensor, t.requires_grad)) ||
      is_true(call_method(tensor, t.is_conj)) || is_true(call_method(tensor, t.is_neg))) {
    return std::nullopt;
  }
  const std::optional<std::uint32_t> tag = tag_of(attribute(tensor, t.dtype));
  if (!tag) return std::nullopt;
  storage = call_method(tensor, t.untyped_storage);
  if (is_true(call_method(storage, t.is_shared))) return std::nullopt;

  View view;
  view.tag = *tag;
  view.item_size = t.item_sizes[view.tag];
  const auto item_size = static_cast<std::int64_t>(view.item_size);
  view.shape = to_ints(attribute(tensor, t.shape), 1);
  view.strides = to_ints(call_method(tensor, t.stride), item_size);
  // torch keeps one Python object for a storage, for as long as we hold it.
  view.storage = reinterpret_cast<std::uintptr_t>(storage.ptr());
  if (view.element_bytes() == 0) return view;

  view.storage_offset =
      static_cast<std::size_t>(to_int(call_method(tensor, t.storage_offset)) * item_size);
  auto* const base = reinterpret_cast<std::byte*>(to_int(call_method(storage, t.data_ptr)));
  const auto size = static_cast<std::size_t>(to_int(call_method(storage, t.nbytes)));
  if (base == nullptr || view.storage_offset + view.span_bytes() > size) {
    throw py::value_error("the tensor's storage does not hold all of its elements");
  }
  view.data = base + view.storage_offset;
  return view;
}

std::optional<View> describe_array(const py::array& array) {
  const py::dtype dtype = array.dtype();
  if (std::string_view("biufc").find(dtype.kind()) == std::string_view::npos ||
      dtype.num() >= 256 || !dtype.is(py::dtype(dtype.num()))) {
    return std::nullopt;
  }
  View view;
  view.data = static_cast<std::byte*>(const_cast<void*>(array.data()));
  view.item_size = static_cast<std::size_t>(array.itemsize());
  view.shape.assign(array.shape(), array.shape() + array.ndim());
  view.strides.assign(array.strides(), array.strides() + array.ndim());
  const bool fortran =
      (array.flags() & py::array::f_style) && !(array.flags() & py::array::c_style);
  if (fortran) {
    std::ranges::reverse(view.shape);
    std::ranges::reverse(view.strides);
  }
  view.tag = (fortran ? kFortranArray : kArray) | static_cast<std::uint32_t>(dtype.num());
  return view;
}

py::object build_array(View& view, Bytes bytes) {
  const py::dtype dtype(static_cast<int>(view.tag & kDtypeMask));
  if (dtype.kind() == 'O' || static_cast<std::size_t>(dtype.itemsize()) != view.item_size) {
    throw CorruptSegment("an array's dtype is wrong");
  }
  if ((view.tag & ~kDtypeMask) == kFortranArray) {
    std::ranges::reverse(view.shape);
    std::ranges::reverse(view.strides);
  }
  if (view.data == nullptr) return py::array(dtype, view.shape);
  return py::array(dtype, view.shape, view.strides, view.data, make_buffer(std::move(bytes)));
}

// share_memory_() moves a storage's data and drops its hold on the buffer, while an earlier
// .numpy() still points there. This second hold lasts as long as the storage, which is returned.
py::object hold_from_storage(py::handle tensor, py::handle buffer) {
  py::object storage = call_method(tensor, torch->untyped_storage);
  if (PyObject_SetAttr(storage.ptr(), torch->memory.ptr(), buffer.ptr()) != 0) {
    throw py::error_already_set();
  }
  return storage;
}

// A tensor that starts where `bytes` do, and its storage, which is exactly `bytes`.
std::pair<py::object, py::object> tensor_on(Bytes bytes, const View& view) {
  const Torch& t = *torch;
  const bool spans = view.span_bytes() == bytes.size;
  const bool flat = spans && view.shape.size() == 1 &&
                    view.strides[0] == static_cast<std::int64_t>(view.item_size);
  std::byte* const data = bytes.data;
  const py::object buffer = make_buffer(std::move(bytes));
  const py::object& numpy_dtype = t.numpy_dtypes[view.tag];
  py::object tensor;
  if (!flat && spans && view.shape.size() <= kNumpyDims && !numpy_dtype.is_none()) {
    // One call into torch in place of two.
    const py::array array(numpy_dtype, view.shape, view.strides, data, buffer);
    tensor = checked(PyObject_CallOneArg(t.from_numpy.ptr(), array.ptr()));
  } else {
    tensor = call_with_keyword(t.frombuffer, buffer, t.dtype_keyword, t.dtypes[view.tag]);
    // In place, since a view of `tensor` would refuse detach_().
    if (!flat) {
      call_method(tensor, t.as_strided_, to_tuple(view.shape),
                  to_tuple(view.strides, view.item_size));
    }
  }
  py::object storage = hold_from_storage(tensor, buffer);
  return {std::move(tensor), std::move(storage)};
}

py::object empty_tensor(py::handle dtype, const py::tuple& shape, const py::tuple& strides) {
  return torch->empty_strided(shape, strides, py::arg("dtype") = dtype, py::arg("device") = "cpu");
}

// `storage` is that of the view's region, once a tensor has been made over it.
py::object build_tensor(const View& view, const Bytes& region, py::object& storage) {
  const Torch& t = *torch;
  if (view.tag >= t.dtypes.size() || t.item_sizes[view.tag] != view.item_size) {
    throw CorruptSegment("a tensor's dtype is wrong");
  }
  if (view.data && !storage && view.offset == 0 && region.size % view.item_size == 0) {
    py::object tensor;
    std::tie(tensor, storage) = tensor_on(region, view);
    return tensor;
  }
  const py::handle dtype = t.dtypes[view.tag];
  const py::tuple shape = to_tuple(view.shape);
  const py::tuple strides = to_tuple(view.strides, view.item_size);
  if (view.data == nullptr) return empty_tensor(dtype, shape, strides);
  if (!storage) {
    const py::object buffer = make_buffer(region);
    storage = hold_from_storage(call_with_keyword(t.frombuffer, buffer, t.dtype_keyword, t.uint8),
                                buffer);
  }
  return call_method(empty_tensor(dtype, py::make_tuple(0), py::make_tuple(1)), t.set_, storage,
                     py::int_(view.offset / view.item_size), shape, strides);
}

// Null for what torch makes under another default device, a mode or a torch.func transform.
std::byte* own_memory(py::handle tensor) {
  const Torch& t = *torch;
  if (!py::type::handle_of(tensor).is(t.tensor) || !is_true(attribute(tensor, t.is_cpu))) return {};
  try {
    return reinterpret_cast<std::byte*>(to_int(call_method(tensor, t.data_ptr)));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return nullptr;
  }
}

}  // namespace

void bind_torch(const py::dict& dtypes) {
  auto bound = std::make_unique<Torch>();
  for (const auto& [dtype, numpy_dtype] : dtypes) {
    bound->numpy_dtypes.push_back(py::reinterpret_borrow<py::object>(numpy_dtype));
    bound->dtypes.push_back(py::reinterpret_borrow<py::object>(dtype));
    bound->item_sizes.push_back(dtype.attr("itemsize").cast<std::size_t>());
  }
  torch = bound.release();
}

std::optional<View> describe_leaf(py::handle object, py::object& owner) {
  const py::handle type = py::type::handle_of(object);
  if (type.is(torch->tensor)) return describe_tensor(object, owner);
  if (!type.is(torch->ndarray)) return std::nullopt;
  owner = py::reinterpret_borrow<py::object>(object);
  return describe_array(py::reinterpret_borrow<py::array>(object));
}

py::list build_leaves(Unpacked& parcel) {
  py::list leaves;
  std::vector<py::object> storages(parcel.regions.size() + 1);
  parcel.regions.emplace_back();  // Stands in for the region of an empty view.
  for (View& view : parcel.views) {
    const std::size_t region = std::min<std::size_t>(view.region, parcel.regions.size() - 1);
    leaves.append((view.tag & ~kDtypeMask) == kTensor
                      ? build_tensor(view, parcel.regions[region], storages[region])
                      : build_array(view, parcel.regions[region]));
  }
  return leaves;
}

bool stack_plain(const py::tuple& samples, py::handle out) {
  std::vector<py::object> storages(samples.size() + 1);
  const std::optional<View> whole = describe_tensor(out, storages.back());
  if (!whole || !whole->data || !whole->c_contiguous() || whole->shape.empty() ||
      whole->shape[0] != std::ssize(samples)) {
    return false;
  }
  std::vector<const std::byte*> sources;
  for (const py::handle sample : samples) {
    if (!py::type::handle_of(sample).is(torch->tensor)) return false;
    const std::optional<View> view = describe_tensor(sample, storages[sources.size()]);
    if (!view || view->tag != whole->tag || !view->c_contiguous() ||
        !std::ranges::equal(view->shape, std::span(whole->shape).subspan(1))) {
      return false;
    }
    sources.push_back(view->data);
  }
  const std::size_t total = whole->element_bytes();
  const std::size_t size = total / sources.size();
  without_gil([&] {
    for (std::size_t i = 0; i < sources.size(); ++i) {
      copy_for_peer(whole->data + i * size, sources[i], size, total);
    }
  });
  return true;
}

py::object tensor_of_ints(const py::tuple& numbers) {
  std::vector<std::int64_t> values;
  values.reserve(numbers.size());
  for (const py::handle number : numbers) {
    int overflow = 0;
    values.push_back(PyLong_AsLongLongAndOverflow(number.ptr(), &overflow));
    if (overflow != 0) return {};
  }
  const Torch& t = *torch;
  py::object tensor = call_with_keyword(t.empty, py::int_(values.size()), t.dtype_keyword, t.int64);
  std::byte* const data = own_memory(tensor);
  if (data == nullptr) return {};
  std::memcpy(data, values.data(), values.size() * sizeof(std::int64_t));
  return tensor;
}

py::object tensor_over(Bytes bytes, py::handle dtype, const std::vector<std::int64_t>& shape) {
  const std::optional<std::uint32_t> tag = tag_of(dtype);
  if (!tag) return py::none();
  View view;
  view.tag = *tag;
  view.item_size = torch->item_sizes[*tag];
  view.shape = shape;
  view.strides = view.compacted_strides();
  return tensor_on(std::move(bytes), view).first;
}

}  // namespace shmloader
