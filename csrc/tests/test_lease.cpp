// How long the trainer holds a block, and when it takes a copy instead.
#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

std::optional<Message> poll_forged(Link& link, PartRecord record) {
  const auto mapping = link.segment.map(Link::kControlBytes);
  const Control control({mapping->data(), Link::kControlBytes});
  const Doorbell bell;
  MessageWriter writer({control.header().results, control.result_ring(), bell});
  writer.post({{record, {}}});
  writer.pump();
  return link.trainer->poll();
}

TEST(a_block_is_reused_only_after_its_last_reference) {
  Link link(pages(2));
  Part part = link.send(1, pages(2));
  std::shared_ptr<void> last = part.bytes.owner;
  part = {};
  CHECK(!link.worker.allocate(1));
  last.reset();
  CHECK(link.worker.allocate(pages(2)));
}

TEST(close_gives_back_all_but_the_leased_pages_and_then_those) {
  Link link(pages(64));
  Part before = link.send(1, pages(3));
  Part first = link.send(2, pages(2) + 1);
  Part second = link.send(3, pages(5));
  before = {};
  link.trainer.reset();
  const std::size_t header = round_up(sizeof(Header), page_size());
  CHECK(link.worker.ordered(kStop));
  CHECK(allocated_bytes(link.segment.fd()) == header + pages(8));
  CHECK(is_pattern(first.bytes.span(), 2, pages(2) + 1));
  first = {};
  CHECK(allocated_bytes(link.segment.fd()) == header + pages(5));
  CHECK(is_pattern(second.bytes.span(), 3, pages(5)));
  second = {};
  CHECK(allocated_bytes(link.segment.fd()) == header);
}

TEST(a_lease_outlives_both_ends_with_one_mapping) {
  Part part = Link(pages(2)).send(1, pages(2));
  CHECK(is_pattern(part.bytes.span(), 1, pages(2)) && Mapping::count() == 1);
  part = {};
  CHECK(Mapping::count() == 0);
}

TEST(a_hoarder_gets_copies_past_half_the_arena_until_it_lets_go) {
  Link link(pages(16));
  std::vector<Part> kept;
  for (std::size_t i = 0; i < 100; ++i) kept.push_back(link.send(i, pages(1)));
  for (std::size_t i = 0; i < kept.size(); ++i) {
    CHECK(kept[i].record.route == (i < 8 ? Route::kInPlace : Route::kCopied));
    CHECK(is_pattern(kept[i].bytes.span(), i, pages(1)));
  }
  kept[3] = {};
  CHECK(link.send(0, pages(1)).record.route == Route::kInPlace);
}

TEST(holding_as_many_batches_as_the_depth_is_not_hoarding) {
  Link link(pages(3));
  const std::array kept{link.send(1, pages(1)), link.send(2, pages(1)), link.send(3, pages(1))};
  CHECK(kept[Link::kDepth - 1].record.route == Route::kInPlace);
  CHECK(kept[Link::kDepth].record.route == Route::kCopied);
}

TEST(batches_kept_from_many_closed_loaders_stop_taking_mappings) {
  std::vector<Part> kept;
  for (std::size_t i = 0; i < 2200; ++i) kept.push_back(Link(pages(1)).send(i, 100));
  CHECK(Mapping::count() <= 2048);
  CHECK(kept.front().record.route == Route::kInPlace && kept.back().record.route == Route::kCopied);
  for (std::size_t i = 0; i < kept.size(); ++i) CHECK(is_pattern(kept[i].bytes.span(), i, 100));
}

TEST(a_trainer_that_cannot_map_reads_a_copy_and_releases_the_block) {
  Link link(pages(2));
  refuse(SYS_mmap, ENOMEM, MAP_SHARED);
  const Part part = link.send(1, pages(2));
  CHECK(is_pattern(link.send(2, pages(2)).bytes.span(), 2, pages(2)));
  CHECK(part.record.route == Route::kCopied && is_pattern(part.bytes.span(), 1, pages(2)));
}

TEST(a_block_one_byte_outside_the_arena_is_corrupt) {
  const auto accepted = [](std::uint64_t offset, std::uint64_t size, Slot slot) {
    Link link(pages(2));
    return !throws<CorruptSegment>([&] {
      CHECK(poll_forged(link, {size, Link::kControlBytes + offset, slot, Route::kInPlace}));
    });
  };
  CHECK(accepted(0, pages(2), kSlots - 1));
  CHECK(!accepted(0, pages(2), kSlots));
  CHECK(!accepted(1, pages(2), 0));
  CHECK(!accepted(~std::uint64_t{0}, 1, 0));
  CHECK(!accepted(pages(2), 1, 0));
  CHECK(!accepted(0, 0, 0));
}

TEST(a_block_that_shares_a_page_with_a_leased_one_is_corrupt) {
  const auto mapping = committed(pages(8)).map(pages(8));
  const auto ledger = std::make_shared<Ledger>(mapping);
  const auto held = ledger->lease(mapping, 0, pages(4), pages(1) + 1);
  CHECK_THROWS(CorruptSegment, ledger->lease(mapping, 1, pages(3), pages(1) + 1));
  CHECK_THROWS(CorruptSegment, ledger->lease(mapping, 1, pages(6) - 1, 1));
  CHECK(ledger->lease(mapping, 1, pages(3), pages(1)) && ledger->lease(mapping, 2, pages(6), 1));
}

}  // namespace
}  // namespace shmloader::testing
