// Committing a segment, growing it, and what happens when the host says no.
#include <sys/resource.h>

#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

void limit_file_size(std::size_t bytes) {
  const rlimit limit{bytes, bytes};
  CHECK(::setrlimit(RLIMIT_FSIZE, &limit) == 0);
}

TEST(a_commit_allocates_every_page_and_keeps_what_was_there) {
  Segment segment = committed(pages(1));
  const auto mapping = segment.map_with_room(pages(1));
  fill({mapping->data(), pages(1)}, 1);
  segment.commit(5 * MiB);
  CHECK(segment.size() == 5 * MiB && allocated_bytes(segment.fd()) >= 5 * MiB);
  CHECK(is_pattern({mapping->data(), pages(1)}, 1, pages(1)));
  CHECK(mapping->data()[5 * MiB - 1] == std::byte{0});
}

TEST(a_commit_one_byte_past_the_file_size_limit_is_an_error_and_no_signal) {
  limit_file_size(MiB);
  Segment segment = committed(MiB);
  CHECK_THROWS(HostError, segment.commit(MiB + 1));
  CHECK(segment.size() == MiB);
}

TEST(a_commit_that_fails_halfway_leaves_the_old_size) {
  Segment segment = committed(MiB);
  // fallocate's fourth argument is the length. Only the last, short step has this bit.
  refuse(SYS_fallocate, ENOSPC, 64 * KiB);
  CHECK_THROWS(HostError, segment.commit(5 * MiB + 64 * KiB));
  CHECK(segment.size() == MiB && allocated_bytes(segment.fd()) < 3 * MiB);
}

TEST(a_commit_without_fallocate_still_allocates) {
  refuse(SYS_fallocate, EOPNOTSUPP);
  const Segment segment = committed(MiB);
  CHECK(segment.size() == MiB && allocated_bytes(segment.fd()) >= MiB);
}

TEST(a_segment_in_a_directory_has_no_name_with_or_without_memfd) {
  refuse(SYS_memfd_create, EPERM);
  CHECK_THROWS(HostError, Segment::in_memory());
  char directory[] = "segment-XXXXXX";
  CHECK(::mkdtemp(directory));
  Segment segment = Segment::in_directory(directory);
  CHECK(::rmdir(directory) == 0);
  segment.commit(pages(1));
  CHECK(segment.size() == pages(1));
}

TEST(a_read_past_the_end_of_the_file_is_corrupt) {
  CHECK_THROWS(CorruptSegment, committed(pages(1)).read(pages(1) - 1, Bytes::on_heap(2).span()));
}

TEST(an_arena_with_no_budget_never_grows) {
  Link link(pages(4));
  CHECK(!link.worker.allocate(pages(4) + 1));
  CHECK(link.worker.allocate(pages(4)));
  CHECK(link.segment.size() == Link::kControlBytes + pages(4));
}

TEST(growth_is_asked_for_first_and_ends_in_the_steady_state) {
  std::size_t granted = 0;
  Link link(0, [&](std::size_t step) { return granted += step, ""; });
  for (std::uint64_t i = 0; i < 10; ++i) CHECK(is_pattern(link.send(i, MiB).bytes.span(), i, MiB));
  CHECK(granted == MiB && link.segment.size() == Link::kControlBytes + granted);
}

TEST(a_refused_step_commits_nothing_and_is_not_asked_for_again_at_once) {
  int asked = 0;
  Link link(0, [&](std::size_t step) { return ++asked, step > MiB ? "the host is full" : ""; });
  CHECK(!link.worker.allocate(2 * MiB) && !link.worker.allocate(2 * MiB));
  CHECK(asked == 1 && link.segment.size() == Link::kControlBytes);
  CHECK(link.trainer->shortage().ends_with("the host is full"));
  CHECK(link.worker.allocate(MiB));
}

TEST(growth_past_the_file_size_limit_is_a_shortage_that_names_it) {
  Link link(0, Link::no_limit);
  limit_file_size(MiB);
  CHECK(!link.worker.allocate(MiB));
  CHECK(link.trainer->shortage().find("ulimit -f") != std::string::npos);
}

TEST(a_block_stays_valid_when_growth_needs_a_new_mapping) {
  Link link(pages(2), Link::no_limit);
  Outgoing early = link.make(1, pages(2));
  const Part late = link.send(2, MiB);
  CHECK(link.worker.block_holding(early.bytes.span()) == early.block);
  CHECK(is_pattern(link.deliver(std::move(early)).bytes.span(), 1, pages(2)));
  CHECK(is_pattern(late.bytes.span(), 2, MiB));
}

}  // namespace
}  // namespace shmloader::testing
