// Shared memory, and mappings of it.
//
// A segment is *reserved* once, with a capacity, which costs no memory. A range of it is then
// *committed*, which means that the kernel allocates its pages, and may later be *discarded*.
// Callers commit every page before they touch it, so no access raises SIGBUS.
//
// A segment does not know which of its ranges are committed. Its users record that themselves, and
// tell their peers. A segment has no name, so it vanishes with its last handle and mapping.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "os/handle.h"

namespace shmloader {

// The unit in which segments are mapped and discarded. On Windows, that is 64 KiB. Elsewhere a test
// can ask for larger pages than the host has, through the variable _SHMLOADER_PAGE_BYTES.
std::size_t page_size();

inline std::size_t whole_pages(std::size_t size) {
  return (size + page_size() - 1) / page_size() * page_size();
}

// Whether even an untouched mapping counts against a limit, as it does under `ulimit -v`.
bool address_space_is_limited();

// Maps committed pages ahead of their use, many at a time.
void prefault(std::span<std::byte> pages);

// Asks for huge pages behind private memory. Only a hint. `pages` must start on a page boundary.
void prefer_huge_pages(std::span<std::byte> pages);

// Some bytes of a segment.
struct Range {
  std::size_t offset;
  std::size_t size;

  std::size_t end() const { return offset + size; }
};

// Owns a run of mapped addresses.
class Mapping {
 public:
  explicit Mapping(std::span<std::byte> pages, std::shared_ptr<const void> owner = {});
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return pages_.data(); }
  std::size_t size() const { return pages_.size(); }

  // As Segment::discard(), with no need for the handle. `range` counts from data().
  bool discard(Range range) const;
  // Passes some whole pages to a new Mapping, so that they stay mapped when this one is destroyed.
  // Where the system cannot split a mapping, they keep the whole segment.
  std::shared_ptr<Mapping> split_off(std::span<std::byte> pages);

  // How many Mapping objects this process has.
  static std::size_t count();

 private:
  std::span<std::byte> pages_;
  std::map<std::byte*, std::size_t> split_off_;
  std::shared_ptr<const void> owner_;  // On Windows, the view that these pages are a part of.
};

class Segment {
 public:
  // For open(), if the capacity is not known.
  static constexpr std::size_t kAnyCapacity = SIZE_MAX;

  // Makes a segment with nothing committed. On Linux, a `directory` makes it a nameless file there.
  static Segment reserve(std::size_t capacity, const std::optional<std::string>& directory = {});
  // Opens the first `capacity` bytes of a segment that exists, by duplicating its handle.
  static Segment open(NativeHandle other, std::size_t capacity = kAnyCapacity) {
    return {Handle::duplicate(other), capacity};
  }

  NativeHandle handle() const { return file_.get(); }
  std::size_t capacity() const { return capacity_; }

  // Commits a range that no other process is using. This is faster if `mapped` says where the range
  // is mapped. Throws HostError if the host refuses.
  void commit(Range range, std::byte* mapped = nullptr) const;
  // Commits the first `size` bytes of a segment that has no discarded gaps, keeping their contents.
  // Throws HostError if the host refuses, and then commits nothing.
  void commit_up_to(std::size_t size) const;

  // Gives the pages of `range` back to the host. Returns false if the host cannot take them. They
  // may keep their bytes for a while: only Linux clears them at once.
  bool discard(Range range) const;
  // The same for the last bytes that are committed. Some hosts, such as gVisor, can do only this.
  bool discard_end(Range last) const;

  // Asks the kernel how far the segment can be touched with no fault: on Linux, the file's length.
  // Check against this any offset that was read from shared memory. It is a bound, and says nothing
  // of how much is committed below it. The count may stop once it has `enough`.
  std::size_t accessible_bytes(std::size_t enough = SIZE_MAX) const;

  // `range` may reach past what is committed. Throws HostError if there are no addresses for it.
  std::shared_ptr<Mapping> map(Range range) const;
  std::shared_ptr<Mapping> map(std::size_t size) const { return map({0, size}); }
  // These copy, and leave no mapping. The first throws CorruptSegment if the bytes are not
  // accessible. The bytes that the second writes to must be committed.
  void read(std::size_t offset, std::span<std::byte> into) const;
  void write(std::size_t offset, std::span<const std::byte> from) const;

  // The next three remap `mapped`, which shows the segment from `offset` on, at the same address.
  // Other threads may go on using it meanwhile. Each returns false if the kernel refuses, which
  // only Linux does not always do.
  //
  // A write to `mapped` now stays in this process. An unwritten page still follows the segment.
  bool make_copy_on_write(std::size_t offset, std::span<std::byte> mapped) const;
  // The same, and every page is copied now, so none follows the segment.
  bool make_private(std::size_t offset, std::span<std::byte> mapped) const;
  // Undoes either of the two, and drops what was written since.
  bool make_shared(std::size_t offset, std::span<std::byte> mapped) const;

 private:
  struct View;

  Segment(Handle file, std::size_t capacity);

  Handle file_;
  std::size_t capacity_;
  std::shared_ptr<View> view_;  // Only on Windows, which does everything through a mapping.
};

}  // namespace shmloader
