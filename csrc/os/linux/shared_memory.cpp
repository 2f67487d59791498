// A segment is a sparse file, which a commit lengthens. So `ulimit -f` limits only what is in use.
#include "os/shared_memory.h"

#include <fcntl.h>
#include <linux/memfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "os/posix/pages.h"
#include "os/system.h"

namespace shmloader {
namespace {

// Both return 0 or an errno.
int write_zeros(int fd, off_t from, off_t to) {
  static const char zeros[16 << 10] = {};
  while (from < to) {
    const auto size = std::min(sizeof zeros, static_cast<std::size_t>(to - from));
    const ssize_t n = ::pwrite(fd, zeros, size, from);
    if (n < 0 && errno != EINTR) return errno;
    if (n > 0) from += n;
  }
  return 0;
}

int allocate(int fd, Range range) {
  // tmpfs undoes a whole call when a signal interrupts it. Under a profiler's timer, a long call
  // would start over for ever.
  constexpr off_t kStep = 2 << 20;
  for (auto from = static_cast<off_t>(range.offset), to = static_cast<off_t>(range.end());
       from < to;) {
    if (::fallocate(fd, 0, from, std::min(kStep, to - from)) == 0) {
      from += kStep;
    } else if (errno != EINTR) {
      const bool unsupported = errno == EOPNOTSUPP || errno == ENOSYS || errno == EPERM;
      return unsupported ? write_zeros(fd, from, to) : errno;
    }
  }
  return 0;
}

bool remap(int fd, std::size_t offset, std::span<std::byte> mapped, int sharing) {
  check_whole_pages({offset, mapped.size()});
  return ::mmap(mapped.data(), mapped.size(), PROT_READ | PROT_WRITE, sharing | MAP_FIXED, fd,
                static_cast<off_t>(offset)) != MAP_FAILED;
}

}  // namespace

constinit const SystemTraits kSystem{
    .back_end = "linux", .private_after_fork = true, .splits_mappings = true};

void prefault(std::span<std::byte> pages) {
  // A read fault also maps the neighbouring pages, and writable. A write fault maps only its own.
  constexpr std::size_t kFaultAroundBytes = 64 << 10;
  for (std::size_t at = 0; at < pages.size(); at += kFaultAroundBytes) {
    [[maybe_unused]] const std::byte byte = *static_cast<volatile std::byte*>(&pages[at]);
  }
}

void prefer_huge_pages(std::span<std::byte> pages) {
  ::madvise(pages.data(), pages.size(), MADV_HUGEPAGE);
}

bool Mapping::discard(Range range) const {
  check_whole_pages(range);
  return ::madvise(data() + range.offset, range.size, MADV_REMOVE) == 0;
}

Segment Segment::reserve(std::size_t capacity, const std::optional<std::string>& directory) {
  if (!directory) {
    const long fd = ::syscall(SYS_memfd_create, "shmloader", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    return {Handle::opened(static_cast<int>(fd), "memfd_create"), capacity};
  }
  Handle file(::open(directory->c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (!file) {
    std::string path = *directory + "/shmloader-XXXXXX";
    file = Handle::opened(::mkostemp(path.data(), O_CLOEXEC), "open");
    ::unlink(path.c_str());
  }
  return {std::move(file), capacity};
}

void Segment::commit(Range range, std::byte* mapped) const {
  if (range.end() > capacity_) throw HostError("a commit reaches past the segment's capacity");
  check_file_size_limit(range.end());
  // fallocate holds the file's lock, so workers would take turns. With a mapping, fallocate only
  // lengthens the file by its last page, and madvise allocates the rest.
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  if (mapped && allocate(handle(), {range.end() - page_size(), page_size()}) == 0 &&
      ::madvise(mapped, range.size, kPopulateWrite) == 0) {
    return;
  }
  if (const int error = allocate(handle(), range)) {
    discard(range);
    throw HostError::from_code("fallocate", error);
  }
}

void Segment::commit_up_to(std::size_t size) const {
  const std::size_t length = accessible_bytes();
  try {
    if (size > length) commit({length, size - length});
  } catch (const HostError&) {
    discard_end({length, size - length});
    throw;
  }
}

bool Segment::discard(Range range) const {
  return ::fallocate(handle(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                     static_cast<off_t>(range.offset), static_cast<off_t>(range.size)) == 0;
}

bool Segment::discard_end(Range last) const {
  return ::ftruncate(handle(), static_cast<off_t>(last.offset)) == 0;
}

void Segment::read(std::size_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t n = ::pread(handle(), into.data(), into.size(), static_cast<off_t>(offset));
    if (n == 0) throw CorruptSegment("its file was cut short");
    if (n < 0 && errno == EINTR) continue;
    if (n < 0) throw HostError::from_last_call("pread");
    offset += static_cast<std::size_t>(n);
    into = into.subspan(static_cast<std::size_t>(n));
  }
}

void Segment::write(std::size_t offset, std::span<const std::byte> from) const {
  while (!from.empty()) {
    const ssize_t n = ::pwrite(handle(), from.data(), from.size(), static_cast<off_t>(offset));
    if (n < 0 && errno == EINTR) continue;
    if (n < 0) throw HostError::from_last_call("pwrite");
    offset += static_cast<std::size_t>(n);
    from = from.subspan(static_cast<std::size_t>(n));
  }
}

bool Segment::make_copy_on_write(std::size_t offset, std::span<std::byte> mapped) const {
  if (remap(handle(), offset, mapped, MAP_PRIVATE)) return true;
  make_shared(offset, mapped);  // The failed call may have unmapped the addresses.
  return false;
}

bool Segment::make_private(std::size_t offset, std::span<std::byte> mapped) const {
  if (!make_copy_on_write(offset, mapped)) return false;
  const auto real_page_size = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  // Write each page's first byte back unchanged. An atomic OR of 0 would not do: Clang 10 to 16
  // turn that into a load.
  for (std::size_t at = 0; at < mapped.size(); at += real_page_size) {
    auto* const byte = reinterpret_cast<volatile char*>(&mapped[at]);
    char seen = __atomic_load_n(byte, __ATOMIC_RELAXED);
    // If the exchange fails, another thread has written to the page, which copied it too.
    __atomic_compare_exchange_n(byte, &seen, seen, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }
  return true;
}

bool Segment::make_shared(std::size_t offset, std::span<std::byte> mapped) const {
  return remap(handle(), offset, mapped, MAP_SHARED);
}

}  // namespace shmloader
