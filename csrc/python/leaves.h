// Plain tensors and NumPy arrays, to and from views. torch is reached through its Python API
// alone, so one build serves every version of it.
#pragma once

#include "core/parcel.h"
#include "python/cpython.h"

namespace shmloader {

// Must precede all else here. `dtypes` maps each of torch's to NumPy's, or to None. A dtype travels
// as its position there.
void bind_torch(const py::dict& dtypes);

// Returns nothing unless `object` is an exact Tensor or ndarray that its bytes, dtype, shape and
// strides describe in full. Sets `owner` to the object that keeps the bytes where they are.
std::optional<View> describe_leaf(py::handle object, py::object& owner);

// A tensor or array for each view.
py::list build_leaves(Unpacked& parcel);

// Does torch.stack(samples, out=out) and returns true, if that is nothing but one copy of bytes
// for each sample. It is for an `out` too large for the cache, where it is about twice as fast.
bool stack_plain(const py::tuple& samples, py::handle out);

// torch.tensor(numbers) for exact ints, at a quarter of its cost. Null if it must be torch's.
py::object tensor_of_ints(const py::tuple& numbers);

// A contiguous tensor over all of `bytes`. None for a quantized dtype.
py::object tensor_over(Bytes bytes, py::handle dtype, const std::vector<std::int64_t>& shape);

}  // namespace shmloader
