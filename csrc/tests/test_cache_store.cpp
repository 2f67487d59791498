// A SharedCache's memory: writers that race or are killed, its bounds, and a table that is corrupt.
#include <filesystem>
#include <fstream>

#include "ipc/cache_watch.h"
#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

struct TestCache {
  explicit TestCache(std::size_t most = 64 * MiB)
      : table(committed(CacheStore::kHeaderBytes, most + pages(1))),
        values(committed(0, most)),
        store(Segment::open(table.handle(), table.capacity()), Segment::open(values.handle(), most),
              most) {}

  // With `hash`, all keys collide.
  CacheStore::Key key(const std::string& name) const {
    return hash ? CacheStore::Key{name, *hash} : CacheStore::Key::of(name);
  }

  std::size_t add(std::size_t number, std::size_t size, std::size_t allowed = SIZE_MAX) {
    const Bytes value = pattern(number, size);
    const std::span<const std::byte> parts[] = {value.span().first(size / 3),
                                                value.span().subspan(size / 3)};
    return store.add(key(std::to_string(number)), parts, allowed);
  }

  // A value that is there must be the right one.
  bool has(std::size_t number, std::size_t size) const {
    const std::optional<CachedValue> value = store.find(key(std::to_string(number)));
    if (!value) return false;
    const Bytes read = Bytes::on_heap(value->size);
    if (!store.read(value->offset, read.span())) return false;
    CHECK(value->head_size == size / 3 && is_pattern(read.span(), number, size));
    return true;
  }

  void overwrite(std::size_t place, std::uint64_t word) const {
    table.write(place, std::as_bytes(std::span(&word, 1)));
  }

  Segment table, values;
  CacheStore store;
  std::optional<std::uint32_t> hash;
};

void on_four_threads(const std::function<void(std::size_t)>& body) {
  std::vector<std::thread> threads;
  for (std::size_t number = 0; number < 4; ++number) threads.emplace_back(body, number);
  for (std::thread& thread : threads) thread.join();
}

TEST(cached_values_are_found_across_many_indices) {
  TestCache cache;
  for (std::size_t n = 0; n < 5000; ++n) {
    CHECK(!cache.has(n, n % 300) && cache.add(n, n % 300) == 0 && cache.has(n / 2, n / 2 % 300));
  }
  for (std::size_t n = 0; n < 5000; ++n) CHECK(cache.has(n, n % 300));
  const std::size_t bytes = cache.store.counts().bytes;
  CHECK(cache.add(7, 1000) == 0 && cache.has(7, 7));
  CHECK(cache.store.counts().items == 5000 && cache.store.counts().bytes == bytes);
}

TEST(racing_writers_leave_one_entry_for_each_key_even_if_hashes_collide) {
  for (const std::optional<std::uint32_t> hash : {std::optional<std::uint32_t>(), {0}, {~0u}}) {
    TestCache cache;
    cache.hash = hash;
    const std::size_t count = hash ? 200 : 3000;
    on_four_threads([&](std::size_t thread) {
      for (std::size_t step = 0; step < count; ++step) {
        const std::size_t n = thread % 2 ? step : count - 1 - step;
        CHECK(cache.add(n, 50) == 0 && cache.has(n, 50));
      }
    });
    CHECK(cache.store.counts().items == count);
    for (std::size_t n = 0; n < count; ++n) CHECK(cache.has(n, 50));
  }
}

TEST(racing_writers_stay_within_max_bytes) {
  TestCache cache(100 * KiB);
  on_four_threads([&](std::size_t thread) {
    for (std::size_t n = thread; n < 400; n += 4) CHECK(cache.add(n, 1000) == 0);
  });
  const CacheStore::Counts counts = cache.store.counts();
  CHECK(counts.bytes <= 100 * KiB && counts.bytes > 98 * KiB);
  std::size_t found = 0;
  for (std::size_t n = 0; n < 400; ++n) found += cache.has(n, 1000);
  CHECK(found == counts.items);
}

TEST(a_cache_grows_only_as_far_as_it_is_allowed) {
  TestCache cache;
  for (std::size_t n = 0, allowed = 0; n < 100; ++n) {
    while (const std::size_t wanted = cache.add(n, 100, allowed)) {
      CHECK(wanted > allowed && !cache.has(n, 100));
      allowed = wanted;
    }
    CHECK(cache.has(n, 100) && cache.store.written() == allowed);
  }
  CHECK(cache.store.raise(CacheStore::kStopped) && !cache.store.raise(CacheStore::kStopped));
  CHECK(cache.add(100, 100) == 0 && !cache.has(100, 100) && cache.has(99, 100));
}

