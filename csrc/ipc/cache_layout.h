// The table of a SharedCache: a header, and then entries and indices in the order of their making.
// A *place* is an offset in the table. A table of zeros is an empty cache. The layout is never
// stored.
#pragma once

#include <atomic>
#include <cstdint>

#include "ipc/bytes.h"

namespace shmloader {

// Where one value lies in the segment of values. Its first part is its *head*.
struct CachedValue {
  std::uint64_t offset;
  std::uint64_t size;
  std::uint64_t head_size;

  std::uint64_t end() const { return offset + size; }
};

// The key's bytes follow it. Once an entry is in the list, only `next` changes.
struct CacheEntry {
  std::atomic<std::uint64_t> next;  // The place of an entry whose hash is no smaller, or 0.
  std::uint32_t hash;
  std::uint32_t key_size;
  CachedValue value;
};

// An index is a word that holds a number of bits, and then a word for each value of so many top
// bits of a hash. That word is the place of an entry whose hash is lower than all such hashes.
using CacheIndexWord = std::uint64_t;

struct CacheHeader {
  CacheEntry start;                  // The list begins after it. It has the place 0, and no key.
  std::atomic<std::uint64_t> index;  // The place of the newest index, or 0.
  // The complement of the offset from which values have been given back. It only grows.
  std::atomic<std::uint64_t> cut;
  std::atomic<std::uint32_t> flags;
  std::atomic<std::uint64_t> readers;  // The processes that have ever read a value.

  // Bytes that writers have claimed, and those of them that the host has allocated.
  alignas(kLine) std::atomic<std::uint64_t> claimed;
  std::atomic<std::uint64_t> written;
  // How far each segment is taken. The table's count leaves out this header.
  std::atomic<std::uint64_t> table_used;
  std::atomic<std::uint64_t> values_used;
  std::atomic<std::uint64_t> items;
  std::atomic<std::uint64_t> indexed;  // `items` when a writer last set out to make an index.

  alignas(kLine) std::atomic<std::uint64_t> hits;
  std::atomic<std::uint64_t> misses;
};

}  // namespace shmloader
