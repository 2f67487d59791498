// A segment is an unlinked shm_open object. This file does only what macOS allows with one: it is
// sized once, it is read and written only through mappings, and those are all shared.
#include "os/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "os/portable/host.h"
#include "os/posix/pages.h"
#include "os/system.h"

namespace shmloader {
namespace {

Handle new_object() {
  static std::atomic<unsigned> made{0};
  for (;;) {
    // macOS allows 31 characters.
    const std::string name = "/shmloader-" + std::to_string(::getpid()) + "-" +
                             std::to_string(made.fetch_add(1, std::memory_order_relaxed));
    const int fd = ::shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
    if (fd < 0 && errno == EEXIST) continue;
    Handle object = Handle::opened(fd, "shm_open");
    ::shm_unlink(name.c_str());
    return object;
  }
}

// Calls `use` with the address of some bytes, which are mapped only for that long.
template <class Use>
void with_bytes(const Segment& segment, Range bytes, Use use) {
  if (bytes.size == 0) return;
  const std::size_t size = segment.accessible_bytes(), lead = bytes.offset % page_size();
  if (bytes.offset > size || bytes.size > size - bytes.offset) {
    throw CorruptSegment("some bytes lie past its end");
  }
  use(segment.map({bytes.offset - lead, lead + bytes.size})->data() + lead);
}

}  // namespace

constinit const SystemTraits kSystem{
    .back_end = "portable", .private_after_fork = false, .splits_mappings = true};

void prefault(std::span<std::byte>) {}
void prefer_huge_pages(std::span<std::byte>) {}

// One call for each of the host's pages. Given several, Apple silicon marks as clean only those
// that are in this mapping's page table, and the others are never freed. Given one, xnu's
// vm_object_deactivate_pages looks the page up in the object, whichever process wrote it.
bool Mapping::discard(Range range) const {
  check_whole_pages(range);
  const auto step = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  for (std::size_t at = range.offset; at < range.end(); at += step) {
    if (!advise_free({data() + at, step})) return false;
  }
  return true;
}

Segment Segment::reserve(std::size_t capacity, const std::optional<std::string>&) {
  const std::size_t size = whole_pages(capacity);
  check_file_size_limit(size);
  Handle object = new_object();
  if (::ftruncate(object.get(), static_cast<off_t>(size)) != 0) {
    throw HostError::from_last_call("ftruncate");
  }
  return {std::move(object), capacity};
}

void Segment::commit(Range range, std::byte*) const {
  if (range.end() > capacity_) throw HostError("a commit reaches past the segment's capacity");
  if (const int error = allocate_pages(handle(), range)) {
    throw HostError::from_code("allocating shared memory", error);
  }
}

void Segment::commit_up_to(std::size_t size) const { commit({0, size}); }

bool Segment::discard(Range range) const {
  try {
    return map(range)->discard({0, range.size});
  } catch (const HostError&) {
    return false;
  }
}

bool Segment::discard_end(Range last) const {
  const std::size_t from = whole_pages(last.offset), to = whole_pages(last.end());
  return from == to || discard({from, to - from});
}

void Segment::read(std::size_t offset, std::span<std::byte> into) const {
  with_bytes(*this, {offset, into.size()},
             [&](const std::byte* bytes) { std::copy_n(bytes, into.size(), into.data()); });
}

void Segment::write(std::size_t offset, std::span<const std::byte> from) const {
  with_bytes(*this, {offset, from.size()},
             [&](std::byte* bytes) { std::copy_n(from.data(), from.size(), bytes); });
}

bool Segment::make_copy_on_write(std::size_t, std::span<std::byte>) const { return false; }
bool Segment::make_private(std::size_t, std::span<std::byte>) const { return false; }
bool Segment::make_shared(std::size_t, std::span<std::byte>) const { return false; }

}  // namespace shmloader
