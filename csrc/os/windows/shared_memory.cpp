// A segment is a SEC_RESERVE section, which the paging file backs. It is mapped once, whole, and
// each Mapping is a part of that view.
//
// Windows cannot decommit a section's pages. A discard lets it drop their bytes, but they count
// against the commit limit until the section is gone. So a gap would save nothing, and we always
// commit a section from its start: if one page is accessible, so is every page before it.
#include "os/shared_memory.h"

#include <algorithm>
#include <atomic>

#include "os/system.h"
#include "os/windows/win32.h"

namespace shmloader {
namespace {

std::atomic<std::size_t> mapping_count{0};

DWORD high_half(std::uint64_t number) { return static_cast<DWORD>(number >> 32); }
DWORD low_half(std::uint64_t number) { return static_cast<DWORD>(number); }

std::byte* map_whole(NativeHandle section) {
  void* const address = ::MapViewOfFile(to_win32(section), FILE_MAP_WRITE, 0, 0, 0);
  if (!address) throw HostError::from_last_call("MapViewOfFile");
  return static_cast<std::byte*>(address);
}

bool reset(std::byte* pages, std::size_t size) {
  if (size == 0) return true;
  if (!::VirtualAlloc(pages, size, MEM_RESET, PAGE_READWRITE)) return false;
  ::VirtualUnlock(pages, size);  // Pages that are not locked leave the working set.
  return true;
}

}  // namespace

constinit const SystemTraits kSystem{
    .back_end = "windows", .private_after_fork = true, .splits_mappings = false};

std::size_t page_size() {
  static const std::size_t size = [] {
    SYSTEM_INFO system{};
    ::GetSystemInfo(&system);
    return system.dwAllocationGranularity;
  }();
  return size;
}

bool address_space_is_limited() { return false; }
void prefault(std::span<std::byte>) {}
void prefer_huge_pages(std::span<std::byte>) {}

Mapping::Mapping(std::span<std::byte> pages, std::shared_ptr<const void> owner)
    : pages_(pages), owner_(std::move(owner)) {
  mapping_count.fetch_add(1, std::memory_order_relaxed);
}

Mapping::~Mapping() { mapping_count.fetch_sub(1, std::memory_order_relaxed); }

std::size_t Mapping::count() { return mapping_count.load(std::memory_order_relaxed); }

bool Mapping::discard(Range range) const { return reset(data() + range.offset, range.size); }

std::shared_ptr<Mapping> Mapping::split_off(std::span<std::byte> pages) {
  return std::make_shared<Mapping>(pages, owner_);
}

struct Segment::View {
  explicit View(NativeHandle section) : data(map_whole(section)) {}
  ~View() { ::UnmapViewOfFile(data); }

  std::byte* const data;
  std::atomic<std::size_t> committed{0};  // A lower bound, as another process may commit more.
};

Segment::Segment(Handle file, std::size_t capacity)
    : file_(std::move(file)), capacity_(capacity), view_(std::make_shared<View>(file_.get())) {}

Segment Segment::reserve(std::size_t capacity, const std::optional<std::string>&) {
  // One page more, as Wine does not record a commit that reaches a section's end.
  const std::size_t size = whole_pages(capacity) + page_size();
  const HANDLE section =
      ::CreateFileMappingW(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE | SEC_RESERVE,
                           high_half(size), low_half(size), nullptr);
  return {Handle::opened(from_win32(section), "CreateFileMapping"), capacity};
}

// Asking about the pages that are not committed would scan all of them.
std::size_t Segment::accessible_bytes(std::size_t enough) const {
  std::size_t size = view_->committed.load(std::memory_order_relaxed);
  MEMORY_BASIC_INFORMATION next{};
  while (size < enough && ::VirtualQuery(view_->data + size, &next, sizeof next) &&
         next.AllocationBase == view_->data && next.State == MEM_COMMIT) {
    size += next.RegionSize;
  }
  view_->committed.store(size, std::memory_order_relaxed);
  return size;
}

void Segment::commit(Range range, std::byte*) const { commit_up_to(range.end()); }

void Segment::commit_up_to(std::size_t size) const {
  if (size > capacity_) throw HostError("a commit reaches past the segment's capacity");
  const std::size_t from = view_->committed.load(std::memory_order_relaxed), to = whole_pages(size);
  if (to <= from) return;
  if (!::VirtualAlloc(view_->data + from, to - from, MEM_COMMIT, PAGE_READWRITE)) {
    throw HostError::from_last_call("VirtualAlloc");
  }
  view_->committed.store(to, std::memory_order_relaxed);
}

bool Segment::discard(Range range) const {
  const std::size_t end = std::min(range.end(), accessible_bytes(range.end()));
  return range.offset >= end || reset(view_->data + range.offset, end - range.offset);
}

bool Segment::discard_end(Range last) const {
  const std::size_t from = whole_pages(last.offset), to = whole_pages(last.end());
  return from == to || discard({from, to - from});
}

std::shared_ptr<Mapping> Segment::map(Range range) const {
  return std::make_shared<Mapping>(std::span(view_->data + range.offset, range.size), view_);
}

void Segment::read(std::size_t offset, std::span<std::byte> into) const {
  const std::size_t size = accessible_bytes(offset + into.size());
  if (offset > size || into.size() > size - offset) {
    throw CorruptSegment("some bytes lie past its end");
  }
  std::copy_n(view_->data + offset, into.size(), into.data());
}

void Segment::write(std::size_t offset, std::span<const std::byte> from) const {
  std::copy_n(from.data(), from.size(), view_->data + offset);
}

bool Segment::make_copy_on_write(std::size_t, std::span<std::byte>) const { return false; }
bool Segment::make_private(std::size_t, std::span<std::byte>) const { return false; }
bool Segment::make_shared(std::size_t, std::span<std::byte>) const { return false; }

}  // namespace shmloader
