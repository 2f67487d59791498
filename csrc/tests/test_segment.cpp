// Committing a segment, growing it, and what happens when the host says no.
#include <filesystem>

#include "ipc/trial.h"
#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

TEST(the_trial_of_the_os_layer_passes_and_leaves_no_mapping) {
  try_os_layer();
  CHECK(Mapping::count() == 0);
}

TEST(what_one_opening_commits_and_writes_another_reads) {
  const Segment segment = committed(pages(1), pages(8)), other = reopened(segment);
  CHECK(other.accessible_bytes() >= pages(1));
  segment.commit({pages(3), pages(2)});
  segment.write(pages(3) + 5, pattern(1, pages(1)).span());
  const Bytes read = Bytes::on_heap(pages(1));
  other.read(pages(3) + 5, read.span());
  CHECK(is_pattern(read.span(), 1, pages(1)) && other.accessible_bytes() >= pages(5));
  CHECK_THROWS(HostError, segment.commit({pages(7), pages(2)}));
}

TEST(discarding_an_end_that_starts_inside_a_page_spares_the_bytes_before_it) {
  const Segment segment = committed(pages(3));
  segment.write(0, pattern(1, pages(3)).span());
  CHECK(segment.discard_end({pages(1) + 8, pages(2) - 8}));
  const Bytes read = Bytes::on_heap(pages(1) + 8);
  segment.read(0, read.span());
  CHECK(is_pattern(read.span(), 1, pages(1) + 8));
}

TEST(a_discard_frees_pages_that_only_another_mapping_has_touched) {
  need_hole_punching();
  const Segment segment = committed(pages(8));
  const auto writer = segment.map(pages(8)), untouched = segment.map(pages(8));
  fill({writer->data(), pages(8)}, 1);
  CHECK(segment.discard({pages(1), pages(3)}) && allocated_bytes(segment.handle()) == pages(5));
  CHECK(untouched->discard({pages(5), pages(2)}) && allocated_bytes(segment.handle()) == pages(3));
  CHECK(is_pattern({writer->data(), pages(1)}, 1, pages(1)));
}

TEST(a_commit_allocates_every_page_and_keeps_what_was_there) {
  Segment segment = committed(pages(1), 5 * MiB);
  const auto mapping = segment.map(5 * MiB);
  fill({mapping->data(), pages(1)}, 1);
  segment.commit_up_to(5 * MiB);
  CHECK(segment.accessible_bytes() == 5 * MiB && allocated_bytes(segment.handle()) >= 5 * MiB);
  CHECK(is_pattern({mapping->data(), pages(1)}, 1, pages(1)));
  CHECK(mapping->data()[5 * MiB - 1] == std::byte{0});
}

TEST(a_commit_one_byte_past_the_file_size_limit_is_an_error_and_no_signal) {
  limit_file_size(MiB + 1);  // gVisor refuses a file of exactly the limit.
  Segment segment = committed(MiB, 8 * MiB);
  CHECK_THROWS(HostError, segment.commit_up_to(MiB + 2));
  CHECK(segment.accessible_bytes() == MiB);
}

TEST(a_commit_that_fails_halfway_leaves_the_old_size) {
  Segment segment = committed(MiB, 8 * MiB);
  // fallocate's fourth argument is the length. Only the last, short step has this bit.
  refuse(Call::kFallocate, ENOSPC, 64 * KiB);
  CHECK_THROWS(HostError, segment.commit_up_to(5 * MiB + 64 * KiB));
  CHECK(segment.accessible_bytes() == MiB && allocated_bytes(segment.handle()) < 3 * MiB);
}

TEST(a_commit_without_fallocate_still_allocates) {
  refuse(Call::kFallocate, EOPNOTSUPP);
  const Segment segment = committed(MiB, 8 * MiB);
  CHECK(segment.accessible_bytes() == MiB && allocated_bytes(segment.handle()) >= MiB);
}

TEST(a_segment_in_a_directory_has_no_name_with_or_without_memfd) {
  refuse(Call::kMemfdCreate, EPERM);
  CHECK_THROWS(HostError, Segment::reserve(pages(1)));
  const std::string directory = "segment-" + std::to_string(this_process());
  CHECK(std::filesystem::create_directory(directory));
  Segment segment = Segment::reserve(pages(1), directory);
  CHECK(std::filesystem::remove(directory));
  segment.commit_up_to(pages(1));
  CHECK(segment.accessible_bytes() == pages(1));
}

