// Which range each block gets.
#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

struct Fixture {
  explicit Fixture(std::size_t count) { arena.extend(pages(count)); }
  Arena::Block take(std::size_t count) { return arena.allocate(pages(count)).value(); }

  Header header{};
  Arena arena{header, pages(2)};
};

TEST(a_full_arena_refuses_until_a_release) {
  Fixture f(3);
  CHECK(!f.arena.allocate(pages(4)));
  const auto block = f.take(3);
  CHECK(block.offset == pages(2) && f.arena.used() == pages(3));
  CHECK(!f.arena.allocate(pages(1)));
  f.header.release(block.slot);
  CHECK(f.take(1).offset == block.offset && f.arena.used() == pages(1));
}

TEST(blocks_coalesce_in_every_order_of_release) {
  std::array<std::size_t, 5> order{0, 1, 2, 3, 4};
  do {
    Fixture f(15);
    const std::array blocks{f.take(1), f.take(2), f.take(3), f.take(4), f.take(5)};
    for (const std::size_t i : order) {
      CHECK(!f.arena.allocate(pages(15)));
      f.header.release(blocks[i].slot);
    }
    CHECK(f.take(15).offset == pages(2));
  } while (std::ranges::next_permutation(order).found);
}

TEST(the_tightest_hole_is_taken) {
  Fixture f(20);
  const std::array blocks{f.take(3), f.take(1), f.take(2), f.take(1)};
  f.header.release(blocks[0].slot);
  f.header.release(blocks[2].slot);
  CHECK(f.take(2).offset == blocks[2].offset);
  CHECK(f.take(2).offset == blocks[0].offset);
}

TEST(an_extension_joins_the_free_tail) {
  Fixture f(3);
  f.take(1);
  CHECK(f.arena.free_tail() == pages(2));
  f.arena.extend(pages(1));
  CHECK(f.take(3).offset == pages(3));
  CHECK(f.arena.free_tail() == 0 && f.arena.end() == pages(6));
}

TEST(slots_run_out_before_room_does_and_the_last_comes_back) {
  Fixture f(kSlots + 1);
  for (Slot slot = 0; slot < kSlots; ++slot) CHECK(f.take(1).slot == slot);
  CHECK(f.arena.out_of_slots() && !f.arena.allocate(pages(1)));
  f.header.release(kSlots - 1);
  CHECK(f.take(2).slot == kSlots - 1);
}

TEST(releasing_a_block_twice_or_an_unknown_one_is_corrupt) {
  Fixture f(2);
  const Slot slot = f.take(1).slot;
  f.header.release(slot);
  CHECK(!f.arena.allocate(pages(3)));
  for (const Slot wrong : {slot, slot + 1}) {
    f.header.release(wrong);
    CHECK_THROWS(CorruptSegment, f.arena.allocate(pages(1)));
  }
}

TEST(random_use_never_overlaps_and_is_refused_only_with_no_hole) {
  Fixture f(200);
  Random random(1);
  std::string map = "##" + std::string(200, '.');
  std::vector<std::pair<Arena::Block, std::size_t>> live;
  for (int step = 0; step < 20'000; ++step) {
    const std::string hole(1 + random.below(12), '.');
    if (!live.empty() && random.below(5) < 2) {
      std::swap(live[random.below(live.size())], live.back());
      const auto [block, count] = live.back();
      live.pop_back();
      f.header.release(block.slot);
      map.replace(block.offset / page_size(), count, count, '.');
    } else if (const auto block = f.arena.allocate(pages(hole.size()))) {
      const std::size_t first = block->offset / page_size();
      CHECK(map.substr(first, hole.size()) == hole);
      map.replace(first, hole.size(), hole.size(), '#');
      live.emplace_back(*block, hole.size());
    } else {
      CHECK(map.find(hole) == map.npos);
    }
  }
}

}  // namespace
}  // namespace shmloader::testing
