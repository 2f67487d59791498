#pragma once

#include "python/cpython.h"

namespace shmloader {

// Adds `CacheStore`, the memory of a SharedCache, with its `CacheFlag` and `CacheWatch`.
void bind_cache(py::module_& m);

}  // namespace shmloader