TEST(a_reservation_takes_no_memory_and_bounds_the_commits) {
  need_hole_punching();
  limit_file_size(MiB);
  CHECK(allocated_bytes(Segment::reserve(KiB * MiB).handle()) == 0);
  const Segment segment = Segment::reserve(pages(4));
  segment.commit({pages(3), pages(1)});
  CHECK_THROWS(HostError, segment.commit({pages(3), pages(2)}));
  CHECK(allocated_bytes(segment.handle()) == pages(1));
}

TEST(a_worker_refuses_a_header_that_claims_more_than_is_committed) {
  EndpointPair pair(0);
  const auto connects = [&](std::size_t size) {
    Control(pair.segment, EndpointPair::kControlBytes).header().segment_bytes = size;
    return !throws<CorruptSegment>([&] {
      WorkerEndpoint(pair.segment, std::make_shared<Arena>(reopened(pair.arena), fixed(0)),
                     Doorbell(), Doorbell());
    });
  };
  CHECK(connects(EndpointPair::kControlBytes));
  CHECK(!connects(EndpointPair::kControlBytes + pages(1)) && !connects(0));
}

TEST(a_read_past_the_end_of_the_file_is_corrupt) {
  CHECK_THROWS(CorruptSegment, committed(pages(1)).read(pages(1) - 1, Bytes::on_heap(2).span()));
}

TEST(an_arena_of_no_size_still_has_capacity_for_its_table) {
  const Arena::Shape shape{0, false, 2};
  Segment segment = Segment::reserve(shape.segment_bytes());
  segment.commit_up_to(Arena::table_bytes(0));
  CHECK(!TrainerArena(std::move(segment), shape).arena().allocate(1));
}

TEST(a_fixed_arena_never_grows) {
  EndpointPair pair(granules(4));
  CHECK(!pair.worker.allocate(granules(4) + 1));
  CHECK(pair.worker.allocate(granules(4)));
  CHECK(pair.arena.accessible_bytes() == fixed(granules(4)).size);
}

TEST(growth_ends_in_the_steady_state) {
  EndpointPair pair(growing());
  for (std::uint64_t i = 0; i < 10; ++i) CHECK(is_pattern(pair.send(i, MiB).bytes.span(), i, MiB));
  CHECK(allocated_bytes(pair.arena.handle()) == Arena::table_bytes(growing().size) + MiB);
}

TEST(growth_past_the_file_size_limit_is_a_shortage_that_names_it) {
  EndpointPair pair(growing());
  limit_file_size(MiB);
  CHECK(pair.worker.allocate(256 * KiB));
  CHECK(!pair.worker.allocate(MiB));
  CHECK(pair.trainer->shortage().find("ulimit -f") != std::string::npos);
  // It does not ask again at once, but still uses what it has.
  CHECK(!pair.worker.allocate(512 * KiB) && pair.worker.allocate(256 * KiB));
}

TEST(a_block_stays_valid_when_growth_needs_a_new_mapping) {
  EndpointPair pair(growing());
  Outgoing early = pair.make(1, pages(2));
  const Part first = pair.send(2, pages(2));
  const std::shared_ptr<Lease> huge = pair.worker.allocate(256 * MiB);
  const Part late = pair.send(3, MiB);
  CHECK(huge && pair.worker.block_holding(early.bytes.span()) == early.block);
  CHECK(is_pattern(pair.deliver(std::move(early)).bytes.span(), 1, pages(2)));
  CHECK(is_pattern(first.bytes.span(), 2, pages(2)) && is_pattern(late.bytes.span(), 3, MiB));
}

TEST(a_page_made_private_no_longer_follows_the_file) {
  need_linux("copy-on-write mappings");
  const Segment segment = committed(pages(3));
  const auto ours = segment.map(pages(3)), theirs = segment.map(pages(3));
  fill({ours->data(), pages(3)}, 1);
  CHECK(segment.make_private(0, {ours->data(), pages(3)}));
  fill({theirs->data(), pages(3)}, 2);
  CHECK(is_pattern({ours->data(), pages(3)}, 1, pages(3)));
}

}  // namespace
}  // namespace shmloader::testing
