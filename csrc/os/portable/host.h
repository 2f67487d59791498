// What POSIX leaves open. darwin/ answers for macOS, and
// stand_in/ for Linux, where this back end is tested.
#pragma once

#include "os/process.h"
#include "os/shared_memory.h"

namespace shmloader {

// Makes sure that touching `range` of the object cannot fail. Returns 0 or an errno.
int allocate_pages(NativeHandle object, Range range);

// One call to madvise, which takes pages from the object and not just from one mapping of it.
// It is sure to work only for a single page: see Mapping::discard.
bool advise_free(std::span<std::byte> pages);

// Whether `process` is running, and has not called exec since it was forked.
bool runs_its_parents_program(ProcessId process);

}  // namespace shmloader
