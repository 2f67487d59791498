// A child forked while a batch is live keeps seeing it.
#include "tests/fixtures.h"

namespace shmloader::testing {
namespace {

bool block_is_free(Link& link) {
  reap_forks();
  return link.worker.allocate(pages(1)) != nullptr;
}

void check_child_holds_block(Link& link, void (*prepare_child)()) {
  Part part = link.send(1, pages(1));
  const Child child([&] {
    prepare_child();
    ::raise(SIGSTOP);
    CHECK(is_pattern(part.bytes.span(), 1, pages(1)));
  });
  child.wait_until_stopped();
  part = {};
  CHECK(!block_is_free(link));
  child.finish();
  CHECK(block_is_free(link));
}

TEST(a_block_waits_for_a_forked_child) {
  Link link(pages(1));
  check_child_holds_block(link, [] {});
}

TEST(a_block_waits_for_a_child_that_closes_every_descriptor) {
  Link link(pages(1));
  check_child_holds_block(link, [] {
    for (int fd = 3; fd < 1024; ++fd) ::close(fd);
  });
}

TEST(a_block_waits_for_a_child_by_pipe_where_there_is_no_memfd) {
  Link link(pages(1));
  refuse(SYS_memfd_create, ENOSYS);
  CHECK(!open_memfd("refused"));
  check_child_holds_block(link, [] {});
}

TEST(a_block_waits_for_the_last_of_two_children) {
  Link link(pages(1));
  Part part = link.send(1, pages(1));
  const Child first(::pause), second(::pause);
  part = {};
  second.kill();
  CHECK(!block_is_free(link));
  first.kill();
  CHECK(block_is_free(link));
}

TEST(a_block_leased_after_the_fork_does_not_wait) {
  Link link(pages(2));
  const Part earlier = link.send(1, pages(1));
  const Child child(::pause);
  link.send(2, pages(1));
  CHECK(block_is_free(link));
  child.kill();
}

TEST(a_child_that_drops_its_copies_releases_and_stops_nothing) {
  Link link(pages(1));
  Part part = link.send(1, pages(1));
  Child([&] {
    link.trainer.reset();
    part = {};
  }).finish();
  CHECK(!block_is_free(link) && !link.worker.ordered(kStop));
  CHECK(is_pattern(part.bytes.span(), 1, pages(1)));
}

TEST(close_spares_a_block_that_only_a_child_holds) {
  Link link(pages(4));
  Part part = link.send(1, pages(1));
  const Child child([&] {
    ::raise(SIGSTOP);
    CHECK(is_pattern(part.bytes.span(), 1, pages(1)));
  });
  child.wait_until_stopped();
  part = {};
  link.trainer.reset();
  child.finish();
}

}  // namespace
}  // namespace shmloader::testing
