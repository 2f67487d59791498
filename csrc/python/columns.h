// The walk of torch's default_collate over nested samples. For a small batch, that walk takes
// longer in Python than the stacking does.
#pragma once

#include "python/cpython.h"

namespace shmloader {

// Turns samples that are exact tuples, lists and dicts into one such nest of columns, and puts
// `collate_other(column)` in each one's place. Uneven samples go to `collate_other` as they are.
py::object collate_columns(py::handle samples, py::handle collate_other);

}  // namespace shmloader
