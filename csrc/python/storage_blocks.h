#pragma once

#include "python/cpython.h"

namespace shmloader {

// Adds StorageSegment and StorageBlock to the module.
void bind_storage_blocks(py::module_& m);

}  // namespace shmloader
