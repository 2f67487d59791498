// Takes the place of darwin/ when the portable back end is tested on Linux, together with
// linux/futex.cpp and linux/process.cpp.
#include "os/portable/host.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>

namespace shmloader {

// The object is a file in /dev/shm, which can be full.
int allocate_pages(NativeHandle object, Range range) {
  int error = range.size == 0 ? 0 : EINTR;
  while (error == EINTR) {
    error =
        ::posix_fallocate(object, static_cast<off_t>(range.offset), static_cast<off_t>(range.size));
  }
  return error;
}

// For several pages, this does what macOS does in a new mapping: it succeeds, and frees nothing.
bool advise_free(std::span<std::byte> pages) {
  if (pages.size() > static_cast<std::size_t>(::sysconf(_SC_PAGESIZE))) return true;
  return ::madvise(pages.data(), pages.size(), MADV_REMOVE) == 0;
}

bool runs_its_parents_program(ProcessId process) {
  constexpr unsigned kForkedWithNoExec = 0x40;
  std::string stat;
  std::getline(std::ifstream("/proc/" + std::to_string(process) + "/stat"), stat);
  unsigned flags = 0;
  std::sscanf(stat.c_str() + (stat.rfind(')') + 1), " %*c %*d %*d %*d %*d %*d %u", &flags);
  return process_running(process) && (flags & kForkedWithNoExec);
}

}  // namespace shmloader
