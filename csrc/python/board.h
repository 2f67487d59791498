// Both sides of the board, for Python.
#pragma once

#include "python/cpython.h"

namespace shmloader {

void bind_board(py::module_& m);

}  // namespace shmloader
