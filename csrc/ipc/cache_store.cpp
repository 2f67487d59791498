#include "ipc/cache_store.h"

#include <bit>
#include <functional>
#include <new>

namespace shmloader {
namespace {

constexpr unsigned kHashBits = 32;
constexpr std::uint64_t kItemsWorthAnIndex = 16;

std::size_t index_bytes(unsigned bits) {
  return ((std::size_t{1} << bits) + 1) * sizeof(CacheIndexWord);
}

std::uint64_t top_bits(std::uint64_t hash, std::uint64_t bits) {
  return hash >> (kHashBits - bits);
}

std::size_t entry_bytes(std::size_t key_size) {
  return round_up(sizeof(CacheEntry) + key_size, alignof(CacheEntry));
}

void advance_to(std::atomic<std::uint64_t>& word, std::uint64_t least) {
  std::uint64_t seen = word.load(std::memory_order_seq_cst);
  while (seen < least && !word.compare_exchange_weak(seen, least, std::memory_order_seq_cst)) {
  }
}

// The address of a range that was read from shared memory. `bound` spares most system calls.
std::byte* checked_address(const Segment& segment, const Mapping& mapping,
                           std::atomic<std::size_t>& bound, Range range) {
  const auto fits = [&](std::size_t size) {
    return range.offset <= size && range.size <= size - range.offset;
  };
  if (!fits(mapping.size())) throw CorruptSegment("some of a cache lies outside its segment");
  if (!fits(bound.load(std::memory_order_relaxed))) {
    const std::size_t now = segment.accessible_bytes(range.end());
    if (!fits(now)) throw CorruptSegment("some of a cache lies past its segment's end");
    bound.store(now, std::memory_order_relaxed);
  }
  return mapping.data() + range.offset;
}

}  // namespace

CacheStore::Key CacheStore::Key::of(std::string_view bytes) {
  if (bytes.size() > UINT32_MAX) throw std::length_error("a key must be under 4 GiB");
  // The product's top bits depend on all the bits of the library's hash.
  const std::uint64_t mixed = std::hash<std::string_view>{}(bytes) * 0x9e3779b97f4a7c15;
  return {bytes, static_cast<std::uint32_t>(mixed >> (64 - kHashBits))};
}

CacheStore::CacheStore(Segment table, Segment values, std::size_t max_bytes)
    : table_(std::move(table)),
      values_(std::move(values)),
      max_bytes_(max_bytes),
      table_mapping_(table_.map(table_.capacity())),
      values_mapping_(address_space_is_limited() ? nullptr : values_.map(max_bytes)),
      header_(*reinterpret_cast<CacheHeader*>(bytes_at(0, kHeaderBytes))) {}

std::byte* CacheStore::bytes_at(std::uint64_t place, std::uint64_t size) const {
  if (place % alignof(CacheEntry) != 0) throw CorruptSegment("a cache's entry is not aligned");
  return checked_address(table_, *table_mapping_, table_bound_, {place, size});
}

CacheEntry& CacheStore::entry_at(std::uint64_t place) const {
  return *reinterpret_cast<CacheEntry*>(bytes_at(place, sizeof(CacheEntry)));
}

CacheEntry& CacheStore::start_for(std::uint32_t hash) const {
  const auto word_at = [&](std::uint64_t place) {
    return *reinterpret_cast<const CacheIndexWord*>(bytes_at(place, sizeof(CacheIndexWord)));
  };
  // Acquires what write_index() released.
  const std::uint64_t index = header_.index.load(std::memory_order_acquire);
  if (index == 0) return header_.start;
  const CacheIndexWord bits = word_at(index);
  if (bits > kHashBits) throw CorruptSegment("a cache's index has an impossible size");
  return entry_at(word_at(index + (1 + top_bits(hash, bits)) * sizeof(CacheIndexWord)));
}

// Returns the link to the first entry after `from` for which `goes_past(entry, place)` is false,
// or else the list's last link.
template <class Visit>
CacheStore::Link CacheStore::walk(CacheEntry& from, Visit goes_past) const {
  CacheEntry* at = &from;
  for (std::size_t steps = 0;; ++steps) {
    // Acquires what publish() released.
    const std::uint64_t place = at->next.load(std::memory_order_acquire);
    if (place == 0) return {at, 0};
    CacheEntry& next = entry_at(place);
    if (!goes_past(next, place)) return {at, place};
    if (steps > header_.table_used.load(std::memory_order_relaxed) / sizeof(CacheEntry)) {
      throw CorruptSegment("a cache's entries form a loop");
    }
    at = &next;
  }
}

// Goes on from `link.from`. If the key has no entry, `link` is then where one belongs. That is
// after all entries of the same hash, so two writers of one key contend for one link.
const CacheEntry* CacheStore::search(Key key, Link& link) const {
  const CacheEntry* found = nullptr;
  link = walk(*link.from, [&](const CacheEntry& entry, std::uint64_t place) {
    if (entry.hash == key.hash && entry.key_size == key.bytes.size()) {
      const std::byte* const bytes = bytes_at(place + sizeof entry, key.bytes.size());
      if (key.bytes == std::string_view(reinterpret_cast<const char*>(bytes), key.bytes.size())) {
        found = &entry;
      }
    }
    return !found && entry.hash <= key.hash;
  });
  return found;
}

std::optional<CachedValue> CacheStore::find(Key key) const {
  Link link{&start_for(key.hash), 0};
  const CacheEntry* const entry = search(key, link);
  if (!entry) return std::nullopt;
  const CachedValue value = entry->value;
  if (value.head_size > value.size || value.size > max_bytes_ ||
      value.offset > max_bytes_ - value.size) {
    throw CorruptSegment("a cached value lies outside its segment");
  }
  return value.end() <= kept() ? std::optional(value) : std::nullopt;
}

bool CacheStore::read(std::size_t offset, std::span<std::byte> into) const {
  const Range range{offset, into.size()};
  if (reads_through_mapping()) {
    std::copy_n(checked_address(values_, *values_mapping_, values_bound_, range), range.size,
                into.data());
  } else {
    values_.read(offset, into);
  }
  return is_kept(range);
}

bool CacheStore::reads_through_mapping() const {
  if (reader_.exchange(this_process(), std::memory_order_relaxed) != this_process()) {
    const std::uint64_t earlier = header_.readers.fetch_add(1, std::memory_order_relaxed);
    uses_mapping_.store(values_mapping_ && earlier < kMappingReaders, std::memory_order_relaxed);
  }
  return uses_mapping_.load(std::memory_order_relaxed);
}

// Call this after reading or writing values. give_back() moves the cut before it frees anything, so
// if that access met freed bytes, the cut shows it now.
bool CacheStore::is_kept(Range used) const {
  // A write that releases, and not a load, so that it cannot come before the access.
  if (used.end() <= ~header_.cut.fetch_add(0, std::memory_order_seq_cst)) return true;
  discard_past_cut(used.end());  // The access may have allocated those pages again.
  return false;
}

// The segment keeps its length, or a reader's mapping would fault.
void CacheStore::discard_past_cut(std::size_t end) const {
  const std::size_t from = whole_pages(kept()), to = whole_pages(end);
  if (from < to) values_.discard({from, to - from});
}

std::size_t CacheStore::add(Key key, Parts value, std::size_t allowed) {
  if (header_.flags.load(std::memory_order_relaxed) & kStopped) return 0;
  if (const std::size_t wanted = index_if_due(allowed)) return wanted;
  Link link{&start_for(key.hash), 0};
  if (search(key, link)) return 0;

  std::size_t value_size = 0;
  for (const auto part : value) value_size += part.size();
  const std::size_t size = entry_bytes(key.bytes.size()) + value_size;
  if (const std::size_t wanted = claim(size, std::min(allowed, max_bytes_))) {
    return wanted <= max_bytes_ ? wanted : 0;
  }
  const CachedValue stored = write_value(value, value_size);
  if (!is_kept({stored.offset, stored.size})) return 0;
  const std::uint64_t place = write_entry(key, stored);
  header_.written.fetch_add(size, std::memory_order_relaxed);
  publish(key, place, link);
  return 0;
}

// Returns 0, or else the total that was over the limit.
std::uint64_t CacheStore::claim(std::size_t size, std::size_t limit) {
  std::uint64_t claimed = header_.claimed.load(std::memory_order_relaxed);
  while (claimed + size <= limit) {
    if (header_.claimed.compare_exchange_weak(claimed, claimed + size, std::memory_order_relaxed)) {
      return 0;
    }
  }
  return claimed + size;
}

// Here and in write_value(), the commit is of the writer's own bytes, and not of whole pages. A
// commit may clear its range, and the rest of a page is another writer's.
std::uint64_t CacheStore::allocate_in_table(std::size_t size) {
  const std::uint64_t place =
      kHeaderBytes + header_.table_used.fetch_add(size, std::memory_order_relaxed);
  table_.commit({place, size});
  return place;
}

CachedValue CacheStore::write_value(Parts parts, std::size_t size) {
  const std::uint64_t offset = header_.values_used.fetch_add(size, std::memory_order_relaxed);
  values_.commit({offset, size});
  std::uint64_t at = offset;
  for (const auto part : parts) {
    values_.write(at, part);
    at += part.size();
  }
  return {offset, size, parts.empty() ? 0 : parts.front().size()};
}

std::uint64_t CacheStore::write_entry(Key key, CachedValue value) {
  const std::size_t size = entry_bytes(key.bytes.size());
  const std::uint64_t place = allocate_in_table(size);
  std::byte* const bytes = bytes_at(place, size);
  new (bytes) CacheEntry{{0}, key.hash, static_cast<std::uint32_t>(key.bytes.size()), value};
  key.bytes.copy(reinterpret_cast<char*>(bytes + sizeof(CacheEntry)), key.bytes.size());
  return place;
}

void CacheStore::publish(Key key, std::uint64_t place, Link link) {
  CacheEntry& entry = entry_at(place);
  do {
    entry.next.store(link.to, std::memory_order_relaxed);
    // Releases the entry and its value to walk().
    if (link.from->next.compare_exchange_strong(link.to, place, std::memory_order_release,
                                                std::memory_order_relaxed)) {
      header_.items.fetch_add(1, std::memory_order_relaxed);
      return;
    }
  } while (!search(key, link));
}

// Returns as add() does.
std::size_t CacheStore::index_if_due(std::size_t allowed) {
  std::uint64_t indexed = header_.indexed.load(std::memory_order_relaxed);
  const std::uint64_t items = header_.items.load(std::memory_order_relaxed);
  if (items < std::max(2 * indexed, kItemsWorthAnIndex)) return 0;
  const unsigned bits = std::min(static_cast<unsigned>(std::bit_width(items)) - 1, kHashBits);
  const std::size_t size = index_bytes(bits);
  if (const std::size_t wanted = claim(size, std::min(allowed, max_bytes_))) {
    return wanted <= max_bytes_ ? wanted : 0;
  }
  if (header_.indexed.compare_exchange_strong(indexed, items, std::memory_order_relaxed)) {
    write_index(bits);
    header_.written.fetch_add(size, std::memory_order_relaxed);
  } else {
    header_.claimed.fetch_sub(size, std::memory_order_relaxed);  // Another writer makes it.
  }
  return 0;
}

void CacheStore::write_index(unsigned bits) {
  const std::uint64_t index = allocate_in_table(index_bytes(bits));
  auto* const words = reinterpret_cast<CacheIndexWord*>(bytes_at(index, index_bytes(bits)));
  words[0] = bits;
  const std::span starts(words + 1, std::size_t{1} << bits);
  std::uint64_t filled = 0, previous = 0;
  walk(header_.start, [&](const CacheEntry& entry, std::uint64_t place) {
    while (filled <= top_bits(entry.hash, bits)) starts[filled++] = previous;
    previous = place;
    return true;
  });
  while (filled < starts.size()) starts[filled++] = previous;
  advance_to(header_.index, index);  // Releases the index to start_for().
}

std::size_t CacheStore::give_back(std::size_t size) {
  const std::uint64_t end = std::min(header_.values_used.load(std::memory_order_relaxed), kept());
  const std::uint64_t freed = std::min<std::uint64_t>(size, end), from = end - freed;
  if (freed == 0) return 0;
  raise(kStopped);
  advance_to(header_.cut, ~from);
  discard_past_cut(end);
  return freed;
}

CacheStore::Counts CacheStore::counts() const {
  const auto load = [](const auto& word) { return word.load(std::memory_order_relaxed); };
  Counts now{load(header_.hits), load(header_.misses), load(header_.items), written()};
  if (has_given_back()) {
    const std::uint64_t end = kept();
    now.items = 0;
    now.bytes = load(header_.table_used) + end;
    walk(header_.start, [&](const CacheEntry& entry, std::uint64_t) {
      now.items += entry.value.end() <= end;
      return true;
    });
  }
  return now;
}

}  // namespace shmloader
