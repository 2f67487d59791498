// The memory of a SharedCache: a map from bytes to bytes, which any number of processes and threads
// read and add to at once.
//
// All entries are in one linked list, in the order of their hashes. A writer fills in its entry and
// its value, and then links the entry with one compare-and-swap. There is no lock, and no entry is
// ever unlinked. So a writer that is killed loses only the bytes that it had claimed.
//
// An index says where in the list to start, which makes a look-up take constant time. It is never
// changed: a writer makes a new one whenever the entries have doubled. An old index stays right,
// and only gives a longer walk.
//
// Values have a segment of their own, so that they can be given back while the list stays whole.
// They are always copied out, and a reader checks after its copy that they were still there.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "ipc/cache_layout.h"
#include "os/fork.h"

namespace shmloader {

class CacheStore {
 public:
  static constexpr std::size_t kHeaderBytes = sizeof(CacheHeader);
  // A copy from a mapping takes a third of the time of a read by the kernel. But it costs each
  // process page tables, of 0.2% of the values. So only the first readers use their mapping.
  static constexpr std::uint64_t kMappingReaders = 32;

  struct Key {
    static Key of(std::string_view bytes);

    std::string_view bytes;
    std::uint32_t hash;
  };
  // The first is the head.
  using Parts = std::span<const std::span<const std::byte>>;

  struct Counts {
    std::uint64_t hits, misses, items, bytes;
  };

  // Each is raised once for all processes, and stays up.
  enum Flag : std::uint32_t { kStopped = 1, kToldOfGivingBack = 2, kSawRandomDraw = 4 };

  // The table's header must be committed. Entries, values and indices take at most `max_bytes`.
  CacheStore(Segment table, Segment values, std::size_t max_bytes);

  NativeHandle table_handle() const { return table_.handle(); }
  NativeHandle values_handle() const { return values_.handle(); }

  std::optional<CachedValue> find(Key key) const;
  // Copies some of a value. Returns false if those bytes have been given back.
  bool read(std::size_t offset, std::span<std::byte> into) const;

  // Adds an entry, unless the key has one, the entry would pass `max_bytes`, or the store has
  // stopped. Returns 0 in all those cases. If the store would grow past `allowed` bytes, this adds
  // nothing, and returns the size that the caller has to allow. Throws HostError if the host
  // refuses the memory.
  std::size_t add(Key key, Parts value, std::size_t allowed);
  // The bytes that the host has allocated for sure. Writers may have claimed more.
  std::size_t written() const { return header_.written.load(std::memory_order_relaxed); }

  // Stops the store, and frees up to `size` bytes of its newest values. Returns how many.
  std::size_t give_back(std::size_t size);
  bool has_given_back() const { return kept() != UINT64_MAX; }

  // Returns true to the one caller that raised it.
  bool raise(Flag flag) {
    return !(header_.flags.fetch_or(flag, std::memory_order_relaxed) & flag);
  }
  void count(bool is_hit) {
    (is_hit ? header_.hits : header_.misses).fetch_add(1, std::memory_order_relaxed);
  }
  Counts counts() const;

 private:
  // Two neighbours in the list, as they were at one moment.
  struct Link {
    CacheEntry* from;
    std::uint64_t to;
  };

  std::byte* bytes_at(std::uint64_t place, std::uint64_t size) const;
  CacheEntry& entry_at(std::uint64_t place) const;
  CacheEntry& start_for(std::uint32_t hash) const;
  template <class Visit>
  Link walk(CacheEntry& from, Visit goes_past) const;
  const CacheEntry* search(Key key, Link& link) const;

  std::uint64_t kept() const { return ~header_.cut.load(std::memory_order_seq_cst); }
  bool reads_through_mapping() const;
  bool is_kept(Range used) const;
  void discard_past_cut(std::size_t end) const;
  std::uint64_t claim(std::size_t size, std::size_t limit);
  std::uint64_t allocate_in_table(std::size_t size);
  CachedValue write_value(Parts parts, std::size_t size);
  std::uint64_t write_entry(Key key, CachedValue value);
  void publish(Key key, std::uint64_t place, Link link);
  std::size_t index_if_due(std::size_t allowed);
  void write_index(unsigned bits);

  Segment table_, values_;
  std::size_t max_bytes_;
  std::shared_ptr<Mapping> table_mapping_;
  std::shared_ptr<Mapping> values_mapping_;  // Null under `ulimit -v`.
  // How far each mapping can be touched. These may be out of date.
  mutable std::atomic<std::size_t> table_bound_{0}, values_bound_{0};
  CacheHeader& header_;
  mutable std::atomic<ProcessId> reader_{0};  // The process for which the next field holds.
  mutable std::atomic<bool> uses_mapping_{false};
};

}  // namespace shmloader