TEST(a_value_that_is_given_back_during_a_read_is_a_miss) {
  constexpr std::size_t kValueBytes = 40 * KiB;
  need_hole_punching();
  TestCache cache;
  for (std::size_t n = 0; n < 100; ++n) cache.add(n, kValueBytes);
  std::atomic<std::size_t> left{100};
  on_four_threads([&](std::size_t thread) {
    for (std::size_t n; (n = left.load(std::memory_order_relaxed)) > 10;) {
      cache.has(n - 1, kValueBytes);
      if (thread != 0) continue;
      CHECK(cache.store.give_back(kValueBytes) == kValueBytes);
      left.store(n - 1, std::memory_order_relaxed);
    }
  });
  cache.add(100, kValueBytes);
  for (std::size_t n = 0; n <= 100; ++n) CHECK(cache.has(n, kValueBytes) == (n < 10));
  CHECK(cache.store.counts().items == 10 && cache.store.counts().bytes < 11 * kValueBytes);
  CHECK(allocated_bytes(cache.values.handle()) < 12 * kValueBytes);
}

TEST(only_the_first_readers_of_a_cache_use_their_mapping) {
  need_linux("segments that can be cut short");
  TestCache cache;
  cache.add(1, 100);
  const CachedValue value = *cache.store.find(cache.key("1"));
  // A mapping shows zeros past the file's end, within its last page. A read by the kernel fails.
  const Bytes read = Bytes::on_heap(value.size);
  CHECK(cache.has(1, 100));
  for (std::size_t reader = 1; reader < CacheStore::kMappingReaders + 2; ++reader) {
    Child([&] {
      CHECK(cache.has(1, 100));
      CHECK(cache.values.discard_end({50, 50}));
      const bool threw = throws<CorruptSegment>([&] { cache.store.read(0, read.span()); });
      CHECK(threw == (reader >= CacheStore::kMappingReaders));
      cache.values.write(0, pattern(1, 100).span());
    }).finish();
  }
}

TEST(the_watch_gives_back_once_a_gauge_is_under_half_the_reserve) {
  need_linux("files that tell of free memory");
  const std::string path = "gauge-" + std::to_string(this_process());
  const auto show = [&](int free_kib) {
    std::ofstream(path + ".new") << "other 999\nfree: " << free_kib << " kB\ncached 100\n";
    std::filesystem::rename(path + ".new", path);
  };
  const MemoryGauge gauge{-100 * 1024, {{path, {"free:", "cached"}, 1024}}};
  const MemoryGauge unreadable{0, {{path + ".missing", {}, 1}}};
  TestCache cache;
  for (std::size_t n = 0; n < 100; ++n) cache.add(n, 10 * KiB);
  show(50);
  CHECK(gauge.read() == 50 * 1024 && !unreadable.read());
  CacheWatch(cache.store, {unreadable, gauge}, 100 * 1024);  // It looks once before it ends.
  CHECK(!cache.store.has_given_back());
  show(40);
  CacheWatch(cache.store, {unreadable, gauge}, 100 * 1024);
  CHECK(cache.store.counts().items == 94);

  show(50);
  const CacheWatch watch(cache.store, {gauge}, 100 * 1024);
  show(0);
  while (cache.has(0, 10 * KiB)) std::this_thread::yield();
  std::filesystem::remove(path);
}

TEST(killed_writers_spoil_no_cached_value) {
  TestCache cache(512 * MiB);
  Random random(1);
  for (std::size_t round = 0; round < 100; ++round) {
    const std::size_t items = cache.store.counts().items;
    const Child writer([&] {
      for (std::size_t n = items;; ++n) cache.add(n, 100);
    });
    const std::size_t awaited = items + 1 + random.below(20);
    while (cache.store.counts().items < awaited) std::this_thread::yield();
    writer.kill();
  }
  for (std::size_t n = 0, items = cache.store.counts().items; n < items; ++n) {
    CHECK(cache.has(n, 100));
  }
  CHECK(cache.add(1 << 30, 100) == 0 && cache.has(1 << 30, 100));
}

TEST(a_refused_commit_spares_the_cached_values_on_its_page) {
  TestCache cache;
  cache.add(1, 100);
  refuse(Call::kFallocate, ENOSPC, 64 * KiB);
  CHECK_THROWS(HostError, cache.add(2, 64 * KiB));
  CHECK(cache.add(3, 100) == 0 && cache.has(1, 100) && !cache.has(2, 0) && cache.has(3, 100));
}

TEST(a_corrupt_cache_is_an_error_and_no_fault_or_hang) {
  constexpr std::size_t kFirst = CacheStore::kHeaderBytes;
  const std::pair<std::size_t, std::uint64_t> damages[] = {
      {kFirst, kFirst},
      {kFirst, kFirst + 1},
      {kFirst, ~std::uint64_t{7}},
      {offsetof(CacheHeader, index), kFirst + offsetof(CacheEntry, value.size)},
      {kFirst + offsetof(CacheEntry, value.offset), UINT64_MAX},
      {kFirst + offsetof(CacheEntry, value.head_size), 101}};
  for (const auto& [place, word] : damages) {
    TestCache cache;
    cache.hash = 5;
    cache.add(1, 100);
    cache.overwrite(place, word);
    CHECK_THROWS(CorruptSegment, cache.has(1, 100) && cache.has(2, 100));
  }
}

}  // namespace
}  // namespace shmloader::testing
