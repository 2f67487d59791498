// A child forked while a batch is live keeps seeing it.
#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

bool block_is_free(Link& link) {
  reap_forks();
  return link.worker.allocate(granules(1)) != nullptr;
}

void check_child_holds_block(Link& link, void (*prepare_child)()) {
  Part part = link.send(1, granules(1));
  const Child child([&] {
    prepare_child();
    ::raise(SIGSTOP);
    CHECK(is_pattern(part.bytes.span(), 1, granules(1)));
  });
  child.wait_until_stopped();
  part = {};
  CHECK(!block_is_free(link));
  child.finish();
  CHECK(block_is_free(link));
}

TEST(a_block_waits_for_a_forked_child) {
  Link link(granules(1));
  check_child_holds_block(link, [] {});
}

TEST(a_block_waits_for_a_child_that_closes_every_descriptor) {
  Link link(granules(1));
  check_child_holds_block(link, [] {
    for (int fd = 3; fd < 1024; ++fd) ::close(fd);
  });
}

TEST(a_block_waits_for_a_child_by_pipe_where_there_is_no_memfd) {
  Link link(granules(1));
  refuse(SYS_memfd_create, ENOSYS);
  CHECK(!open_memfd("refused"));
  check_child_holds_block(link, [] {});
}

TEST(a_block_waits_for_the_last_of_two_children) {
  Link link(granules(1));
  Part part = link.send(1, granules(1));
  const Child first(::pause), second(::pause);
  part = {};
  second.kill();
  CHECK(!block_is_free(link));
  first.kill();
  CHECK(block_is_free(link));
}

TEST(a_block_leased_after_the_fork_does_not_wait) {
  Link link(granules(2));
  const Part earlier = link.send(1, granules(1));
  const Child child(::pause);
  link.send(2, granules(1));
  CHECK(block_is_free(link));
  child.kill();
}

TEST(a_child_that_drops_its_copies_releases_and_stops_nothing) {
  Link link(granules(1));
  Part part = link.send(1, granules(1));
  Child([&] {
    link.trainer.reset();
    part = {};
  }).finish();
  CHECK(!block_is_free(link) && !link.worker.ordered(kStop));
  CHECK(is_pattern(part.bytes.span(), 1, granules(1)));
}

Bytes private_bytes(Link& link, std::uint64_t seed) {
  Part part = link.send(seed, granules(1));
  Bytes bytes = link.trainer->arena()->as_private(part.bytes);
  CHECK(bytes.data == part.bytes.data);
  return bytes;
}

TEST(a_fork_parts_the_two_copies_of_private_bytes_also_after_the_close) {
  for (const bool closed : {false, true}) {
    Link link(granules(2));
    const Bytes ours = private_bytes(link, 1), theirs = private_bytes(link, 2);
    if (closed) link.trainer.reset();
    const Child child([&] {
      ::raise(SIGSTOP);
      CHECK(is_pattern(ours.span(), 1, granules(1)));
      fill(theirs.span(), 3);
    });
    child.wait_until_stopped();
    fill(ours.span(), 4);
    child.finish();
    CHECK(is_pattern(ours.span(), 4, granules(1)) && is_pattern(theirs.span(), 2, granules(1)));
  }
}

TEST(a_block_that_was_written_to_after_a_fork_carries_the_next_batch) {
  Link link(granules(1));
  Bytes bytes = private_bytes(link, 1);
  Child([] {}).finish();
  fill(bytes.span(), 2);
  bytes = {};
  CHECK(is_pattern(link.send(3, granules(1)).bytes.span(), 3, granules(1)));
}

TEST(private_bytes_kept_from_many_closed_loaders_keep_few_files_open) {
  std::vector<Bytes> kept;
  for (std::size_t i = 0; i < 30; ++i) {
    Link link(granules(1));
    kept.push_back(link.trainer->arena()->as_private(link.send(i, 100).bytes));
  }
  CHECK(CopyOnFork::files() == 8);
  for (std::size_t i = 0; i < kept.size(); ++i) CHECK(is_pattern(kept[i].span(), i, 100));
}

TEST(close_spares_a_block_that_only_a_child_holds) {
  Link link(granules(4));
  Part part = link.send(1, granules(1));
  const Child child([&] {
    ::raise(SIGSTOP);
    CHECK(is_pattern(part.bytes.span(), 1, granules(1)));
  });
  child.wait_until_stopped();
  part = {};
  link.trainer.reset();
  child.finish();
}

}  // namespace
}  // namespace shmloader::testing
