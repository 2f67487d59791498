#pragma once

#include <functional>

namespace shmloader {

// Returns a function that writes the stack of every Python thread to `report_fd`, then a NUL.
// faulthandler must be registered to write there on `signal`. The function is for a thread that
// Python does not know, and it interrupts no system call of any other.
std::function<void()> make_stack_probe(int signal, int report_fd);

}  // namespace shmloader
